"""The keys of a DeepSeek-V2 or V3 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import Latent, ModelConfig, Routing, Settings

_V2 = {"n_routed_experts": 64, "norm_topk_prob": False}
_V3 = {
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


@attrs.frozen(kw_only=True)
class DeepSeekConfig(ModelConfig):
    latent: Latent
    intermediate_size: int
    dense_layers: int
    """The number of leading layers with a dense MLP in place of experts."""
    routing: Routing
    expert_size: int
    shared_experts: int
    draft_layers: int
    """The number of multi-token prediction layers stored after the model's last."""
    activation: str
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        is_v3 = settings.text("model_type") == "deepseek_v3"
        settings.require("mlp_bias", False)
        settings.require("moe_layer_freq", 1)
        context = settings.size("max_position_embeddings", 4096 if is_v3 else 2048)
        latent = Latent.read(settings, context_length=context)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=settings.size("hidden_size"),
            heads=latent.heads,
            kv_heads=1,
            head_dim=latent.rank + latent.rope.dims,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=latent.rope,
            latent=latent,
            intermediate_size=settings.size("intermediate_size"),
            dense_layers=settings.count("first_k_dense_replace", 3 if is_v3 else 0),
            routing=_read_routing(settings, is_v3),
            expert_size=settings.size("moe_intermediate_size"),
            shared_experts=settings.count("n_shared_experts", 1 if is_v3 else 2),
            draft_layers=settings.count("num_nextn_predict_layers", 1),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            tied=settings.flag("tie_word_embeddings", False),
        )


def _read_routing(settings: Settings, is_v3: bool) -> Routing:
    usual = "sigmoid" if is_v3 else "softmax"
    if settings.choice("scoring_func", ("sigmoid", "softmax"), usual) == "sigmoid":
        settings.require("topk_method", "noaux_tc")
        return Routing.read(settings, **_V3)
    # DeepSeek's own code and transformers disagree on this option. No published model sets it.
    settings.require("norm_topk_prob", False)
    routing = attrs.evolve(Routing.read(settings, **_V2), sigmoid=False)
    method = settings.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy")
    return attrs.evolve(routing, groups=1, chosen_groups=1) if method == "greedy" else routing
