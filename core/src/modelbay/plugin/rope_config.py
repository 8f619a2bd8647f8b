"""Reading rope from a config, in the spellings of transformers 4 and 5."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import attrs

from modelbay.errors import CheckpointError
from modelbay.manifest.rope import Rope, Scaling
from modelbay.plugin.config import Settings


def read_rope(
    settings: Settings,
    *,
    head_dim: int,
    context_length: int,
    theta: float = 10000.0,
    fraction: float = 1.0,
    interleaved: bool = False,
) -> Rope:
    """The rope that `settings` describes. `theta` and `fraction` are the family's defaults."""
    old = settings.section("rope_scaling")
    section = old if old.values else settings.section("rope_parameters")
    outer = Settings({**settings.values, **settings.section("rope_parameters").values})
    section.require("llama_4_scaling_beta", 0)
    section.require("alpha", 1)
    fraction = section.positive(_FRACTION, outer.positive(_FRACTION, fraction))
    dims = int(head_dim * fraction)
    if dims % 2 or not 2 <= dims <= head_dim:
        raise CheckpointError(
            f"config.json asks to rotate {dims} values of each head of {head_dim}, but rope needs "
            f'an even number within the head. Check "head_dim" and "{_FRACTION}".'
        )
    theta = section.positive("rope_theta", outer.positive("rope_theta", theta))
    plain = Rope(dims=dims, theta=theta, interleaved=interleaved)
    original = settings.size(_ORIGINAL, section.size(_ORIGINAL, context_length))
    match _scaling(section):
        case "linear":
            return attrs.evolve(plain, scaling="linear", factor=section.positive("factor"))
        case "dynamic":
            factor = section.positive("factor")
            return attrs.evolve(
                plain, scaling="dynamic", factor=factor, original_context=context_length
            )
        case "llama3":
            return _llama3(attrs.evolve(plain, original_context=original), section)
        case "yarn":
            return _yarn(attrs.evolve(plain, original_context=original), section, context_length)
        case "longrope" | "su":
            rope = attrs.evolve(plain, original_context=original)
            return _longrope(rope, section, context_length)
    return plain


def read_rope_of_three_axes(
    settings: Settings, sections: Sequence[int], *, in_turn: bool, **others: Any
) -> Rope:
    """Read a multimodal rope (M-RoPE), whose pairs `mrope_section` divides among three axes.

    `sections` is that key's default. Each axis takes a contiguous run of pairs; with `in_turn`, the
    axes alternate pair by pair (`mrope_interleaved`). `others` go to `read_rope`.
    """
    values = dict(settings.values)
    for name in ("rope_parameters", "rope_scaling"):
        section = settings.section(name)
        section.require("mrope_interleaved", in_turn)
        sections = [int(size) for size in section.numbers("mrope_section", sections)]
        values[name] = {
            key: "default" if value == "mrope" else value
            for key, value in section.values.items()
            if not key.startswith("mrope_")
        }
    rope = read_rope(Settings(values, settings.source), **others)
    pairs = rope.dims // 2
    if len(sections) != 3 or min(sections) < 0 or not (in_turn or sum(sections) == pairs):
        raise CheckpointError(
            f'{settings.source} has the "mrope_section" {sections}, but it must share {pairs} '
            "pairs among three axes. Restore the publisher's file."
        )
    if in_turn:
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
    return attrs.evolve(rope, axes=axes)


_FRACTION = "partial_rotary_factor"
_ORIGINAL = "original_max_position_embeddings"


def _scaling(section: Settings) -> str:
    for key in ("rope_type", "type"):
        if key in section:
            return section.choice(key, (*get_args(Scaling), "su"))
    if unexplained := section.values.keys() - {"rope_theta", _FRACTION}:
        raise CheckpointError(
            f'{section.source} has {", ".join(sorted(unexplained)):.200} but no "rope_type". '
            f"Add one of {', '.join(get_args(Scaling))}."
        )
    return "default"


def _llama3(rope: Rope, section: Settings) -> Rope:
    slow, fast = section.positive("low_freq_factor"), section.positive("high_freq_factor")
    if fast <= slow:
        raise section.error("high_freq_factor", "it must be above low_freq_factor")
    factor = section.positive("factor")
    return attrs.evolve(rope, scaling="llama3", factor=factor, slow_turns=slow, fast_turns=fast)


def _yarn(rope: Rope, section: Settings, context_length: int) -> Rope:
    factor = section.positive("factor", context_length / rope.original_context)

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    above, below = section.number("mscale", 0), section.number("mscale_all_dim", 0)
    magnitude = gain(above) / gain(below) if above and below else gain(1)
    # `attn_factor` comes from YaRN's reference code. transformers ignores it, but publishers set it
    # to undo the gain.
    magnitude *= section.positive("attn_factor", 1)
    section.require("extrapolation_factor", 1)
    return attrs.evolve(
        rope,
        scaling="yarn",
        factor=factor,
        magnitude=section.positive("attention_factor", magnitude),
        slow_turns=section.positive("beta_slow", 1),
        fast_turns=section.positive("beta_fast", 32),
        truncate=section.flag("truncate", True),
    )


def _longrope(rope: Rope, section: Settings, context_length: int) -> Rope:
    for key in ("short_factor", "long_factor"):
        factors = section.numbers(key)
        if len(factors) != rope.dims // 2 or min(factors) <= 0:
            raise section.error(key, f"it must hold {rope.dims // 2} numbers above 0")
    section.require("short_mscale")
    section.require("long_mscale")
    factor = section.positive("factor", context_length / rope.original_context)
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(rope.original_context, 2)))
    return attrs.evolve(
        rope,
        scaling="longrope",
        factor=factor,
        magnitude=section.positive("attention_factor", magnitude),
        short_factors=section.numbers("short_factor"),
        long_factors=section.numbers("long_factor"),
    )
