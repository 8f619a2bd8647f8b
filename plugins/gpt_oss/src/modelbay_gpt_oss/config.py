"""The keys of a gpt-oss `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope

_KINDS = ("sliding_attention", "full_attention")
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


@attrs.frozen(kw_only=True)
class GptOssConfig(ModelConfig):
    intermediate_size: int
    experts: int
    chosen: int
    gate_sharpness: float
    """The factor inside the gate's sigmoid (`swiglu_alpha`)."""
    activation_limit: float
    norm_eps: float
    attention_bias: bool
    windows: tuple[int | None, ...]
    """Each layer's sliding window; `None` for full attention."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        layers, head_dim = settings.size("num_hidden_layers"), settings.size("head_dim", 64)
        context = settings.size("max_position_embeddings", 131072)
        experts = settings.size("num_local_experts", settings.size("num_experts", 128))
        if (chosen := settings.size("num_experts_per_tok", 4)) > experts:
            raise settings.error("num_experts_per_tok", f"there are only {experts} experts")
        kinds = tuple(_KINDS[layer % 2] for layer in range(layers))
        if "layer_types" in settings:
            kinds = settings.choices("layer_types", _KINDS, layers)
        window = settings.optional_size("sliding_window", 128)
        if "rope_scaling" not in settings and "rope_parameters" not in settings:
            settings = Settings({**settings.values, "rope_scaling": _YARN}, settings.source)
        return cls(
            layers=layers,
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads"),
            kv_heads=settings.size("num_key_value_heads", 8),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, theta=1.5e5),
            intermediate_size=settings.size("intermediate_size"),
            experts=experts,
            chosen=chosen,
            gate_sharpness=settings.positive("swiglu_alpha", 1.702),
            activation_limit=settings.positive("swiglu_limit", 7),
            norm_eps=settings.positive("rms_norm_eps", 1e-5),
            attention_bias=settings.flag("attention_bias", True),
            windows=tuple(window if kind == _KINDS[0] else None for kind in kinds),
            tied=settings.flag("tie_word_embeddings", False),
        )
