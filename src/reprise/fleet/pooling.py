"""A gateway's way to the pooling models that every replica has beside its main one."""

from hashlib import sha256

from fastapi import HTTPException

from reprise.fleet.registry import ReplicaRegistry
from reprise.pooling.job import Job, PoolerInfo, Result
from reprise.server.service import EngineService


class RemotePooler:
    """A `PoolerClient`. A job that starts as an earlier one did goes where that one went."""

    failure = None  # That of a replica shows as its leaving.

    def __init__(self, registry: ReplicaRegistry, name: str, path: str, info: PoolerInfo) -> None:
        self.info, self.path = info, path
        self._registry, self._name = registry, name

    async def run(self, job: Job) -> list[Result]:
        start = ascii(job.inputs[0])[:1000]
        members = list(self._registry.members.values())
        members.sort(key=lambda member: sha256(f"{start} {member.info.rank}".encode()).digest())
        for member in members:
            arguments = {"name": self._name, "job": job}
            if answer := await self._registry.call(member, "run", _pool, job.tenant, arguments):
                if isinstance(answer[1], Exception):
                    raise answer[1]
                return list(answer[1])
        raise HTTPException(503, "No replica is running.", {"Retry-After": "1"})

    async def forget(self, owner: str | None, force: bool) -> bool:
        """Each replica's own reset covers its pooling models."""
        return True


async def _pool(name: str, job: Job, service: EngineService) -> list[Result]:
    return await service.poolers[name].run(job)
