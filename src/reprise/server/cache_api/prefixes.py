"""/v1/cache: warming, pinning, listing and dropping prefixes."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from fastapi import HTTPException
from pydantic import StrictInt, ValidationError

from reprise.cache.labels import Namespace
from reprise.cache.pins import Pin
from reprise.engine.engine import Engine
from reprise.engine.input_processor import Prompt
from reprise.engine.request import Request, RequestOptions
from reprise.errors import GenerationError, InvalidValue
from reprise.files import read_prefixes
from reprise.sampling_params import SamplingParams
from reprise.server.async_engine import succeeded
from reprise.server.cache_api.inventory import Inventory, prefix_id
from reprise.server.http.json_io import json_router
from reprise.server.http.threads import in_thread
from reprise.server.protocols.blocks import Message
from reprise.server.protocols.body import Body, Many, ModelBody, Object
from reprise.server.protocols.chat import ChatFields
from reprise.server.protocols.toolbox import Toolbox
from reprise.server.service import EngineService, EngineServiceDep
from reprise.server.stream import Stream
from reprise.validation import parse_duration

log = logging.getLogger(__name__)
router = json_router()
DEFAULT_TTL = "1h"
_OPENAI_FIELDS = {"tool_calls", "name", "reasoning", "reasoning_content"}


class PrefixBody(ChatFields, ModelBody):
    """The start of a chat in OpenAI's or Anthropic's format, or of a plain prompt."""

    prompt: str | Many[StrictInt] | None = None
    messages: Many[Object] = []  # noqa: RUF012
    system: str | Many[Object] | None = None
    instructions: str | None = None
    cache_salt: str | None = None
    ttl: str | float | None = None

    def request(self, service: EngineService) -> Request:
        self.check(service)
        if not service.engine.config.enable_prefix_caching:
            raise InvalidValue("Prefix caching is off, so there is nothing to warm. Turn it on.")
        prompt: Prompt | None = self.prompt
        system = self.system or self.instructions
        if (prompt is None) != bool(self.messages or system or self.tools):
            raise InvalidValue(
                "Send either prompt, or some of messages, system and tools.", "prompt"
            )
        namespace, adapter = Namespace(service.realm, self.cache_salt), service.adapter(self.model)
        options = RequestOptions(tenant=service.tenant, namespace=namespace, adapter=adapter)
        if prompt is None:
            opening = [{"role": "system", "content": system}] if system else []
            start = self.model_copy(update={"messages": opening + _as_chat(self.messages)})
            prompt = service.processor.prefix(start.conversation(), options)
        params = SamplingParams(max_tokens=1, detokenize=False)
        request = service.processor.request(prompt, params, options)
        tokens, size = request.chain.tokens, request.chain.block_size
        if self.ttl is not None and not service.engine.runner.layout.resumes_anywhere:
            # A hit beyond the pin's last block would leave no window or state to pin there.
            request = service.processor.request(
                request.tokenized.before(len(tokens) // size * size + 1), params, options
            )
        return request.resumable_at([len(request.chain.tokens)])

    def with_ttl(self) -> Self:
        return self.model_copy(update={"ttl": DEFAULT_TTL}) if self.ttl is None else self

    def pin(self, engine: Engine, request: Request) -> Pin | None:
        """Place the pin that `ttl` asks for. Call it before computing, so a refusal is quick."""
        if self.ttl is None:
            return None
        size, options, pins = engine.config.block_size, request.options, engine.retention.pins
        chain = request.chain.copy(len(request.chain.tokens) // size * size)
        if not chain.tokens:
            raise InvalidValue(f"Only a prefix of {size} tokens or more can be pinned.", "ttl")
        expires = time.time() + parse_duration("ttl", self.ttl)
        wanted = Pin(options.tenant, options.namespace.realm, chain, expires, explicit=True)
        if pin := engine.retention.pin(wanted):
            return pin
        raise InvalidValue(
            f"These {len(chain.tokens)} tokens do not fit the quota of {pins.quota * size}, of "
            f"which {pins.held(options.tenant) * size} are pinned. Unpin some, or raise "
            "--pin-quota.",
            "ttl",
        )


def _as_chat(messages: list[Object]) -> list[Object]:
    """Anthropic's messages differ from chat's only where their content is blocks."""
    converted = []
    for message in messages:
        chats = [message]
        if isinstance(message.get("content"), list) and not _is_openais(message):
            with suppress(ValidationError):
                chats = Message.model_validate(message).as_chat(Toolbox())
        converted += chats
    return converted


def _is_openais(message: Object) -> bool:
    kinds = [part.get("type") for part in message["content"] if isinstance(part, dict)]
    has_own_part = any(kind in ("input_text", "output_text", "input_image") for kind in kinds)
    return has_own_part or bool(message.keys() & _OPENAI_FIELDS)


def warm_at_start(service: EngineService, path: Path, tenants: Iterable[str]) -> None:
    """Warm a file's prefixes for each tenant, before the engine's thread starts."""
    for tenant, fields in product(tenants, read_prefixes(path)):
        try:
            body = PrefixBody.model_validate(fields)
            request = body.request(replace(service, tenant=tenant))
            body.pin(service.engine, request)
            list(service.engine.run([request]))
        except (InvalidValue, ValidationError) as error:
            raise InvalidValue(f"Cannot warm {path}: {error}") from error
        log.info("Warmed %d tokens of %s.", len(request.chain.tokens), path)


class ChosenBody(Body):
    id: str


@router.post("/v1/cache/warm")
async def warm(body: PrefixBody, service: EngineServiceDep) -> dict[str, Any]:
    request = await in_thread(body.request, service)
    pin = await service.call(lambda engine: body.pin(engine, request))
    try:
        with service.client.open(stream := Stream([request])):
            while stream.is_open:
                await stream.take()
    except GenerationError as error:
        raise HTTPException(500, str(error)) from error
    chain = request.chain
    blocks = len(chain.tokens) // chain.block_size
    return {
        "id": prefix_id(chain.key(blocks)) if blocks else None,
        "tokens": len(chain.tokens),
        "cached_tokens": stream.outputs[request.id].num_cached_tokens,
        "pinned_until": pin and pin.expires,
    }


@router.post("/v1/cache/pin")
async def pin(body: PrefixBody, service: EngineServiceDep) -> dict[str, Any]:
    return await warm(body.with_ttl(), service)


@router.post("/v1/cache/unpin")
async def unpin(body: ChosenBody, service: EngineServiceDep) -> dict[str, bool]:
    def run(engine: Engine) -> list[Pin]:
        pins = [p for p in engine.retention.pins.of(service.tenant) if prefix_id(p.key) == body.id]
        engine.retention.unpin(pins)
        return pins

    if not await service.call(run):
        raise HTTPException(404, "No pin has that id. GET /v1/cache lists them.")
    return {"success": True}


@router.get("/v1/cache")
async def list_prefixes(service: EngineServiceDep) -> dict[str, Any]:
    inventory = await service.call(lambda e: Inventory(e, service.tenant, service.owner))
    return await in_thread(inventory.listing)


@router.post("/v1/cache/drop")
async def drop(body: ChosenBody, service: EngineServiceDep) -> dict[str, bool]:
    inventory = await service.call(lambda e: Inventory(e, service.tenant, service.owner))
    blocks = await in_thread(inventory.branch, body.id)
    if not blocks:
        raise HTTPException(404, "No prefix has that id. GET /v1/cache lists them.")
    outcomes = await service.call(lambda engine: engine.retention.drop(service.realm, blocks))
    return {"success": await succeeded(outcomes)}
