"""Reading the part of a layer that treats each position alone: an MLP, experts, or both."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reprise.backends.base import ExpertWeights, Norm
from reprise.backends.weights import dense
from reprise.models.decoder import Experts, Gated, Mlp, Projection, Router
from reprise.models.reader.parts import Part, PartReader
from reprise.models.spec import ExpertSpec, LayerSpec


class FeedForwardReader(PartReader):
    def read(self, at: str, layer: LayerSpec) -> Iterator[Mlp | Experts]:
        names, norm = self.names, self.optional_norm(at, self.names.mlp_norm)
        if not layer.experts:
            yield self._mlp(f"{at}{names.mlp}.", layer.mlp_size, norm)
            return
        if layer.mlp_size:
            post_norm = self.optional_norm(at, names.shared_expert_post_norm)
            shared = self._mlp(f"{at}{names.shared_expert}.", layer.mlp_size, norm, post_norm)
            if gate := names.shared_expert_gate:
                scaling = self.projection(self.part(at + gate, 1), norm=norm)
                shared = replace(shared, output_gate=scaling)
            yield shared
        experts_norm = self.optional_norm(at, names.experts_norm) or norm
        yield Experts(
            router=self._router(at, layer.experts, norm),
            norm=experts_norm,
            matrices=self._experts(f"{at}{names.experts}.", layer.experts, experts_norm),
            post_norm=self.optional_norm(at, names.experts_post_norm),
        )

    def _mlp(self, at: str, size: int, norm: Norm | None, post_norm: Norm | None = None) -> Mlp:
        gate_up = self._gated(self._gate_up(at, size), size, norm)
        return Mlp(norm, gate_up, self.projection(self._down(at, size), post_norm=post_norm))

    def _gated(self, parts: list[Part], size: int, norm: Norm | None) -> Projection | Gated:
        if not self.sites:
            return Projection(self.stack(*parts, gate=self.spec.activation, norm=norm))
        halves = parts if len(parts) == 2 else parts[0].split(size, size)
        gate, up = (self.projection(half, norm=norm) for half in halves)
        return Gated(gate, up, self.spec.activation)

    def _gate_up(self, at: str, size: int) -> list[Part]:
        names, biased = self.names, self.spec.mlp_bias
        if names.gate_up and f"{at}{names.gate}.weight" not in self.checkpoint:
            return [self.part(at + names.gate_up, 2 * size, biased=biased)]
        return [self.part(at + name, size, biased=biased) for name in (names.gate, names.up)]

    def _down(self, at: str, size: int) -> Part:
        return self.part(at + self.names.down, self.hidden, size, biased=self.spec.mlp_bias)

    def _router(self, at: str, spec: ExpertSpec, norm: Norm | None) -> Router:
        names, scales = self.names, np.full(spec.count, spec.scale, np.float32)
        if names.router_norm:
            gain = self.floats(at + names.router_norm, self.hidden) * self.hidden**-0.5
            norm = Norm(gain, self.spec.norm_epsilon)
        if names.expert_scales:
            scales = self.floats(at + names.expert_scales, spec.count)
        biases = names.ranking_biases
        return Router(
            norm=norm,
            matrix=self.matrix(at + names.router, spec.count, self.spec.mlp_bias, norm),
            top_k=spec.top_k,
            ranking_biases=self.floats(at + biases, spec.count) if biases else None,
            groups=spec.groups,
            by_sigmoid=spec.by_sigmoid,
            renormalize=spec.renormalize,
            scales=scales,
        )

    def _experts(self, at: str, spec: ExpertSpec, norm: Norm | None) -> ExpertWeights:
        """Checkpoints have tensors for each expert, or two for all."""
        names, size = self.names, spec.size
        if at + names.all_gate_ups in self.checkpoint:
            alternate = names.all_interleaved
            halves = (slice(0, None, 2), slice(1, None, 2)) if alternate else [slice(None)]
            each = self._each(at + names.all_gate_ups, spec.count, 2 * size, self.hidden)
            gate_ups = [list(map(own.rows, halves)) for own in each]
            downs = list(self._each(at + names.all_downs, spec.count, self.hidden, size))
        else:
            gate_ups = [self._gate_up(f"{at}{number}.", size) for number in range(spec.count)]
            downs = [self._down(f"{at}{number}.", size) for number in range(spec.count)]
        return ExpertWeights(
            self.stack_each(gate_ups, self.spec.activation, norm),
            self.stack_each([down] for down in downs),
        )

    def _each(self, name: str, count: int, outputs: int, inputs: int) -> Iterator[Part]:
        """The experts' matrices, from a tensor of them all."""
        biases = self.floats(f"{name}_bias", count, outputs) if self.spec.mlp_bias else None
        # Quantized ones are [output][input] in any case, since their groups run along the inputs.
        is_transposed = self.names.all_interleaved and f"{name}_blocks" not in self.checkpoint
        rows, columns = (inputs, outputs) if is_transposed else (outputs, inputs)
        whole = self.checkpoint.take(name, count, rows, columns)
        for number in range(count):
            weight = whole.rows(slice(number * rows, (number + 1) * rows))
            bias = None if biases is None else biases[number]
            yield Part(dense(weight).transposed() if is_transposed else weight, bias)
