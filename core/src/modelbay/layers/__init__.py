"""The blocks that a plugin builds its model from.

Each is a `tvm.relax.frontend.nn.Module` over float32 rows, `[tokens, width]`. The rows may come
from any number of sequences, so one `forward` serves prefill and decode. Layers emit abstract
operations, which the compiler fuses and lowers for the target and the quantization.

Importing this package imports TVM: do it from `build_model`.
"""

from tvm.relax.frontend.nn import Module, ModuleList, Parameter, Tensor, op, spec

from modelbay.layers.attention import Attention, attend
from modelbay.layers.batch import Batch, Patches
from modelbay.layers.experts import ExpertMLPs, Experts, GroupedRouter
from modelbay.layers.formula import Formula
from modelbay.layers.heads import MultiTokenHead
from modelbay.layers.latent_attention import LatentAttention
from modelbay.layers.linear import Embedding, Head, Linear
from modelbay.layers.mlp import MLP, GatedMLP
from modelbay.layers.model import LanguageModel
from modelbay.layers.norm import LayerNorm, RMSNorm
from modelbay.layers.operations import KVCache
from modelbay.layers.scan import CausalConv, Channel, Recurrence, Scan, State
from modelbay.layers.state_space import StateSpace
from modelbay.layers.towers import ClipTower, GridTower, SiglipTower, TowerLayer
from modelbay.layers.tuning import tuned
from modelbay.layers.within_row import gather, rotate, rowwise, top_k

__all__ = [
    "MLP",
    "Attention",
    "Batch",
    "CausalConv",
    "Channel",
    "ClipTower",
    "Embedding",
    "ExpertMLPs",
    "Experts",
    "Formula",
    "GatedMLP",
    "GridTower",
    "GroupedRouter",
    "Head",
    "KVCache",
    "LanguageModel",
    "LatentAttention",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "MultiTokenHead",
    "Parameter",
    "Patches",
    "RMSNorm",
    "Recurrence",
    "Scan",
    "SiglipTower",
    "State",
    "StateSpace",
    "Tensor",
    "TowerLayer",
    "attend",
    "gather",
    "op",
    "rotate",
    "rowwise",
    "spec",
    "top_k",
    "tuned",
]
