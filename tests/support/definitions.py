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


def attention(attend, qkv, angles):
    half, size = attend.rotated // 2, attend.head_dim
    heads = qkv.reshape(len(qkv), -1, size).astype(float)
    pairs = [slice(0, 2 * half, 2), slice(1, 2 * half, 2)]
    first, second = pairs if attend.interleaved else [slice(0, half), slice(half, 2 * half)]
    turned = heads[:, : attend.heads + attend.kv_heads]
    x, y = turned[..., first].copy(), turned[..., second].copy()
    cos, sin = angles[:, None, :half], angles[:, None, half:]
    turned[..., first], turned[..., second] = x * cos - y * sin, y * cos + x * sin
    q, k, v = np.split(heads.swapaxes(0, 1), [attend.heads, attend.heads + attend.kv_heads])
    k, v = (np.repeat(each, attend.heads // attend.kv_heads, axis=0) for each in (k, v))
    scores = q @ k.mT * attend.scale
    if attend.softcap:
        scores = attend.softcap * np.tanh(scores / attend.softcap)
    distance = np.subtract.outer(np.arange(len(qkv)), np.arange(len(qkv)))
    weights = np.exp(scores) * ((distance >= 0) & (distance < (attend.window or len(qkv))))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(qkv), -1)


def low_rank(x, adapters, down, up):
    """Each row's term. A number that is no adapter's gives none."""
    terms = np.einsum("ri,aki,ako->aro", x.astype(float), down, up)
    return sum(term * (adapters == number)[:, None] for number, term in enumerate(terms))
