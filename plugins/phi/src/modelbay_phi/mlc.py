"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

_RULES = (
    Rename("^transformer.embd", "model.embed_tokens"),
    Rename("^transformer.h", "model.layers"),
    Rename("^lm_head.ln", "model.final_layernorm"),
    Rename("^lm_head.linear", "lm_head"),
    Rename("ln", "input_layernorm"),
    Rename("mixer.Wqkv", "self_attn.qkv_proj"),
    Rename("mixer.out_proj", "self_attn.o_proj"),
)


def read_mlc(settings: Settings) -> MlcImport:
    # MLC keeps neither of these keys, and drops the weights of the QK norms.
    missing = [key for key in ("rope_scaling", "qk_layernorm") if key not in settings.values]
    return MlcImport(config=settings.values, rules=_RULES, missing=missing)
