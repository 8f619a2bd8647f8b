"""The keys of an EAGLE head's `config.json`, and the settings inferred from its tensors."""

from typing import Self

import attrs

from modelbay.plugin import (
    Checkpoint,
    CheckpointError,
    HeadConfig,
    ModelConfig,
    Role,
    Settings,
    read_rope,
)

_BLOCKS = "eagle_aux_hidden_state_layer_ids"


@attrs.frozen(kw_only=True)
class EagleConfig(HeadConfig):
    third: bool
    """Whether this is EAGLE-3, whose first block reads the token's embedding concatenated with the
    features."""
    intermediate_size: int
    activation: str
    norm_eps: float
    fc_bias: bool
    qkv_bias: bool
    norm_before_residual: bool

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint, target: ModelConfig) -> Self:
        outer.require("speculators_model_type", "eagle3")
        for variant in ("add_para_norm", "fc_norm", "norm_before_fc", "norm_output"):
            outer.require(variant, False)
        outer.section("eagle_config").require("use_aux_hidden_state", True)
        nested = "transformer_layer_config" in outer
        settings = outer.section("transformer_layer_config") if nested else outer
        if checkpoint.lacks("fc.weight"):
            raise CheckpointError(
                "The draft model is no EAGLE head: it has no fc.weight. For a smaller model of "
                "the same family, use the speculative mode small_draft."
            )

        def has(pattern: str, default: bool) -> bool:
            """Whether the checkpoint has such a tensor; `default` if the weights are absent."""
            return not checkpoint.lacks(pattern) if checkpoint.tensor_shapes() else default

        third = has("hidden_norm", nested or "draft_vocab_size" in outer)
        own = {"embed_tokens": third and has("embed_tokens", False)}
        own["lm_head"] = third and has("lm_head", True)
        roles = {"embed_tokens": Role.EMBEDDING, "lm_head": Role.HEAD}
        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", width // heads)
        vocab_size = settings.size("vocab_size")
        blocks = _feature_blocks(outer, target.layers) if third else ()
        draft_vocab_size = outer.size("draft_vocab_size", vocab_size)
        trained_length = settings.size("max_position_embeddings", 2048)
        return cls(
            layers=settings.size("num_hidden_layers", 1),
            hidden_size=width,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=vocab_size,
            # Beyond its training length a head still works; fewer of its drafts are accepted.
            context_length=target.context_length,
            rope=read_rope(settings, head_dim=head_dim, context_length=trained_length),
            feature_size=len(blocks) * outer.size("target_hidden_size", width) or width,
            feature_blocks=blocks,
            draft_vocab_size=draft_vocab_size,
            token_offsets="d2t" if draft_vocab_size != vocab_size or has("d2t", False) else None,
            borrowed={f"{name}.weight": role for name, role in roles.items() if not own[name]},
            third=third,
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            fc_bias=not third and has("fc.bias", settings.flag("bias", True)),
            qkv_bias=has("q_proj.bias", settings.flag("qkv_bias", False)),
            norm_before_residual=outer.flag("norm_before_residual", False),
        )


def _feature_blocks(settings: Settings, layers: int) -> tuple[int, ...]:
    """The target's blocks whose inputs EAGLE-3 reads.

    The `speculators` library lists those blocks, and SpecForge the blocks before them.
    """
    if _BLOCKS in settings:
        return tuple(map(int, settings.numbers(_BLOCKS)))
    if _BLOCKS in (inner := settings.section("eagle_config")):
        return tuple(int(number) + 1 for number in inner.numbers(_BLOCKS))
    return 2, layers // 2, layers - 3
