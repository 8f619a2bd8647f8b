"""A picture, made ready for a model."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from modelbay.manifest.converters import as_tuple


@attrs.frozen(eq=False)
class PictureInput:
    """What `preprocess_image` makes of one picture."""

    arrays: Mapping[str, np.ndarray]
    """The arguments of the model's `embed_picture`, by name."""
    tokens: int
    """How many rows `embed_picture` returns for them."""
    tiles: int = attrs.field(default=1, kw_only=True)
    """Each array's first axis is cut into so many equal parts, which are embedded one by one."""
    layout: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple, kw_only=True)
    """What stands in the picture's slot: texts, and between them counts of its next rows.
    Default: all rows, with nothing between."""


@attrs.frozen(eq=False, kw_only=True)
class Placement:
    """Where a prompt's tokens stand, and what they see. Neither moves them in the KV cache."""

    positions: np.ndarray | None = None
    """int [tokens, 3]: what `Rope.axes` reads. Default: each token's index. The reply goes on from
    the highest."""
    spans: Sequence[tuple[int, int]] = ()
    """Ranges (start, stop) of tokens, in order, that see each other both ways in the layers that
    call `attend` with `both_ways`."""


def spans_of(pictures: Mapping[int, PictureInput]) -> Placement:
    """For `place_tokens`: the tokens of each picture see each other."""
    return Placement(spans=[(first, first + each.tokens) for first, each in pictures.items()])
