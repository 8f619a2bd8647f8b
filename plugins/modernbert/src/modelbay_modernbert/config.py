"""The keys of a ModernBERT `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Rope, Settings, is_cross_encoder, read_rope

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


@attrs.frozen(kw_only=True)
class ModernBertConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool
    local_layers: tuple[bool, ...]
    """For each layer, whether it uses `window` and `local_rope`. The others are global, and use
    `rope`."""
    window: int
    local_rope: Rope
    reranks: bool
    scores_the_mean: bool
    """Whether the classifier reads the mean of all tokens, and not the CLS token."""
    head_activation: str
    head_bias: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        hidden_size = settings.size("hidden_size", 768)
        heads = settings.size("num_attention_heads", 12)
        if hidden_size % heads:
            raise settings.error("num_attention_heads", f"it must divide the width, {hidden_size}")
        layers = settings.size("num_hidden_layers", 22)
        context = settings.size("max_position_embeddings", 8192)
        period = settings.size("global_attn_every_n_layers", 3)
        kinds = tuple(_LOCAL if layer % period else _GLOBAL for layer in range(layers))
        if "layer_types" in settings:
            kinds = settings.choices("layer_types", (_LOCAL, _GLOBAL), layers)

        def rope(kind: str, theta: float) -> Rope:
            values = {**settings.section("rope_parameters").section(kind).values}
            own = Settings(
                {"rope_parameters": values | dict(settings.section("rope_scaling").values)}
            )
            return read_rope(
                own, head_dim=hidden_size // heads, context_length=context, theta=theta
            )

        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden_size // heads,
            vocab_size=settings.size("vocab_size", 50368),
            context_length=context,
            rope=rope(_GLOBAL, settings.positive("global_rope_theta", 160000)),
            intermediate_size=settings.size("intermediate_size", 1152),
            activation=settings.activation("hidden_activation", "gelu"),
            norm_eps=settings.positive("norm_eps", 1e-5),
            norm_bias=settings.flag("norm_bias", False),
            attention_bias=settings.flag("attention_bias", False),
            mlp_bias=settings.flag("mlp_bias", False),
            local_layers=tuple(kind == _LOCAL for kind in kinds),
            # `local_attention` counts the tokens on both sides, without the token itself.
            window=settings.size("local_attention", 128) // 2 + 1,
            local_rope=rope(_LOCAL, settings.positive("local_rope_theta", 10000)),
            reranks=is_cross_encoder(settings),
            scores_the_mean=settings.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean",
            head_activation=settings.activation("classifier_activation", "gelu"),
            head_bias=settings.flag("classifier_bias", False),
        )
