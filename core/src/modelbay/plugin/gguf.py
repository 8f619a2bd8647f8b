"""What a plugin says about a GGUF file."""

from collections.abc import Mapping
from typing import Any

import attrs

from modelbay.manifest.converters import as_tuple
from modelbay.plugin.config import Settings
from modelbay.plugin.mapping import Reorder, Rule


@attrs.frozen(kw_only=True)
class GgufImport:
    """How a family's GGUF files differ from what the core reads in all of them."""

    keys: Mapping[str, str | None] = attrs.field(factory=dict)
    """The file's further keys, such as `ssm.state_size`, each with its name in config.json, or with
    `None` if it goes into `config` or changes nothing. A file with any other key is refused."""
    config: Mapping[str, Any] = attrs.field(factory=dict)
    """Values for config.json that replace the core's, or that the architecture's name implies."""
    rules: tuple[Rule, ...] = attrs.field(default=(), converter=as_tuple)
    """They undo the converter's changes, before the rules of `parameter_map` apply."""
    stripping: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """The tokens that swallow the white space after them, which a GGUF file cannot say."""
    space_after_control: bool = False
    """Whether SentencePiece puts a space before text that follows a control token, as with
    transformers' `legacy`. The file cannot say that either."""


def unpair_rotary_rows(settings: Settings) -> list[Rule]:
    """Rules for the families whose converter puts the two rows that rope turns side by side."""
    size, kv_heads = settings.size("head_dim"), settings.size("num_key_value_heads")
    heads, in_head = settings.size("num_attention_heads"), [*range(0, size, 2), *range(1, size, 2)]
    rotated = [head * size + row for head in range(heads + kv_heads) for row in in_head]
    values = range(len(rotated), len(rotated) + kv_heads * size)
    return [
        Reorder("self_attn.q_proj", rotated[: heads * size]),
        Reorder("self_attn.k_proj", rotated[: kv_heads * size]),
        Reorder("self_attn.qkv_proj", [*rotated, *values]),
    ]
