"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

# MLC has sorted the rows into queries, keys and values already.
_RULES = (Rename("query_key_value", "qkv_proj"),)


def read_mlc(settings: Settings) -> MlcImport:
    # MLC does not read this family's `rotary_emb_base`, and writes a `rope_theta` of 10000.
    config = {key: value for key, value in settings.values.items() if key != "rope_theta"}
    missing = [
        key
        for key in ("rotary_emb_base", "rope_scaling", "hidden_act")
        if key not in settings.values
    ]
    return MlcImport(config=config, rules=_RULES, missing=missing)
