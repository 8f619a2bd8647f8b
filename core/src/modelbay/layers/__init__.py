"""The blocks that a plugin builds its model from.

Each is a `tvm.relax.frontend.nn.Module` over float32 rows, `[tokens, width]`. The rows may come
from any number of sequences, so one `forward` serves prefill and decode. Layers emit abstract
operations, which the compiler fuses and lowers for the target and the quantization.

Importing this package imports TVM: do it from `build_model`.
"""

from tvm.relax.frontend.nn import Module, ModuleList, Parameter, Tensor, op, spec

from modelbay.layers.attention import Attention
from modelbay.layers.batch import Batch
from modelbay.layers.clip import ClipTower
from modelbay.layers.experts import Experts
from modelbay.layers.linear import Embedding, Head, Linear
from modelbay.layers.mlp import MLP, GatedMLP
from modelbay.layers.model import LanguageModel
from modelbay.layers.norm import LayerNorm, RMSNorm
from modelbay.layers.recurrence import Channel, Recurrence

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "Channel",
    "ClipTower",
    "Embedding",
    "Experts",
    "GatedMLP",
    "Head",
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "RMSNorm",
    "Recurrence",
    "Tensor",
    "op",
    "spec",
]
