"""A picture, made ready for a model."""

from collections.abc import Mapping

import attrs
import numpy as np


@attrs.frozen(eq=False)
class PictureInput:
    arrays: Mapping[str, np.ndarray]
    """The arguments of the model's `embed_picture`, by name."""
    tokens: int
    """How many rows `embed_picture` returns for them."""
