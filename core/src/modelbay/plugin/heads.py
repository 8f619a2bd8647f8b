"""The config of a draft head: a layer or two that guess a model's next tokens from its states."""

from collections.abc import Mapping
from typing import Generic, Self, TypeVar

import attrs

from modelbay.plugin.config import ModelConfig
from modelbay.plugin.mapping import Ignore, Rename, Rule
from modelbay.plugin.precision import Role

_SHARED = ("embed_tokens", "lm_head", "shared_head.head")


@attrs.frozen(kw_only=True)
class HeadConfig(ModelConfig):
    """What `parse_config` returns for a draft head. `vocab_size` counts the ids that it reads.

    The head's `embed` gets a token, and two streams that describe the token before it. One of the
    two is zeros. "features", [tokens, feature_size], comes from the model. "fed_back",
    [tokens, hidden_size], is the head's own entry point "states", once it goes on from a guess.
    """

    feature_size: int
    feature_blocks: tuple[int, ...] = ()
    """The model's blocks whose inputs are the features, side by side. The number of its blocks
    stands for the last one's output. Default: its final states."""
    draft_vocab_size: int
    """The width of the head's logits."""
    token_offsets: str | None = None
    """If they are for only some tokens: the checkpoint's tensor of each one's id less its place."""
    borrowed: Mapping[str, Role] = attrs.field(factory=dict)
    """The parameters that are the model's `Role.EMBEDDING` or `Role.HEAD`, and take no memory."""


M = TypeVar("M", bound=ModelConfig)


@attrs.frozen(kw_only=True)
class MultiTokenConfig(HeadConfig, Generic[M]):
    """A family's own head for multi-token prediction: one more block of the `model`, between its
    embedding and its output layer. See `modelbay.layers.MultiTokenHead`."""

    model: M

    @classmethod
    def of(cls, model: M) -> Self:
        sizes = {field.name: getattr(model, field.name) for field in attrs.fields(ModelConfig)}
        sizes["layers"] = 1
        return cls(
            **sizes,
            feature_size=model.hidden_size,
            draft_vocab_size=model.vocab_size,
            borrowed={"embed_tokens.weight": Role.EMBEDDING, "lm_head.weight": Role.HEAD},
            model=model,
        )


def next_layer_rules(layer: int) -> list[Rule]:
    """For a `MultiTokenHead` that a checkpoint stores as the block after the model's last."""
    return [
        Rename("^model", ""),
        Rename(f"^layers.{layer}", "head"),
        Ignore("^layers", because="they are the model's"),
        Ignore("^norm", because="it is the model's"),
        *(Ignore(name, because="it is borrowed") for name in _SHARED),
        Rename("^head.shared_head", ""),
        *(Rename(f"^head.{name}", name) for name in ("enorm", "hnorm", "eh_proj")),
        Rename("^head", "layers.0"),
    ]
