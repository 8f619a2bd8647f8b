"""Launches, loops, buffers and reductions for GPU kernels.

A Python loop is unrolled in the generated code; `with loop(...)` stays a loop. `integer`, `word`
and `real` convert a value to int32, uint32 and float32.

Kernels keep to what WebGPU allows: 32-bit numbers only, and barriers only where control flow
depends on nothing but the block's index and tensors that the kernel does not write. OpenCL wants
shared memory declared first, outside any loop or branch.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.builder import Buffer, Value, as_extent, let, minimum, when
from modelbay.compiler.kernels.gpu import ptx

WARP = 32
BUSY_BLOCKS = 264
"""Two blocks for each SM of a large card. A launch with fewer splits its sums between more."""
THREADS = 128
"""The default number of threads in a block."""
both, either = tirx.all, tirx.any


def integer(value: Value) -> Value:
    return tirx.const(value, "int32") if isinstance(value, int) else value.astype("int32")


def word(value: Value) -> Value:
    return tirx.const(value, "uint32") if isinstance(value, int) else value.astype("uint32")


def real(value: Value) -> Value:
    if isinstance(value, int | float):
        return tirx.const(float(value), "float32")
    return value.astype("float32")


def narrow(size: Value) -> Value:
    """Narrow a tensor's int64 size to the int32 that the device computes with."""
    return let(integer(size))


def ceil_div(count: Value, size: Value) -> Value:
    return (count + (size - 1)) // size


@contextlib.contextmanager
def _grid(blocks: Value, threads: int) -> Iterator[tuple[Value, Value]]:
    with (
        T.launch_thread("blockIdx.x", blocks) as block,
        T.launch_thread("threadIdx.x", threads) as thread,
    ):
        yield block, thread


@contextlib.contextmanager
def launch(threads: int, *extents: Value) -> Iterator[list[Value]]:
    """Launch one block for each index in `extents`. Yields the thread's index, then the block's."""
    blocks = let(integer(math.prod(extents)))
    with _grid(blocks, threads) as (block, thread):
        # WebGPU's runtime may add a block to a large grid. That one repeats the last one's work.
        yield [thread, *unravel(let(minimum(block, blocks - 1)), extents)]


@contextlib.contextmanager
def for_each(*extents: Value) -> Iterator[list[Value]]:
    """Launch exactly one thread for each index in `extents`, and yield that index."""
    count = let(integer(math.prod(extents)))
    with _grid(let(ceil_div(count, THREADS)), THREADS) as (block, thread):
        number = let(block * THREADS + thread)
        with when(number < count):
            yield unravel(number, extents)


def unravel(number: Value, extents: Sequence[Value]) -> list[Value]:
    """Split a flat index into one index per extent. The last varies fastest."""
    place = []
    for extent in reversed(extents[1:]):
        place.append(let(number % extent))
        number = let(number // extent)
    return [number, *reversed(place)]


def loop(count: Value) -> Value:
    return T.serial(integer(0), as_extent(integer(count)))


def unrolled(count: int) -> Value:
    """A loop for the vendor's compiler to unroll, which keeps `local` arrays in registers."""
    return T.unroll(integer(0), integer(count))


@contextlib.contextmanager
def strided_loop(count: int, thread: Value, threads: int) -> Iterator[Value]:
    """A loop over `count` that the threads share: each takes every `threads`-th index."""
    with loop(ceil_div(count, threads)) as step:
        number = let(step * threads + thread)
        with when(number < count) if count % threads else contextlib.nullcontext():
            yield number


def barrier() -> None:
    T.evaluate(tirx.op.tvm_storage_sync("shared"))


def shared(size: int, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer((size,), dtype, scope="shared")


def local(size: int, dtype: str = "float32") -> Buffer:
    return T.alloc_buffer((size,), dtype, scope="local")


def zeros(size: int) -> Buffer:
    array = local(size)
    with unrolled(size) as at:
        store(array, at, real(0))
    return array


def scratch(size: Value, dtype: str = "float32") -> Buffer:
    """A temporary in device memory, which passes data from one launch to the next."""
    return T.alloc_buffer((integer(size).astype("int64"),), dtype, scope="global")


class GpuRegister:
    """A thread's mutable value, such as an accumulator."""

    def __init__(self, value: Value) -> None:
        self._cell = local(1, str(value.ty.dtype))
        self.set(value)

    def get(self) -> Value:
        return self._cell[0]

    def set(self, value: Value) -> None:
        store(self._cell, 0, value)

    def add(self, value: Value) -> None:
        self.set(self.get() + value)


def store(buffer: Buffer, at: Value, value: Value) -> None:
    T.buffer_store(buffer, value, [integer(at)])


def load_vector(buffer: Buffer, number: Value, lanes: int = 4) -> list[Value]:
    """Load the `lanes` values from index `number * lanes` on, in one instruction."""
    if lanes == 1:
        return [let(buffer[number])]
    values = local(lanes, str(buffer.dtype))
    T.buffer_store(values, buffer[_run(let(integer(number)), lanes)], [_run(0, lanes)])
    return [values[lane] for lane in range(lanes)]


def store_vector(buffer: Buffer, number: Value, values: Sequence[Value]) -> None:
    if len(values) == 1:
        return store(buffer, number, values[0])
    whole = local(len(values), str(buffer.dtype))
    for lane, value in enumerate(values):
        store(whole, lane, value)
    at = _run(let(integer(number)), len(values))
    return T.buffer_store(buffer, whole[_run(0, len(values))], [at])


def _run(number: Value, lanes: int) -> Value:
    return tirx.Ramp(integer(number) * lanes, 1, lanes)


def dot(left: Sequence[Value], right: Sequence[Value], start: Value = None) -> Value:
    for a, b in zip(left, right, strict=True):
        start = a * b if start is None else start + a * b
    return start


class Reducer:
    """An all-reduce over a block's threads, in a fixed order."""

    _WAYS = 16

    def __init__(
        self, thread: Value, threads: int, dtype: str = "float32", in_warps: bool = False
    ) -> None:
        """`in_warps` reduces with warp shuffles first. It needs float32 and an NVIDIA card."""
        self._thread, self._threads, self._in_warps = thread, threads, in_warps
        self._values, self._parts = shared(threads, dtype), shared(self._WAYS, dtype)

    def __call__(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        def fold(buffer: Buffer, first: Value, count: int, stride: int) -> Value:
            result = GpuRegister(buffer[first])
            with unrolled(count - 1) as step:
                result.set(combine(result.get(), buffer[first + (step + 1) * stride]))
            return let(result.get())

        if self._in_warps:
            for distance in (16, 8, 4, 2, 1):
                value = let(combine(value, ptx.exchange(let(value), distance)))
            store(self._values, self._thread, value)
            barrier()
            total = fold(self._values, 0, self._threads // WARP, WARP)
            barrier()
            return total
        store(self._values, self._thread, value)
        barrier()
        with when(self._thread < self._WAYS):
            part = fold(self._values, self._thread, self._threads // self._WAYS, self._WAYS)
            store(self._parts, self._thread, part)
        barrier()
        return fold(self._parts, 0, self._WAYS, 1)
