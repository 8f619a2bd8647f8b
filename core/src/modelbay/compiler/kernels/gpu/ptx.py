"""The instructions that only NVIDIA's cards have, each as a function around one line of PTX."""

from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.builder import Buffer, Value, let

_TYPES = {"float32": ("float", "f"), "uint32": ("unsigned", "r")}


def _instruction(name: str, result: str, text: str, *operands: Value) -> Value:
    kinds = [_TYPES[str(operand.ty.dtype)] for operand in operands]
    parameters = ", ".join(f"{kind} a{n}" for n, (kind, _) in enumerate(kinds))
    inputs = ", ".join(f'"{letter}"(a{n})' for n, (_, letter) in enumerate(kinds))
    kind, letter = _TYPES[result]
    keyword = "asm volatile" if ".sync" in text else "asm"  # The others may be moved or dropped.
    source = (
        f"\n__forceinline__ __device__ {kind} ptx_{name}({parameters}) {{\n"
        f'  {kind} d;\n  {keyword}("{text}" : "={letter}"(d) : {inputs});\n  return d;\n}}\n'
    )
    return let(cuda_func_call(f"ptx_{name}", *operands, source_code=source, return_type=result))


def unpack_halves(pair: Value) -> list[Value]:
    text = "{{.reg .b16 low, high; mov.b32 {{low, high}}, %1; cvt.f32.f16 %0, {};}}"
    return [_instruction(side, "float32", text.format(side), pair) for side in ("low", "high")]


def pack_pair(kind: str, low: Value, high: Value) -> Value:
    """As two `f16` or `bf16` in a word. What is too large becomes the largest number."""
    text = f"cvt.rn.satfinite.{kind}x2.f32 %0, %2, %1;"
    return _instruction(f"pack_{kind}", "uint32", text, low, high)


def pack_four(kind: str, values: list[Value]) -> Value:
    """As four `e4m3` or `e5m2` in a word."""
    convert = f"cvt.rn.satfinite.{kind}x2.f32"
    text = (
        f"{{.reg .b16 low, high; {convert} low, %2, %1; {convert} high, %4, %3; "
        "mov.b32 %0, {low, high};}"
    )
    return _instruction(f"pack_{kind}", "uint32", text, *values)


def mask_and_set(value: Value, mask: Value, ones: Value) -> Value:
    """`value & mask | ones`, which nvcc would make two instructions of."""
    return _instruction(
        "mask_and_set", "uint32", "lop3.b32 %0, %1, %2, %3, 0xEA;", value, mask, ones
    )


def exchange(value: Value, distance: int) -> Value:
    """The value of the thread whose number differs in the bits of `distance`."""
    text = f"shfl.sync.bfly.b32 %0, %1, {distance}, 31, -1;"
    return _instruction(f"exchange_{distance}", "float32", text, value)


def multiply_add(kinds: tuple[str, str], sums: Buffer, at: Value, words: list[Value]) -> None:
    """A warp adds [16 rows, 8 words] times [8 columns, 8 words] to its sums.

    Thread 4g + t gives the words t and t + 4: of rows g and g + 8 in the order (g, t), (g + 8, t),
    (g, t + 4), (g + 8, t + 4), then of column g. From `at` on it has the sums of columns 2t and
    2t + 1, for row g and then for row g + 8.
    """
    name, depth = f"ptx_mma_{'_'.join(kinds)}", 16 if kinds[0].endswith("16") else 32
    parameters = ", ".join(f"unsigned a{n}" for n in range(6))
    outputs = ", ".join(f'"+f"(d[{n}])' for n in range(4))
    inputs = ", ".join(f'"r"(a{n})' for n in range(6))
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{'.'.join(kinds)}.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
    )
    source = (
        f"\n__forceinline__ __device__ void {name}(float* d, {parameters}) {{\n"
        f'  asm volatile("{text}" : {outputs} : {inputs});\n}}\n'
    )
    T.evaluate(cuda_func_call(name, tirx.address_of(sums[at]), *words, source_code=source))
