"""The keys of a Gemma 4 `config.json`, alone or as the `text_config` of a model with towers."""

from typing import Self

import attrs

from modelbay.plugin import Checkpoint, ModelConfig, Rope, Settings, read_rope
from modelbay_gemma4.tower import TowerConfig

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


@attrs.frozen(kw_only=True)
class LayerConfig:
    """The settings that differ between layers."""

    head_dim: int
    kv_heads: int
    rope: Rope
    window: int | None
    keys_as_values: bool
    """Whether the values reuse the key projection, before its norm and rope
    (`attention_k_eq_v`)."""
    reads: int | None
    """The earlier layer whose KV cache this layer shares; `None` if it has its own."""
    intermediate_size: int

    @property
    def projections(self) -> int:
        """How many of the query, key and value projections the layer has."""
        return 1 if self.reads is not None else 2 if self.keys_as_values else 3


@attrs.frozen(kw_only=True)
class Gemma4Config(ModelConfig):
    each_layer: tuple[LayerConfig, ...]
    per_layer_size: int
    """The size of the per-layer embedding, an extra input of each layer; 0 if there is none."""
    per_layer_vocab_size: int
    experts: int
    chosen: int
    expert_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    logit_cap: float
    tied: bool
    tower: TowerConfig | None
    pictures_see_both_ways: bool
    """Whether attention within a picture is bidirectional in the sliding-window layers."""

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint) -> Self:
        settings = outer.section("text_config") if outer.text("model_type") == "gemma4" else outer
        settings.require("use_bidirectional_attention", "vision", False)
        settings.require("is_causal", True)
        context = settings.size("max_position_embeddings", 131072)
        each, vocab_size = _read_layers(settings, context), settings.size("vocab_size", 262144)
        per_layer_size = settings.count("hidden_size_per_layer_input", 256)
        per_layer_vocab_size = settings.count("vocab_size_per_layer_input", 262144)
        if per_layer_size and per_layer_vocab_size < vocab_size:
            raise settings.error("vocab_size_per_layer_input", f"there are {vocab_size} tokens")
        sparse = settings.flag("enable_moe_block", False)
        keys = ("num_experts", "top_k_experts", "moe_intermediate_size")
        experts, chosen, expert_size = (settings.size(key) if sparse else 0 for key in keys)
        if chosen > experts:
            raise settings.error("top_k_experts", f"there are only {experts} experts")
        tower = None
        if "vision_config" in outer and not checkpoint.lacks("vision_tower"):
            # A picture's tokens take the per-layer embeddings of the padding id.
            settings.require("pad_token_id", 0)
            tower = TowerConfig.read(outer.section("vision_config"))
        return cls(
            layers=len(each),
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads", 8),
            kv_heads=each[0].kv_heads,
            head_dim=each[0].head_dim,
            vocab_size=vocab_size,
            context_length=context,
            rope=each[0].rope,
            each_layer=each,
            per_layer_size=per_layer_size,
            per_layer_vocab_size=per_layer_vocab_size,
            experts=experts,
            chosen=chosen,
            expert_size=expert_size,
            activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("attention_bias", False),
            logit_cap=settings.number("final_logit_softcapping", 0),
            tied=outer.flag("tie_word_embeddings", settings.flag("tie_word_embeddings", True)),
            tower=tower,
            pictures_see_both_ways=tower is not None
            and settings.values.get("use_bidirectional_attention") == "vision",
        )


def _read_layers(settings: Settings, context: int) -> tuple[LayerConfig, ...]:
    count = settings.size("num_hidden_layers")
    kinds = [SLIDING if (n + 1) % 6 else FULL for n in range(count)]
    if "layer_types" in settings:
        kinds = [*settings.choices("layer_types", (FULL, SLIDING), count)]
    kinds[-1] = FULL  # transformers forces this, whatever the list says.
    own = max(count - settings.count("num_kv_shared_layers", 0), 0)
    last_of = {kind: number for number, kind in enumerate(kinds[:own])}
    if last_of.keys() != set(kinds):
        raise settings.error("num_kv_shared_layers", "each kind of layer needs one with keys")
    wide, keys_as_values = (
        settings.flag(key, False) for key in ("use_double_wide_mlp", "attention_k_eq_v")
    )
    layers, heads = [], settings.size("num_attention_heads", 8)
    for number, kind in enumerate(kinds):
        sizes, shares = _sizes_of(settings, number, kind), number >= own
        head_dim, kv_heads = sizes.size("head_dim", 256), sizes.size("num_key_value_heads", 4)
        if heads % kv_heads:
            raise sizes.error("num_key_value_heads", f"it must divide the {heads} heads")
        layer = LayerConfig(
            head_dim=head_dim,
            kv_heads=kv_heads,
            rope=_read_rope(settings, kind, head_dim, context),
            window=settings.size("sliding_window", 512) if kind == SLIDING else None,
            keys_as_values=keys_as_values and kind == FULL,
            reads=last_of[kind] if shares else None,
            intermediate_size=settings.size("intermediate_size") * (2 if wide and shares else 1),
        )
        layers.append(layer)
    return tuple(layers)


def _sizes_of(settings: Settings, layer: int, kind: str) -> Settings:
    """The settings with this layer's `head_dim` and `num_key_value_heads`, from either layout."""
    own: dict[str, object] = {}
    if "per_layer_config" in settings:
        listed = settings.section("per_layer_config")
        for key in (key for key in listed.values if key.lstrip("0") == str(layer).lstrip("0")):
            own = dict(listed.section(key).values)
            if own.keys() - {"head_dim", "num_key_value_heads"}:
                raise listed.error(
                    key, "only a layer's head_dim and num_key_value_heads may differ"
                )
    elif kind == FULL:
        own["head_dim"] = settings.size("global_head_dim", 512)
        if settings.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in settings:
            own["num_key_value_heads"] = settings.size("num_global_key_value_heads")
    return Settings({**settings.values, **own}, settings.source)


def _read_rope(settings: Settings, kind: str, head_dim: int, context: int) -> Rope:
    given = settings.section("rope_parameters").section(kind)
    own = given if given.values else Settings(_ROPES[kind])
    if own.text("rope_type", "default") != "proportional":
        alone = Settings({"rope_parameters": own.values}, own.source)
        return read_rope(alone, head_dim=head_dim, context_length=context)
    # Proportional rope pairs the two halves of the whole head, but rotates only the first pairs.
    pairs, rotated = head_dim // 2, int(own.positive("partial_rotary_factor", 1) * head_dim // 2)
    theta, factor = own.positive("rope_theta"), own.positive("factor", 1)
    frequencies = [theta ** (-n / pairs) / factor if n < rotated else 0.0 for n in range(pairs)]
    return Rope(dims=2 * pairs, theta=theta, frequencies=frequencies)
