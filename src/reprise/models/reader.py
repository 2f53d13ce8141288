"""Building the decoder that a spec describes, from a checkpoint's weights."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import (
    Activation,
    Backend,
    DeltaShape,
    ExpertWeights,
    Floats,
    HeadNorms,
    KvLayer,
    Matrix,
    Norm,
    Recurrence,
)
from reprise.backends.weights import Weight
from reprise.models.decoder import (
    Attention,
    Body,
    Decoder,
    DeltaRule,
    Experts,
    Head,
    Layer,
    Mlp,
    Output,
    PerLayerInput,
    Router,
)
from reprise.models.source import Checkpoint
from reprise.models.spec import AttentionSpec, ExpertSpec, LayerSpec, ModelSpec

# Some rows of a matrix, and their biases if it has any.
_Part = tuple[Weight, Floats | None]


def read_decoder(spec: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> Decoder:
    decoder = _Reader(spec, checkpoint, backend).decoder()
    checkpoint.require_all_taken()
    return decoder


class _Reader:
    """`at` is the start of the names within one layer or one MLP, dot included."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, backend: Backend) -> None:
        self.spec, self.names, self.hidden = spec, spec.names, spec.hidden_size
        self.checkpoint, self.backend = checkpoint, backend

    def decoder(self) -> Decoder:
        spec, names = self.spec, self.names
        embedding = head = self._matrix(names.embedding, spec.vocab_size)
        if not spec.tied_embeddings or f"{names.head}.weight" in self.checkpoint:
            head = self._matrix(names.head, spec.vocab_size)
        body = Body(
            embedding=embedding,
            embedding_scale=spec.embedding_scale,
            frequencies={group: _frequencies(kind) for kind, group in spec.kv_groups.items()},
            layers=[self._layer(number, layer) for number, layer in enumerate(spec.layers)],
            last_caching_layer=sum(not layer.shares_kv for layer in spec.layers) - 1,
        )
        return Decoder(body, Head(self._norm(names.final_norm), head, spec.logit_soft_cap))

    def _layer(self, number: int, layer: LayerSpec) -> Layer:
        names, index = self.names, self.spec.cache_index(number)
        at = f"{names.layers}.{number}."
        has_input = self.spec.per_layer_input_size > 0
        return Layer(
            mixer=self._delta_rule(at, layer.mixer, index)
            if isinstance(layer.mixer, DeltaShape)
            else self._attention(at, layer.mixer, index, layer.shares_kv),
            feed_forwards=list(self._feed_forwards(at, layer)),
            post_norm=self._optional_norm(at, names.mlp_post_norm),
            per_layer_input=self._per_layer_input(at, number) if has_input else None,
            scale=self._floats(at + names.layer_scale, 1).item() if names.layer_scale else 1,
        )

    def _attention(self, at: str, spec: AttentionSpec, index: int, shares_kv: bool) -> Attention:
        names, dim, order = self.names, spec.head_dim, _rotary_order(spec)

        def projection(name: str, heads: int) -> _Part:
            return self._part(at + name, heads * dim, self.hidden, spec.qkv_bias)

        def head_norm(name: str | None, factor: float = 1) -> Norm | None:
            norm = self._optional_norm(at, name, dim)
            return norm and Norm(norm.gain[order] * np.float32(factor), norm.epsilon)

        queries, gate = projection(names.query, spec.heads * (1 + spec.gated)), None
        if spec.gated:  # Each head's query is followed by its gate.
            gate = self._stack(_of_each_head(queries, 2 * dim, np.arange(dim, 2 * dim)))
        parts = [_of_each_head(queries, dim * (1 + spec.gated), order)]
        norms = HeadNorms(head_norm(names.query_norm, spec.score_scale))
        if shares_kv:
            self.checkpoint.ignore(*(at + n for n in (names.key, names.value, names.key_norm) if n))
        else:
            keys = projection(names.key, spec.kv_heads)
            values = keys if spec.keys_are_values else projection(names.value, spec.kv_heads)
            parts += [_of_each_head(keys, dim, order), values]
            plain = Norm(np.ones(dim, np.float32), self.spec.norm_epsilon)
            norms = norms._replace(key=head_norm(names.key_norm))
            norms = norms._replace(value=plain if spec.value_norm else None)
        output = self._output(at + names.attention_output, spec.heads * dim, spec.output_bias)
        return Attention(
            norm=self._norm(at + names.mixer_norm),
            qkv=self._stack(*parts),
            head_norms=norms,
            kv_layer=KvLayer(self.spec.kv_groups[spec], index),
            shares_kv=shares_kv,
            gate=gate,
            output=Output(output, self._optional_norm(at, names.mixer_post_norm)),
        )

    def _delta_rule(self, at: str, shape: DeltaShape, index: int) -> DeltaRule:
        name, heads = at + self.names.delta_rule, shape.value_heads
        norm = self._norm(at + self.names.mixer_norm)
        sizes = {"qkv": shape.channels, "z": shape.values, "b": heads, "a": heads}
        parts = (self._part(f"{name}.in_proj_{part}", n, self.hidden) for part, n in sizes.items())
        recurrence = Recurrence(
            filter=self._floats(f"{name}.conv1d.weight", shape.channels, 1, shape.taps).T.ravel(),
            rates=np.exp(self._floats(f"{name}.A_log", heads)),
            step_bias=self._floats(f"{name}.dt_bias", heads),
            norm=Norm(self._floats(f"{name}.norm.weight", shape.value_dim), norm.epsilon),
        )
        output = Output(self._output(f"{name}.out_proj", shape.values), None)
        return DeltaRule(norm, self._stack(*parts), index, recurrence, output)

    def _feed_forwards(self, at: str, layer: LayerSpec) -> Iterator[Mlp | Experts]:
        names, norm = self.names, self._norm(at + self.names.mlp_norm)
        if not layer.experts:
            gate_up, down = self._mlp(f"{at}{names.mlp}.", layer.mlp_size)
            yield Mlp(norm, gate_up, Output(down, None))
            return
        if layer.mlp_size:
            gate_up, down = self._mlp(f"{at}{names.shared_expert}.", layer.mlp_size)
            output = Output(down, self._optional_norm(at, names.shared_expert_post_norm))
            gate = names.shared_expert_gate
            yield Mlp(norm, gate_up, output, self._matrix(at + gate, 1) if gate else None)
        yield Experts(
            router=self._router(at, layer.experts, norm),
            norm=self._optional_norm(at, names.experts_norm) or norm,
            matrices=self._experts(f"{at}{names.experts}.", layer.experts),
            post_norm=self._optional_norm(at, names.experts_post_norm),
        )

    def _mlp(self, at: str, size: int) -> tuple[Matrix, Matrix]:
        names, biased = self.names, self.spec.mlp_bias
        parts = (
            self._part(at + name, size, self.hidden, biased) for name in (names.gate, names.up)
        )
        gate_up = self._stack(*parts, gate=self.spec.activation)
        return gate_up, self._output(at + names.down, size, biased)

    def _router(self, at: str, spec: ExpertSpec, norm: Norm) -> Router:
        names, scales = self.names, np.ones(spec.count, np.float32)
        if names.router_norm:
            gain = self._floats(at + names.router_norm, self.hidden) * self.hidden**-0.5
            norm = Norm(gain, norm.epsilon)
        if names.expert_scales:
            scales = self._floats(at + names.expert_scales, spec.count)
        matrix = self._matrix(at + names.router, spec.count)
        return Router(norm, matrix, spec.top_k, spec.renormalize, scales)

    def _experts(self, at: str, spec: ExpertSpec) -> ExpertWeights:
        """Checkpoints have tensors for each expert, or two for all."""
        if f"{at}gate_up_proj" not in self.checkpoint:
            mlps = [self._mlp(f"{at}{number}.", spec.size) for number in range(spec.count)]
            return ExpertWeights(*zip(*mlps, strict=True))

        def split(name: str, rows: int, inputs: int, gate: Activation | None) -> list[Matrix]:
            fused = self.checkpoint.take(at + name, spec.count, rows, inputs)
            each = (fused.rows(slice(n * rows, (n + 1) * rows)) for n in range(spec.count))
            return [self.backend.matrix([weight], gate=gate) for weight in each]

        gate_ups = split("gate_up_proj", 2 * spec.size, self.hidden, self.spec.activation)
        return ExpertWeights(gate_ups, split(self.names.down, self.hidden, spec.size, None))

    def _per_layer_input(self, at: str, number: int) -> PerLayerInput:
        size, (tables, projections, norm) = self.spec.per_layer_input_size, self._per_layer_inputs
        start, stop = number * size, (number + 1) * size
        output = self._output(f"{at}per_layer_projection", size)
        return PerLayerInput(
            table=self.backend.matrix([tables.columns(start, stop)]),
            size=size,
            projection=self.backend.matrix([projections.rows(slice(start, stop))]),
            norm=norm,
            gate=self._matrix(f"{at}per_layer_input_gate", size),
            output=Output(output, self._norm(f"{at}post_per_layer_input_norm")),
        )

    @cached_property
    def _per_layer_inputs(self) -> tuple[Weight, Weight, Norm]:
        """Checkpoints hold these for all the layers together."""
        spec, take = self.spec, self.checkpoint.take
        width = len(spec.layers) * spec.per_layer_input_size
        return (
            take("model.embed_tokens_per_layer.weight", spec.vocab_size, width),
            take("model.per_layer_model_projection.weight", width, self.hidden),
            self._norm("model.per_layer_projection_norm", spec.per_layer_input_size),
        )

    def _floats(self, name: str, *shape: int) -> Floats:
        return self.checkpoint.take_floats(name, *shape)

    def _norm(self, name: str, width: int | None = None) -> Norm:
        gain = self._floats(f"{name}.weight", width or self.hidden)
        return Norm(gain + np.float32(self.spec.gain_offset), self.spec.norm_epsilon)

    def _optional_norm(self, at: str, name: str | None, width: int | None = None) -> Norm | None:
        return self._norm(at + name, width) if name else None

    def _part(self, name: str, outputs: int, inputs: int, biased: bool = False) -> _Part:
        weight = self.checkpoint.take(f"{name}.weight", outputs, inputs)
        return weight, self._floats(f"{name}.bias", outputs) if biased else None

    def _stack(self, *parts: _Part, gate: Activation | None = None) -> Matrix:
        weights, biases = zip(*parts, strict=True)
        bias = None if biases[0] is None else np.concatenate(biases)
        return self.backend.matrix(weights, bias, gate)

    def _matrix(self, name: str, outputs: int) -> Matrix:
        """One that reads the hidden state."""
        return self._stack(self._part(name, outputs, self.hidden))

    def _output(self, name: str, inputs: int, biased: bool = False) -> Matrix:
        """One that writes the hidden state."""
        return self._stack(self._part(name, self.hidden, inputs, biased))


def _of_each_head(part: _Part, head_rows: int, chosen: NDArray[np.intp]) -> _Part:
    """The chosen rows of each head, in that order."""
    weight, bias = part
    if np.array_equal(chosen, np.arange(head_rows)):
        return part
    rows = np.arange(weight.shape[0]).reshape(-1, head_rows)[:, chosen].ravel()
    return weight.rows(rows), None if bias is None else bias[rows]


def _rotary_order(spec: AttentionSpec) -> NDArray[np.intp]:
    """The kernels pair each dimension of a head's first half with one of its second.

    Where only some turn, queries and keys are shuffled alike to fit that, which changes no score.
    """
    turning, still = np.split(np.arange(spec.head_dim), [2 * len(spec.frequencies)])
    return np.hstack([turning.reshape(2, -1), still.reshape(2, -1)]).ravel()


def _frequencies(spec: AttentionSpec) -> Floats:
    still = spec.head_dim // 2 - len(spec.frequencies)
    return np.array(spec.frequencies + (0,) * still, np.float32)
