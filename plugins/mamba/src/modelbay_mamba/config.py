"""The keys of a Mamba or Mamba-2 `config.json`."""

import math
from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, StateSpaceSizes, read_step_limits


@attrs.frozen(kw_only=True)
class SelectiveScanSizes:
    """The sizes of Mamba-1's mixer."""

    channels: int
    state_size: int
    conv_size: int
    step_rank: int
    activation: str
    conv_bias: bool
    bias: bool


@attrs.frozen(kw_only=True)
class MambaConfig(ModelConfig):
    mixer: SelectiveScanSizes | StateSpaceSizes
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        is_mamba2 = settings.text("model_type") == "mamba2"
        settings.require("rms_norm", True)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=settings.size("hidden_size"),
            heads=0,
            kv_heads=0,
            head_dim=0,
            vocab_size=settings.size("vocab_size"),
            context_length=settings.size("max_position_embeddings", 1 << 20),
            mixer=_read_mamba2(settings) if is_mamba2 else _read_mamba1(settings),
            norm_eps=settings.positive("layer_norm_epsilon", 1e-5),
            tied=settings.flag("tie_word_embeddings", not is_mamba2),
        )


def _read_mamba1(settings: Settings) -> SelectiveScanSizes:
    width = settings.size("hidden_size")
    rank, given = math.ceil(width / 16), settings.values.get("time_step_rank") != "auto"
    return SelectiveScanSizes(
        channels=settings.size("intermediate_size", int(settings.positive("expand", 2) * width)),
        state_size=settings.size("state_size", 16),
        conv_size=settings.size("conv_kernel", 4),
        step_rank=settings.size("time_step_rank", rank) if given else rank,
        activation=settings.activation("hidden_act", "silu"),
        conv_bias=settings.flag("use_conv_bias", True),
        bias=settings.flag("use_bias", False),
    )


def _read_mamba2(settings: Settings) -> StateSpaceSizes:
    return StateSpaceSizes(
        heads=settings.size("num_heads", 128),
        head_size=settings.size("head_dim", 64),
        groups=settings.size("n_groups", 8),
        state_size=settings.size("state_size", 128),
        conv_size=settings.size("conv_kernel", 4),
        activation=settings.activation("hidden_act", "silu"),
        conv_bias=settings.flag("use_conv_bias", True),
        bias=settings.flag("use_bias", False),
        step_limits=read_step_limits(settings),
    )
