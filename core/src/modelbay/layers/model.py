"""The base class of a model: the methods that the core calls to trace it."""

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
        """The blocks, whose `forward(x, batch)` keeps the shape of `x`. Equal ones compile once."""
        return self.layers

    def finish(self, x: Tensor) -> Tensor:
        """The last block's output to the final hidden states."""
        return self.norm(x)

    def head(self, x: Tensor) -> Tensor:
        """Final hidden states to logits, [tokens, vocab_size]."""
        return self.lm_head(x)

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        """The outputs that a step can be asked for, by name.

        Each is a function from selected rows of the last block's output, [rows, hidden_size], to
        float32 [rows, any width]. Its batch holds the same rows. The engine generates text if there
        is "logits", and makes embeddings from "states". It reranks by "scores", a logit of width 1
        that it reads at the first token of a pair of texts.
        """
        return {
            "states": lambda x, batch: self.finish(x),
            "logits": lambda x, batch: self.head(self.finish(x)),
        }

    def picture_inputs(self) -> Mapping[str, spec.Tensor | Patches]:
        """The arguments of `embed_picture`. A dimension given as a name may vary by picture."""
        return {}

    def embed_picture(self, **arrays: Any) -> Tensor | Mapping[str, Tensor]:
        """Map the arrays from `preprocess_image` to the features [picture tokens, hidden_size].

        To give features to several blocks, return a mapping with that tensor as "hidden". Each
        other tensor, [picture tokens, any width], becomes the stream of its name, which is zero for
        text tokens.
        """
        raise NotImplementedError("a model with picture_inputs must define embed_picture")
