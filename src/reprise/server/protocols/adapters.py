"""Loading and unloading adapters while the server runs."""

import logging

from fastapi import HTTPException
from starlette.responses import PlainTextResponse

from reprise.errors import InvalidValue
from reprise.models.adapters.reader import Adapter
from reprise.server.http.json_io import json_router
from reprise.server.http.threads import in_thread
from reprise.server.protocols.body import Body
from reprise.server.service import EngineServiceDep, Service

log = logging.getLogger(__name__)
router = json_router()


class UnloadBody(Body):
    lora_name: str

    def check(self, service: Service) -> None:
        _require_allowed(service)
        if self.lora_name not in service.adapters.listed():
            raise HTTPException(
                404, f"There is no adapter {self.lora_name!r:.200}. See /v1/models."
            )

    def carry_out(self, service: Service) -> PlainTextResponse:
        service.adapters.set(self.lora_name, None)
        return _success(self.lora_name, "removed")


class LoadBody(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = False

    def check(self, service: Service) -> None:
        _require_allowed(service)
        card = next((own for own in service.cards() if own.name == self.lora_name), None)
        if card and not (card.parent and self.load_inplace):
            remedy = "Set load_inplace to replace it" if card.parent else "Choose another name"
            raise InvalidValue(f"{card.name} is served already. {remedy}.", "lora_name")

    def carry_out(self, service: Service, adapter: Adapter) -> PlainTextResponse:
        service.adapters.set(self.lora_name, adapter)
        return _success(self.lora_name, "added")


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadBody, service: EngineServiceDep) -> PlainTextResponse:
    body.check(service)
    reader = service.processor.adapter_reader
    return body.carry_out(service, await in_thread(reader.read, body.lora_name, body.lora_path))


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, service: EngineServiceDep) -> PlainTextResponse:
    body.check(service)
    return body.carry_out(service)


def _require_allowed(service: Service) -> None:
    if not service.settings.allow_runtime_lora_updating:
        raise InvalidValue(
            "Changing adapters while the server runs is not supported unless it is started with "
            "--enable-lora and --allow-runtime-lora-updating. Or list them in --lora-modules."
        )


def _success(name: str, action: str) -> PlainTextResponse:
    """In vLLM's words."""
    log.info("The adapter %s was %s.", name, action)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' {action} successfully.")
