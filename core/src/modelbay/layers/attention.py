"""Causal self-attention over the paged KV cache."""

import attrs
from tvm.relax.frontend.nn import Module, Tensor, op

from modelbay.layers.batch import Batch
from modelbay.layers.linear import Linear, shard_between
from modelbay.layers.norm import LayerNorm, RMSNorm
from modelbay.layers.operations import Attend, emit
from modelbay.layers.sharding import Span, widened
from modelbay.manifest import splits_evenly
from modelbay.plugin import Rope


class Attention(Module):
    """Attention in which each key/value head serves `heads / kv_heads` neighbouring query heads.

    `qkv_proj` holds the rows of all queries, then all keys, then all values.

    Args:
        window: how many tokens a token sees, itself included.
        scale: multiplies the scores; `head_dim ** -0.5` by default.
        softcap: bounds the scaled scores as `softcap * tanh(score / softcap)`.
        q_norm, k_norm: applied to each head of the queries and keys, before rope.
    """

    def __init__(
        self,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rope: Rope | None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        q_norm: Module | None = None,
        k_norm: Module | None = None,
    ) -> None:
        if heads % kv_heads or (rope and rope.dims > head_dim):
            raise ValueError("Attention needs kv_heads to divide heads, and rope to fit a head")
        self.qkv_proj = Linear(width, (heads + 2 * kv_heads) * head_dim, bias=qkv_bias)
        self.o_proj = Linear(heads * head_dim, width, bias=output_bias)
        self.q_norm, self.k_norm, self.rope = q_norm, k_norm, rope
        self.operation = Attend(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5 if scale is None else scale,
            window=window,
            softcap=softcap,
            rotated=rope.dims if rope else 0,
            interleaved=bool(rope and rope.interleaved),
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        whole, shard = self.operation, shard_between(self.qkv_proj, self.o_proj)
        if shard is None or not splits_evenly(whole.heads, whole.kv_heads, shard.count):
            spans = (0, whole.heads), (0, whole.kv_heads)
            return self.o_proj(self._attend(self.qkv_proj(x), batch, *spans))
        # With fewer key/value heads than shards, several shards keep the same one.
        each, first_kv = whole.heads // shard.count, whole.kv_heads * shard.rank // shard.count
        q = shard.rank * each, (shard.rank + 1) * each
        kv = first_kv, first_kv + max(1, whole.kv_heads // shard.count)
        parts = (0, q), (whole.heads, kv), (whole.heads + whole.kv_heads, kv)
        rows = [((at + a) * whole.head_dim, (at + b) * whole.head_dim) for at, (a, b) in parts]
        attended = self._attend(self.qkv_proj._some_outputs(x, shard, rows), batch, q, kv)
        return self.o_proj._of_some_inputs(attended, shard, rows[0])

    def _attend(self, qkv: Tensor, batch: Batch, q: Span, kv: Span) -> Tensor:
        """`q` and `kv` are the heads that `qkv` holds."""
        own = attrs.evolve(self.operation, heads=q[1] - q[0], kv_heads=kv[1] - kv[0])
        q_width = own.heads * own.head_dim
        if self.q_norm or self.k_norm:
            ends = [q_width, q_width + own.kv_heads * own.head_dim]
            queries, keys, values = op.split(qkv, ends, axis=1)
            queries = self._each_head(self.q_norm, queries, q, self.operation.heads)
            keys = self._each_head(self.k_norm, keys, kv, self.operation.kv_heads)
            qkv = op.concat([queries, keys, values], dim=1)
        angles = batch._angles(self.rope) if self.rope else None
        inputs = [qkv, batch._rows(), batch._table(), batch._pages(), angles]
        return emit(own, inputs, [qkv.shape[0], q_width])

    def _each_head(self, norm: Module | None, x: Tensor, held: Span, heads: int) -> Tensor:
        if norm is None:
            return x
        (first, last), size = held, self.operation.head_dim
        if last - first == heads or type(norm) in (RMSNorm, LayerNorm):
            return norm(x.reshape(x.shape[0] * (last - first), size)).reshape(*x.shape)
        # A plugin's own norm may tell the heads apart, so it is shown each in its usual place.
        spread = widened(x, first * size, (heads - last) * size)
        normed = self._each_head(norm, spread, (0, heads), heads)
        edges = [edge * size for edge in held if 0 < edge < heads]
        return op.split(normed, edges, axis=1)[1 if first else 0]
