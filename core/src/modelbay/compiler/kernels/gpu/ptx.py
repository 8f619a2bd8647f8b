"""NVIDIA-only instructions, each emitted as a CUDA device function around inline PTX."""

import math
from collections.abc import Sequence

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.builder import Buffer, Value, let

WAIT = "ptx_wait_for_earlier_kernels"
_TYPES = {"float32": ("float", "f"), "uint32": ("unsigned", "r")}


def _call(name: str, result: str, parameters: str, body: str, *operands: Value) -> Value:
    kind = _TYPES[result][0] if result in _TYPES else "void"
    source = f"\n__forceinline__ __device__ {kind} {name}({parameters}) {{\n  {body}\n}}\n"
    return cuda_func_call(name, *operands, source_code=source, return_type=result)


def _instruction(name: str, result: str, text: str, *operands: Value) -> Value:
    kinds = [_TYPES[str(operand.ty.dtype)] for operand in operands]
    parameters = ", ".join(f"{kind} a{n}" for n, (kind, _) in enumerate(kinds))
    inputs = ", ".join(f'"{letter}"(a{n})' for n, (_, letter) in enumerate(kinds))
    kind, letter = _TYPES[result]
    keyword = "asm volatile" if ".sync" in text else "asm"  # The others may be moved or dropped.
    body = f'{kind} d;\n  {keyword}("{text}" : "={letter}"(d) : {inputs});\n  return d;'
    return let(_call(f"ptx_{name}", result, parameters, body, *operands))


def _statement(name: str, parameters: str, assembly: str, *operands: Value) -> None:
    T.evaluate(_call(f"ptx_{name}", "void", parameters, f"asm volatile({assembly});", *operands))


def unpack_halves(pair: Value) -> list[Value]:
    text = "{{.reg .b16 low, high; mov.b32 {{low, high}}, %1; cvt.f32.f16 %0, {};}}"
    return [_instruction(side, "float32", text.format(side), pair) for side in ("low", "high")]


def pack_pair(kind: str, low: Value, high: Value) -> Value:
    """Convert two floats to `f16` or `bf16`, packed in a word. An overflow becomes infinity."""
    return _instruction(f"pack_{kind}", "uint32", f"cvt.rn.{kind}x2.f32 %0, %2, %1;", low, high)


def pack_four(kind: str, values: list[Value]) -> Value:
    """Convert four floats to `e4m3` or `e5m2`, packed in a word."""
    convert = f"cvt.rn.satfinite.{kind}x2.f32"
    text = (
        f"{{.reg .b16 low, high; {convert} low, %2, %1; {convert} high, %4, %3; "
        "mov.b32 %0, {low, high};}"
    )
    return _instruction(f"pack_{kind}", "uint32", text, *values)


def store_half(words: Buffer, at: Value, high: Value, pair: Value) -> None:
    """Store the low 16 bits of `pair` in the low (`high` = 0) or high (1) half of `words[at]`."""
    assembly = '"st.global.b16 [%0], %1;" :: "l"((short*)to + high), "h"((short)pair)'
    address = tirx.address_of(words[at])
    _statement("store_half", "void* to, int high, unsigned pair", assembly, address, high, pair)


def mask_and_set(value: Value, mask: Value, ones: Value) -> Value:
    """`value & mask | ones` in one instruction. nvcc would use two."""
    return _instruction(
        "mask_and_set", "uint32", "lop3.b32 %0, %1, %2, %3, 0xEA;", value, mask, ones
    )


def permute(low: Value, high: Value, choice: Value) -> Value:
    """Pick four of two words' eight bytes. The n-th hex digit of `choice` selects byte n."""
    choice = tirx.const(choice, "uint32") if isinstance(choice, int) else choice
    return _instruction("permute", "uint32", "prmt.b32 %0, %1, %2, %3;", low, high, choice)


def multiply_add_pairs(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, for words of two bfloat16."""
    return _instruction("fma_bf16", "uint32", "fma.rn.bf16x2 %0, %1, %2, %3;", a, b, c)


def exp(x: Value) -> Value:
    """e**x to about 22 bits. Subnormal results are flushed to 0."""
    return _instruction("exp2", "float32", "ex2.approx.ftz.f32 %0, %1;", x * math.log2(math.e))


def exchange(value: Value, distance: int) -> Value:
    """A butterfly shuffle: the value of the warp's lane `own ^ distance`."""
    text = f"shfl.sync.bfly.b32 %0, %1, {distance}, 31, -1;"
    return _instruction(f"exchange_{distance}", "float32", text, value)


def multiply_add(kinds: tuple[str, str], sums: Buffer, at: Value, words: Sequence[Value]) -> None:
    """A warp's `mma`: add [16 rows, 8 words] times [8 columns, 8 words] to `sums`.

    Thread 4g + t supplies the words t and t + 4: first of rows g and g + 8, in the order (g, t), (g
    + 8, t), (g, t + 4), (g + 8, t + 4), then of column g. Its four sums from `at` on are those of
    columns 2t and 2t + 1, for row g and then for row g + 8.
    """
    depth = 16 if kinds[0].endswith("16") else 32
    parameters = ", ".join(["float* d", *(f"unsigned a{n}" for n in range(6))])
    outputs = ", ".join(f'"+f"(d[{n}])' for n in range(4))
    inputs = ", ".join(f'"r"(a{n})' for n in range(6))
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{'.'.join(kinds)}.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    )
    assembly, address = f'"{text}" : {outputs} : {inputs}', tirx.address_of(sums[at])
    _statement(f"mma_{'_'.join(kinds)}", parameters, assembly, address, *words)


def begin_copy(shared: Buffer, to: Value, source: Buffer, start: Value) -> None:
    """Start an asynchronous copy of four words from global to shared memory."""
    assembly = (
        '"cp.async.cg.shared.global [%0], [%1], 16;" '
        ':: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from) : "memory"'
    )
    addresses = tirx.address_of(shared[to]), tirx.address_of(source[start])
    _statement("begin_copy", "void* to, const void* from", assembly, *addresses)


def commit_copies() -> None:
    """Commit the copies begun since the last call as one group."""
    _statement("commit_copies", "", '"cp.async.commit_group;" ::: "memory"')


def await_copies(pending: int) -> None:
    """Wait until at most `pending` of the thread's groups of copies are in flight."""
    _statement(f"await_copies_{pending}", "", f'"cp.async.wait_group {pending};" ::: "memory"')


def load_once(into: Buffer, to: Value, source: Buffer, start: Value, words: int) -> None:
    """A streaming load of 1, 2 or 4 words that no kernel writes. The caches evict them first."""
    registers = ", ".join(f"%{n}" for n in range(words))
    kind = f"v{words}.b32 {{{registers}}}" if words > 1 else "b32 %0"
    outputs = ", ".join(f'"=r"(to[{n}])' for n in range(words))
    assembly = f'"ld.global.cs.{kind}, [%{words}];" : {outputs} : "l"(from)'
    addresses = tirx.address_of(into[to]), tirx.address_of(source[start])
    _statement(f"load_once_{words}", "unsigned* to, const void* from", assembly, *addresses)


def prefetch(buffer: Buffer, at: Value) -> None:
    """Prefetch into the L2 cache."""
    assembly = '"prefetch.global.L2 [%0];" :: "l"(from)'
    _statement("prefetch", "const void* from", assembly, tirx.address_of(buffer[at]))


def start_next_kernel() -> Value:
    """Let the next kernel start, and run up to its own `wait_for_earlier_kernels`."""
    body = 'asm volatile("griddepcontrol.launch_dependents;");'
    return _call("ptx_start_next_kernel", "void", "", body)


def wait_for_earlier_kernels() -> Value:
    return _call(WAIT, "void", "", 'asm volatile("griddepcontrol.wait;" ::: "memory");')
