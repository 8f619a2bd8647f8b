"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Rename, Rule, Settings
from modelbay_gemma.norms import SUBTRACT_ONE

_KEYS = {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attention.sliding_window_pattern": "sliding_window_pattern",
}
_LAYERS_AT_27B = {"gemma2": 46, "gemma3_text": 62}


def read_gguf(settings: Settings) -> GgufImport:
    kind, rules = settings.text("model_type"), list[Rule]()
    config: dict[str, object] = {"query_pre_attn_scalar": settings.size("head_dim")}
    # GGUF does not record `query_pre_attn_scalar`. It is `head_dim` in every published model but
    # those of 27B.
    if settings.size("num_hidden_layers") == _LAYERS_AT_27B.get(kind):
        heads = settings.size("num_attention_heads")
        config["query_pre_attn_scalar"] = settings.size("hidden_size") // heads
    if kind == "gemma3_text" and "sliding_window" not in settings:
        config["sliding_window_pattern"] = 1
    if kind != "gemma":
        rules += [
            Rename("post_attention_layernorm", "pre_feedforward_layernorm"),
            Rename("post_attention_norm", "post_attention_layernorm"),
            Rename("post_ffw_norm", "post_feedforward_layernorm"),
        ]
    return GgufImport(keys=_KEYS, config=config, rules=[*rules, *SUBTRACT_ONE])
