"""How an engine is set up."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import attrs

from modelbay.engine.fields import Fields

MODES = {"interactive": 1, "local": 4, "server": 128}
"""How many sequences each mode runs at once."""
_PICTURE_SOURCES = ("file", "url")


@attrs.frozen(kw_only=True)
class Options:
    quantization: str | None
    device: str
    threads: int | None
    plugin: str | None
    conv_template: str | None
    mode: str
    max_num_sequence: int
    context_window_size: int | None
    max_total_seq_length: int | None
    prefill_chunk_size: int
    prefix_cache_mode: str
    picture_sources: Collection[str]

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        fields = Fields(values)
        mode = fields.choice("mode", MODES, "server")
        sources = fields.get("picture_sources", _PICTURE_SOURCES)
        if not isinstance(sources, list | tuple | set) or any(
            source not in _PICTURE_SOURCES for source in sources
        ):
            raise fields.error("picture_sources", f"must be a list out of {_PICTURE_SOURCES}")
        options = cls(
            quantization=fields.text("quantization"),
            device=fields.text("device", "auto"),
            threads=fields.integer("threads", None, 1, 256),
            plugin=fields.text("plugin"),
            conv_template=fields.text("conv_template"),
            mode=mode,
            max_num_sequence=fields.integer("max_num_sequence", MODES[mode], 1, 4096),
            context_window_size=fields.integer("context_window_size", None, 2),
            max_total_seq_length=fields.integer("max_total_seq_length", None, 2),
            prefill_chunk_size=fields.integer("prefill_chunk_size", 512, 1, 65536),
            prefix_cache_mode=fields.choice("prefix_cache_mode", ("radix", "disable"), "radix"),
            picture_sources=sources,
        )
        fields.finish()
        return options
