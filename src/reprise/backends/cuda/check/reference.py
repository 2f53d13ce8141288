"""The decoder's operations in plain PyTorch and float32, for one sequence from its start."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from reprise.backends.base import (
    Activation,
    ExpertGroups,
    ExpertWeights,
    FeatureShape,
    Floats,
    HeadNorms,
    KvLayer,
    Norm,
    Recurrence,
    Scoring,
)
from reprise.backends.cuda.adapters import CudaAdapters
from reprise.backends.cuda.packing import Matrix, Packed
from reprise.backends.cuda.step import Step, window_of
from reprise.backends.weights import E4M3, FP4

_ROWS_AT_ONCE = 1024  # Unpacking takes some 30 bytes for each weight.


class Reference:
    def __init__(
        self, step: Step, tokens: Sequence[int], spread: Callable[[int], int], num_logits: int
    ) -> None:
        self._place, self._delta = step.device.place, step.cache.shape.delta
        self._tokens, self._spread, self._num_logits = self._tensor(tokens), spread, num_logits
        self._positions = torch.arange(len(tokens), device=self._place)
        self._cache: dict[KvLayer, tuple[Tensor, Tensor]] = {}  # Each is [token][head][dim].

    def embed(self, table: Matrix) -> Tensor:
        return unpack(table.parts[0], 0, self._tokens)

    def feed(self, x: Tensor | None, shape: FeatureShape, part: int) -> Tensor:
        """The sequence is all text."""
        return torch.zeros(len(self._tokens), shape.width, device=self._place) if x is None else x

    def angles(self, frequencies: Floats, magnitude: float = 1, axes: object = None) -> Tensor:
        own = self._tensor(frequencies)
        angles, length = self._positions[:, None] * own, torch.where(own != 0, magnitude, 1)
        return torch.cat([length * angles.cos(), length * angles.sin()], 1)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, plus: Tensor | None = None
    ) -> Tensor:
        return self.combine(_product(self._normed(x, norm), matrix, 0), plus=plus)

    def adapt(self, x: Tensor, adapters: CudaAdapters, norm: Norm | None, plus: Tensor) -> Tensor:
        """The sequence has the adapter in slot 1."""
        return plus + _product(_product(self._normed(x, norm), adapters.downs, 1), adapters.ups, 1)

    def linear_by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        heads = x.chunk(matrices.parts[0].shape.members, 1)
        return self.join([_product(own, matrices, head) for head, own in enumerate(heads)])

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def combine(
        self,
        x: Tensor,
        norm: Norm | None = None,
        gate: Tensor | None = None,
        activation: Activation = "sigmoid",
        plus: Tensor | None = None,
        scale: float = 1,
        cap: float = 0,
    ) -> Tensor:
        y = self._normed(x, norm)
        y = y if gate is None else _gated(gate, y, activation)
        return _capped((y if plus is None else y + plus) * scale, cap)

    def store(self, qkv: Tensor, angles: Tensor, kv_layer: KvLayer, norms: HeadNorms) -> Tensor:
        own = kv_layer.group
        heads = qkv.unflatten(1, (-1, own.head_dim))
        queries, keys, values = heads.split([own.heads * own.group, own.heads, own.heads], 1)
        keys = self.rotate(keys.flatten(1), angles, norms.key).view_as(keys)
        self._cache[kv_layer] = keys, self._normed(values, norms.value)
        return self.rotate(queries.flatten(1), angles, norms.query)

    def rotate(self, queries: Tensor, angles: Tensor, norm: Norm | None) -> Tensor:
        x, y = self._normed(queries.unflatten(1, (-1, angles.shape[1])), norm).chunk(2, 2)
        (cos, sin), size = angles[:, None].chunk(2, 2), self._spread(angles.shape[1])
        turned = torch.cat([x * cos - y * sin, y * cos + x * sin], 2).view(len(x), -1, size)
        for _ in range(size.bit_length() - 1):
            even, odd = turned[..., ::2], turned[..., 1::2]
            turned = torch.cat([even + odd, even - odd], 2) / math.sqrt(2)
        return turned.flatten(1)

    def store_latent(self, keys: Tensor, angles: Tensor, kv_layer: KvLayer, norm: Norm) -> None:
        latent = self._normed(keys[:, : kv_layer.group.head_dim], norm)
        turned = self.rotate(keys[:, kv_layer.group.head_dim :], angles, None)
        self._cache[kv_layer] = self.join([latent, turned])[:, None], latent[:, None]

    def attend(
        self,
        queries: Tensor,
        kv_layer: KvLayer,
        scoring: Scoring,
        sinks: Floats | None = None,
        turned: Tensor | None = None,
    ) -> Tensor:
        own, (keys, values), positions = kv_layer.group, self._cache[kv_layer], self._positions
        parts = [queries] if turned is None else [queries, turned]
        queries = torch.cat([part.unflatten(1, (own.heads * own.group, -1)) for part in parts], 2)
        scales = 1 + scoring.growth * (1 + positions[:, None] // scoring.period).log()
        scales *= scoring.scale / math.sqrt(own.head_dim)
        age, results = positions[:, None] - positions, []
        for head, query in enumerate(queries.unbind(1)):
            scores = _capped(query @ keys[:, head // own.group].T * scales, scoring.cap)
            scores[(age < 0) | (age >= window_of(own))] = -torch.inf
            scores = functional.pad(
                scores, (0, 1), value=-torch.inf if sinks is None else sinks[head]
            )
            results.append(scores.softmax(1)[:, :-1] @ values[:, head // own.group])
        return self.join(results)

    def top_k(
        self, scores: Tensor, count: int, biases: Floats | None, groups: ExpertGroups
    ) -> Tensor:
        ranked = scores if biases is None else scores.sigmoid() + self._tensor(biases)
        grouped: Tensor = ranked.unflatten(1, (groups.groups, -1))
        ranks = grouped.topk(groups.by_best).values.sum(2, keepdim=True)
        is_dropped = ranks < ranks.topk(groups.kept, 1).values[:, -1:]
        return grouped.masked_fill(is_dropped, -torch.inf).flatten(1).topk(count).indices

    def weigh(
        self, scores: Tensor, columns: Tensor, by_sigmoid: bool, renormalize: bool, scales: Floats
    ) -> Tensor:
        weights = (scores.sigmoid() if by_sigmoid else scores.softmax(1)).gather(1, columns.long())
        total = weights.sum(1, keepdim=True) if renormalize else 1
        return weights / total * self._tensor(scales)[columns]

    def experts(
        self,
        x: Tensor,
        matrices: ExpertWeights,
        chosen: Tensor,
        weights: Tensor,
        norm: Norm | None,
        plus: Tensor | None,
    ) -> Tensor:
        x, total = self._normed(x, norm), torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            inner = _product(x[rows], matrices.gate_ups, expert)
            total[rows] += weights[rows, places, None] * _product(inner, matrices.downs, expert)
        return self.combine(total, plus=plus)

    def recur(self, x: Tensor, layer: int, weights: Recurrence) -> Tensor:
        own = self._delta
        assert own
        heads, filter = own.value_heads, self._tensor(weights.filter).view(own.taps, -1)
        inputs, gates, betas, steps = x.split([own.channels, own.values, heads, heads], 1)
        windows = functional.pad(inputs, (0, 0, own.taps - 1, 0)).unfold(0, own.taps, 1)
        convolved = functional.silu((windows * filter.T).sum(2))
        both = convolved[:, : -own.values].unflatten(1, (2, -1, own.key_dim))
        both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.repeat_interleave(heads // own.key_heads, 2).unbind(1)
        values = convolved[:, -own.values :].unflatten(1, (heads, -1))
        steps = functional.softplus(steps + self._tensor(weights.step_bias))
        decays, strengths = (-self._tensor(weights.rates) * steps).exp(), betas.sigmoid()
        state, answers = x.new_zeros(heads, own.value_dim, own.key_dim), []
        for row, key in enumerate(keys[:, :, None]):
            state *= decays[row, :, None, None]
            errors = (values[row] - (state * key).sum(2)) * strengths[row, :, None]
            state += errors[:, :, None] * key
            answers.append((state * queries[row, :, None]).sum(2) / math.sqrt(own.key_dim))
        return self._normed(torch.stack(answers), weights.norm).flatten(1) * functional.silu(gates)

    def logit_rows(self, x: Tensor) -> Tensor:
        return x[-self._num_logits :]

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return (
            functional.rms_norm(x, x.shape[-1:], self._tensor(norm.gain), norm.epsilon)
            if norm
            else x
        )

    def _tensor(self, values: Floats | Sequence[int]) -> Tensor:
        return torch.tensor(values, device=self._place)


def unpack(part: Packed, member: int, outputs: Tensor) -> Tensor:
    """Some rows of one member's weights."""
    format, planes, place = part.format, part.planes, outputs.device
    rows, columns = member * part.shape.outputs + outputs, torch.arange(part.shape.inputs).to(place)

    def codes(plane: Tensor, bits: int) -> Tensor:
        return plane[rows][:, columns * bits // 8] >> (columns * bits % 8) & ((1 << bits) - 1)

    def factor(numbers: Tensor, span: int) -> Tensor:
        each = numbers[rows][:, columns // span]
        return (each - 128.0).exp2() if each.dtype == torch.uint8 else each.float()

    if format.coding == "dense":
        return torch.as_tensor(planes.low[rows][:, columns], dtype=torch.float32)
    weights = codes(planes.low, format.low_bits)
    if format.high_bits:
        weights |= codes(planes.high, format.high_bits) << format.low_bits
    entries = torch.tensor(format.table).view(torch.uint8).tolist()
    if values := {"table": entries, "fp4": FP4, "fp8": E4M3.tolist()}.get(format.coding):
        weights = torch.tensor(values, device=place)[weights]
    factors = list(map(factor, planes.factors, format.spans))
    weights = math.prod(factors[: format.scales], start=weights - format.zero)
    if offsets := factors[format.scales :]:
        weights -= math.prod(offsets)
    return weights if part.orders is None else weights[:, part.orders[member].argsort()]


def _product(x: Tensor, matrix: Matrix, member: int) -> Tensor:
    results = []
    for part in matrix.parts:
        outputs = torch.arange(part.shape.outputs, device=x.device)
        y = torch.cat(
            [x @ unpack(part, member, some).T for some in outputs.split(_ROWS_AT_ONCE)], 1
        )
        if part.bias is not None:
            y += part.bias.view(part.shape.members, -1)[member]
        if part.shape.gate:
            runs = y.unflatten(1, (-1, 2, part.shape.run))
            y = _gated(runs[:, :, 0], runs[:, :, 1], part.shape.gate).flatten(1)
        results.append(y)
    gate = matrix.separate_gate
    return _gated(results[0], results[1], gate) if gate else torch.cat(results, 1)


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "clamped_silu":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    if activation == "gelu":
        return functional.gelu(gate, approximate="tanh") * up
    return (functional.silu(gate) if activation == "silu" else gate.sigmoid()) * up


def _capped(x: Tensor, cap: float) -> Tensor:
    return cap * (x / cap).tanh() if cap else x
