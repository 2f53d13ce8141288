"""/api: as much of Ollama's protocol as a chat needs. Each request is translated into OpenAI's."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from hashlib import sha256
from typing import Any, Literal

from fastapi import Request as HttpRequest
from pydantic import StrictInt

from reprise.engine.delta import Delta
from reprise.engine.request import RawRequest, Request
from reprise.errors import InvalidValue
from reprise.notices import left_out
from reprise.outputs import Scores
from reprise.server.http.errors import parsed
from reprise.server.http.json_io import Json, json_router
from reprise.server.http.reply import Event, Reply
from reprise.server.http.threads import in_thread
from reprise.server.protocols.body import Body, Many, ModelBody, Object
from reprise.server.protocols.chat import ChatBody
from reprise.server.protocols.completions import CompletionBody
from reprise.server.protocols.scores import TokenSpelling
from reprise.server.protocols.turn import Part, Turn
from reprise.server.service import BaseService, BaseServiceDep, Service, ServiceDep
from reprise.version import __version__

router, listing_router = json_router(), json_router()
_SAME = "temperature", "top_k", "top_p", "min_p", "seed", "stop"
_OPTIONS = {name: name for name in (*_SAME, "presence_penalty", "frequency_penalty")}
_OPTIONS |= {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
# Samplers that Reprise lacks, with the values that turn them off. The other options tune hardware.
_LACKING = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}


class Message(Body, extra="allow"):
    role: str
    content: str = ""
    images: Many[str] = []  # noqa: RUF012
    tool_name: str | None = None

    def as_chat(self) -> Object:
        content = [*({"type": "image", "data": data} for data in self.images), self.content]
        return {**(self.model_extra or {}), "role": self.role, "name": self.tool_name} | {
            "content": content if self.images else self.content
        }


class OllamaBody(ModelBody):
    stream: bool = True
    options: Object = {}  # noqa: RUF012
    format: Literal["", "json"] | Object = ""
    think: bool | str | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: str | None = None

    def check(self, service: Service) -> None:
        self.model = service.without_tag(self.model)
        super().check(service)
        for name, off in _LACKING.items():
            if self.options.get(name) not in (None, off):
                raise InvalidValue(f"options.{name} is not supported. Leave it out.", "options")
        if "repeat_last_n" in self.options:
            left_out("The option", "repeat_last_n")

    def shared_fields(self) -> Object:
        fields = {own: self.options.get(name) for name, own in _OPTIONS.items()}
        if fields["max_tokens"] in (-1, -2):  # As many as fit.
            fields["max_tokens"] = None
        if self.format:
            wanted = {"json_object": True} if self.format == "json" else {"json": self.format}
            fields["structured_outputs"] = wanted
        return fields | {"model": self.model, "cache_salt": self.cache_salt}

    def chat_request(
        self, service: Service, messages: list[Message], tools: list[Object]
    ) -> Request:
        fields = self.shared_fields() | {
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }
        fields |= {"messages": [message.as_chat() for message in messages], "tools": tools}
        fields["continue_final_message"] = messages[-1].role == "assistant"
        if isinstance(self.think, bool):
            fields["chat_template_kwargs"] = {"enable_thinking": self.think}
        else:
            fields["reasoning_effort"] = self.think
        if self.truncate:  # Ollama's clients never shorten a history themselves.
            fields["truncation"] = "auto"
        body = parsed(ChatBody, fields)
        return body.request(service.as_if("/v1/chat/completions", fields))


class OllamaChat(OllamaBody):
    messages: Many[Message] = []  # noqa: RUF012
    tools: Many[Object] = []  # noqa: RUF012

    def request(self, service: Service) -> Request | None:
        return self.chat_request(service, self.messages, self.tools) if self.messages else None


class OllamaGenerate(OllamaBody):
    prompt: str = ""
    system: str = ""
    images: Many[str] = []  # noqa: RUF012
    raw: bool = False
    context: Many[StrictInt] = []  # noqa: RUF012  # The tokens of the last reply's prompt and answer.

    refused = OllamaBody.refused | {"suffix": ("",), "template": ("",)}

    def request(self, service: Service) -> Request | None:
        if not self.prompt:
            return None
        if not self.raw:
            opening = [Message(role="system", content=self.system)] if self.system else []
            question = Message(role="user", content=self.prompt, images=self.images)
            request = self.chat_request(service, [*opening, question], [])
            return self._after_context(request, service) if self.context else request
        if self.images and service.processor.illustrator:
            raise InvalidValue("raw cannot go with images. Leave raw out.", "raw")
        fields = self.shared_fields() | {"prompt": self.prompt}
        body, service = parsed(CompletionBody, fields), service.as_if("/v1/completions", fields)
        top = self.top_logprobs if self.logprobs else None
        params = body.sampling_params(
            service, None if fields["max_tokens"] is None else body.max_tokens, logprobs=top
        )
        return service.processor.request(self.prompt, params, body.request_options(service))

    def _after_context(self, request: Request, service: Service) -> Request:
        if request.pictures:
            raise InvalidValue("context cannot go with images. Use /api/chat for that.", "context")
        tokens = [*self.context, *request.chain.tokens]
        logged = RawRequest("/v1/completions", self.shared_fields() | {"prompt": tokens})
        options = replace(request.options, raw_request=logged)
        return service.processor.request(tokens, request.params, options, request.reply_format)


_BodyType = type[OllamaChat | OllamaGenerate]


@router.post("/api/chat", response_model=None)
async def chat(http: HttpRequest, service: ServiceDep) -> Reply | Json:
    return await _read_and_answer(http, OllamaChat, service, ChatReply)


@router.post("/api/generate", response_model=None)
async def generate(http: HttpRequest, service: ServiceDep) -> Reply | Json:
    return await _read_and_answer(http, OllamaGenerate, service, GenerateReply)


async def _read_and_answer(
    http: HttpRequest, kind: _BodyType, service: Service, reply: type["ChatReply"]
) -> Reply | Json:
    """Ollama reads JSON whatever the content type says, and its examples with curl rely on that."""
    return await in_thread(_answer, kind, await http.json(), service, reply)


def _answer(
    kind: _BodyType, fields: Any, service: Service, reply: type["ChatReply"]
) -> Reply | Json:
    body = parsed(kind, fields)
    body.check(service)
    if request := body.request(service):
        return reply(service, request, body.stream)
    # A request with nothing in it asks to load the model.
    done = {"done": True, "done_reason": "load"}
    return Json(_head(body.model or service.names[0]) | reply.said("", "", []) | done)


class ChatReply(Reply):
    """Its stream has an object on each line."""

    stream_type = "application/x-ndjson"
    keep_alive = ""

    def __init__(self, service: Service, request: Request, streamed: bool) -> None:
        super().__init__(service.client, [request], streamed)
        self._model, self._pictures = service.name_for(request), request.pictures
        self._scored = partial(TokenSpelling(service.processor).scored, top=request.params.logprobs)
        self._turn = Turn(request.reply_format)

    @staticmethod
    def said(content: str, thinking: str, calls: list[Object]) -> Object:
        more = {"thinking": thinking, "tool_calls": calls}
        message = {"role": "assistant", "content": content}
        return {"message": message | {key: value for key, value in more.items() if value}}

    def frame(self, event: Event) -> tuple[str, str]:
        return "", "\n"

    def full_body(self) -> Object:
        turn, (output,) = self._turn, self.result.outputs
        calls = [self._call(part) for part in turn.calls if part.is_whole]
        said = self.said(turn.text("content"), turn.text("reasoning"), calls)
        return (
            _head(self._model)
            | said
            | self._scores(output.token_ids, output.logprobs)
            | self._ending()
        )

    def events(self, delta: Delta) -> Iterator[Event]:
        texts, calls = {"content": "", "reasoning": "", "call": ""}, []
        for what, part, text in self._turn.add(delta):
            texts[part.kind] += text
            if part.kind == "call" and what == "close" and part.is_whole:
                calls.append(self._call(part))
        scores = self._scores([delta.token], [delta.logprobs] if delta.logprobs else None)
        if texts["content"] or texts["reasoning"] or calls or scores:
            said = self.said(texts["content"], texts["reasoning"], calls)
            yield _head(self._model) | said | scores | {"done": False}

    def end_events(self) -> Iterator[Event]:
        yield _head(self._model) | self.said("", "", []) | self._ending()

    def _call(self, part: Part) -> Object:
        index = self._turn.calls.index(part)
        function = {"index": index, "name": part.tool.name, "arguments": part.arguments}
        return {"id": part.call_id, "function": function}

    def _scores(self, tokens: list[int], rows: list[Scores] | None) -> Object:
        return {"logprobs": list(map(self._scored, tokens, rows))} if rows else {}

    def _ending(self) -> Object:
        result, times = self.result, self.result.metrics
        seconds = {
            "total_duration": times.last_token_ts - times.scheduled_ts,
            "load_duration": 0,
            "prompt_eval_duration": times.first_token_ts - times.scheduled_ts,
            "eval_duration": times.last_token_ts - times.first_token_ts,
        }
        return {
            "done": True,
            "done_reason": result.outputs[0].finish_reason,
            "prompt_eval_count": len(result.prompt_token_ids),
            "prompt_eval_cached_count": result.num_cached_tokens,
            "eval_count": len(result.outputs[0].token_ids),
        } | {name: round(1e9 * own) for name, own in seconds.items()}


class GenerateReply(ChatReply):
    @staticmethod
    def said(content: str, thinking: str, calls: list[Object]) -> Object:
        return {"response": content, "thinking": thinking} if thinking else {"response": content}

    def _ending(self) -> Object:
        context = [*self.result.prompt_token_ids, *self.result.outputs[0].token_ids]
        for placed in reversed(self._pictures):  # Their tokens mean nothing without pixels.
            del context[placed.span.start : placed.span.stop]
        return super()._ending() | {"context": context}


@listing_router.get("/api/version")
async def version() -> dict[str, str]:
    return {"version": __version__}


@listing_router.get("/api/tags")
@listing_router.get("/api/ps")
def list_models(service: BaseServiceDep) -> Object:
    def entry(name: str) -> Object:
        digest = sha256(name.encode(errors="replace")).hexdigest()
        return {"name": name, "model": name, "digest": digest, "size": 0} | _about(service)

    return {"models": [entry(card.name) for card in service.cards()]}


@listing_router.post("/api/show")
async def show(http: HttpRequest, service: BaseServiceDep) -> Object:
    name = await in_thread(service.without_tag, parsed(OllamaBody, await http.json()).model)
    card = await in_thread(service.card, name or service.names[0])
    info = {"general.architecture": "reprise", "reprise.context_length": card.max_model_len}
    if not (card.task == "generate" and isinstance(service, Service)):
        able = ["embedding"] * (card.task == "embed")
        return _about(service) | {"template": "", "model_info": info, "capabilities": able}
    processor = service.processor
    thinks = ["thinking"] * bool(processor.renderer.reasoning_format)
    return _about(service) | {
        "template": processor.tokenizer.chat_template or "",
        "model_info": info,
        "capabilities": ["completion", "tools", *thinks] + ["vision"] * bool(processor.illustrator),
    }


def _about(service: BaseService) -> Object:
    unknown = "parent_model", "format", "family", "parameter_size", "quantization_level"
    return {"modified_at": _iso(service.started), "details": dict.fromkeys(unknown, "")}


def _head(model: str) -> Object:
    return {"model": model, "created_at": _iso(time.time())}


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
