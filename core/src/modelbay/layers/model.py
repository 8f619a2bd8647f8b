"""The shape of a model, as the core drives it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tvm.relax.frontend.nn import Module, Tensor, spec

from modelbay.layers.batch import Batch, Patches


class LanguageModel(Module):
    """A decoder or an encoder: `embed`, then each block, then `finish` and `head`.

    The core traces these one at a time. The defaults read the attributes `embed_tokens`, `layers`,
    `norm` and `lm_head`; override a method where a family differs. A parameter's name is its path
    of attributes, such as `layers.0.self_attn.o_proj.weight`.
    """

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        """int32 [tokens] to float32 [tokens, hidden_size]."""
        return self.embed_tokens(tokens)

    def blocks(self) -> Iterable[Module]:
        """Modules whose `forward(x, batch)` keeps the shape of `x`. Equal ones compile once."""
        return self.layers

    def finish(self, x: Tensor) -> Tensor:
        """The last block's output to the final hidden states."""
        return self.norm(x)

    def head(self, x: Tensor) -> Tensor:
        """Final hidden states to logits, [tokens, vocab_size]."""
        return self.lm_head(x)

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        """What a step can be asked for: functions from some rows of the last block's output,
        [rows, hidden_size], to float32 [rows, any width]. The batch holds the same rows.

        The engine generates text if there is "logits", and makes embeddings from "states". It
        reranks by "scores", a logit of width 1 that it reads at the first token of a pair of texts.
        """
        return {
            "states": lambda x, batch: self.finish(x),
            "logits": lambda x, batch: self.head(self.finish(x)),
        }

    def picture_inputs(self) -> Mapping[str, spec.Tensor | Patches]:
        """The arguments of `embed_picture`. A size given as a name may differ between pictures."""
        return {}

    def embed_picture(self, **arrays: Any) -> Tensor | Mapping[str, Tensor]:
        """What `preprocess_image` made of one picture, to [its tokens, hidden_size].

        For features at several depths, return that as "hidden" in a mapping. The other tensors,
        [its tokens, any width], become streams of their names, which are zero for a text's tokens.
        """
        raise NotImplementedError("a model with picture_inputs must define embed_picture")
