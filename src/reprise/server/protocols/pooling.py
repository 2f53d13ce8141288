"""What the routes for embeddings and for scores have in common."""

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from fastapi import HTTPException, Request, Response

from reprise.cache.labels import Namespace
from reprise.errors import GenerationError, InvalidValue
from reprise.models.pooling.recipe import Task
from reprise.pooling.job import Input, Job, Result, Rules
from reprise.server.http.errors import HUNG_UP
from reprise.server.http.json_io import Json
from reprise.server.http.reply import until_disconnect
from reprise.server.pooling import PoolerClient
from reprise.server.protocols.body import Body
from reprise.server.service import BaseService

MAX_INPUTS = 2048  # As OpenAI allows.


class PoolingBody(Body):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    use_activation: bool | None = None
    cache_salt: str | None = None

    def rules(self) -> Rules:
        keeps_start = self.truncation_side == "right"
        return Rules(self.truncate_prompt_tokens, keeps_start, self.add_special_tokens)


class PoolingCall:
    """One request's use of the model that it names."""

    def __init__(self, body: PoolingBody, task: Task, service: BaseService, http: Request) -> None:
        self.model = service.pooler_name(body.model, task)
        self._pooler: PoolerClient = service.poolers[self.model]
        self.info = self._pooler.info
        self._body, self._service, self._http = body, service, http

    async def run(self, inputs: Sequence[Input], field: str) -> list[Result]:
        service, namespace = self._service, Namespace(self._service.realm, self._body.cache_salt)
        job = Job(inputs, self._body.rules(), service.tenant, namespace, field)
        running = asyncio.create_task(self._pooler.run(job))
        watching = asyncio.create_task(until_disconnect(self._http.receive))
        service.pooling_load[service.tenant] += 1
        try:
            await asyncio.wait([running, watching], return_when=asyncio.FIRST_COMPLETED)
            if not running.done():
                raise HTTPException(HUNG_UP, "The client has hung up.")
            results = running.result()
        except GenerationError as error:
            raise HTTPException(500, str(error)) from error
        finally:
            service.pooling_load[service.tenant] -= 1
            running.cancel()
            watching.cancel()
        tokens, cached = count_tokens(results)
        service.http_counts.pooled[self.model, "cache"] += cached
        service.http_counts.pooled[self.model, "compute"] += tokens - cached
        return results


def require_few(inputs: Sequence[object], field: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidValue(f"{field} has {len(inputs)} entries. Send 1 to {MAX_INPUTS}.", field)


def count_tokens(results: Sequence[Result]) -> tuple[int, int]:
    """All, and those that were not computed."""
    return sum(len(own.tokens) for own in results), sum(own.cached_tokens for own in results)


def usage(results: Sequence[Result]) -> dict[str, Any]:
    tokens, cached = count_tokens(results)
    counts = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def raw_numbers(numbers: list[float]) -> msgspec.Raw:
    """So that a reply of millions is not first made of Python's floats."""
    return msgspec.Raw(msgspec.json.encode(numbers))


def reply_with_numbers(content: dict[str, Any]) -> Response:
    """msgspec writes floats ten times as fast as json does."""
    return Response(msgspec.json.encode(content), media_type=Json.media_type)
