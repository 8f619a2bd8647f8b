"""Configs of draft heads: a layer or two that draft a model's next tokens from its states."""

from collections.abc import Mapping
from typing import Generic, Self, TypeVar

import attrs

from modelbay.plugin.config import ModelConfig
from modelbay.plugin.mapping import Ignore, Rename, Rule
from modelbay.plugin.precision import Role

_SHARED = ("embed_tokens", "lm_head", "shared_head.head")


@attrs.frozen(kw_only=True)
class HeadConfig(ModelConfig):
    """What `parse_config` returns for a draft head. `vocab_size` counts its input tokens' ids.

    The head's `embed` gets a token, and two streams that describe the previous token. One of the
    two is all zeros. "features", [tokens, feature_size], comes from the target model. "fed_back",
    [tokens, hidden_size], is the output of the head's own entry point "states", and is used when
    the head continues from a token that it drafted.
    """

    feature_size: int
    feature_blocks: tuple[int, ...] = ()
    """The target model's blocks whose inputs are concatenated into the features. An index equal to
    the number of blocks means the last block's output. Default: the model's final hidden states."""
    draft_vocab_size: int
    """The width of the head's logits."""
    token_offsets: str | None = None
    """For a reduced draft vocabulary: the name of the checkpoint's tensor that holds each logit's
    token id minus its index."""
    borrowed: Mapping[str, Role] = attrs.field(factory=dict)
    """Parameters shared with the target model, by name, each as `Role.EMBEDDING` or `Role.HEAD`.
    They take no extra memory."""


M = TypeVar("M", bound=ModelConfig)


@attrs.frozen(kw_only=True)
class MultiTokenConfig(HeadConfig, Generic[M]):
    """A family's own multi-token prediction (MTP) head: one extra block of the `model`, which
    shares its embedding and its output layer. See `modelbay.layers.MultiTokenHead`."""

    model: M

    @classmethod
    def of(cls, model: M) -> Self:
        """The config of a one-block head with the sizes of `model`."""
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
    """The rules for a `MultiTokenHead` stored as block `layer`, after the model's last block."""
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
