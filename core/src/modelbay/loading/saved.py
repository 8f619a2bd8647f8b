"""The options that `gen_config` and `compile` saved with a model."""

from collections.abc import Mapping
from typing import Any

from modelbay.cluster.parts import ParallelLayout
from modelbay.errors import RequestError
from modelbay.loading.budget import longest_context
from modelbay.loading.options import Options
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.source import Source
from modelbay.plugin import Settings

_WINDOWS = ("context_window_size", "sliding_window_size")
SAVED = (
    *_WINDOWS,
    "prefill_chunk_size",
    "attention_sink_size",
    "tensor_parallel_shards",
    "pipeline_parallel_stages",
)


def with_saved_options(
    source: Source, package: Package | None, given: Mapping[str, object]
) -> dict[str, Any]:
    """Merge the options: those given win over the library's, and those over the folder's."""
    options = {name: value for name, value in given.items() if value is not None}
    saved = [package.about.section("options")] if package else []
    saved.append(source.folder.saved_options())
    for settings in saved:
        values = _in_use(settings)
        if any(name in options for name in (*_WINDOWS, "max_total_seq_length")):
            values = {name: value for name, value in values.items() if name not in _WINDOWS}
        options = values | options
    return options


def to_save(source: Source, given: Mapping[str, Any]) -> dict[str, int]:
    """The given options that can be saved with a model, checked as an engine would check them."""
    options = {name: given[name] for name in SAVED if given.get(name) not in (None, -1)}
    read = Options.read(options)
    split = ParallelLayout(read.pipeline_parallel_stages, read.tensor_parallel_shards)
    split.check(source.name, source.config)
    context, longest = read.context_window_size, longest_context(source.config)
    if context and context > longest:
        raise RequestError(
            f"The window is {context}, but this model's context is {longest} tokens."
        )
    return options


def _in_use(settings: Settings) -> dict[str, int]:
    """The saved options that are set. MLC writes -1 for one that is unset."""
    names = (name for name in SAVED if name in settings and settings.number(name) >= 0)
    return {name: settings.size(name) if settings.number(name) else 0 for name in names}
