"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings


def read_mlc(settings: Settings) -> MlcImport:
    missing = [] if "rope_scaling" in settings.values else ["rope_scaling"]
    # MLC has already regrouped the rows of wqkv. The rename keeps `Regroup` from matching.
    return MlcImport(config=settings.values, rules=[Rename("wqkv", "qkv_proj")], missing=missing)
