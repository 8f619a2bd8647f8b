"""The quantizations that a user can name."""

import attrs

from modelbay.quantization.formats import Format
from modelbay.quantization.layout import Layout
from modelbay.quantization.rounding import MlcRounding, Rounding, round_nearest


@attrs.frozen
class Scheme:
    """Schemes with equal layouts share their libraries."""

    name: str
    layout: Layout
    rounding: Rounding = round_nearest
    calibrated: bool = False
    """Whether its 4-bit codes are chosen for the inputs that a text gives each matrix."""


def _mlc(name: str, body: Format, edges: Format, dtype: Format = Format.FLOAT16) -> Scheme:
    cache = "float32" if dtype is Format.FLOAT32 else "float16"
    return Scheme(name, Layout(body, edges, cache), MlcRounding(dtype))


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("q8", Layout(Format.INT8, Format.INT8)),
        Scheme("q4", Layout(Format.INT4, Format.INT8)),
        Scheme("q4_calibrated", Layout(Format.INT4, Format.INT8), calibrated=True),
        Scheme("q0f32", Layout(Format.FLOAT32, Format.FLOAT32, cache_dtype="float32")),
        Scheme("q0f16", Layout(Format.FLOAT16, Format.FLOAT16)),
        Scheme("q0bf16", Layout(Format.BFLOAT16, Format.BFLOAT16)),
        # In MLC, _0 and _1 differ in how the same codes are laid out.
        *(_mlc(f"q4f16_{n}", Format.INT4, Format.INT4) for n in (1, 0)),
        _mlc("q4f16_2", Format.INT4, Format.FLOAT16),
        *(_mlc(f"q4bf16_{n}", Format.INT4, Format.INT4, Format.BFLOAT16) for n in (1, 0)),
        _mlc("q4f32_1", Format.INT4, Format.INT4, Format.FLOAT32),
        *(_mlc(f"q3f16_{n}", Format.INT3, Format.INT3) for n in (1, 0)),
        Scheme("e4m3_e4m3_f16", Layout(Format.E4M3, Format.FLOAT16, float8_arithmetic=True)),
        Scheme("e5m2_e5m2_f16", Layout(Format.E5M2, Format.FLOAT16, float8_arithmetic=True)),
    )
}


def default_scheme(parameters: int) -> Scheme:
    """Four bits cost a small model much of its quality, and a large one little."""
    return SCHEMES["q8" if parameters < 1e9 else "q4"]
