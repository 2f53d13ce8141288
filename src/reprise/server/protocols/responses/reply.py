"""A response, whole or as events."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.server.http.reply import Event, Reply
from reprise.server.http.threads import in_thread
from reprise.server.protocols.body import Object
from reprise.server.protocols.responses.body import ResponsesBody
from reprise.server.protocols.scores import TokenSpelling
from reprise.server.protocols.turn import Change, Part, Turn, sealed
from reprise.server.service import Service

_ECHOED = """instructions max_output_tokens metadata parallel_tool_calls previous_response_id tools
    top_logprobs truncation"""
_ID_PREFIXES = {"content": "msg", "reasoning": "rs"}
_ID_PREFIXES |= {"function": "fc", "custom": "ctc", "tool_search": "tsc"}


class ResponseReply(Reply):
    def __init__(
        self, service: Service, body: ResponsesBody, request: Request, items: list[Object]
    ) -> None:
        """`items` is the whole input, to be stored with the response."""
        super().__init__(service.client, [request], body.stream)
        self._turn = Turn(request.reply_format, shows_reasoning=body.include_reasoning)
        self._prewarms = body.prewarms  # One token is still generated, but not sent.
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        self._scored = partial(TokenSpelling(service.processor).scored, top=request.params.logprobs)
        self._unplaced: list[Object] = []  # The scores of tokens whose text the parser still holds.
        self._scores: defaultdict[int, list[Object]] = defaultdict(list)  # By part.
        self._save = partial(service.responses.save, service.tenant, items=items)
        self._numbers = count()
        self._id = uuid.uuid4().hex
        choice = body.model_dump(include={"tool_choice"}, exclude_unset=True)
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name_for(request),
            "store": body.store and service.responses.is_on,
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "tool_choice": choice.get("tool_choice", "auto"),
            **{name: getattr(body, name) for name in _ECHOED.split()},
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def before_end(self) -> None:
        if self._head["store"]:
            self._head["store"] = await in_thread(lambda: self._save(self.full_body()))

    def full_body(self) -> dict[str, Any]:
        result = self.result
        prompt, answer = len(result.prompt_token_ids), len(result.outputs[0].token_ids)
        cut_off, parts = result.outputs[0].finish_reason == "length", self._turn.parts
        if self._prewarms:
            answer, cut_off = 0, False
        status = "incomplete" if cut_off else "completed"
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "output": [self._item(p, status if p is parts[-1] else "completed") for p in parts],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": result.num_cached_tokens,
                    "cache_write_tokens": result.num_cache_creation_tokens,
                },
                "output_tokens": answer,
                "output_tokens_details": {"reasoning_tokens": self._turn.reasoning_tokens},
                "total_tokens": prompt + answer,
            },
        }

    def start_events(self) -> Iterator[Event]:
        yield self._event("created", response=self._head)
        yield self._event("in_progress", response=self._head)

    def events(self, delta: Delta) -> Iterator[Event]:
        if delta.logprobs:
            self._unplaced.append(self._scored(delta.token, delta.logprobs))
        for change in () if self._prewarms else self._turn.add(delta):
            yield from self._part_events(change, cut_off=delta.finish_reason == "length")

    def end_events(self) -> Iterator[Event]:
        response = self.full_body()
        yield self._event(response["status"], response=response)

    def error_event(self, error: dict[str, Any]) -> Event:
        code = "server_error" if error["error"]["code"] >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error["error"]["message"]}}
        return self._event("failed", response=self._head | failed)

    def _part_events(self, change: Change, cut_off: bool) -> Iterator[Event]:
        what, part, _ = change
        position = {"output_index": part.index}
        if what == "open":
            yield self._event("output_item.added", item=self._item(part, "in_progress"), **position)
        scores: list[Object] = []
        if what == "grow":
            scores, self._unplaced = self._unplaced, []
            self._scores[part.index] += scores
        events = _call_events(change) if part.kind == "call" else self._text_events(change, scores)
        for name, fields in events:
            yield self._event(name, item_id=self._item_id(part), **position, **fields)
        if what == "close":
            item = self._item(part, "incomplete" if cut_off else "completed")
            yield self._event("output_item.done", item=item, **position)

    def _text_events(self, change: Change, scores: list[Object]) -> Iterator[tuple[str, Object]]:
        what, part, text = change
        place = {"content_index": 0}
        name = "output_text" if part.kind == "content" else "reasoning_text"
        if what == "open":
            yield "content_part.added", place | {"part": self._content(part)}
        elif what == "grow":
            scored = {"logprobs": scores} if part.kind == "content" else {}
            yield f"{name}.delta", {"delta": text, **place, **scored}
        else:
            content = self._content(part)
            whole = {key: content[key] for key in ("text", "logprobs") if key in content}
            yield f"{name}.done", place | whole
            yield "content_part.done", place | {"part": content}

    def _item(self, part: Part, status: str) -> Object:
        item: Object = {"id": self._item_id(part), "status": status}
        if part.kind == "call":
            return item | _call(part)
        item["content"] = [] if status == "in_progress" else [self._content(part)]
        if part.kind == "content":
            return item | {"type": "message", "role": "assistant"}
        if self._seals_reasoning and part.text:
            item["encrypted_content"] = sealed(part.text)
        return item | {"type": "reasoning", "summary": []}

    def _content(self, part: Part) -> Object:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        scores = list(self._scores[part.index])
        return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": scores}

    def _item_id(self, part: Part) -> str:
        prefix = _ID_PREFIXES[part.tool.kind if part.kind == "call" else part.kind]
        return f"{prefix}_{self._id}{part.index}"

    def _event(self, name: str, /, **fields: Any) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _call(part: Part) -> Object:
    kind, name, namespace = part.tool
    call: Object = {"call_id": part.call_id}
    if kind == "tool_search":
        return call | {
            "type": "tool_search_call",
            "execution": "client",
            "arguments": part.arguments,
        }
    call |= {"name": name, "namespace": namespace} if namespace else {"name": name}
    if kind == "custom":
        return call | {"type": "custom_tool_call", "input": part.free_text}
    return call | {"type": "function_call", "arguments": part.text}


def _call_events(change: Change) -> Iterator[tuple[str, Object]]:
    what, part, text = change
    if part.tool.kind == "function" and what == "grow":
        yield "function_call_arguments.delta", {"delta": text}
    elif part.tool.kind == "function" and what == "close":
        yield "function_call_arguments.done", {"arguments": part.text}
    elif part.tool.kind == "custom" and what == "close":  # Its JSON is whole only now.
        yield "custom_tool_call_input.delta", {"delta": part.free_text}
        yield "custom_tool_call_input.done", {"input": part.free_text}
