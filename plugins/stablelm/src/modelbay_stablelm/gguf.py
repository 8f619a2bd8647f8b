"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Reshape, Settings


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    tensors = checkpoint.tensor_shapes()
    parallel = "model.layers.0.post_attention_layernorm.weight" not in tensors
    return GgufImport(
        # The converter writes true when the config omits this key, although the default is false.
        # So it is inferred from the tensors.
        keys={"use_parallel_residual": None},
        config={
            "use_parallel_residual": parallel,
            "qk_layernorm": "model.layers.0.self_attn.q_norm.weight" in tensors,
            "use_qkv_bias": settings.flag("attention_bias"),
        },
        rules=[Reshape("q_norm", (-1,)), Reshape("k_norm", (-1,))],
    )
