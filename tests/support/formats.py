"""Matrices in the core's formats and in others, and what their weights are by definition."""

import attrs
import numpy as np

from modelbay.checkpoint.rows import joined_rows
from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.pipeline.weights.pack import matrix_pieces
from modelbay.plugin import Format, Quantization, Quantized
from modelbay.quantization.formats import (
    FORMATS,
    INT5,
    INT5_BLOCKS,
    INT6,
    INT6_FINE_BLOCKS,
    NORMAL4_BLOCKS,
    RowRange,
)
from modelbay.quantization.panels import Packing, padded_places

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
Q4_K = Format(name="q4_k", bits=4, minimums=True, block=256, scale_bits=6)
Q6_K = Format(name="q6_k", bits=6, group=16, block=256, scale_bits=8, signed_scales=True)
Q5_1 = Format(name="q5_1", bits=5, minimums=True)
IQ4_NL = Format(name="iq4_nl", bits=4, table=_NONLINEAR)
MXFP4 = Format(name="mxfp4", bits=4, scales="e8m0", table=(*_E2M1, *(-x for x in _E2M1)))
PUBLISHED = [Q4_K, Q6_K, Q5_1, IQ4_NL, MXFP4]
"""Shaped like the GGUF types of these names."""
UNUSUAL = [
    Format(name="two", bits=2, group=16, minimums=True, block=256, scale_bits=4),
    Format(name="seven", bits=7, group=64, scales="float32"),
    Format(name="eight", bits=8, group=16, zeros=True),
    Format(name="curve", bits=3, group=48, table=np.sinh(np.linspace(-1.5, 1.4, 8))),
]
"""The rest of what a descriptor can say."""
CORE = [*FORMATS.values(), INT5, INT6, INT5_BLOCKS, INT6_FINE_BLOCKS, NORMAL4_BLOCKS]
MIXED = Quantization(
    name="mixed",
    body=Q5_1,
    embeddings=Q6_K,
    exceptions={
        "qkv_proj": [(128, Q4_K), (32, Q6_K)],
        "gate_up_proj": [(160, IQ4_NL), (160, MXFP4)],
        "down_proj": Q4_K,
    },
)
"""For the tiny Llama."""


def stored(shape, format, seed=0):
    """Random codes and scales, for weights of about unit size. The first row has the top code."""
    random, (rows, columns) = np.random.default_rng(seed), shape
    if format.floats:
        codes = (random.normal(size=shape) * (60 if format.is_float8 else 1)).astype(format.dtype)
        scales = random.uniform(0.01, 0.02, (rows, -(-columns // 64))).astype("f4")
        return (
            Quantized(format, codes, scales, 64) if format.is_float8 else Quantized(format, codes)
        )
    least, most = format.code_range
    groups, arrays = (rows, -(-columns // format.group)), {}
    codes = random.integers(least, most + 1, shape).astype(format.dtype)
    codes[0] = np.argmax(format.table) if format.table else most
    step = 2 / max(map(abs, format.table or (least, most)))
    if format.zeros:
        arrays["zeros"] = random.integers(least // 2, most // 2, groups).astype("i1")
    for name, size in {"scales": step, "minimums": 1}.items():
        if name == "minimums" and not format.minimums:
            continue
        if format.block:
            low, high = format.scale_range if name == "scales" else (0, 2**format.scale_bits - 1)
            arrays[name] = random.integers(low, high + 1, groups).astype("i1" if low else "u1")
            blocks = random.uniform(-size, size, (rows, -(-columns // format.block))) / high
            arrays[f"block_{name}"] = blocks.astype(format.scales)
        elif format.scales == "e8m0":
            arrays[name] = np.exp2(random.integers(-5, 0, groups)).astype("f4")
        else:
            arrays[name] = random.uniform(-size, size, groups).astype(format.scales)
    return Quantized(format, codes, **arrays)


def in_16_bits(rows):
    """With scales that are powers of two, so that tensor cores need not round small codes."""
    powers = {name: np.sign(a) for name, a in rows.arrays().items() if "scales" in name}
    for name in list(powers)[-1:]:
        powers[name] = powers[name] / 4
    return attrs.evolve(rows, **powers)


def values(rows):
    """In float64, by the formulas in the manual and without the core's own decoding."""
    format, columns = rows.format, np.arange(rows.codes.shape[1])

    def each(name):
        own = getattr(rows, name).astype(float)[:, columns // rows.group]
        blocks = getattr(rows, f"block_{name}", None)
        return own if blocks is None else own * blocks.astype(float)[:, columns // format.block]

    weights = np.take(format.table, rows.codes) if format.table else rows.codes.astype(float)
    weights = weights - each("zeros") if format.zeros else weights
    weights = weights * each("scales") if format.has_codes else weights
    weights = weights + each("minimums") if format.minimums else weights
    return weights if rows.exponents is None else weights * 2.0 ** rows.exponents[:, None]


def tensor(rows, order=None):
    """Rows that are in memory, as a checkpoint would give them."""
    exact = values(rows).astype("f4")[:, slice(None) if order is None else order.argsort()]
    coding = Coding(rows.format, rows.group, lambda *span: rows.rows(slice(*span)), order)
    coding = coding if rows.format.has_codes else None
    return StoredTensor("matrix", exact.shape, "F32", lambda a, b: exact[a:b], coding)


def pack(matrix, ranges, **arrangement):
    """The `Packing` of a tensor whose ranges are (rows, format), and the words it describes."""
    packing = Packing(
        ranges=tuple(RowRange(*each) for each in ranges), inputs=matrix.shape[1], **arrangement
    )
    words = np.zeros(packing.shape, np.uint32)
    for piece in matrix_pieces(packing, matrix, [format for _, format in ranges]):
        for offset, array in piece():
            words[offset // 4 :][: array.size] = array.reshape(-1).view(np.uint32)
    return packing, words


def packed(rows, gated=False, stack=1):
    """The same for rows in one format, or for float32 weights."""
    rows = rows if isinstance(rows, Quantized) else Quantized(FORMATS["float32"], rows)
    return pack(tensor(rows), [(len(rows.codes) // stack, rows.format)], gated=gated, stack=stack)


def packed_bias(bias, packing):
    padded = np.zeros(packing.padded_rows, np.float32)
    padded[padded_places(len(bias), packing.gated, packing.stack)] = bias
    return padded


def random_matrix(ranges, inputs, gated=False, stack=1):
    """A packing, its words, and the weights, for ranges of (rows, format)."""
    sizes = [size for size, _ in ranges]
    parts = [tensor(stored((n * stack, inputs), f, seed)) for seed, (n, f) in enumerate(ranges)]
    matrix = parts[0] if len(parts) == 1 else joined_rows("matrix", sizes, parts)
    return *pack(matrix, ranges, gated=gated, stack=stack), matrix.whole().astype(float)
