"""The keys of `config.json`, in the publisher's layout (`chatglm`) and transformers' (`glm`)."""

import re
from typing import Self

import attrs

from modelbay.plugin import CheckpointError, ModelConfig, Rope, Settings, read_rope

NAME_THE_BASE = (
    'Set "_name_or_path" in config.json to the model that this one comes from, such as '
    '"THUDM/chatglm3-6b"'
)
_PUBLISHED_RATIOS: dict[float, int] = {16: 2, 50: 3, 500: 3}
"""The generation by `rope_ratio`: each of these values was published by only one."""


@attrs.frozen(kw_only=True)
class GLMConfig(ModelConfig):
    intermediate_size: int
    activation: str = "silu"
    norm_eps: float
    rms_norm: bool = True
    final_norm: bool = True
    residual_after_norm: bool = False
    qkv_bias: bool
    linear_bias: bool = False
    qkv_by_head: bool = False
    """Whether the checkpoint interleaves queries, keys and values head by head."""
    tied: bool = False
    chatglm2: bool | None = False
    """Whether this is ChatGLM2. `None` if the files cannot tell it from ChatGLM3, whose prompts
    differ."""

    @classmethod
    def read_publisher(cls, settings: Settings, tokenizer_settings: Settings) -> Self:
        _refuse_other_architectures(settings)
        heads, head_dim = settings.size("num_attention_heads"), settings.size("kv_channels", 128)
        if head_dim % 4:
            raise settings.error("kv_channels", "rope needs a multiple of 4")
        grouped = settings.flag("multi_query_attention", False)
        linear_bias = settings.flag("add_bias_linear", False)
        chatglm2 = _is_chatglm2(settings, tokenizer_settings)
        return cls(
            layers=settings.size("num_layers"),
            hidden_size=settings.size("hidden_size"),
            heads=heads,
            kv_heads=settings.size("multi_query_group_num", 1) if grouped else heads,
            head_dim=head_dim,
            vocab_size=settings.size("padded_vocab_size", 65024),
            context_length=settings.size("seq_length", 2048),
            rope=_rope(head_dim, settings.positive("rope_ratio", 1), chatglm2),
            intermediate_size=settings.size("ffn_hidden_size"),
            norm_eps=settings.positive("layernorm_epsilon", 1e-5),
            rms_norm=settings.flag("rmsnorm", True),
            final_norm=settings.flag("post_layer_norm", True),
            residual_after_norm=settings.flag("apply_residual_connection_post_layernorm", False),
            qkv_bias=linear_bias or settings.flag("add_qkv_bias", False),
            linear_bias=linear_bias,
            qkv_by_head=not grouped,
            chatglm2=chatglm2,
        )

    @classmethod
    def read_transformers(cls, settings: Settings) -> Self:
        settings.require("vision_config")
        head_dim = settings.size("head_dim", 128)
        context = settings.size("max_position_embeddings", 131072)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads"),
            kv_heads=settings.size("num_key_value_heads", 2),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(
                settings, head_dim=head_dim, context_length=context, fraction=0.5, interleaved=True
            ),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1.5625e-7),
            qkv_bias=settings.flag("attention_bias", True),
            tied=settings.flag("tie_word_embeddings", False),
        )


def _refuse_other_architectures(settings: Settings) -> None:
    for key in ("position_encoding_2d", "inner_hidden_size"):
        if key in settings:
            raise CheckpointError(
                f'This is a first-generation ChatGLM (config.json has "{key}"), another '
                "architecture under the same model_type. Use ChatGLM2, ChatGLM3 or GLM-4."
            )
    if settings.number("quantization_bit", 0):
        reason = "modelbay quantizes weights itself. Use the original float16 checkpoint"
        raise settings.error("quantization_bit", reason)
    if "pre_seq_len" in settings:
        raise settings.error(
            "pre_seq_len", "P-tuning prefixes are not supported. Use the base model"
        )
    if "vision_config" in settings:
        raise settings.error("vision_config", "GLM-4V is not supported. Use a text model")


def _is_chatglm2(settings: Settings, tokenizer_settings: Settings) -> bool | None:
    """Infer the generation, or return `None`. ChatGLM2 and 3 share their keys, tensors and
    vocabulary, and differ only in their code."""
    name = settings.text("_name_or_path", "").lower()
    if generations := re.findall(r"(?:chatglm|glm|codegeex)[-_]?([234])(?!\d)", name):
        return generations[-1] == "2"
    has_roles = "<|user|>" in str(tokenizer_settings.values)
    if has_roles or settings.size("padded_vocab_size", 65024) != 65024:
        return False
    ratio = settings.positive("rope_ratio", 1)
    if ratio in _PUBLISHED_RATIOS:
        return _PUBLISHED_RATIOS[ratio] == 2
    if ratio != 1:
        raise settings.error("rope_ratio", f"ChatGLM2 and 3 apply it differently. {NAME_THE_BASE}")
    return None


def _rope(head_dim: int, ratio: float, chatglm2: bool | None) -> Rope:
    """ChatGLM2 divides the positions by `rope_ratio`; later generations multiply the base."""
    plain = Rope(dims=head_dim // 2, interleaved=True)
    if chatglm2 and ratio != 1:
        return attrs.evolve(plain, scaling="linear", factor=ratio)
    return attrs.evolve(plain, theta=plain.theta * ratio)
