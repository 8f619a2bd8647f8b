"""What the hook `quantizations` returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, get_args

import attrs
import numpy as np

from modelbay.manifest.formats import Format

_Name = Literal["int4", "int8", "float16", "bfloat16", "float32"]
Storage = Format | _Name


@attrs.frozen(kw_only=True)
class Quantization:
    """A quantization that `-q` can name. Each matrix gets a core format, by name, or a `Format`."""

    name: str
    body: Storage
    """The format of the blocks' matrices."""
    embeddings: Storage = "int8"
    """The format of the embedding and the head."""
    exceptions: Mapping[str, Storage | Sequence[tuple[int, Storage]]] = attrs.field(factory=dict)
    """Overrides by pattern of parameter names; the first match wins. A fused matrix can take a list
    of (rows, format), which repeats for each expert of a stack."""
    rounding: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]] | None = None
    """A custom quantizer for `int4` and `int8`. It takes float32 [groups, 32] and the number of
    bits. It returns signed codes [groups, 32] and scales [groups], whose product approximates the
    weights. Default: the rounding of `q4` and `q8`."""

    def __attrs_post_init__(self) -> None:
        for format in self.formats():
            if not isinstance(format, Format) and format not in get_args(_Name):
                names = ", ".join(get_args(_Name))
                raise ValueError(f"{format!r:.60} is neither a Format nor one of {names}")

    def formats(self) -> list[Storage]:
        """Every format that this quantization names."""
        found = [self.body, self.embeddings]
        for each in self.exceptions.values():
            found += [each] if isinstance(each, Format | str) else [format for _, format in each]
        return found
