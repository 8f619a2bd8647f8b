"""A picture, made ready for a model."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np


@attrs.frozen(eq=False)
class PictureInput:
    arrays: Mapping[str, np.ndarray]
    """The arguments of the model's `embed_picture`, by name."""
    tokens: int
    """How many rows `embed_picture` returns for them."""


@attrs.frozen(eq=False, kw_only=True)
class Placement:
    """Where a prompt's tokens stand, and what they see. Neither moves them in the KV cache."""

    positions: np.ndarray | None = None
    """int [tokens, 3]: what `Rope.axes` reads. Default: each token's index. The reply goes on from
    the highest."""
    spans: Sequence[tuple[int, int]] = ()
    """Ranges (start, stop) of tokens, in order, that see each other both ways in the layers that
    call `attend` with `both_ways`."""
