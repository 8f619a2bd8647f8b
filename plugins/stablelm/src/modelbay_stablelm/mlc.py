"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Settings


def read_mlc(settings: Settings) -> MlcImport:
    # MLC keeps neither of these keys, and drops the weights of the QK norms.
    missing = [key for key in ("rope_scaling", "qk_layernorm") if key not in settings.values]
    return MlcImport(config=settings.values, missing=missing)
