"""A small vocabulary over TVM's IR builder, shared by the kernels of every target.

Most helpers, such as `let`, emit a statement when they are called. The order in which Python
evaluates them is therefore the order of the generated code.
"""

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
"""A TVM buffer, or `None` for an optional argument that a kernel does not have."""
TensorSpec = tuple[str, Sequence[Value], str]
"""A kernel argument's name, shape and dtype."""
P = ParamSpec("P")

let = T.Bind
bits = tirx.reinterpret
select = tirx.Select
minimum = tirx.min
maximum = tirx.max
OPAQUE = 8
"""The `op_pattern` that stops Relax from fusing a kernel."""
LOW_LEVEL = "modelbay.low_level"
"""The attribute of a kernel that goes to the code generator as written, without scheduling."""

# No index is negative, so divisions can truncate. Floor division would add a sign test to each,
# and TVM's code generator takes exponential time over nested tests.
_TRUNCATE = [
    (tirx.FloorDiv, lambda node: tirx.truncdiv(node.a, node.b)),
    (tirx.FloorMod, lambda node: tirx.truncmod(node.a, node.b)),
]


def kernel(emit: Callable[P, None]) -> Callable[P, tirx.PrimFunc]:
    """Turn a function that emits statements into one that returns a finished kernel."""

    @functools.cache
    @functools.wraps(emit)
    def make(*args: P.args, **kwargs: P.kwargs) -> tirx.PrimFunc:
        with IRBuilder() as builder, T.prim_func(s_tir=True, private=True):
            T.func_name(emit.__name__)
            T.func_attr(
                {
                    "tirx.noalias": True,
                    "tirx.is_scheduled": True,
                    "op_pattern": OPAQUE,
                    LOW_LEVEL: True,
                }
            )
            emit(*args, **kwargs)
        return tvm_ffi.structural_map(builder.get(), _TRUNCATE)

    return make  # type: ignore[return-value]


def as_extent(count: Value) -> Value:
    """Bind a loop's extent to a variable, so that TVM cannot simplify it.

    TVM would rewrite (4 - n) // 2 as -n // 2 + 2, which is wrong once divisions truncate.
    """
    return count if isinstance(count, int | tirx.IntImm | tirx.Var) else let(count)


def size_variable(name: str) -> tirx.Var:
    return tirx.Var(name, "int64")


def arguments(*specs: TensorSpec | None) -> list[Buffer]:
    """Declare a kernel's tensors and return flat views of them. `None` is passed through."""
    declared: list[Buffer] = [spec and T.arg(spec[0], T.buffer(*spec[1:])) for spec in specs]
    return [
        spec and T.decl_buffer((_wide(math.prod(spec[1])),), spec[2], data=tensor.data)
        for spec, tensor in zip(specs, declared, strict=True)
    ]


def _wide(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    """Emit an `if`, whose body is what the `with` block emits."""
    with T.If(condition), T.Then():
        yield


def branch(condition: Value, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()
