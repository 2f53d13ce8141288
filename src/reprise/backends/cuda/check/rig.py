"""A small cache, and steps of made-up sequences, for trying kernels on."""

import random
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from triton import cdiv

from reprise.backends.base import Batch
from reprise.backends.cuda.cache import Cache
from reprise.backends.cuda.check.reference import Reference
from reprise.backends.cuda.ops import Launcher
from reprise.backends.cuda.step import SEGMENT, Step
from reprise.cache.slots import SlotMap
from reprise.cache.states import StatePlan

LENGTH = 2 * SEGMENT + 40  # Of each sequence.
STREAMS = 64  # The most sequences in a step. Only the first two have blocks of their own.
_LOGITS = 8
_TOKENS = 50  # Every vocabulary has so many.


class Rig:
    def __init__(self, make_step: Callable[[int, int], Step]) -> None:
        """`make_step` takes the length of two sequences to hold, and the most in a step."""
        self.length = LENGTH
        self.tokens = random.Random(0).choices(range(_TOKENS), k=self.length)
        self.new_step = partial(make_step, self.length, STREAMS)
        self.step = self.new_step()
        self.device, self.tuning, self.ops = self.step.device, self.step.tuning, Launcher(self.step)
        self.rows = min(self.length, self.step.limit)  # Of the prefill.
        self.reference = Reference(self.step, self.tokens[: self.rows], self.ops.spread, _LOGITS)
        self._tables, self._states = _place(
            self.step.cache, cdiv(self.length, self.step.cache.block_size)
        )

    def batch(self, spans: Sequence[range], num_logits: int = 1) -> Batch:
        """Each is some positions of a sequence with the rig's tokens."""
        owners = [number % 2 for number in range(len(spans))]
        groups = range(len(self._tables[0]))
        return Batch(
            tokens=[self.tokens[position] for span in spans for position in span],
            starts=[span.start for span in spans],
            counts=list(map(len, spans)),
            num_logits=[min(num_logits, len(span)) for span in spans],
            table_sizes=[len(self._tables[0][0])] * len(spans),
            tables=[[slot for own in owners for slot in self._tables[own][g]] for g in groups],
            state_plans=[
                StatePlan(
                    self._states[own] if span.start else None, ((span.stop, self._states[own]),)
                )
                for own, span in zip(owners, spans, strict=True)
                if self._states
            ],
            adapters=[1] * len(spans),
        )

    def load(self, *spans: range) -> None:
        """By default, the prefill."""
        batch = self.batch(spans or [range(self.rows)], _LOGITS)
        self.step.load(batch)
        self.ops.max_rows = {
            self.step.all: len(batch.tokens),
            self.step.with_logits: sum(batch.num_logits),
        }

    def resize(self, rows: int) -> None:
        """For operations that need to know nothing but the number of rows."""
        self.step.all.count.fill_(rows)
        self.ops.max_rows[self.step.all] = rows


def _place(cache: Cache, blocks: int) -> "tuple[list[list[array[int]]], list[int]]":
    """The tables and the states of two sequences of so many blocks."""
    slots, last = (
        SlotMap(cache.layout, len(cache.memory) // cache.layout.whole),
        len(cache.shape.groups),
    )
    owners = range(2 if cache.layout.state else 0)
    slots.add_blocks(range(2 * blocks))
    for owner in owners:
        slots.add(last, owner)
    tables = [slots.tables(array("i", range(first, 2 * blocks, 2))) for first in range(2)]
    return tables, [slots.find(last, owner).number for owner in owners]
