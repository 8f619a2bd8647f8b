"""Keeping TVM from importing what a model never needs."""

import contextlib
import sys
from collections.abc import Iterator, Sequence


@contextlib.contextmanager
def without_tvm_extras(names: Sequence[str] = ("torch", "ml_dtypes")) -> Iterator[None]:
    """TVM imports torch and ml_dtypes if it can, which takes seconds. Here it cannot."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)
