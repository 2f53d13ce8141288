"""Running recorded programs: the decoder's one, and an encoder's many."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from reprise.backends.base import Batch, Bytes, CacheShape, Draw, Export, Floats, Outcome
from reprise.backends.cpu import _native
from reprise.backends.cpu.memory import aligned_floats
from reprise.backends.cpu.recorder import Buffers, Recorder, Tensor
from reprise.backends.cpu.storage import Storage
from reprise.cache.slots import Slot
from reprise.cache.states import StatePlan


class CpuRunner:
    draws = False

    def __init__(
        self,
        arithmetic: str,
        program: _native.Program,
        storage: Storage,
        output: Floats,
        features: Floats | None,
    ) -> None:
        self.arithmetic = arithmetic
        self.program = program
        self.layout = storage.layout
        self.step_tokens = len(output)
        self._storage = storage
        self._output = output
        self._features = features

    def copy(self, source: Slot | None, target: Slot) -> None:
        self._storage.copy(source, target)

    def export(self, slots: Sequence[Slot], into: Bytes | None = None) -> Export:
        return self._storage.export(slots)

    def restore(self, slots: Sequence[Slot], data: memoryview) -> None:
        self._storage.restore(slots, data)

    def launch(self, batch: Batch) -> Callable[[], Outcome]:
        return partial(Outcome, self.run(batch))

    def draw(self, draws: Sequence[Draw]) -> None:
        """The engine draws from the logits itself."""

    def run(self, batch: Batch) -> Floats:
        if batch.details and batch.details.features:
            assert self._features is not None
            self._features[np.flatnonzero(batch.details.is_fed)] = np.vstack(batch.details.features)
        _run(self.program, batch)
        return self._output[: sum(batch.num_logits)]

    def release_memory(self) -> None:
        self._storage.clear()


class CpuWorkspace:
    """Recording a stage takes microseconds, so it is recorded each time."""

    rows = 512

    def __init__(self, device: _native.Device, storage: Storage, shape: CacheShape) -> None:
        self._device, self._storage, self._shape = device, storage, shape
        self._buffers = Buffers(self.rows)

    def put(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def get(self, array: Floats) -> Floats:
        return array

    def run(self, stage: Callable[..., Tensor], batch: Batch, *inputs: Floats) -> Floats:
        program, tensors = _native.Program(self._device), [Tensor(own.shape[1]) for own in inputs]
        for tensor, own in zip(tensors, inputs, strict=True):
            tensor.buffer = own
        output = stage(recorder := Recorder(program, self._storage, self._shape), *tensors)
        result = aligned_floats(len(batch.tokens), output.width)
        recorder.finish(self._buffers, {output: result})
        _run(program, batch)
        return result


def _run(program: _native.Program, batch: Batch) -> None:
    lists = batch.tokens, batch.starts, batch.counts, batch.num_logits, batch.table_sizes
    plans = [number for plan in batch.state_plans for number in _flatten(plan)]
    arrays: list[Any] = [np.asarray(ids, np.int32) for ids in (*lists, batch.tables, plans)]
    arrays.append(batch.details.table() if batch.details else None)
    arrays.append(np.asarray(batch.adapters, np.int32) if batch.adapters else None)
    program.run(*arrays)


def _flatten(plan: StatePlan) -> Iterator[int]:
    """As csrc/program.h reads it."""
    yield -1 if plan.source is None else plan.source
    yield len(plan.saves)
    for save in plan.saves:
        yield from save
