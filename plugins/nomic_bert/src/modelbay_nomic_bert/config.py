"""The keys of a Nomic Embed `config.json`, which has GPT-2's names and may have BERT's too."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope

_GATES = {"swiglu": "silu", "geglu": "gelu"}


@attrs.frozen(kw_only=True)
class NomicBertConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    token_types: int
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        for key in (
            "prenorm",
            "parallel_block",
            "causal",
            "use_rms_norm",
            "scale_attn_by_inverse_layer_idx",
        ):
            settings.require(key, False)
        settings.require("scale_attn_weights", True)
        settings.require("rotary_emb_scale_base")
        settings.require("moe_every_n_layers", 0)
        settings.require("mlp_fc2_bias", mlp_bias := settings.flag("mlp_fc1_bias", False))

        def size(key: str, older: str, default: int) -> int:
            return settings.size(key, settings.size(older, default))

        hidden_size = size("hidden_size", "n_embd", 768)
        heads = size("num_attention_heads", "n_head", 12)
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = size("n_positions", "max_position_embeddings", 2048)
        # Dynamic rope is not applied, so stay within the trained length.
        if "rotary_scaling_factor" in settings:
            context = settings.size("max_trained_positions", 2048)
        gate = _GATES[settings.choice("activation_function", _GATES, "swiglu")]
        return cls(
            layers=size("num_hidden_layers", "n_layer", 12),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size", 30528),
            context_length=context,
            rope=read_rope(
                settings,
                head_dim=head_dim,
                context_length=context,
                theta=settings.positive("rotary_emb_base", 1000),
                fraction=settings.positive("rotary_emb_fraction", 1),
                interleaved=settings.flag("rotary_emb_interleaved", False),
            ),
            intermediate_size=size("intermediate_size", "n_inner", 4 * hidden_size),
            activation=settings.activation("hidden_act", gate),
            norm_eps=settings.positive(
                "layer_norm_eps", settings.positive("layer_norm_epsilon", 1e-12)
            ),
            token_types=settings.size("type_vocab_size", 2),
            attention_bias=settings.flag("qkv_proj_bias", False),
            mlp_bias=mlp_bias,
        )
