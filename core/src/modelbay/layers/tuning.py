"""Lets a plugin choose a faster implementation of an operation on particular targets."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from modelbay.target import GPUS, ISAS, Isa, Target

P = ParamSpec("P")
R = TypeVar("R")
_names: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("target", default=())


def tuned(portable: Callable[P, R], **by_target: Callable[P, R]) -> Callable[P, R]:
    """An operation that is lowered by `portable`, except on the targets that are named.

    A name is `cpu`, `gpu`, an instruction set such as `avx2`, or a kind of GPU such as `cuda`. A
    form may be a `Scan` with another layout, or a kernel of your own through `op.tensor_ir_op`.
    The instruction set `portable` always takes the first, and so serves as the others' oracle.

        self.mix = tuned(self._mix, cuda=self._mix_in_one_kernel)
    """
    known = {"cpu", "gpu", *ISAS, *(gpu.kind for gpu in GPUS.values()), "cuda"} - {"portable"}
    if unknown := sorted(by_target.keys() - known):
        raise ValueError(f"tuned knows the targets {', '.join(sorted(known))}, not {unknown[0]}")

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        forms = (by_target[name] for name in _names.get() if name in by_target)
        return next(forms, portable)(*args, **kwargs)

    return call


@contextlib.contextmanager
def tracing_for(target: Target | None) -> Iterator[None]:
    """Make `tuned` choose the implementations for `target` within this context."""
    if target is None or target.name == "portable":
        token = _names.set(())
    else:
        token = _names.set(
            (target.name, "cpu") if isinstance(target, Isa) else (target.kind, "gpu")
        )
    try:
        yield
    finally:
        _names.reset(token)
