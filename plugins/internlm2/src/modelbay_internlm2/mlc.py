"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings


def read_mlc(settings: Settings) -> MlcImport:
    missing = [] if "rope_scaling" in settings.values else ["rope_scaling"]
    # MLC has sorted the rows of wqkv already. Under this name they are not sorted again.
    return MlcImport(config=settings.values, rules=[Rename("wqkv", "qkv_proj")], missing=missing)
