"""The quantizations that a user can name."""

import attrs
import numpy as np

from modelbay.quantization.formats import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    INT3,
    INT4,
    INT5_BLOCKS,
    INT6,
    INT6_BLOCKS,
    INT6_FINE_BLOCKS,
    INT8,
    INT8_ROTATED,
    NORMAL4_BLOCKS,
    Format,
    Quantized,
)
from modelbay.quantization.layout import Layout
from modelbay.quantization.mixture import Mixture
from modelbay.quantization.rounding import MlcRounding, Rounding, round_as_declared
from modelbay.quantization.search import round_searched


@attrs.frozen
class Scheme:
    """A named quantization: a layout and its rounding. Equal layouts share their libraries."""

    name: str
    layout: Layout
    rounding: Rounding = round_as_declared
    calibrated: bool = False
    """Whether the body's codes are fitted to the activations of a calibration text."""
    mixture: Mixture | None = None
    """If set, the layout is complete only after this is applied to a model's parameters."""

    def with_cache(self, kv_cache_dtype: str) -> "Scheme":
        return attrs.evolve(self, layout=attrs.evolve(self.layout, chosen_cache=kv_cache_dtype))


def _mixed(name: str, body: Format, better: Format, share: float) -> Scheme:
    layout = Layout(body, INT6_FINE_BLOCKS)
    return Scheme(name, layout, round_searched, mixture=Mixture(better, share))


# The shares keep these within the sizes of llama.cpp's Q4_K_M, Q5_K_M and Q6_K.
_Q4_MIXED = _mixed("q4_mixed", NORMAL4_BLOCKS, INT5_BLOCKS, 0.48)
_Q5 = _mixed("q5", INT5_BLOCKS, INT6_BLOCKS, 0.33)
_Q6 = _mixed("q6", INT6_FINE_BLOCKS, INT8, 0)


def _search_the_head(rows: np.ndarray, format: Format) -> Quantized:
    """Search scales only for the head. Without calibration, the 4-bit body gains nothing by it."""
    return (round_searched if format == INT6 else round_as_declared)(rows, format)


def _mlc(name: str, body: Format, embeddings: Format, dtype: Format = FLOAT16) -> Scheme:
    cache = "float32" if dtype == FLOAT32 else "float16"
    return Scheme(name, Layout(body, embeddings, cache), MlcRounding(dtype))


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q8", Layout(INT8, INT8)),
        Scheme("q8_rotated", Layout(INT8_ROTATED, FLOAT16), round_searched),
        _Q6,
        _Q5,
        _Q4_MIXED,
        attrs.evolve(_Q4_MIXED, name="q4_mixed_calibrated", calibrated=True),
        Scheme("q4", Layout(INT4, INT6), _search_the_head),
        Scheme("q4_calibrated", Layout(INT4, INT8), calibrated=True),
        Scheme("q0f32", Layout(FLOAT32, FLOAT32, cache_dtype="float32")),
        Scheme("q0f16", Layout(FLOAT16, FLOAT16)),
        Scheme("q0bf16", Layout(BFLOAT16, BFLOAT16)),
        # In MLC, _0 and _1 differ in how the same codes are laid out.
        *(_mlc(f"q4f16_{n}", INT4, INT4) for n in (1, 0)),
        _mlc("q4f16_2", INT4, FLOAT16),
        *(_mlc(f"q4bf16_{n}", INT4, INT4, BFLOAT16) for n in (1, 0)),
        _mlc("q4f32_1", INT4, INT4, FLOAT32),
        *(_mlc(f"q3f16_{n}", INT3, INT3) for n in (1, 0)),
        Scheme("e4m3_e4m3_f16", Layout(E4M3, FLOAT16, float8_arithmetic=True)),
        Scheme("e5m2_e5m2_f16", Layout(E5M2, FLOAT16, float8_arithmetic=True)),
    )
}


def default_scheme(parameters: int, *, generates: bool = True) -> Scheme:
    """The quantization for a model of this size, if the user names none.

    Four bits cost a small model much of its quality, and a large one little. An embedding is stored
    and compared with those of other programs, so it must stay close to the unquantized one at any
    size.
    """
    if not generates:
        return SCHEMES["q8_rotated"]
    return SCHEMES["q8" if parameters < 1e9 else "q4_mixed"]
