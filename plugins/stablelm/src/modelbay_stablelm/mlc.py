"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Settings


def read_mlc(settings: Settings) -> MlcImport:
    # MLC has no place for these, and leaves the heads' norms out.
    missing = [key for key in ("rope_scaling", "qk_layernorm") if key not in settings.values]
    return MlcImport(config=settings.values, missing=missing)
