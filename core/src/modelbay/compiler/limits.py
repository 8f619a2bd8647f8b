"""Two kernels that measure a CPU's peak rates: memory bandwidth, and int8 products.

`modelbay bench --profile` times them. Run as a program, this writes their object file.
"""

import tvm

from modelbay.compiler.kernels.builder import arguments, bits, kernel, let, size_variable
from modelbay.compiler.kernels.cpu import ir
from modelbay.compiler.kernels.cpu.records import add_products
from modelbay.compiler.schedule import TIR_PIPELINE
from modelbay.compiler.targets import llvm_target
from modelbay.system import parent
from modelbay.target import ISAS, SLICES, Isa

CHAINS = 8
"""The number of independent accumulators, which hides the instructions' latency."""


@kernel
def read_memory() -> None:
    words = size_variable("words")
    memory, out = arguments(("memory", (SLICES, words), "int32"), ("out", (SLICES, 16), "int32"))
    with ir.parallel(SLICES) as part:
        total = ir.CpuRegister(ir.splat(0, 16, "int32"))
        with ir.loop(words // 16) as line:
            at = let(part * words + line * 16)
            ir.prefetch(memory, at + 1024)
            total.set(total.get() + ir.load(memory, at, 16))
        ir.store(out, part * 16, total.get())


@kernel
def multiply(isa: Isa) -> None:
    """For each slice and word of `values`, accumulate `CHAINS` vectors of 4 products per lane."""
    count, lanes = size_variable("count"), isa.lanes
    values, out = arguments(
        ("values", (count,), "int32"), ("out", (SLICES, CHAINS, lanes), "int32")
    )
    with ir.parallel(SLICES) as part:
        codes = [let(ir.load(values, n * lanes, lanes)) for n in range(CHAINS)]
        codes = [bits(f"uint32x{lanes}", each) for each in codes]
        starts = (add_products(isa, [None], each, [ir.load(values, part)]) for each in codes)
        sums = [ir.CpuRegister(start) for (start,) in starts]
        with ir.loop(count) as step:
            four = let(ir.load(values, step))
            for total, each in zip(sums, codes, strict=True):
                total.set(*add_products(isa, [total.get()], each, [four]))
        for number, total in enumerate(sums):
            ir.store(out, (part * CHAINS + number) * lanes, bits(f"int32x{lanes}", total.get()))


def main(isa_name: str, path: str) -> None:
    isa = ISAS[isa_name]
    kernels = {"read_memory": read_memory(), "multiply": multiply(isa)}
    module = tvm.IRModule({n: f.with_attr("global_symbol", n) for n, f in kernels.items()})
    tvm.tirx.build(module, llvm_target(isa), TIR_PIPELINE).write_to_file(path)


if __name__ == "__main__":
    parent.serve(main)
