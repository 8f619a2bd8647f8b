"""The attention operation, and the usual self-attention layer around it."""

import functools

from tvm.relax.frontend.nn import Module, Tensor, op

from modelbay.layers.batch import Batch
from modelbay.layers.linear import Linear
from modelbay.layers.operations import Attend, KVCache, emit, fixed_shape, has_rows_of
from modelbay.layers.within_row import rotate, rowwise
from modelbay.plugin import Rope


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | int | None,
    batch: Batch | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    both_ways: bool = False,
    cache: KVCache | bool = True,
    span: int | None = None,
) -> Tensor:
    """Softmax attention of each token over its sequence. Returns [tokens, heads, value size].

    `q` is [tokens, heads, size], `k` is [tokens, kv_heads, size] and `v` is
    [tokens, kv_heads, value size]. Each KV head serves `heads / kv_heads` consecutive query heads.
    If `v` is an integer, the values are the first `v` elements of each key, and are not cached a
    second time.

    To share a KV cache, pass the same `KVCache` to several layers. The first one writes it, and the
    later ones pass `None` for `k` and `v`. With `cache=False` nothing is cached, as in an encoder:
    a whole text is then one span in one step.

    With a cache, `window` only limits how far back a token sees. `bias` is indexed by the key's
    position minus the query's, from `-reach` to `reach`; greater distances use the nearest end.

    Args:
        batch: may be `None` in a vision tower. Attention is then bidirectional within `span` rows.
        scale: multiplies the scores; `size ** -0.5` by default.
        window: a sliding window. A token sees those that are fewer than `window` positions away.
        softcap: bounds the scaled scores as `softcap * tanh(score / softcap)`.
        slopes: [heads]. A score falls by its head's slope for each position of distance (ALiBi).
        bias: [heads, 2 * reach + 1], added to the scores. The middle entry is for distance 0.
        sinks: [heads]. An attention sink: one more score in each head's softmax, with no value.
        both_ways: a token also sees the later tokens of its span; see the hook `place_tokens`.
        cache: `True` for a KV cache of the layer's own, a shared `KVCache`, or `False` for none.
        span: without a batch, the length of each independent sequence; by default, all the rows.
    """
    if q.ndim != 3:
        raise ValueError(f"attend takes queries of [tokens, heads, size], but got {q}")
    heads, size = fixed_shape(q, skip=True)
    kept = None if batch is None or cache is False else KVCache() if cache is True else cache
    values_in_keys = isinstance(v, int)
    if isinstance(size_of_values := v, int) and k is not None:
        if not 0 < size_of_values <= k.shape[-1]:
            raise ValueError(f"attend cannot take {v} values from keys of {k.shape[-1]}")
        v = rowwise(lambda keys: keys[..., :size_of_values], k)
    if k is None or not isinstance(v, Tensor):
        if kept is None or kept.writer is None or k is not v:
            raise ValueError("attend needs keys and values, or a KVCache that has been written")
        kv_heads, key_size, value_size = kept.writer.kv_shape
        values_in_keys = kept.writer.values_in_keys
        if kept.writer.window and (window is None or window > kept.writer.window):
            raise ValueError(f"this KVCache keeps only a window of {kept.writer.window} tokens")
    else:
        if not all(x.ndim == 3 and has_rows_of(x, q) for x in (k, v)) or k.shape[1] != v.shape[1]:
            raise ValueError(f"attend takes [tokens, kv_heads, size], but got {k} and {v}")
        if kept is not None and kept.writer is not None:
            raise ValueError("a KVCache takes the keys and values of one layer only")
        (kv_heads, key_size), value_size = fixed_shape(k, skip=True), v.shape[2]
    if heads % kv_heads or key_size != size:
        raise ValueError("attend needs kv_heads to divide heads, and keys as wide as queries")
    if batch is not None and (span is not None or not has_rows_of(q, batch.tokens)):
        raise ValueError(f"with a batch, attend takes a row for each token and no span; got {q}")
    if window is not None and window < 1:
        raise ValueError(f"a window holds at least the token itself, not {window}")
    for name, each in (("slopes", slopes), ("sinks", sinks)):
        if each is not None and fixed_shape(each) != (heads,):
            raise ValueError(f"attend takes {name} of [{heads}], but got {each}")
    if bias is not None and (bias.ndim != 2 or bias.shape[0] != heads or bias.shape[1] % 2 == 0):
        raise ValueError(f"attend takes a bias of [{heads}, 2 * reach + 1], but got {bias}")
    operation = Attend(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=size,
        value_dim=value_size,
        scale=size**-0.5 if scale is None else scale,
        window=window,
        softcap=softcap,
        has_keys=k is not None,
        values_in_keys=values_in_keys,
        has_slopes=slopes is not None,
        bias_reach=None if bias is None else bias.shape[1] // 2,
        has_sinks=sinks is not None,
        both_ways=both_ways or batch is None,
        batched=batch is not None,
        span=span,
        cache=kept,
        shares_cache=isinstance(cache, KVCache),
    )
    if kept is not None and kept.writer is None:
        kept.writer = operation
    return emit(operation, [q, k, v, slopes, bias, sinks], [q.shape[0], heads, value_size])


class Attention(Module):
    """Self-attention: `forward(x, batch)` keeps the shape [tokens, width].

    `qkv_proj` holds the rows of all queries, then all keys, then all values. For any other
    structure, write your own layer around `rotate` and `attend`, as this one does.

    Args:
        window, scale, softcap, both_ways, cache: as for `attend`.
        q_norm, k_norm: applied to [tokens * heads, head_dim] of the queries and keys, before rope.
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
        both_ways: bool = False,
        cache: bool = True,
    ) -> None:
        if heads % kv_heads or (rope and rope.dims > head_dim):
            raise ValueError("Attention needs kv_heads to divide heads, and rope to fit a head")
        self.qkv_proj = Linear(width, (heads + 2 * kv_heads) * head_dim, bias=qkv_bias)
        self.o_proj = Linear(heads * head_dim, width, bias=output_bias)
        self.q_norm, self.k_norm, self.rope = q_norm, k_norm, rope
        self._heads, self._kv_heads, self._head_dim = heads, kv_heads, head_dim
        self._attend = functools.partial(
            attend, window=window, scale=scale, softcap=softcap, both_ways=both_ways, cache=cache
        )

    def forward(
        self, x: Tensor, batch: Batch, *, bias: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """`bias` and `sinks` are as for `attend`."""
        qkv = self.qkv_proj(x).reshape(x.shape[0], -1, self._head_dim)
        q, k, v = op.split(qkv, [self._heads, self._heads + self._kv_heads], axis=1)
        q = rotate(_each_head(self.q_norm, q), self.rope, batch)
        k = rotate(_each_head(self.k_norm, k), self.rope, batch)
        y = self._attend(q, k, v, batch, bias=bias, sinks=sinks)
        return self.o_proj(y.reshape(x.shape[0], -1))


def _each_head(norm: Module | None, x: Tensor) -> Tensor:
    tokens, heads, size = x.shape
    return x if norm is None else norm(x.reshape(tokens * heads, size)).reshape(tokens, heads, size)
