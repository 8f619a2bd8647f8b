"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings


def read_mlc(settings: Settings) -> MlcImport:
    # MLC has sorted the rows of wqkv already. Under this name they are not sorted again.
    return MlcImport(config=settings.values, rules=[Rename("wqkv", "qkv_proj")])
