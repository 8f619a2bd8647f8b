"""A small vocabulary over TVM's IR builder. Python loops unroll; `with loop(...)` stays a loop.

Every index is int64, because large matrices overflow int32.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

import tvm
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
"""Marks a kernel that is ready for LLVM as it is written."""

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


def size_variable(name: str) -> tirx.Var:
    return tirx.Var(name, "int64")


def arguments(*specs: TensorSpec | None) -> list[Buffer]:
    """Declare a kernel's tensors and return flat views of them. `None` is passed through."""
    declared: list[Any] = [spec and T.arg(spec[0], T.buffer(*spec[1:])) for spec in specs]
    return [
        spec and T.decl_buffer((index(math.prod(spec[1])),), spec[2], data=tensor.data)
        for spec, tensor in zip(specs, declared, strict=True)
    ]


class Register:
    """A value that a loop updates. LLVM may take a `stack` buffer apart lane by lane instead."""

    def __init__(self, value: Value) -> None:
        self._cell = stack(1, str(value.ty.dtype))
        self.set(value)

    def get(self) -> Value:
        return self._cell[index(0)]

    def set(self, value: Value) -> None:
        T.buffer_store(self._cell, value, [index(0)])


def stack(size: int, dtype: str = "float32") -> Buffer:
    keep = {"disable_lower_builtin": True}
    return T.alloc_buffer((index(size),), dtype, scope="global", annotations=keep)


def aligned_stack(size: int) -> Buffer:
    """Floats that start at a cache line. TVM aligns the stack to 16 bytes only."""
    room = stack(size + 16)
    skipped = let((-bits("int64", tirx.address_of(room[index(0)])) & 63) >> 2)
    return T.decl_buffer((index(size),), "float32", data=room.data, elem_offset=skipped)


def heap(size: Value, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer((index(size),), dtype, scope="global")


def index(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


@contextlib.contextmanager
def loop(count: Value, start: Value = 0) -> Iterator[Value]:
    with T.serial(index(0), index(count)) as i:
        yield i + start


def parallel(count: Value) -> Any:
    return T.parallel(index(0), index(count))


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


def for_each_row(rows: Value, emit_row: Callable[[Value], None]) -> None:
    """Light work for each row, on several threads only where that repays waking them."""

    def emit(kind: Callable[[Value], Any]) -> None:
        with kind(rows) as row:
            emit_row(row)

    branch(rows < 8, lambda: emit(loop), lambda: emit(parallel))


def lanes_of(value: Value) -> int:
    return value.ty.dtype.lanes


def vector_type(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def cast(value: Value, dtype: str) -> Value:
    return value.astype(vector_type(dtype, lanes_of(value)))


def splat(value: Value, lanes: int, dtype: str = "float32") -> Value:
    """A scalar in every lane. `dtype` applies to a Python number."""
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _span(start: Value, lanes: int, stride: int) -> Value:
    return tirx.Ramp(index(start), index(stride), lanes) if lanes > 1 else index(start)


def load(buffer: Buffer, start: Value, lanes: int = 1, stride: int = 1) -> Value:
    return buffer[_span(start, lanes, stride)]


def store(buffer: Buffer, start: Value, value: Value, stride: int = 1) -> None:
    T.buffer_store(buffer, value, [_span(start, lanes_of(value), stride)])


def prefetch(buffer: Buffer, at: Value) -> None:
    """Ask for a cache line. An address outside the buffer does no harm."""
    address = tirx.address_of(buffer[index(at)])
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 3, 1))


def llvm(dtype: str | tvm.DataType, name: str, *operands: Value) -> Value:
    return tirx.call_llvm_pure_intrin(str(dtype), "llvm." + name, *operands)


def fma(a: Value, b: Value, c: Value) -> Value:
    return llvm(c.ty.dtype, "fmuladd", a, b, c)


def sum_lanes(value: Value) -> Value:
    """Add up a vector of 2**n floats by halving; LLVM's own sum is sequential."""
    lanes = lanes_of(value)
    while lanes := lanes // 2:
        halves = (list(range(start, start + lanes)) for start in (0, lanes))
        whole = let(value)
        low, high = (tirx.Shuffle([whole], half) for half in halves)
        value = low + high
    return let(value)
