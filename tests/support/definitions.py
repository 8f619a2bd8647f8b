"""What kernels must compute, in plain NumPy."""

import math

import numpy as np

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "quick_gelu": lambda x: x * (1 + np.tanh(0.851 * x)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x.clip(0),
    "relu2": lambda x: x.clip(0) ** 2,
}


def attention(attend, q, k, v, slopes=None, bias=None, sinks=None, ends=None):
    """Of one sequence, as [tokens, heads, size]. A token sees those before its `ends`."""
    k, v = (np.repeat(each, attend.heads // attend.kv_heads, axis=1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k) * attend.scale
    if attend.softcap:
        scores = attend.softcap * np.tanh(scores / attend.softcap)
    places = np.arange(len(q))
    ahead = places - places[:, None]
    if slopes is not None:
        scores -= slopes[:, None, None] * np.abs(ahead)
    if bias is not None:
        scores += bias[:, ahead.clip(-attend.bias_reach, attend.bias_reach) + attend.bias_reach]
    seen = places < (places + 1 if ends is None else ends)[:, None]
    distance = np.abs(ahead) if attend.cache is None else -ahead
    weights = np.exp(scores) * (seen & (distance < (attend.window or len(q))))
    totals = weights.sum(-1) + (0 if sinks is None else np.exp(sinks)[:, None])
    return np.einsum("hqk,khd->qhd", weights / totals[..., None], v).reshape(len(q), -1)


def low_rank(x, adapters, down, up):
    """Each row's term. A number that is no adapter's gives none."""
    terms = np.einsum("ri,aki,ako->aro", x.astype(float), down, up)
    return sum(term * (adapters == number)[:, None] for number, term in enumerate(terms))
