"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Fuse, GgufImport, Rename, Settings, unpair_rotary_rows

_NAMES = {
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
}


def read_gguf(settings: Settings) -> GgufImport:
    rules = [
        *unpair_rotary_rows(settings),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        *(Rename(*pair) for pair in _NAMES.items()),
    ]
    return GgufImport(config={"bias": settings.flag("attention_bias")}, rules=rules)
