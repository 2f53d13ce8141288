"""The decoder, written once for every family and every backend."""

from dataclasses import dataclass

import numpy as np

from reprise.backends.base import Backend, Matrix, Norm, Ops, Tensor
from reprise.models.checkpoint import Weights
from reprise.models.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    window: int | None
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder:
    def __init__(self, spec: ModelSpec, checkpoint: Weights, backend: Backend) -> None:
        reader = _Reader(spec, checkpoint, backend)
        self._frequencies = np.array(spec.rope_frequencies, np.float32)
        self._embedding = reader.matrix({"model.embed_tokens": spec.vocab_size}, spec.hidden_size)
        if spec.tied_embeddings and "lm_head.weight" not in checkpoint:
            self._head = self._embedding
        else:
            self._head = reader.matrix({"lm_head": spec.vocab_size}, spec.hidden_size)
        self._layers = [reader.layer(number) for number in range(len(spec.windows))]
        self._final_norm = reader.norm("model.norm", spec.hidden_size)
        checkpoint.require_all_taken()

    def forward(self, ops: Ops) -> Tensor:
        """The logits of a step's scored rows."""
        x = ops.embed(self._embedding)
        angles = ops.angles(self._frequencies)
        for number, layer in enumerate(self._layers):
            qkv = ops.linear(x, layer.qkv, norm=layer.attention_norm)
            queries = ops.store(qkv, angles, number, layer.query_norm, layer.key_norm)
            if layer is self._layers[-1]:
                # Later tokens need nothing more from the other rows than their keys and values.
                x, queries = ops.scored(x), ops.scored(queries)
            x = ops.linear(ops.attend(queries, number, layer.window), layer.output, plus=x)
            x = ops.linear(ops.linear(x, layer.gate_up, norm=layer.mlp_norm), layer.down, plus=x)
        return ops.linear(x, self._head, norm=self._final_norm)


@dataclass(frozen=True)
class _Reader:
    """Knows what checkpoints call each weight, and which shape it must have."""

    spec: ModelSpec
    checkpoint: Weights
    backend: Backend

    def layer(self, number: int) -> Layer:
        spec, name = self.spec, f"model.layers.{number}"
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys}
        qkv[f"{attention}.v_proj"] = keys
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=self.matrix(qkv, hidden, spec.qkv_bias),
            query_norm=self.norm(f"{attention}.q_norm", spec.head_dim) if spec.qk_norm else None,
            key_norm=self.norm(f"{attention}.k_norm", spec.head_dim) if spec.qk_norm else None,
            window=spec.windows[number],
            output=self.matrix({f"{attention}.o_proj": hidden}, queries, spec.output_bias),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self.matrix(gate_up, hidden, spec.mlp_bias, gated=True),
            down=self.matrix({f"{mlp}.down_proj": hidden}, inner, spec.mlp_bias),
        )

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.checkpoint.take_floats(f"{name}.weight", width), self.spec.norm_epsilon)

    def matrix(
        self, outputs: dict[str, int], inputs: int, biased: bool = False, gated: bool = False
    ) -> Matrix:
        checkpoint, parts, bias = self.checkpoint, outputs.items(), None
        weights = [checkpoint.take(f"{name}.weight", rows, inputs) for name, rows in parts]
        if biased:
            bias = np.concatenate([checkpoint.take_floats(f"{name}.bias", n) for name, n in parts])
        return self.backend.matrix(weights, bias, gated=gated)
