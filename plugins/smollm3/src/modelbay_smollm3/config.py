"""The keys of a SmolLM3 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope

_KINDS = ("full_attention", "sliding_attention")


@attrs.frozen(kw_only=True)
class SmolLM3Config(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    rotates: tuple[bool, ...]
    """For each layer, whether it applies rope."""
    windows: tuple[int | None, ...]
    """Each layer's sliding window; `None` for full attention."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        layers, hidden_size = settings.size("num_hidden_layers"), settings.size("hidden_size")
        heads = settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 32768)
        interval = settings.size("no_rope_layer_interval", 4)
        # Despite its name, the list has 1 where a layer does have rope.
        flags = settings.numbers("no_rope_layers", [(n + 1) % interval for n in range(layers)])
        if len(flags) < layers:
            raise settings.error("no_rope_layers", f"it must have 0 or 1 for {layers} layers")
        rotates = tuple(map(bool, flags[:layers]))
        slides = [settings.flag("use_sliding_window", False) and not each for each in rotates]
        if "layer_types" in settings:
            slides = [kind == _KINDS[1] for kind in settings.choices("layer_types", _KINDS, layers)]
        window = settings.optional_size("sliding_window")
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.optional_size("num_key_value_heads", 4) or heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, theta=2e6),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("attention_bias", False),
            mlp_bias=settings.flag("mlp_bias", False),
            rotates=rotates,
            windows=tuple(window if each else None for each in slides),
            tied=settings.flag("tie_word_embeddings", True),
        )
