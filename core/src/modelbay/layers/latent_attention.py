"""Multi-head latent attention (MLA), which caches one short vector per token for all heads."""

from tvm.relax.frontend.nn import Module, Tensor, op

from modelbay.layers.attention import attend
from modelbay.layers.batch import Batch
from modelbay.layers.linear import Linear
from modelbay.layers.norm import RMSNorm
from modelbay.layers.within_row import rotate
from modelbay.plugin import Latent


class LatentAttention(Module):
    """Causal attention with keys and values that are linear in a latent. Keeps [tokens, width].

    The KV cache holds the normalized latent and one rotary key that all heads share. `k_b_proj`
    projects each query into the latent space, and `v_b_proj` projects each result out of it.
    `Latent.rules` derives these matrices from a checkpoint's. `eps` is for the norms of the
    latents.
    """

    def __init__(self, width: int, sizes: Latent, *, eps: float = 1e-6) -> None:
        self.sizes, heads, rank, query_rank = sizes, sizes.heads, sizes.rank, sizes.query_rank
        queries = heads * (sizes.key_size + sizes.rope.dims)
        self._cuts = [query_rank or queries, (query_rank or queries) + rank]
        self.in_proj = Linear(width, self._cuts[1] + sizes.rope.dims)
        self.q_a_layernorm = RMSNorm(query_rank, eps) if query_rank else None
        self.q_b_proj = Linear(query_rank, queries) if query_rank else None
        self.kv_a_layernorm = RMSNorm(rank, eps)
        self.k_b_proj = Linear(sizes.key_size, rank, heads=heads)
        self.v_b_proj = Linear(rank, sizes.value_size, heads=heads)
        self.o_proj = Linear(heads * sizes.value_size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, sizes, heads, rope = batch.tokens, self.sizes, self.sizes.heads, self.sizes.rope
        q, latent, k = op.split(self.in_proj(x), self._cuts, axis=1)
        if self.q_b_proj and self.q_a_layernorm:
            q = self.q_b_proj(self.q_a_layernorm(q))
        q, turned = op.split(q.reshape(tokens, heads, -1), [sizes.key_size], axis=2)
        q = self.k_b_proj(q.reshape(tokens, -1)).reshape(tokens, heads, -1)
        q = op.concat([q, rotate(turned, rope, batch)], 2)
        latent = self.kv_a_layernorm(latent).reshape(tokens, 1, -1)
        k = op.concat([latent, rotate(k.reshape(tokens, 1, -1), rope, batch)], 2)
        y = attend(q, k, sizes.rank, batch, scale=sizes.scale)
        return self.o_proj(self.v_b_proj(y.reshape(tokens, -1)))
