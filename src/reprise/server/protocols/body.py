"""The request fields that all protocols share."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, Field, StrictInt, model_validator

from reprise.cache.labels import Namespace
from reprise.engine.request import RequestOptions
from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.sampling_params import SamplingParams, StructuredOutputsParams
from reprise.server.service import Service
from reprise.text.chat.cache_control import ttl_seconds
from reprise.text.chat.conversation import Conversation
from reprise.validation import parse_duration

_T = TypeVar("_T")
# A list that stops at its first invalid item, so that a long one cannot cause a million errors.
Many = Annotated[list[_T], Field(fail_fast=True)]
Object = dict[str, Any]


def objects(value: object) -> list[Object]:
    """The objects in a list whose shape has not been checked."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


class Body(BaseModel):
    """Null means the same as absent. Unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Sampling(Body):
    """Fields with the name and meaning that they have in SamplingParams."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: Many[StrictInt] | None = None
    bad_words: Many[str] | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[StrictInt] | None = None
    ignore_eos: bool | None = None
    thinking_token_budget: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    skip_reading_prefix_cache: bool | None = None
    skip_writing_prefix_cache: bool | None = None


class StructuredOutputs(Body, extra="forbid"):
    json_schema: str | Object | None = Field(None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class NamedSchema(Body):
    definition: Object | None = Field(None, alias="schema")


class AnswerFormat(NamedSchema, extra="allow"):
    """Chat nests the schema in `json_schema`. The other protocols have it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def params(self, field: str) -> StructuredOutputsParams | None:
        if self.type == "text":
            return None
        schema = (self.json_schema or self).definition
        if self.type == "json_schema" and schema is None:
            raise InvalidValue(f"{field} lacks its schema. Add one, or use json_object.", field)
        constraint = StructuredOutputsParams(json=schema, json_object=schema is None)
        constraint.field = field
        return constraint


class ModelBody(Body, extra="allow"):
    model: str | None = None

    # Unsupported fields that would change the answer, each with the values that are harmless.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "lora_request": (),
        "chat_template": (),
        "moderation": (),
        "repetition_detection": ({}, {"max_pattern_size": 0}),
        "watermarking": (False,),
    }
    # Unsupported fields that real clients send with every request, and that they can do without.
    noticed: ClassVar[tuple[str, ...]] = "verbosity", "web_search_options", "mcp_servers"

    def check(self, service: Service) -> None:
        service.adapter(self.model)
        for name, value in (self.model_extra or {}).items():
            if name in self.refused and value not in self.refused[name]:
                raise InvalidValue(f"{name} is not supported. Leave it out.", name)
            if name in self.noticed and value:
                left_out("The field", name)


class CacheOptions(Body):
    """OpenAI's. Unless the mode is explicit, the prompt's end is a breakpoint too."""

    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: str = Conversation.breakpoint_ttl
    prewarm: bool = False


class GenerationBody(Sampling, ModelBody):
    stream: bool = False
    cache_salt: str | None = None
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    kv_transfer_params: Object = {}
    structured_outputs: StructuredOutputs | None = None
    cache_control: Object | None = None
    prompt_cache_retention: str = "in_memory"
    prompt_cache_options: CacheOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_guided_fields(cls, data: Any) -> Any:
        """Older clients of vLLM spell `structured_outputs` as `guided_json` and the like."""
        if not isinstance(data, dict) or data.get("structured_outputs"):
            return data
        kinds = ("json", "regex", "choice", "grammar")
        guided = {kind: data[name] for kind in kinds if data.get(name := f"guided_{kind}")}
        return data | {"structured_outputs": guided} if guided else data

    @property
    def answer_limit(self) -> int | None:
        """The most tokens to generate. A history that is too long is cut to leave them room."""
        return None

    @property
    def breakpoint_ttl(self) -> str:
        return (self.prompt_cache_options or CacheOptions()).ttl

    def check(self, service: Service) -> None:
        super().check(service)
        if self.kv_transfer_params.get("prompt_token_ids"):  # Its other keys change no answer.
            raise InvalidValue(
                "kv_transfer_params.prompt_token_ids is not supported. Send the ids as the prompt "
                "of a completion.",
                "kv_transfer_params",
            )

    def request_options(self, service: Service) -> RequestOptions:
        retention = ttl_seconds(self.cache_control) if self.cache_control else 0
        if self.prompt_cache_retention not in ("in_memory", "in-memory"):
            retention = parse_duration("prompt_cache_retention", self.prompt_cache_retention)
        if options := self.prompt_cache_options:
            seconds = parse_duration("prompt_cache_options", options.ttl)
            retention = max(retention, seconds * (options.mode == "implicit"))
        return RequestOptions(
            retention=retention,
            tenant=service.tenant,
            namespace=Namespace(service.realm, self.cache_salt),
            adapter=service.adapter(self.model),
            priority=self.priority,
            truncate=self.truncate_prompt_tokens,
            keeps_start=self.truncation_side == "right",
            raw_request=service.raw_request,
        )

    def sampling_params(
        self, service: Service, max_tokens: int | None, **overrides: Any
    ) -> SamplingParams:
        """`overrides` holds the parameters that each protocol names differently."""
        shared = {name: getattr(self, name) for name in Sampling.model_fields}
        if self.structured_outputs:
            options = self.structured_outputs.model_dump(by_alias=True)
            shared["structured_outputs"] = StructuredOutputsParams(**options)
        given = {name: value for name, value in overrides.items() if value is not None}
        return service.processor.sampling_params(max_tokens, **shared | given)
