"""Reading the part of a layer in which positions meet: attention, or the delta rule."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from reprise.backends.base import DeltaShape, HeadNorms, KvLayer, Norm, Recurrence
from reprise.backends.weights import dense
from reprise.models.decoder import Attention, DeltaRule, LatentAttention, Rotary
from reprise.models.reader.parts import Part, PartReader
from reprise.models.spec import AttentionSpec, LatentSpec, LayerSpec, Rotation

_LATENT_EPSILON = 1e-6  # Of the norms within latent attention, whatever the config's is.


@dataclass
class MixerReader(PartReader):
    _rotaries: dict[tuple[Rotation, int], Rotary] = field(default_factory=dict)

    def read(
        self, at: str, layer: LayerSpec, index: int
    ) -> Attention | LatentAttention | DeltaRule:
        """`index` is the layer's place in the cache, among those of its kind."""
        if isinstance(mixer := layer.mixer, DeltaShape):
            return self._delta_rule(at, mixer, index)
        kv_layer = KvLayer(self.spec.kv_groups[mixer.kv_shape], index)
        if isinstance(mixer, LatentSpec):
            return self._latent_attention(at, mixer, kv_layer)
        return self._attention(at, mixer, kv_layer, layer.shares_kv)

    def _attention(
        self, at: str, spec: AttentionSpec, kv_layer: KvLayer, shares_kv: bool
    ) -> Attention:
        names, dim, scoring = self.names, spec.head_dim, spec.scoring
        if (feed := self.spec.feed) and feed.two_way in ("all", spec.window and "sliding"):
            scoring = scoring._replace(two_way=True)
        order, gate = _rotary_order(spec.rotation, dim), None
        input_norm = self.optional_norm(at, names.mixer_norm)

        def norm(name: str | None, heads: int = 1, factor: float = 1) -> Norm | None:
            if not (whole := self.optional_norm(at, name, heads * dim)):
                return None
            gain = whole.gain.reshape(heads, dim)[:, order].ravel()
            return Norm(gain * np.float32(factor), whole.epsilon)

        queries, *cached = self._qkv(at, spec, shares_kv)
        if spec.gated:  # Each head's query is followed by its gate.
            gate = self.projection(
                queries.of_each_head(2 * dim, np.arange(dim, 2 * dim)), norm=input_norm
            )
        parts = [queries.of_each_head(dim * (1 + spec.gated), order)]
        parts += [cached[0].of_each_head(dim, order), cached[1]] if cached else []
        if spec.wide_norms:
            wide = norm(names.query_norm, spec.heads), norm(names.key_norm, spec.kv_heads), None
            each, norms = zip(parts, wide, strict=False), HeadNorms()
            qkv = [self.projection(part, norm=input_norm, post_norm=own) for part, own in each]
        else:
            plain = Norm(np.ones(dim, np.float32), self.spec.norm_epsilon)
            qkv = [self.projection(*parts, norm=input_norm)]
            norms = HeadNorms(
                query=norm(names.query_norm, factor=scoring.scale),
                key=norm(names.key_norm) if cached else None,
                value=plain if spec.value_norm else None,
            )
        output, post_norm = (
            at + names.attention_output,
            self.optional_norm(at, names.mixer_post_norm),
        )
        return Attention(
            norm=input_norm,
            qkv=qkv,
            head_norms=norms,
            rotary=self._rotary(spec.rotation, dim),
            kv_layer=kv_layer,
            shares_kv=shares_kv,
            scoring=scoring._replace(scale=1) if norms.query else scoring,
            sinks=self.floats(at + names.sinks, spec.heads) if names.sinks else None,
            gate=gate,
            output=self.output(output, spec.heads * dim, spec.output_bias, post_norm),
        )

    def _qkv(self, at: str, spec: AttentionSpec, shares_kv: bool) -> list[Part]:
        """The queries and, unless it shares them, the keys and the values."""
        names, biased = self.names, spec.qkv_bias
        wide, narrow = spec.heads * (1 + spec.gated) * spec.head_dim, spec.kv_heads * spec.head_dim
        if names.qkv:
            whole = self.part(at + names.qkv, wide + 2 * narrow, biased=biased)
            return list(whole.split(wide, narrow, narrow))
        queries = self.part(at + names.query, wide, biased=biased)
        if shares_kv:
            self.checkpoint.ignore(*(at + n for n in (names.key, names.value, names.key_norm) if n))
            return [queries]
        keys = self.part(at + names.key, narrow, biased=biased)
        if spec.keys_are_values:
            return [queries, keys, keys]
        return [queries, keys, self.part(at + names.value, narrow, biased=biased)]

    def _latent_attention(self, at: str, spec: LatentSpec, kv_layer: KvLayer) -> LatentAttention:
        own, heads, rank = f"{at}{self.names.latent_attention}.", spec.heads, spec.rank
        still, order = spec.still_dim, _rotary_order(spec.rotation, spec.turned_dim)
        key_dim, narrow_queries = still + spec.turned_dim, None
        input_norm = query_norm = self.optional_norm(at, self.names.mixer_norm)

        def norm(name: str, width: int) -> Norm:
            return Norm(self.norm(own + name, width).gain, _LATENT_EPSILON)

        if spec.query_rank:
            narrow = self.part(f"{own}q_a_proj", spec.query_rank, biased=spec.bias)
            narrow_queries = self.projection(narrow, norm=input_norm)
            query_norm = norm("q_a_layernorm", spec.query_rank)
        name = "q_b_proj" if spec.query_rank else "q_proj"
        queries = self.part(own + name, heads * key_dim, spec.query_rank)
        keys = self.part(f"{own}kv_a_proj_with_mqa", rank + spec.turned_dim, biased=spec.bias)
        into_latent, out_of_latent = self._expansions(own, spec)
        return LatentAttention(
            norm=input_norm,
            keys=self.projection(
                keys.rows(np.concatenate([np.arange(rank), rank + order])), norm=input_norm
            ),
            latent_norm=norm("kv_a_layernorm", rank),
            narrow_queries=narrow_queries,
            query_norm=query_norm,
            still_queries=self.projection(
                queries.of_each_head(key_dim, np.arange(still)), norm=query_norm
            ),
            turned_queries=self.projection(
                queries.of_each_head(key_dim, still + order), norm=query_norm
            ),
            into_latent=self.stack_each([head] for head in into_latent),
            out_of_latent=self.stack_each([head] for head in out_of_latent),
            rotary=self._rotary(spec.rotation, spec.turned_dim),
            kv_layer=kv_layer,
            # The kernels divide by the root of the latent's size, and not of the keys'.
            scoring=spec.scoring._replace(scale=spec.scoring.scale * math.sqrt(rank / key_dim)),
            output=self.output(f"{own}o_proj", heads * spec.value_dim, spec.bias),
        )

    def _expansions(self, at: str, spec: LatentSpec) -> tuple[list[Part], list[Part]]:
        """For each head, what takes its query to the latent, and the latent to its value."""
        heads, rank, still, value = spec.heads, spec.rank, spec.still_dim, spec.value_dim
        k_b, v_b, kv_b = (f"{at}{name}_b_proj.weight" for name in ("k", "v", "kv"))
        # Most GGUFs have them apart and the first transposed, so both can stay quantized.
        if k_b in self.checkpoint and kv_b not in self.checkpoint:
            keys = Part(self.checkpoint.take(k_b, heads, rank, still))
            values = Part(self.checkpoint.take(v_b, heads, value, rank))
            return list(keys.split(*[rank] * heads)), list(values.split(*[value] * heads))
        self.checkpoint.ignore(f"{at}k_b_proj", f"{at}v_b_proj")  # Some have both forms.
        whole = self.part(f"{at}kv_b_proj", heads * (still + value), rank)
        by_head = list(whole.split(*(still, value) * heads))
        return [Part(dense(key.weight).transposed()) for key in by_head[::2]], by_head[1::2]

    def _delta_rule(self, at: str, shape: DeltaShape, index: int) -> DeltaRule:
        name, heads = at + self.names.delta_rule, shape.value_heads
        gain = self.floats(f"{name}.norm.weight", shape.value_dim)
        recurrence = Recurrence(
            filter=self.floats(f"{name}.conv1d.weight", shape.channels, 1, shape.taps).T.ravel(),
            rates=np.exp(self.floats(f"{name}.A_log", heads)),
            step_bias=self.floats(f"{name}.dt_bias", heads),
            norm=Norm(gain, self.spec.norm_epsilon),
        )
        norm = self.optional_norm(at, self.names.mixer_norm)
        inputs = self.projection(*self._delta_inputs(f"{name}.in_proj_", shape), norm=norm)
        output = self.output(f"{name}.out_proj", shape.values)
        return DeltaRule(norm, inputs, index, recurrence, output)

    def _delta_inputs(self, at: str, shape: DeltaShape) -> list[Part]:
        """Queries, keys and values, the values' gates, and each value head's beta and time step."""
        heads = shape.value_heads
        if not self.names.delta_inputs_by_head:
            sizes = {"qkv": shape.channels, "z": shape.values, "b": heads, "a": heads}
            return [self.part(at + name, size) for name, size in sizes.items()]

        def sorted_by_kind(name: str, *sizes: int) -> list[Part]:
            whole = self.part(at + name, shape.key_heads * sum(sizes))
            kinds = pairwise((0, *accumulate(sizes)))
            return [whole.of_each_head(sum(sizes), np.arange(*ends)) for ends in kinds]

        each, key = heads // shape.key_heads, shape.key_dim
        values = each * shape.value_dim
        if f"{at}z.weight" in self.checkpoint:  # Most GGUFs have these sorted already.
            wide = [self.part(f"{at}qkv", shape.channels), self.part(f"{at}z", shape.values)]
        else:
            wide = sorted_by_kind("qkvz", key, key, values, values)
        return wide + sorted_by_kind("ba", each, each)

    def _rotary(self, rotation: Rotation, dim: int) -> Rotary:
        still = (0,) * (dim // 2 - len(rotation.frequencies))
        frequencies, axes = np.array(rotation.frequencies + still, np.float32), None
        if self.spec.feed and self.spec.feed.axes:
            axes = np.array(self.spec.feed.axes + still, np.int32)
        rotary = Rotary(frequencies, rotation.magnitude, axes)
        return self._rotaries.setdefault((rotation, dim), rotary)


def _rotary_order(rotation: Rotation, dim: int) -> NDArray[np.intp]:
    """The kernels pair each dimension of a head's first half with one of its second.

    Where a model pairs others, queries and keys are shuffled alike to fit, which changes no score.
    """
    turning, still = np.split(np.arange(dim), [2 * len(rotation.frequencies)])
    pairs = turning.reshape(-1, 2).T if rotation.interleaved else turning.reshape(2, -1)
    return np.hstack([pairs, still.reshape(2, -1)]).ravel()
