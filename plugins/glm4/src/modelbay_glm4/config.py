"""The keys of a `config.json` of GLM-4-0414 or later."""

from typing import Self

import attrs

from modelbay.plugin import Latent, ModelConfig, Routing, Settings, read_rope

_ROUTING: dict[str, dict[str, float]] = {
    "glm4_moe": {"n_routed_experts": 128, "num_experts_per_tok": 8},
    "glm4_moe_lite": {
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
}
_LITE = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}


@attrs.frozen(kw_only=True)
class Glm4Config(ModelConfig):
    latent: Latent | None
    qkv_bias: bool
    qk_norm: bool
    intermediate_size: int
    routing: Routing | None
    """`None` for the dense GLM-4-0414, whose blocks also have a norm after attention and the
    MLP."""
    sparse_layers: tuple[int, ...]
    expert_size: int
    shared_experts: int
    draft_layers: int
    """The number of multi-token prediction layers stored after the model's last."""
    activation: str
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        kind, layers = settings.text("model_type"), settings.size("num_hidden_layers")
        dense, context = kind == "glm4", settings.size("max_position_embeddings", 131072)
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        settings.require("scoring_func", "sigmoid")
        if kind == "glm4_moe_lite":
            own = Settings({**_LITE, **settings.values}, settings.source)
            latent = Latent.read(own, context_length=context)
            kv_heads, head_dim, rope = 1, latent.rank + latent.rope.dims, latent.rope
        else:
            latent, kv_heads = None, settings.size("num_key_value_heads", 2 if dense else 8)
            head_dim = settings.size("head_dim", 128 if dense else hidden_size // heads)
            rope = read_rope(
                settings, head_dim=head_dim, context_length=context, fraction=0.5, interleaved=dense
            )
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=rope,
            latent=latent,
            qkv_bias=settings.flag("attention_bias", dense),
            qk_norm=kind == "glm4_moe" and settings.flag("use_qk_norm", False),
            intermediate_size=settings.size("intermediate_size"),
            routing=None if dense else Routing.read(settings, **_ROUTING[kind]),
            sparse_layers=() if dense else _sparse_layers(settings, layers),
            expert_size=0 if dense else settings.size("moe_intermediate_size"),
            shared_experts=settings.count("n_shared_experts", 1),
            draft_layers=settings.count("num_nextn_predict_layers", 0 if dense else 1),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1.5625e-7 if dense else 1e-5),
            tied=settings.flag("tie_word_embeddings", False),
        )


def _sparse_layers(settings: Settings, layers: int) -> tuple[int, ...]:
    if "mlp_layer_types" not in settings:
        return tuple(range(settings.count("first_k_dense_replace", 1), layers))
    kinds = settings.choices("mlp_layer_types", ("dense", "sparse"), layers)
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "sparse")
