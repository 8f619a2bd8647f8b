"""Translates MLC-LLM's options and request fields into the engine's."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.loading.options import needs_draft_model
from modelbay.progress import notice

Named = tuple[str, str | None]
"""A model's name, and its library if one was given."""

_RENAMED = {
    "max_total_sequence_length": "max_total_seq_length",
    "max_single_sequence_length": "context_window_size",
}
_UNSET = {
    "attention_sink_size": -1,
    "context_window_size": -1,
    "sliding_window_size": -1,
    "spec_draft_length": 0,
    "prefill_mode": "hybrid",
    "enable_debug": False,
    "enable_tracing": False,
}
"""The value with which MLC marks each option as unused."""
_WITHOUT_EFFECT = {
    "enable_debug": "there are no /debug routes, and debug_config is always accepted",
    "enable_tracing": "no trace is kept, but the metrics count the work",
    "kv_cache_page_size": "the size of a page is fixed",
    "kv_state_kind": "the model decides it",
    "max_history_size": "the engine keeps what it needs to roll back",
    "opt": "the compiler chooses its optimizations",
    "prefill_mode": "prefill always shares its steps with decoding",
    "prefix_cache_max_num_recycling_seqs": "the prefix cache is limited in tokens",
}
"""Options that cannot change a reply, and why they mean nothing here."""


def engine_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Translate MLC's options. Unknown ones pass through, for the engine to refuse."""
    options = {_RENAMED.get(name, name): v for name, v in given.items() if v is not None}
    options = {name: value for name, value in options.items() if value != _UNSET.get(name)}
    if options.get("prefix_cache_max_num_recycling_seqs") == 0:
        del options["prefix_cache_max_num_recycling_seqs"]
        options["prefix_cache_mode"] = "disable"
    for name, reason in _WITHOUT_EFFECT.items():
        if options.pop(name, None) is not None:
            notice(f"{name} has no effect: {reason}.")
    return options


def take_draft_model(options: dict[str, object], additional: Sequence[Named]) -> list[Named]:
    """Move the draft model, which MLC lists first among the additional models, into `options`.
    Returns the remaining models."""
    mode = options.get("speculative_mode", "disable")
    if "draft_model" in options or not needs_draft_model(mode):
        return list(additional)
    if not additional:
        raise RequestError(
            f"The speculative mode {mode} needs a draft model. Give it as the first of the "
            "additional models, or choose prompt_lookup."
        )
    options["draft_model"], options["draft_model_lib"] = additional[0]
    return list(additional[1:])


def request_fields(given: Mapping[str, object]) -> JsonObject:
    """Remove MLC's `debug_config` from a request, and make its `ignore_eos` a top-level field."""
    fields = dict(given)
    debug = Fields(given).section("debug_config")
    fields.pop("debug_config", None)
    if debug.flag("ignore_eos"):
        fields["ignore_eos"] = True
    debug.ignore("pinned_system_prompt", "grammar_execution_mode")
    debug.finish()
    return fields
