"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Settings


def read_mlc(settings: Settings) -> MlcImport:
    """The tensors need no rules: MLC fuses them as this plugin does."""
    # MLC keeps only Llama 3's rope scaling. It writes null for other kinds and for rope_parameters.
    missing = [] if "rope_scaling" in settings else ["rope_scaling"]
    # MLC's sliding_window_size is a cache with attention sinks, set by its own flags. It is not
    # Mistral's window.
    if settings.text("model_type") == "mistral" and "sliding_window" not in settings.values:
        missing.append("sliding_window")
    return MlcImport(config=settings.values, missing=missing)
