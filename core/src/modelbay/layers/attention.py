"""Causal self-attention over the paged KV cache."""

from tvm.relax.frontend.nn import Module, Tensor, op

from modelbay.layers.batch import Batch
from modelbay.layers.linear import Linear
from modelbay.layers.operations import Attend, emit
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
        qkv = self.qkv_proj(x)
        if self.q_norm or self.k_norm:
            qkv = self._normalize_heads(qkv)
        angles = batch._angles(self.rope) if self.rope else None
        inputs = [qkv, batch._rows(), batch._table(), batch._pages(), angles]
        return self.o_proj(emit(self.operation, inputs, [x.shape[0], self.o_proj.inputs]))

    def _normalize_heads(self, qkv: Tensor) -> Tensor:
        tokens, shape = qkv.shape[0], self.operation
        q_end = shape.heads * shape.head_dim
        q, k, v = op.split(qkv, [q_end, q_end + shape.kv_heads * shape.head_dim], axis=1)

        def each_head(norm: Module | None, x: Tensor, heads: int) -> Tensor:
            if norm is None:
                return x
            return norm(x.reshape(tokens * heads, shape.head_dim)).reshape(*x.shape)

        q, k = each_head(self.q_norm, q, shape.heads), each_head(self.k_norm, k, shape.kv_heads)
        return op.concat([q, k, v], dim=1)
