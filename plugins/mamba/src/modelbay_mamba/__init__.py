"""Mamba and Mamba-2 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    Checkpoint,
    GgufImport,
    Rename,
    Reshape,
    Rule,
    Settings,
    Transpose,
    hookimpl,
)
from modelbay_mamba.config import MambaConfig
from modelbay_mamba.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> MambaConfig:
    return MambaConfig.read(settings)


@hookimpl
def build_model(config: MambaConfig) -> "LanguageModel":
    from modelbay_mamba.model import Mamba

    return Mamba(config)


@hookimpl
def parameter_map(config: MambaConfig) -> list[Rule]:
    return [
        Rename("^backbone", ""),
        Rename("^model", ""),
        Rename("^embedding", "embed_tokens"),
        Rename("^embeddings", "embed_tokens"),
        Rename("^norm_f", "norm"),
        Reshape("conv1d.weight", (-1, config.mixer.conv_size)),
        Transpose("conv1d.weight"),
        Transpose("A_log"),  # In Mamba-1 it is a matrix.
    ]


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
