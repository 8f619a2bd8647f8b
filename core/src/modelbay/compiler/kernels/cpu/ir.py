"""Loops, buffers and vector operations for CPU kernels.

A Python loop is unrolled in the generated code; `with loop(...)` stays a loop. Every index is
int64, because large matrices overflow int32.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.builder import Buffer, Value, as_extent, bits, branch, let

_FENCE = "modelbay_fence"
FENCE_SOURCE = f"""
define <8 x i32> @{_FENCE}(<8 x i32> %given) {{
  %same = call <8 x i32> asm sideeffect "", "=x,0"(<8 x i32> %given)
      nounwind memory(inaccessiblemem: readwrite)
  ret <8 x i32> %same
}}
"""
"""The LLVM IR behind `fenced`: empty inline assembly, which LLVM can neither move nor see into."""


class CpuRegister:
    """A mutable scalar or vector, such as an accumulator.

    Use it instead of a plain `stack` buffer, which LLVM may split into single lanes.
    """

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
    """A float32 stack buffer that starts on a cache line. TVM aligns the stack to 16 bytes only."""
    padded = stack(size + 16)
    skipped = let((-bits("int64", tirx.address_of(padded[index(0)])) & 63) >> 2)
    return T.decl_buffer((index(size),), "float32", data=padded.data, elem_offset=skipped)


def heap(size: Value, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer((index(size),), dtype, scope="global")


def viewed_as(buffer: Buffer, dtype: str) -> Buffer:
    """View a buffer of 32-bit words as another dtype."""
    size = buffer.shape[0] * (4 // tvm.DataType(dtype).itemsize)
    return T.decl_buffer((size,), dtype, data=buffer.data)


def index(value: Value) -> Value:
    return tirx.const(value, "int64") if isinstance(value, int) else value.astype("int64")


@contextlib.contextmanager
def loop(count: Value, start: Value = 0) -> Iterator[Value]:
    with T.serial(index(0), as_extent(index(count))) as i:
        yield i + start


def parallel(count: Value) -> contextlib.AbstractContextManager[Value]:
    return T.parallel(index(0), as_extent(index(count)))


def for_each_row(rows: Value, emit_row: Callable[[Value], None]) -> None:
    """Emit a loop of light work per row. It is parallel only if there are enough rows to repay
    waking the threads."""

    def emit(kind: Callable[[Value], contextlib.AbstractContextManager[Value]]) -> None:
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
    """Broadcast a scalar to every lane. `dtype` applies only to a Python number."""
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _span(start: Value, lanes: int, stride: int) -> Value:
    return tirx.Ramp(index(start), index(stride), lanes) if lanes > 1 else index(start)


def load(buffer: Buffer, start: Value, lanes: int = 1, stride: int = 1) -> Value:
    return buffer[_span(start, lanes, stride)]


def store(buffer: Buffer, start: Value, value: Value, stride: int = 1) -> None:
    T.buffer_store(buffer, value, [_span(start, lanes_of(value), stride)])


def prefetch(buffer: Buffer, at: Value, level: int = 1) -> None:
    """Prefetch a cache line into L1 or a further `level`. An address out of bounds is harmless."""
    address = tirx.address_of(buffer[index(at)])
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1))


def llvm(dtype: str | tvm.DataType, name: str, *operands: Value) -> Value:
    return tirx.call_llvm_pure_intrin(str(dtype), "llvm." + name, *operands)


def fma(a: Value, b: Value, c: Value) -> Value:
    return llvm(c.ty.dtype, "fmuladd", a, b, c)


def fenced(total: Value) -> Value:
    """Force an AVX2 vector to be computed here, after all earlier fenced ones.

    Otherwise LLVM finishes a tile's sums one after another, and spills the operands they share.
    """
    words = tirx.call_extern("int32x8", _FENCE, bits("int32x8", total))
    return let(bits(str(total.ty.dtype), words))


def hadamard(x: Value) -> Value:
    """The unnormalized Walsh-Hadamard transform (in Sylvester's order) of 2**n floats."""
    lanes, x = lanes_of(x), let(x)
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        other = tirx.Shuffle([x], [n ^ distance for n in range(lanes)])
        choice = [n + lanes if n & distance else n for n in range(lanes)]
        signs = tirx.Shuffle([splat(1.0, lanes), splat(-1.0, lanes)], choice)
        x = let(fma(x, signs, other))
    return x


def fold_lanes(value: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Reduce a vector of 2**n floats by repeated halving. LLVM's own sum is sequential."""
    lanes = lanes_of(value)
    while lanes := lanes // 2:
        halves = (list(range(start, start + lanes)) for start in (0, lanes))
        whole = let(value)
        low, high = (tirx.Shuffle([whole], half) for half in halves)
        value = combine(low, high)
    return let(value)
