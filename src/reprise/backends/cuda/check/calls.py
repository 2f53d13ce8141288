"""Each kind of call that a model makes, to be made again on random rows.

A real model's activations and gains can be so large that rounding alone changes attention's result
by a tenth. So the calls get tame ones, with which any large error is a fault.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from reprise.backends.base import ExpertWeights, HeadNorms, KvLayer, Norm, Ops, Scoring
from reprise.backends.cuda.adapters import CudaAdapters
from reprise.backends.cuda.check.rig import Rig
from reprise.backends.cuda.packing import Matrix
from reprise.backends.cuda.products import name_of
from reprise.backends.cuda.step import Tensor
from reprise.backends.cuda.tiles import BATCH_SIZES, AttentionTiles, attention_tiles


class _Rows(NamedTuple):
    """In place of a tensor."""

    width: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    experts: int  # How many there are to choose from.

    def __str__(self) -> str:
        sizes = [str(own.width) for own in self.arguments[:1] if isinstance(own, _Rows)]
        named = [matrix.name for matrix in self.matrices] or sizes
        return " ".join(
            [
                self.name,
                *named,
                *(f"+{key}" for key in self.options if self.options[key] is not None),
            ]
        )

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for own in self.arguments for matrix in _matrices(own)]

    @property
    def is_product(self) -> bool:
        return bool(self.matrices) and self.name != "embed"

    def use_first_tile(self, rig: Rig) -> None:
        """The others are only compared with that one, so it is the one that must be right."""
        if self.name == "attend":
            group = self.arguments[1].group
            first = attention_tiles(rig.device, group, rig.step.cache.dtype)[0]
            rig.tuning.attention[str(group)] = AttentionTiles(first, first)
        elif self.is_product:
            tiles = rig.ops.products.tiles(*self.matrices)
            rig.tuning.products[name_of(*self.matrices)] = tiles[:1] * len(BATCH_SIZES)

    def on_random_rows(self, rig: Rig, rows: int) -> "Call":
        place = rig.device.place
        random = torch.Generator(place).manual_seed(rows)

        def filled(own: _Rows) -> Tensor:
            if own.dtype == torch.int32:
                order = torch.rand(rows, self.experts, generator=random, device=place).argsort(1)
                return Tensor(order[:, : own.width].int().contiguous(), rig.step.all)
            data = torch.randn(rows, own.width, generator=random, device=place, dtype=own.dtype)
            return Tensor(data, rig.step.all)

        return self.changed(_Rows, filled)

    def changed(self, kind: type, change: Callable[[Any], object]) -> "Call":
        """With each argument of that kind changed."""

        def each(value: object) -> object:
            return change(value) if isinstance(value, kind) else value

        options = {key: each(value) for key, value in self.options.items()}
        return Call(self.name, tuple(map(each, self.arguments)), options, self.experts)

    def __call__(self, ops: object) -> Any:
        return getattr(ops, self.name)(*self.arguments, **self.options)


def survey(rig: Rig, forward: Callable[[Ops], Tensor]) -> list[Call]:
    """In the model's order, so that keys are stored before they are attended to."""
    rig.ops.max_rows = dict.fromkeys(rig.ops.max_rows, 1)  # And the step has none.
    recorder: Any = _Recorder(rig)
    forward(recorder)
    return list(recorder.calls.values())


class _Recorder:
    """It stands in for `Ops`."""

    def __init__(self, rig: Rig) -> None:
        self.calls: dict[object, Call] = {}
        self._rig, self._experts = rig, 0

    def __getattr__(self, name: str) -> Callable[..., object]:
        def record(*arguments: Any, **options: object) -> object:
            if name == "top_k":
                self._experts = arguments[0].width
            call = Call(name, arguments, options, self._experts)
            tame = call.changed(object, _tamed)
            self.calls.setdefault(_kind((name, *tame.arguments, *tame.options.items())), tame)
            call.use_first_tile(self._rig)
            return call(self._rig.ops)

        return record


def _matrices(value: object) -> tuple[Matrix, ...]:
    match value:
        case Matrix():
            return (value,)
        case ExpertWeights():
            return value
        case CudaAdapters():
            return value.downs, value.ups
    return ()


def _tamed(value: object) -> object:
    match value:
        case Tensor():
            return _Rows(value.width, value.data.dtype)
        case Norm():
            gain = np.random.default_rng(0).uniform(0.5, 1.5, len(value.gain))
            return Norm(gain.astype(np.float32), value.epsilon)
        case HeadNorms():
            return HeadNorms._make(map(_tamed, value))
        case Scoring():
            return value._replace(scale=1)
        case KvLayer():
            return value._replace(layer=0)
    return value


def _kind(value: object) -> object:
    """What a kernel is compiled for."""
    match value:
        case _Rows() | KvLayer() | str() | bool():
            return value
        case tuple():
            return tuple(map(_kind, value))
        case Matrix():
            return tuple((own.shape, own.format, _kind(own[2:])) for own in value.parts)
        case CudaAdapters():
            return _kind(_matrices(value))
        case torch.Tensor():
            return value.dtype
        case np.ndarray():
            return value.shape
        case float():
            return value != 0
    return type(value)
