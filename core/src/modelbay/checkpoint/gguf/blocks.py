"""Unpacks GGUF's quantized blocks into modelbay's weight formats, without changing any value."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from modelbay.quantization.formats import INT4, INT5, INT8, MXFP4, Format, Quantized
from modelbay.quantization.records import from_e8m0

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_Arrays = dict[str, np.ndarray]


@attrs.frozen
class BlockType:
    """A GGUF type: its weight format, the layout of a block, and how to unpack blocks."""

    format: Format
    fields: np.dtype
    _unpack: Callable[[np.ndarray], _Arrays]

    def read(self, rows: np.ndarray) -> Quantized:
        """Unpack raw rows of the shape [rows, bytes in a row]."""
        arrays = self._unpack(rows.view(self.fields)).items()
        flat: dict[str, Any] = {name: np.array(a).reshape(len(rows), -1) for name, a in arrays}
        return Quantized(self.format, **flat)


def _bits(packed: np.ndarray, width: int, run: int) -> np.ndarray:
    """Unpack numbers of `width` bits.

    Each `run` bytes hold several runs of numbers, the first run in the bytes' lowest bits.
    """
    runs = packed.reshape(*packed.shape[:2], -1, 1, run)
    numbers = runs >> np.arange(0, 8, width, dtype=np.uint8)[:, None] & np.uint8(2**width - 1)
    return numbers.reshape(*packed.shape[:2], -1)


def _signed(codes: np.ndarray, offset: int) -> np.ndarray:
    return codes.view(np.int8) - np.int8(offset)


def _five_bits(b: np.ndarray) -> np.ndarray:
    return _bits(b["low"], 4, 16) | _bits(b["high"], 1, 1) << 4


def _with_minimums(b: np.ndarray, codes: np.ndarray) -> _Arrays:
    """Unpack the scales of Q4_K and Q5_K: 8 scales and 8 minimums of 6 bits share 12 bytes."""
    scales, minimums, rest = np.split(b["scales"], 3, axis=2)
    return {
        "codes": codes,
        "scales": np.dstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "minimums": np.dstack([minimums & 63, rest >> 4 | minimums >> 6 << 4]),
        "block_scales": b["d"],
        "block_minimums": -b["m"],
    }


def _q2_k(b: np.ndarray) -> _Arrays:
    numbers = {"scales": b["scales"] & 15, "minimums": b["scales"] >> 4}
    blocks = {"block_scales": b["d"], "block_minimums": -b["m"]}
    return {"codes": _bits(b["low"], 2, 32), **numbers, **blocks}


def _q3_k(b: np.ndarray) -> _Arrays:
    codes = _bits(b["low"], 2, 32) | _bits(b["high"], 1, 32) << 2
    scales = _bits(b["scales"], 4, 8) | _bits(b["scales_high"], 2, 4) << 4
    return {"codes": _signed(codes, 4), "scales": _signed(scales, 32), "block_scales": b["d"]}


def _q6_k(b: np.ndarray) -> _Arrays:
    codes = _bits(b["low"], 4, 64) | _bits(b["high"], 2, 32) << 4
    scales = b["scales"].view(np.int8)
    return {"codes": _signed(codes, 32), "scales": scales, "block_scales": b["d"]}


def _iq4_xs(b: np.ndarray) -> _Arrays:
    scales = _bits(b["scales"], 4, 1) | _bits(b["scales_high"], 2, 1) << 4
    return {"codes": _bits(b["low"], 4, 16), "scales": _signed(scales, 32), "block_scales": b["d"]}


def _fields(**sizes: int) -> np.dtype:
    """A block's layout in file order: `d` and `m` are float16, and the others byte arrays."""
    return np.dtype(
        [(n, "<f2") if n in ("d", "m") else (n, "u1", (size,)) for n, size in sizes.items()]
    )


def _k_type(name: str, bits: int, **more: Any) -> Format:
    """The format of a K-quant, in whose blocks of 256 the groups' scales are quantized too."""
    return Format(name=name, bits=bits, block=256, signed_scales="minimums" not in more, **more)


BLOCK_TYPES = {
    "Q4_0": BlockType(
        INT4,
        _fields(d=2, low=16),
        lambda b: {"codes": _signed(_bits(b["low"], 4, 16), 8), "scales": b["d"]},
    ),
    "Q4_1": BlockType(
        Format(name="q4_1", bits=4, minimums=True),
        _fields(d=2, m=2, low=16),
        lambda b: {"codes": _bits(b["low"], 4, 16), "scales": b["d"], "minimums": b["m"]},
    ),
    "Q5_0": BlockType(
        INT5,
        _fields(d=2, high=4, low=16),
        lambda b: {"codes": _signed(_five_bits(b), 16), "scales": b["d"]},
    ),
    "Q5_1": BlockType(
        Format(name="q5_1", bits=5, minimums=True),
        _fields(d=2, m=2, high=4, low=16),
        lambda b: {"codes": _five_bits(b), "scales": b["d"], "minimums": b["m"]},
    ),
    "Q8_0": BlockType(
        INT8, _fields(d=2, low=32), lambda b: {"codes": b["low"].view(np.int8), "scales": b["d"]}
    ),
    "Q2_K": BlockType(
        _k_type("q2_k", 2, group=16, minimums=True, scale_bits=4),
        _fields(scales=16, low=64, d=2, m=2),
        _q2_k,
    ),
    "Q3_K": BlockType(
        _k_type("q3_k", 3, group=16, scale_bits=6),
        _fields(high=32, low=64, scales=8, scales_high=4, d=2),
        _q3_k,
    ),
    "Q4_K": BlockType(
        _k_type("q4_k", 4, minimums=True, scale_bits=6),
        _fields(d=2, m=2, scales=12, low=128),
        lambda b: _with_minimums(b, _bits(b["low"], 4, 32)),
    ),
    "Q5_K": BlockType(
        _k_type("q5_k", 5, minimums=True, scale_bits=6),
        _fields(d=2, m=2, scales=12, high=32, low=128),
        lambda b: _with_minimums(b, _bits(b["low"], 4, 32) | _bits(b["high"], 1, 32) << 4),
    ),
    "Q6_K": BlockType(
        _k_type("q6_k", 6, group=16, scale_bits=8),
        _fields(low=128, high=64, scales=16, d=2),
        _q6_k,
    ),
    "IQ4_NL": BlockType(
        Format(name="iq4_nl", bits=4, table=_IQ4_LEVELS),
        _fields(d=2, low=16),
        lambda b: {"codes": _bits(b["low"], 4, 16), "scales": b["d"]},
    ),
    "IQ4_XS": BlockType(
        _k_type("iq4_xs", 4, table=_IQ4_LEVELS, scale_bits=6),
        _fields(d=2, scales_high=2, scales=4, low=128),
        _iq4_xs,
    ),
    "MXFP4": BlockType(
        MXFP4,
        _fields(exponent=1, low=16),
        lambda b: {"codes": _bits(b["low"], 4, 16), "scales": from_e8m0(b["exponent"])},
    ),
}
"""The GGUF types that the kernels run without requantization."""
