"""What `import_gguf` returns, and rules that several families' GGUF files need."""

from collections.abc import Mapping

import attrs

from modelbay.manifest.converters import as_tuple
from modelbay.plugin.config import Settings
from modelbay.plugin.mapping import Reorder, Rule


@attrs.frozen(kw_only=True)
class GgufImport:
    """What a family's GGUF files need beyond the keys and tensors that the core understands."""

    keys: Mapping[str, str | None] = attrs.field(factory=dict)
    """Extra GGUF keys, such as `ssm.state_size`, mapped to their names in config.json. Map a key to
    `None` if it only feeds `config` or has no effect. A file with an unknown key is refused."""
    config: Mapping[str, object] = attrs.field(factory=dict)
    """Values for config.json that override the core's, or that the architecture implies."""
    rules: tuple[Rule, ...] = attrs.field(default=(), converter=as_tuple)
    """Rules that undo the changes of llama.cpp's converter. They run before `parameter_map`'s."""
    stripping: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Tokens that swallow the whitespace after them (`rstrip`), which GGUF does not record."""
    space_after_control: bool = False
    """Whether SentencePiece puts a space before text that follows a control token, as with
    transformers' `legacy`. GGUF does not record this either."""


def unpair_rotary_rows(settings: Settings) -> list[Rule]:
    """Rules that undo llama.cpp's permutation of the query and key rows.

    For some families, its converter makes the two rows of each rope pair adjacent.
    """
    size, kv_heads = settings.size("head_dim"), settings.size("num_key_value_heads")
    heads, in_head = settings.size("num_attention_heads"), [*range(0, size, 2), *range(1, size, 2)]
    rotated = [head * size + row for head in range(heads + kv_heads) for row in in_head]
    values = range(len(rotated), len(rotated) + kv_heads * size)
    return [
        Reorder("self_attn.q_proj", rotated[: heads * size]),
        Reorder("self_attn.k_proj", rotated[: kv_heads * size]),
        Reorder("self_attn.qkv_proj", [*rotated, *values]),
    ]
