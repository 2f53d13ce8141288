"""/v1/embeddings, and Ollama's /api/embed and /api/embeddings."""

import base64
import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import StrictInt

from reprise.backends.base import Floats
from reprise.pooling.job import Input, Result, Rules
from reprise.server.http.errors import parsed
from reprise.server.http.json_io import json_router
from reprise.server.http.threads import in_thread
from reprise.server.protocols.body import Many
from reprise.server.protocols.pooling import (
    PoolingBody,
    PoolingCall,
    count_tokens,
    raw_numbers,
    reply_with_numbers,
    require_few,
    usage,
)
from reprise.server.service import BaseService, BaseServiceDep

router = json_router()


class _VectorsBody(PoolingBody):
    input: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    dimensions: int | None = None

    async def embed(self, call: PoolingCall) -> list[Result]:
        given: Any = self.input
        is_single = isinstance(given, str) or (given and isinstance(given[0], int))
        inputs: list[Input] = [given] if is_single else given
        require_few(inputs, "input")
        call.info.check_dimensions(self.dimensions)
        return await call.run(inputs, "input")


class EmbeddingBody(_VectorsBody):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    request_id: str | None = None

    def written(self, vector: Floats) -> object:
        if self.encoding_format == "float":
            return raw_numbers(vector.tolist())
        kind = (">" if self.endianness == "big" else "<") + "fe"[self.embed_dtype == "float16"]
        return base64.b64encode(vector.astype(kind).tobytes()).decode()


@router.post("/v1/embeddings")
async def create_embeddings(
    body: EmbeddingBody, service: BaseServiceDep, http: Request
) -> Response:
    call = PoolingCall(body, "embed", service, http)

    def reply(results: Sequence[Result]) -> Response:
        vectors = (call.info.vector(own, body.dimensions, body.use_activation) for own in results)
        data = [
            {"index": index, "object": "embedding", "embedding": body.written(vector)}
            for index, vector in enumerate(vectors)
        ]
        name = (body.request_id or uuid.uuid4().hex).encode(errors="replace").decode()
        head = {"id": f"embd-{name}", "object": "list", "created": int(time.time())}
        return reply_with_numbers(
            head | {"model": call.model, "data": data, "usage": usage(results)}
        )

    return await in_thread(reply, await body.embed(call))


class OllamaEmbed(_VectorsBody):
    input: str | Many[str] = ""
    truncate: bool = True

    def rules(self) -> Rules:
        return Rules(-1 if self.truncate else None)

    def call(self, service: BaseService, http: Request) -> PoolingCall:
        if self.model and self.model not in service.poolers:
            self.model = self.model.removesuffix(":latest")
        return PoolingCall(self, "embed", service, http)


@router.post("/api/embed")
async def embed(service: BaseServiceDep, http: Request) -> Response:
    """Its vectors are always normalized. A request with no input asks to load the model."""
    body, start = await in_thread(parsed, OllamaEmbed, await http.json()), time.monotonic_ns()
    call = body.call(service, http)

    def reply(results: Sequence[Result]) -> Response:
        vectors = (call.info.vector(own, body.dimensions, normalize=True) for own in results)
        own = {"model": call.model, "embeddings": [raw_numbers(own.tolist()) for own in vectors]}
        counts = {"total_duration": time.monotonic_ns() - start, "load_duration": 0}
        return reply_with_numbers(own | counts | {"prompt_eval_count": count_tokens(results)[0]})

    return await in_thread(reply, await body.embed(call) if body.input else [])


class OllamaEmbedOne(OllamaEmbed):
    prompt: str = ""


@router.post("/api/embeddings")
async def embed_one(service: BaseServiceDep, http: Request) -> Response:
    """Ollama's older route, whose vector is never normalized."""
    body = await in_thread(parsed, OllamaEmbedOne, await http.json())
    call = body.call(service, http)
    results = await call.run([body.prompt], "prompt") if body.prompt else []
    return reply_with_numbers({"embedding": results[0].row.tolist() if results else []})
