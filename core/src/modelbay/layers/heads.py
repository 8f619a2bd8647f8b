"""The multi-token prediction head that several families train, used as a draft head."""

from collections.abc import Callable

from tvm.relax.frontend.nn import Module, ModuleList, Tensor, op

from modelbay.layers.batch import Batch
from modelbay.layers.linear import Embedding, Head, Linear
from modelbay.layers.model import LanguageModel
from modelbay.manifest import FEATURES, FED_BACK
from modelbay.plugin import HeadConfig


class MultiTokenHead(LanguageModel):
    """A draft head for multi-token prediction.

    A token's embedding is normalized by `enorm`, and the previous hidden state by `hnorm`.
    `eh_proj` projects their concatenation, which then passes through one of the family's blocks,
    `layers.0`, and `norm`. `make_norm` returns a new norm layer of the hidden size.
    """

    def __init__(self, config: HeadConfig, block: Module, make_norm: Callable[[], Module]) -> None:
        width = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.enorm, self.hnorm, self.norm = make_norm(), make_norm(), make_norm()
        self.eh_proj = Linear(2 * width, width)
        self.layers = ModuleList([block])
        self.lm_head = Head(width, config.draft_vocab_size)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        before = self.hnorm(batch.streams[FEATURES] + batch.streams[FED_BACK])
        return self.eh_proj(op.concat([self.enorm(self.embed_tokens(tokens)), before], 1))
