"""What the kernels of every target are built from: a small vocabulary over TVM's IR builder."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T  # noqa: N812

Value = Any
"""A scalar or vector expression, or a Python number."""
Buffer = Any
TensorSpec = tuple[str, Sequence[Value], str]
P = ParamSpec("P")

let = T.Bind
bits = tirx.reinterpret
select = tirx.Select
minimum = tirx.min
maximum = tirx.max
OPAQUE = 8
"""Relax's pattern for a kernel that it must not fuse."""
LOW = "modelbay.low_level"
"""Marks a kernel that is ready for the code generator as it is written."""

# No index is negative. Rounding down would add a test of the sign to each division, and TVM's
# code generator takes exponential time over nested tests.
_TRUNCATE = [
    (tirx.FloorDiv, lambda node: tirx.truncdiv(node.a, node.b)),
    (tirx.FloorMod, lambda node: tirx.truncmod(node.a, node.b)),
]


def kernel(emit: Callable[P, None]) -> Callable[P, tirx.PrimFunc]:
    """Turn a function that emits statements into one that returns a finished kernel."""

    @functools.cache
    @functools.wraps(emit)
    def make(*args: Any, **kwargs: Any) -> tirx.PrimFunc:
        with IRBuilder() as builder, T.prim_func(s_tir=True, private=True):
            T.func_name(emit.__name__)
            T.func_attr(
                {"tirx.noalias": True, "tirx.is_scheduled": True, "op_pattern": OPAQUE, LOW: True}
            )
            emit(*args, **kwargs)
        return tvm_ffi.structural_map(builder.get(), _TRUNCATE)

    return make  # type: ignore[return-value]


def as_extent(count: Value) -> Value:
    """TVM would rewrite a loop's (4 - n) // 2 as -n // 2 + 2, which must not be truncated."""
    return count if isinstance(count, int | tirx.IntImm | tirx.Var) else let(count)


def size_variable(name: str) -> tirx.Var:
    return tirx.Var(name, "int64")


def arguments(*specs: TensorSpec | None) -> list[Buffer]:
    """Declare a kernel's tensors and return flat views of them. `None` is passed through."""
    declared: list[Any] = [spec and T.arg(spec[0], T.buffer(*spec[1:])) for spec in specs]
    return [
        spec and T.decl_buffer((_wide(math.prod(spec[1])),), spec[2], data=tensor.data)
        for spec, tensor in zip(specs, declared, strict=True)
    ]


def _wide(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def branch(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()
