"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Rename, Settings

_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.router",
}


def read_gguf(settings: Settings) -> GgufImport:
    yarn = settings.section("rope_scaling").values
    # Older files lack `truncate`, and hold models that do not truncate.
    rope = {"truncate": False, **yarn} if yarn else {"rope_type": "default"}
    rules = [Rename(*pair) for pair in _NAMES.items()]
    return GgufImport(config={"rope_scaling": rope}, rules=rules)
