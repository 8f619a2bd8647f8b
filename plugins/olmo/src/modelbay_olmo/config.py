"""The keys of an OLMo 2 or OLMo 3 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Rope, Settings, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"


@attrs.frozen(kw_only=True)
class OlmoConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    sliding_layers: tuple[int, ...]
    window: int | None
    sliding_rope: Rope
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("clip_qkv")
        layers, hidden_size = settings.size("num_hidden_layers"), settings.size("hidden_size")
        heads, is_olmo3 = (
            settings.size("num_attention_heads"),
            settings.text("model_type") == "olmo3",
        )
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 2048)
        kinds = tuple(SLIDING if is_olmo3 and (n + 1) % 4 else FULL for n in range(layers))
        if is_olmo3 and "layer_types" in settings:
            kinds = settings.choices("layer_types", (FULL, SLIDING), layers)

        def rope(kind: str, theta: float) -> Rope:
            values = dict(settings.values)
            if {FULL, SLIDING} & (nested := settings.section("rope_parameters")).values.keys():
                values["rope_parameters"] = nested.section(kind).values
            elif kind == SLIDING:
                values["rope_parameters"] = {"rope_theta": theta}
            if kind == SLIDING:
                values["rope_scaling"] = None
            own = Settings(values, settings.source)
            return read_rope(own, head_dim=head_dim, context_length=context, theta=theta)

        full = rope(FULL, 5e5 if is_olmo3 else 1e4)
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=full,
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-5),
            attention_bias=settings.flag("attention_bias", False),
            sliding_layers=tuple(n for n, kind in enumerate(kinds) if kind == SLIDING),
            window=settings.optional_size("sliding_window", 4096) if is_olmo3 else None,
            sliding_rope=rope(SLIDING, full.theta),
            tied=settings.flag("tie_word_embeddings", False),
        )
