"""Granite 3 and 4 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    Checkpoint,
    Fuse,
    GgufImport,
    Rename,
    Reshape,
    Rule,
    Settings,
    Stack,
    Transpose,
    hookimpl,
)
from modelbay_granite.config import GraniteConfig
from modelbay_granite.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> GraniteConfig:
    return GraniteConfig.read(settings)


@hookimpl
def build_model(config: GraniteConfig) -> "LanguageModel":
    from modelbay_granite.model import Granite

    return Granite(config)


@hookimpl
def parameter_map(config: GraniteConfig) -> list[Rule]:
    rules: list[Rule] = [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
        Rename("shared_mlp.input_linear", "mlp.gate_up_proj"),
        Rename("shared_mlp.output_linear", "mlp.down_proj"),
    ]
    if mamba := config.mamba:
        rules += [Reshape("conv1d.weight", (-1, mamba.sizes.conv_size)), Transpose("conv1d.weight")]
    if mixture := config.mixture:
        rules += [
            Rename("block_sparse_moe", "moe"),
            Rename("router.layer", "gate"),
            Rename("router", "gate"),
            # The experts are stored as two 3-D tensors, which transformers 5 names differently.
            Rename("experts.gate_up_proj", "input_linear.weight"),
            Rename("experts.down_proj", "output_linear.weight"),
            Reshape("input_linear", (-1, config.hidden_size)),
            Reshape("output_linear", (-1, mixture.inner)),
            Rename("input_linear", "experts.gate_up_proj"),
            Rename("output_linear", "experts.down_proj"),
            Stack("experts"),
        ]
    return rules


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
