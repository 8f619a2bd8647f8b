"""Pairs of float16 in a word. Not every GPU has the type, so only CUDA converts in hardware."""

from modelbay.compiler.kernels.builder import Value, bits, let, minimum, select
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.ir import real, word
from modelbay.target import Gpu

_REBIAS = (127 - 15) << 23
_LEAST_NORMAL = _REBIAS + (1 << 23)  # 2**-14
_LARGEST = 0x477FE000  # 65504


def unpack_halves(gpu: Gpu, pair: Value) -> list[Value]:
    if gpu.kind == "cuda":
        return ptx.unpack_halves(pair)
    return [_widen(let(pair << word(16))), _widen(pair)]


def _widen(high: Value) -> Value:
    """Convert a word's high half to float32, avoiding subnormal float32s, which a GPU may flush."""
    size = let((high & word(0x7FFF0000)) >> word(3))
    small = bits("float32", size + word(_LEAST_NORMAL)) - bits("float32", word(_LEAST_NORMAL))
    large = size + select(size >= word(31 << 23), word(2 * _REBIAS), word(_REBIAS))
    unsigned = select(size < word(1 << 23), bits("uint32", small), large)
    return let(bits("float32", unsigned | (high >> word(31) << word(31))))


def pack_halves(low: Value, high: Value) -> Value:
    """Round two floats to float16, ties to even. An overflow saturates at 65504."""
    return _round(low) | _round(high) << word(16)


def _round(value: Value) -> Value:
    whole = let(bits("uint32", value))
    unsigned = let(whole & word(0x7FFFFFFF))
    size = let(minimum(unsigned, word(_LARGEST)))
    # Adding 0.5 makes a float32's last bit worth as much as a subnormal float16's.
    small = bits("uint32", bits("float32", size) + real(0.5)) - word(0x3F000000)
    large = (size - word(_REBIAS - 0xFFF) + (size >> word(13) & word(1))) >> word(13)
    finite = select(size < word(_LEAST_NORMAL), small, large)
    half = select(unsigned > word(0x7F800000), word(0x7E00), finite)
    return let(half | (whole >> word(31) << word(15)))
