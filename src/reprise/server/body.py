"""The request fields that all protocols share."""

from typing import Any, ClassVar

from pydantic import BaseModel, StrictInt, model_validator

from reprise.engine.intake import Intake
from reprise.errors import InvalidValue
from reprise.sampling_params import SamplingParams


class Body(BaseModel):
    """Null means the same as absent. Unknown fields are ignored, unless listed as refused."""

    # Fields that would change the answer, with the values at which they do not.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}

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
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[StrictInt] | None = None
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationBody(Sampling, extra="allow"):
    model: str | None = None
    stream: bool = False
    cache_salt: str | None = None
    priority: int = 0
    truncate_prompt_tokens: int | None = None

    refused: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "logits_processors": ([],),
        "prompt_embeds": (),
        "lora_request": (),
    }

    def sampling_params(self, intake: Intake, max_tokens: int | None, **own: Any) -> SamplingParams:
        """`own` holds what each protocol spells in its own way."""
        for name, value in (self.model_extra or {}).items():
            if name in self.refused and value not in self.refused[name]:
                raise InvalidValue(f"{name} is not supported. Leave it out.", name)
        shared = {name: getattr(self, name) for name in Sampling.model_fields}
        return intake.sampling_params(max_tokens, **shared | own)
