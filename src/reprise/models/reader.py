"""What checkpoints call each weight of the decoder, and which shape it must have."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import (
    Backend,
    Floats,
    HeadNorms,
    Matrix,
    Mixture,
    Norm,
    Recurrence,
    Site,
)
from reprise.models.checkpoint import Weights
from reprise.models.decoder import (
    Attention,
    Decoder,
    DeltaRule,
    Experts,
    Layer,
    LayerInput,
    Mlp,
    Output,
)
from reprise.models.spec import AttentionSpec, ExpertSpec, LayerSpec, ModelSpec

_Array = NDArray[Any]


def read_decoder(spec: ModelSpec, checkpoint: Weights, backend: Backend) -> Decoder:
    decoder = _Reader(spec, checkpoint, backend).decoder()
    checkpoint.require_all_taken()
    return decoder


@dataclass(frozen=True)
class _Reader:
    spec: ModelSpec
    checkpoint: Weights
    backend: Backend

    def decoder(self) -> Decoder:
        spec, hidden = self.spec, self.spec.hidden_size
        embedding = head = self._matrix({"model.embed_tokens": spec.vocab_size})
        if not spec.tied_embeddings or "lm_head.weight" in self.checkpoint:
            head = self._matrix({"lm_head": spec.vocab_size})
        kinds = dict.fromkeys(layer.attention for layer in spec.layers)
        return Decoder(
            embedding=embedding,
            embedding_scale=math.sqrt(hidden) if spec.family.scaled_embeddings else 1,
            frequencies={kind.shape: _frequencies(kind) for kind in kinds if kind},
            layers=[self._layer(number, layer) for number, layer in enumerate(spec.layers)],
            last_writer=sum(not layer.borrows for layer in spec.layers) - 1,
            final_norm=self._norm("model.norm"),
            head=head,
            logit_cap=spec.logit_cap,
        )

    def _layer(self, number: int, layer: LayerSpec) -> Layer:
        name, family = f"model.layers.{number}", self.spec.family
        before, after = self._norm(f"{name}.input_layernorm"), None
        middle = self._norm(f"{name}.post_attention_layernorm")
        if family.post_norms:
            after, middle = middle, self._norm(f"{name}.pre_feedforward_layernorm")
        mixer: Attention | DeltaRule
        if layer.attention:
            mixer = self._attention(f"{name}.self_attn", layer, layer.attention, before, after)
        else:
            mixer = self._delta_rule(f"{name}.linear_attn", layer.place, before)
        return Layer(
            mixer=mixer,
            branches=list(self._branches(name, layer, middle)),
            post_norm=after and self._norm(f"{name}.post_feedforward_layernorm"),
            own_input=self._layer_input(name, number) if self.spec.layer_input_size else None,
            scale=self._floats(f"{name}.layer_scalar", 1).item() if family.scaled_layers else 1,
        )

    def _attention(
        self, name: str, layer: LayerSpec, spec: AttentionSpec, norm: Norm, post_norm: Norm | None
    ) -> Attention:
        shape, family, biased = spec.shape, self.spec.family, "qkv" in self.spec.biases
        heads, dim, order = shape.heads * shape.group, shape.head_dim, _order(spec)

        def by_head(part: str, count: int) -> list[_Array]:
            """The weights and any bias, as [head][dimension]."""
            taken = [self.checkpoint.take(f"{name}.{part}.weight", count * dim, self._hidden)]
            if biased:
                taken.append(self._floats(f"{name}.{part}.bias", count * dim))
            return [array.reshape(count, dim, *array.shape[1:]) for array in taken]

        def stacked(*parts: list[_Array]) -> Matrix:
            weights = [np.ascontiguousarray(part[0]).reshape(-1, self._hidden) for part in parts]
            bias = np.concatenate([part[1].ravel() for part in parts]) if biased else None
            return self.backend.matrix(weights, bias)

        def head_norm(part: str, factor: float = 1) -> Norm | None:
            own = self._norm(f"{name}.{part}", dim) if family.qk_norm else None
            return own and Norm(own.gain[order] * np.float32(factor), own.epsilon)

        queries, gate = by_head("q_proj", heads * (1 + family.gated_attention)), None
        if family.gated_attention:
            queries, gate = [own[::2] for own in queries], stacked([own[1::2] for own in queries])
        parts = [[own[:, order] for own in queries]]
        norms = HeadNorms(head_norm("q_norm", spec.sharpness))
        if layer.borrows:
            self.checkpoint.ignore(f"{name}.k_", f"{name}.v_")
        else:
            keys = by_head("k_proj", shape.heads)
            values = keys if spec.keys_are_values else by_head("v_proj", shape.heads)
            parts += [[own[:, order] for own in keys], values]
            plain = Norm(np.ones(dim, np.float32), norm.epsilon) if family.value_norm else None
            norms = norms._replace(key=head_norm("k_norm"), value=plain)
        output = self._output(f"{name}.o_proj", heads * dim, post_norm, "output")
        site = Site(shape, layer.place)
        return Attention(norm, stacked(*parts), norms, site, layer.borrows, gate, output)

    def _delta_rule(self, name: str, place: int, norm: Norm) -> DeltaRule:
        shape = self.spec.cache.delta
        assert shape
        heads = shape.value_heads
        sizes = {"qkv": shape.channels, "z": shape.values, "b": heads, "a": heads}
        inputs = self._matrix({f"{name}.in_proj_{part}": size for part, size in sizes.items()})
        recurrence = Recurrence(
            filter=self._floats(f"{name}.conv1d.weight", shape.channels, 1, shape.taps).T.ravel(),
            rates=np.exp(self._floats(f"{name}.A_log", heads)),
            step_bias=self._floats(f"{name}.dt_bias", heads),
            norm=Norm(self._floats(f"{name}.norm.weight", shape.value_dim), norm.epsilon),
        )
        output = self._output(f"{name}.out_proj", shape.values)
        return DeltaRule(norm, inputs, place, recurrence, output)

    def _branches(self, name: str, layer: LayerSpec, norm: Norm) -> Iterator[Mlp | Experts]:
        experts = self.spec.experts
        if not experts or not layer.sparse:
            yield self._mlp(f"{name}.mlp", layer.mlp_size, norm)
        elif self.spec.family.post_norms:  # Gemma's stand beside the MLP, with norms of their own.
            after = [self._norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2)]
            yield self._mlp(f"{name}.mlp", layer.mlp_size, norm, after[0])
            gain = self._floats(f"{name}.router.scale", self._hidden) * self._hidden**-0.5
            router = self._matrix({f"{name}.router.proj": experts.count})
            scales = self._floats(f"{name}.router.per_expert_scale", experts.count)
            before = self._norm(f"{name}.pre_feedforward_layernorm_2")
            mixture = self._mixture(f"{name}.experts", experts, scales)
            yield Experts(Norm(gain, norm.epsilon), router, before, mixture, after[1])
        else:
            if layer.mlp_size:
                share = self._matrix({f"{name}.mlp.shared_expert_gate": 1})
                yield self._mlp(f"{name}.mlp.shared_expert", layer.mlp_size, norm, share=share)
            router = self._matrix({f"{name}.mlp.gate": experts.count})
            scales = np.ones(experts.count, np.float32)
            mixture = self._mixture(f"{name}.mlp.experts", experts, scales)
            yield Experts(norm, router, norm, mixture, None)

    def _mlp(
        self, name: str, size: int, norm: Norm, after: Norm | None = None, share: Matrix = None
    ) -> Mlp:
        gate_up = self._gate_up(name, size)
        return Mlp(norm, gate_up, self._output(f"{name}.down_proj", size, after, "mlp"), share)

    def _mixture(self, name: str, spec: ExpertSpec, scales: Floats) -> Mixture:
        """Checkpoints have a tensor for each expert, or one for all."""
        take, pack, size = self.checkpoint.take, self.backend.matrix, spec.size
        if f"{name}.gate_up_proj" in self.checkpoint:
            fused = take(f"{name}.gate_up_proj", spec.count, 2 * size, self._hidden)
            gate_ups = [pack([own], gate=self.spec.family.activation) for own in fused]
            downs = [
                pack([own]) for own in take(f"{name}.down_proj", spec.count, self._hidden, size)
            ]
        else:
            names = [f"{name}.{number}" for number in range(spec.count)]
            gate_ups = [self._gate_up(own, size) for own in names]
            downs = [self._output(f"{own}.down_proj", size).matrix for own in names]
        return Mixture(gate_ups, downs, scales, spec.chosen, spec.renormalize)

    def _layer_input(self, name: str, number: int) -> LayerInput:
        size, (tables, projections, norm) = self.spec.layer_input_size, self._layer_inputs
        own = slice(number * size, (number + 1) * size)
        after = self._norm(f"{name}.post_per_layer_input_norm")
        return LayerInput(
            table=self.backend.matrix([np.ascontiguousarray(tables[:, own])]),
            size=size,
            projection=self.backend.matrix([projections[own]]),
            norm=norm,
            gate=self._matrix({f"{name}.per_layer_input_gate": size}),
            output=self._output(f"{name}.per_layer_projection", size, after),
        )

    @cached_property
    def _layer_inputs(self) -> tuple[_Array, _Array, Norm]:
        spec, take = self.spec, self.checkpoint.take
        width = len(spec.layers) * spec.layer_input_size
        return (
            take("model.embed_tokens_per_layer.weight", spec.vocab_size, width),
            take("model.per_layer_model_projection.weight", width, self._hidden),
            self._norm("model.per_layer_projection_norm", spec.layer_input_size),
        )

    @property
    def _hidden(self) -> int:
        return self.spec.hidden_size

    def _floats(self, name: str, *shape: int) -> Floats:
        return self.checkpoint.take_floats(name, *shape)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        gain = self._floats(f"{name}.weight", width or self._hidden)
        return Norm(gain + np.float32(self.spec.family.gain_offset), self.spec.norm_epsilon)

    def _matrix(self, outputs: dict[str, int]) -> Matrix:
        return self.backend.matrix(*self._stack(outputs, self._hidden))

    def _gate_up(self, name: str, size: int) -> Matrix:
        parts = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        stack = self._stack(parts, self._hidden, "mlp")
        return self.backend.matrix(*stack, gate=self.spec.family.activation)

    def _output(self, name: str, inputs: int, norm: Norm | None = None, part: str = "") -> Output:
        return Output(self.backend.matrix(*self._stack({name: self._hidden}, inputs, part)), norm)

    def _stack(
        self, outputs: dict[str, int], inputs: int, part: str = ""
    ) -> tuple[list[_Array], Floats | None]:
        sizes, bias = outputs.items(), None
        weights = [self.checkpoint.take(f"{name}.weight", rows, inputs) for name, rows in sizes]
        if part in self.spec.biases:
            bias = np.concatenate([self._floats(f"{name}.bias", rows) for name, rows in sizes])
        return weights, bias


def _order(spec: AttentionSpec) -> NDArray[np.intp] | slice:
    """The kernels pair each dimension of a head's first half with one of its second.

    Where only some turn, queries and keys are shuffled alike to fit that, which changes no score.
    """
    turning, dim = 2 * len(spec.frequencies), spec.shape.head_dim
    if turning == dim:
        return slice(None)
    return np.hstack(
        [np.arange(turning).reshape(2, -1), np.arange(turning, dim).reshape(2, -1)]
    ).ravel()


def _frequencies(spec: AttentionSpec) -> Floats:
    still = spec.shape.head_dim // 2 - len(spec.frequencies)
    return np.array(spec.frequencies + (0,) * still, np.float32)
