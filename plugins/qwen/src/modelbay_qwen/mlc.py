"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

_RULES = (
    Rename("c_attn", "qkv_proj"),
    Rename("moe_gate_up_proj.weight", "experts.gate_up_proj"),
    Rename("moe_down_proj.weight", "experts.down_proj"),
)


def read_mlc(settings: Settings) -> MlcImport:
    # MLC keeps neither YaRN, which many fine-tunes switch on, nor the windows.
    missing = [key for key in ("rope_scaling", "use_sliding_window") if key not in settings.values]
    return MlcImport(config=settings.values, rules=_RULES, missing=missing)
