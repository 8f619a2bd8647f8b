"""A quantization of a plugin's own."""

from collections.abc import Callable
from typing import Literal, get_args

import attrs
import numpy as np

_Storage = Literal["int4", "int8", "float16", "bfloat16", "float32"]
FORMATS = get_args(_Storage)


@attrs.frozen(kw_only=True)
class Quantization:
    """A name for `-q`. It chooses among the formats that the kernels read, so it runs anywhere."""

    name: str
    body: _Storage
    edges: _Storage = "int8"
    """The format of the embedding and the head."""
    rounding: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]] | None = None
    """Takes float32 [groups, 32] and the bits, 4 or 8. Gives signed codes [groups, 32] and scales
    [groups], whose product stands for the weights. Default: as `q4` and `q8` round."""
