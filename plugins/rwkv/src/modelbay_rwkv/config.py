"""The keys of an RWKV `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings

_VERSIONS = {"rwkv": 4, "rwkv5": 5, "rwkv6": 6, "rwkv7": 7}
HALVED_EVERY = "halved_every"


@attrs.frozen(kw_only=True)
class Ranks:
    """The ranks of the low-rank (LoRA) projections. RWKV-6 has only the first two."""

    decay: int
    shares: int = 0
    """For the data-dependent token shift."""
    rate: int = 0
    """For the in-context learning rate, `a` in the RWKV-7 paper."""
    value: int = 0
    gate: int = 0


@attrs.frozen(kw_only=True)
class RWKVConfig(ModelConfig):
    version: int
    attention_size: int
    head_size: int
    """0 in RWKV-4, which has no heads."""
    intermediate_size: int
    ranks: Ranks
    norm_eps: float
    head_norm_eps: float
    halved_every: int
    """GGUF files halve the mixers' output matrices again after every this many layers, which the
    model undoes. 0 for other checkpoints."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        # `rescale_every` is not read: it only keeps float16 sums in range, and these are float32.
        version, width = _VERSIONS[settings.text("model_type")], settings.size("hidden_size")
        if version == 4 and "head_size" in settings:
            raise settings.error("head_size", 'RWKV-4 has no heads. Is its "model_type" right?')
        if version == 7:
            _refuse_variants(settings, width)
        inner = settings.size("attention_hidden_size", width)
        key = "head_dim" if "head_dim" in settings else "head_size"
        head_size = settings.size(key, 64) if version > 4 else 0
        if head_size and inner % head_size:
            raise settings.error(key, f"it must divide {inner}")
        eps = settings.positive("norm_eps", settings.positive("layer_norm_epsilon", 1e-5))
        divisor = settings.positive("head_size_divisor", 8)
        usual = width * 7 // 64 * 32 if version in (5, 6) else 4 * width
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=width,
            heads=0,
            kv_heads=0,
            head_dim=0,
            vocab_size=settings.size("vocab_size"),
            # From RWKV-5 on, the config's figure is the training length, and not a limit.
            context_length=settings.size("context_length", 1024) if version == 4 else 1 << 20,
            version=version,
            attention_size=inner,
            head_size=head_size,
            intermediate_size=settings.size("intermediate_size", usual),
            ranks=_read_ranks(settings, version, width),
            norm_eps=eps,
            head_norm_eps=1e-5 * divisor**2,
            halved_every=settings.count(HALVED_EVERY, 0),
            tied=settings.flag("tie_word_embeddings", False),
        )


def _read_ranks(settings: Settings, version: int, width: int) -> Ranks:
    if version < 7:
        wide = 2 if width == 4096 else 1
        return Ranks(
            decay=settings.size("time_decay_extra_dim", 64 * wide),
            shares=settings.size("time_mix_extra_dim", 32 * wide),
        )
    return Ranks(
        decay=settings.size("decay_low_rank_dim", 64),
        rate=settings.size("a_low_rank_dim", 64),
        value=settings.size("v_low_rank_dim", 16),
        gate=settings.size("gate_low_rank_dim", 128),
    )


def _refuse_variants(settings: Settings, width: int) -> None:
    settings.require("attn")
    settings.require("hidden_act", "sqrelu")
    settings.require("norm_bias", True)
    settings.require("norm_first", True)
    settings.require("value_dim", width, [width] * settings.size("num_hidden_layers"))
    if "intermediate_size" not in settings:
        settings.require("hidden_ratio", 4)
