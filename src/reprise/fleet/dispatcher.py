"""Sending each request to a replica, and on to another if that one dies."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from reprise.engine.delta import Delta
from reprise.engine.request import Request
from reprise.errors import GenerationError
from reprise.fleet.calls import UNREACHABLE, send
from reprise.fleet.registry import POLL_SECONDS, Contact, ReplicaRegistry
from reprise.fleet.router import Router, Ticket, block_hashes
from reprise.fleet.wire import RemoteRequest, received
from reprise.server.http.reply import KEEP_ALIVE_SECONDS
from reprise.server.stream import Stream, is_set_within

log = logging.getLogger(__name__)
REPLICA_HEADER = "x-reprise-replica"
MAX_ATTEMPTS = 4  # So that a request that crashes replicas cannot go on doing so for ever.
WAIT_SECONDS = 600  # For a replica to start.
SILENT_SECONDS = 3 * KEEP_ALIVE_SECONDS  # A replica that is silent for this long has hung.


class FleetDispatcher:
    """A gateway's `EngineClient`."""

    def __init__(self, registry: ReplicaRegistry, router: Router) -> None:
        self.registry = registry
        self.load: Counter[str] = Counter()
        self.failovers = 0
        self._router = router
        self._generate = registry.handle.options(method_name="generate", stream=True)
        self._tasks: dict[Request, asyncio.Task[None]] = {}
        self._tickets: dict[Request, tuple[Ticket, Contact]] = {}

    @property
    def failure(self) -> str | None:
        return None if self.registry.members else "No replica is running."

    @contextmanager
    def open(self, stream: Stream) -> Iterator[None]:
        for request in stream.requests:
            self.load[request.options.tenant] += 1
            self._tasks[request] = asyncio.create_task(self._run_with_failover(request, stream))
            self._route(request, None)  # Now, so that a stream's headers can name its replica.
        self._set_header(stream)
        try:
            yield
        finally:
            for task in filter(None, map(self._end, stream.requests)):
                task.cancel()

    async def _run_with_failover(self, request: Request, stream: Stream) -> None:
        try:
            arithmetic, result, attempts = None, stream.outputs[request.id], 0
            while attempts < MAX_ATTEMPTS:
                if request not in self._tickets:
                    await self._await_route(request, arithmetic)
                    self._set_header(stream)
                ticket, member = self._tickets[request]
                try:
                    # If it returns early, the replica was gone before it got the request. That is
                    # no attempt, or a dead node with many replicas could use them all up.
                    await self._relay(request, ticket, stream)
                except UNREACHABLE as error:
                    attempts += 1
                    log.warning(
                        "Replica %s has dropped a request: %s.", ticket.name, type(error).__name__
                    )
                if result.finished:
                    return
                if any(output.token_ids for output in result.outputs):
                    # Another arithmetic might not generate the same tokens again.
                    arithmetic = arithmetic or member.info.arithmetic
                self._release_ticket(request)
                self.registry.remove(member)
                self.failovers += 1
            raise GenerationError(f"{MAX_ATTEMPTS} replicas in a row have failed on this request.")
        except Exception as error:
            if not isinstance(error, GenerationError):
                log.exception("A request has failed in the gateway.")
                error = GenerationError(f"The gateway has failed ({type(error).__name__}).")
            self._end(request)
            stream.put(Delta(request.id, error=error))

    async def _relay(self, request: Request, ticket: Ticket, stream: Stream) -> None:
        remote, key = RemoteRequest.of(request, stream.outputs[request.id]), uuid.uuid4().hex
        messages = send(self._generate, remote, key, to=ticket.name)
        clock_offset: float | None = None
        holding: asyncio.Task[None] | None = None
        try:
            async with asyncio.timeout(SILENT_SECONDS) as silence:
                async for message in messages:
                    silence.reschedule(asyncio.get_running_loop().time() + SILENT_SECONDS)
                    if isinstance(message, GenerationError):
                        raise message
                    for delta in message:
                        ticket.on_first_token()
                        clock_offset = clock_offset or time.monotonic() - delta.time
                        if stream.put(received(delta, request.id, clock_offset)):
                            self._end(request)
                    if not stream.caught_up.is_set() and (not holding or holding.done()):
                        holding = asyncio.create_task(self._hold(ticket.name, key, stream))
        except (asyncio.CancelledError, TimeoutError):
            messages.cancel()
            raise
        finally:
            if holding:
                holding.cancel()

    async def _hold(self, replica: str, key: str, stream: Stream) -> None:
        """Keep a replica from running ahead, until the stream's reader has caught up."""

        async def hold(seconds: float) -> None:
            # By its name, since it may have left and come back as a new contact.
            if member := self.registry.members.get(replica):
                await self.registry.call(member, "hold", key, seconds)

        while not stream.caught_up.is_set():
            await hold(3 * KEEP_ALIVE_SECONDS)
            await is_set_within(stream.caught_up, KEEP_ALIVE_SECONDS)
        await hold(0)

    async def _await_route(self, request: Request, arithmetic: str | None) -> None:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while not self._route(request, arithmetic):
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise GenerationError(f"No replica came within {WAIT_SECONDS} seconds.") from None

    def _route(self, request: Request, arithmetic: str | None) -> bool:
        """Returns False if no replica runs, or none with the required arithmetic."""
        members = self.registry.members
        if arithmetic:
            members = {n: m for n, m in members.items() if m.info.arithmetic == arithmetic}
        if members:
            chain, adapter = request.chain, request.options.namespace.adapter
            ticket = self._router.route(
                block_hashes(chain), len(chain.tokens), members, request.resume_points, adapter
            )
            self._tickets[request] = ticket, members[ticket.name]
        return bool(members)

    def _set_header(self, stream: Stream) -> None:
        tickets = filter(None, map(self._tickets.get, stream.requests))
        if names := sorted({ticket.name for ticket, _ in tickets}):
            stream.headers[REPLICA_HEADER] = ", ".join(names)

    def _release_ticket(self, request: Request) -> None:
        if request in self._tickets:
            ticket, member = self._tickets.pop(request)
            ticket.on_finish()
            member.unreported.append(ticket)

    def _end(self, request: Request) -> "asyncio.Task[None] | None":
        self._release_ticket(request)
        self.load[request.options.tenant] -= request in self._tasks
        return self._tasks.pop(request, None)
