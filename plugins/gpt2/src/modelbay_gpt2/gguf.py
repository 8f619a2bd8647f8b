"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Rename, Settings

_NAMES = {
    "^model": "",
    "^position_embd": "wpe",
    "input_layernorm": "ln_1",
    "self_attn": "attn",
    "post_attention_layernorm": "ln_2",
    "up_proj": "fc1",
    "down_proj": "fc2",
}


def read_gguf(settings: Settings) -> GgufImport:
    config = {
        "n_inner": settings.size("intermediate_size"),
        "layer_norm_epsilon": settings.positive("layer_norm_eps"),
        "multi_query": settings.size("num_key_value_heads") == 1,
    }
    return GgufImport(config=config, rules=[Rename(*pair) for pair in _NAMES.items()])
