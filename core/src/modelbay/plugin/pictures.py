"""What `preprocess_image` and `place_tokens` return."""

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
    """The picture's token count: the number of rows that `embed_picture` returns for it."""
    tiles: int = attrs.field(default=1, kw_only=True)
    """The number of equal parts of each array's first axis, which are embedded one at a time."""
    layout: tuple[str | int, ...] = attrs.field(default=(), converter=as_tuple, kw_only=True)
    """How the picture's slot is filled: a string is inserted as text, and a number takes that many
    of the picture's next tokens. Default: all its tokens, with nothing between."""


@attrs.frozen(eq=False, kw_only=True)
class Placement:
    """A prompt's position ids and bidirectional spans. Neither affects the KV cache's order."""

    positions: np.ndarray | None = None
    """int [tokens, 3]: each token's position on the three axes of `Rope.axes`. The reply continues
    from the highest. Default: each token's index."""
    spans: Sequence[tuple[int, int]] = ()
    """Ordered token ranges (start, stop) within which attention is bidirectional, in the layers
    that call `attend` with `both_ways`."""


def spans_of(pictures: Mapping[int, PictureInput]) -> Placement:
    """Implements `place_tokens` with bidirectional attention within each picture."""
    return Placement(spans=[(first, first + each.tokens) for first, each in pictures.items()])
