"""The replicas that a gateway knows, kept current by polling."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from reprise.fleet.router import Member, Ticket
from reprise.fleet.wire import ReplicaInfo

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
_REPORT_SECONDS = 10  # A replica that hangs delays every report, until Ray kills it.


class ReplicaRegistry:
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self.handle = handle
        self.infos: dict[str, ReplicaInfo] = {}
        self.members: dict[str, Member] = {}
        self.unreported: list[Ticket] = []  # Of requests that ended after the last poll began.
        self.joined = asyncio.Event()

    async def keep_polling(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self.poll()
            except TimeoutError:
                log.warning("A replica has not reported for %d seconds.", _REPORT_SECONDS)
            except Exception:
                log.exception("The replicas cannot be polled.")

    async def poll(self) -> None:
        ended = len(self.unreported)
        cursors = {name: member.cursor for name, member in self.members.items()}
        reports = await self._broadcast(_REPORT_SECONDS, "report", cursors)
        for name in self.members.keys() - {info.name for info, _ in reports}:
            self.remove(name)
        for info, report in reports:
            if (name := info.name) not in self.members:
                log.info("Replica %s has joined: %s, %s.", name, info.location, info.arithmetic)
                self.infos[name], self.members[name] = info, Member()
                self.joined.set()
            report.apply(self.members[name])
        for ticket in self.unreported[:ended]:
            ticket.on_report()
        del self.unreported[:ended]

    def remove(self, name: str) -> None:
        """If it is alive after all, the next poll brings it back."""
        if self.members.pop(name, None):
            log.warning("Replica %s has left.", self.infos.pop(name).name)

    async def call_all(
        self, route: Callable[..., Awaitable[Any]], tenant: str, arguments: Mapping[str, Any]
    ) -> list[tuple[ReplicaInfo, Any]]:
        """Call one of a single server's routes on every replica, and return the answers by rank."""
        answers = await self._broadcast(None, "run", route, tenant, arguments)
        return sorted(answers, key=lambda answer: answer[0].rank)

    async def _broadcast(self, seconds: float | None, *call: Any) -> list[tuple[ReplicaInfo, Any]]:
        """A replica that fails is left out. Ray replaces it."""
        try:
            response = self.handle.broadcast(*call)
            answers = await response.results_async(timeout_s=seconds, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]
