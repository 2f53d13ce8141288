"""The objects that routes get as their `service`."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from fastapi import Depends, HTTPException, Request

from reprise.engine.engine import Engine
from reprise.engine.input_processor import InputProcessor
from reprise.engine.request import RawRequest
from reprise.engine.request import Request as EngineRequest
from reprise.errors import InvalidValue
from reprise.insight.live.tracker import MissTracker
from reprise.models.adapters.reader import Adapter
from reprise.models.pooling.recipe import Task
from reprise.server.adapters import Catalog, LocalCatalog
from reprise.server.async_engine import AsyncEngine
from reprise.server.monitoring.advisor import Advisor
from reprise.server.monitoring.metrics import Metrics
from reprise.server.monitoring.outcomes import HttpCounts
from reprise.server.pooling import PoolerClient
from reprise.server.response_store import ResponseStore
from reprise.server.settings import ServerSettings
from reprise.server.stream import EngineClient

_T = TypeVar("_T")
_DOINGS = {"generate": "generates text", "embed": "makes embeddings", "score": "scores pairs"}


class ModelCard(NamedTuple):
    """A name that requests may give as their model."""

    name: str
    root: str  # Where it was loaded from.
    task: Literal["generate"] | Task
    max_model_len: int
    parent: str | None = None  # Of an adapter.

    def misuse(self, remedy: str) -> InvalidValue:
        return InvalidValue(f"The model {self.name} only {_DOINGS[self.task]}. {remedy}", "model")


@dataclass(frozen=True, kw_only=True)
class BaseService:
    """The server, as one request's tenant sees it. This much is enough for a pooling model."""

    model: str
    settings: ServerSettings
    poolers: Mapping[str, PoolerClient] = field(default_factory=dict)
    pooling_load: Counter[str] = field(default_factory=Counter)  # Requests, by tenant.
    http_counts: HttpCounts = field(default_factory=HttpCounts)
    started: float = field(default_factory=time.time)
    tenant: str = ""
    raw_request: RawRequest | None = None

    @property
    def owner(self) -> str | None:
        """The tenant that owns this request's cache, or None if all tenants share one."""
        return None if self.settings.share_cache_across_keys else self.tenant

    @property
    def realm(self) -> str:
        return self.owner or ""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the main model."""
        return self.settings.served_model_name or (self.model,)

    @property
    def failure(self) -> str | None:
        """Why some model can answer no request, if that is so."""
        return next(filter(None, (pooler.failure for pooler in self.poolers.values())), None)

    def load(self, tenant: str) -> int:
        """Its prompts that run or wait."""
        return self.pooling_load[tenant]

    def as_if(self, url: str, body: dict[str, Any]) -> Self:
        """For a request that is logged and explained in another form than it came in."""
        return replace(self, raw_request=RawRequest(url, body))

    def cards(self) -> list[ModelCard]:
        """Not for the event loop, since it may have to ask another process."""
        return self._pooler_cards()

    def card(self, name: str) -> ModelCard:
        return self._find(name, self.cards())

    def without_tag(self, name: str | None) -> str | None:
        """Ollama's clients may add :latest to a name. Not for the event loop, like `cards`."""
        if not name or not name.endswith(":latest"):
            return name
        is_known = name in self.names or any(card.name == name for card in self.cards())
        return name if is_known else name.removesuffix(":latest")

    def pooler_name(self, name: str | None, task: Task) -> str:
        """That of the model which a request means. An embedding model can score too."""
        cards = self._pooler_cards()
        able = [card.name for own in (task, "embed") for card in cards if card.task == own]
        if not able:
            wanted = {"embed": "Embedding", "score": "Scoring"}[task]
            raise InvalidValue(
                f"{wanted} is not supported by this server's models. Start it with one that "
                f"{_DOINGS[task]} in --pooling-models.",
                "model",
            )
        if name and name not in able:
            others = *self.names, *dict(self.settings.adapter_paths)
            cards += [ModelCard(own, self.model, "generate", 0) for own in others]
            raise self._find(name, cards, able[0]).misuse(f"Set model to {able[0]}.")
        return name or able[0]

    def _pooler_cards(self) -> list[ModelCard]:
        return [
            ModelCard(name, pooler.path, pooler.info.task, pooler.info.max_model_len)
            for name, pooler in self.poolers.items()
        ]

    def _find(self, name: str, cards: list[ModelCard], usual: str | None = None) -> ModelCard:
        if card := next((card for card in cards if card.name == name), None):
            return card
        remedy = usual or f"{self.names[0]}, or add the name to --served-model-name"
        raise HTTPException(
            404,
            f"The model `{name[:200]}` does not exist. Set model to {remedy}.",
        )


@dataclass(frozen=True, kw_only=True)
class Service(BaseService):
    """A server whose main model generates text."""

    processor: InputProcessor
    client: EngineClient
    responses: ResponseStore
    adapters: Catalog = field(default_factory=LocalCatalog)

    @property
    def failure(self) -> str | None:
        return self.client.failure or super().failure

    def load(self, tenant: str) -> int:
        return self.client.load[tenant] + super().load(tenant)

    def cards(self) -> list[ModelCard]:
        length, adapters = self.processor.max_model_len, self.adapters.listed().values()
        return [
            *(ModelCard(name, self.model, "generate", length) for name in self.names),
            *(ModelCard(own.name, own.path, "generate", length, self.names[0]) for own in adapters),
            *(card for card in super().cards() if card.name not in self.names),
        ]

    def adapter(self, name: str | None) -> Adapter | None:
        """The one that a request for text names, or None for the main model itself."""
        if not name or name in self.names:
            return None
        if adapter := self.adapters.listed().get(name):
            return adapter
        raise self.card(name).misuse(f"Set model to {self.names[0]}.")

    def name_for(self, request: EngineRequest) -> str:
        """What its reply calls the model."""
        return request.options.adapter.name if request.options.adapter else self.names[0]


@dataclass(frozen=True, kw_only=True)
class EngineService(Service):
    """A server with an engine in its own process. A fleet's gateway has none."""

    client: AsyncEngine
    engine: Engine  # Routes may read its settings. For anything else, use `call`.
    metrics: Metrics
    miss_tracker: MissTracker
    advisor: Advisor
    rank: int

    async def call(self, function: Callable[[Engine], _T]) -> _T:
        return await self.client.call(self.tenant, function)


async def service_of(request: Request) -> BaseService:
    service: BaseService = request.app.state.service
    raw_request = RawRequest(request.scope["path"], getattr(request.state, "body", {}))
    return replace(service, tenant=request.state.tenant, raw_request=raw_request)


BaseServiceDep = Annotated[BaseService, Depends(service_of)]
ServiceDep = Annotated[Service, Depends(service_of)]
EngineServiceDep = Annotated[EngineService, Depends(service_of)]
