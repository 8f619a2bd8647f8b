"""Builds a library from a model's graphs: its object files and their manifest."""

import math
import os
import re
import shutil
import string
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import vm_build
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.relax.backend.gpu_generic import pipeline as stock_gpu
from tvm.s_tir import dlight

from modelbay.compiler import nvcc
from modelbay.compiler.dump import IrDump
from modelbay.compiler.graph import Graph, choosing_tokens
from modelbay.compiler.kernel_cache import write_kernel
from modelbay.compiler.kernels import cpu
from modelbay.compiler.kernels.builder import LOW_LEVEL
from modelbay.compiler.kernels.choice import kernels_for
from modelbay.compiler.lower import KernelBackend, lower
from modelbay.compiler.pruning import prune
from modelbay.compiler.schedule import GPU_PIPELINE, TIR_PIPELINE, PlainSchedule, gpu_schedules
from modelbay.compiler.sharding import cut_parameters, shard_graph
from modelbay.compiler.step import emit_step, step_signature
from modelbay.compiler.targets import (
    SOURCE_SUFFIXES,
    llvm_target,
    require_generator,
    triple_of,
    tvm_target,
)
from modelbay.compiler.trace import ModelFunctions, output_of
from modelbay.errors import ModelbayError
from modelbay.imports import without_tvm_extras
from modelbay.layers.formula import in_order
from modelbay.layers.operations import Attend
from modelbay.manifest import LOGITS, TOKENS, Call, Manifest, Weight
from modelbay.manifest.inputs import Input, Kept, RowAdapters, RowInput
from modelbay.manifest.states import PagedState
from modelbay.progress import in_bytes
from modelbay.quantization.layout import Layout
from modelbay.target import LARGEST_TENSOR, Gpu, Isa, Target, machine
from modelbay.target.host import system

SPINS = 2000
"""How many times a waiting thread of the pool spins before it yields: tens of microseconds."""
TURNS = 10000
"""How many times an idle worker polls before it sleeps: a few milliseconds."""


def lower_model(
    model: ModelFunctions[Graph],
    plugin: str,
    layout: Layout,
    target: Target,
    shard: tuple[int, int] | None = None,
) -> tuple[tvm.IRModule, Manifest]:
    """Lower a model's graphs to a Relax module of kernels, and describe it in a manifest.

    `shard` is (rank, count). Only the blocks and the entry points are sharded.
    """
    require_generator(target)
    blocks, entry_points, cuts = model.blocks, model.entry_points, []
    if shard:
        blocks = [shard_graph(each, *shard, layout.reordered) for each in blocks]
        entry_points = {
            n: shard_graph(g, *shard, layout.reordered) for n, g in entry_points.items()
        }
        cuts = cut_parameters([*blocks, *entry_points.values(), *filter(None, [model.picture])])
    if LOGITS in entry_points:
        entry_points = entry_points | {TOKENS: choosing_tokens(entry_points[LOGITS])}
    # Only a CPU prunes rows: a GPU's attention works on runs of consecutive tokens, and each extra
    # launch costs time.
    pruned = prune(blocks, entry_points.values()) if isinstance(target, Isa) else None
    if pruned:
        blocks = [*blocks[: pruned.number], pruned.graph, *blocks[pruned.number + 1 :]]

    backend = KernelBackend(kernels_for(target), layout)
    functions: dict[str, relax.Function] = {}
    weights: list[Weight] = []

    def add(graph: Graph, number: int = -1) -> Call:
        lowered = lower(graph, backend, block=number - 1)
        equal = (n for n, f in functions.items() if tvm_ffi.structural_equal(f, lowered.function))
        name = next(equal, f"{graph.name}_{len(functions)}")
        functions.setdefault(name, lowered.function)
        for weight in lowered.weights:
            if weight not in weights:
                weights.append(weight)
            elif weight.input_words is not None:  # A tied head replaces the embedding's entry.
                weights[weights.index(weight)] = weight
        only_kept_rows = pruned is not None and number - 1 > pruned.number
        return Call(
            function=name,
            inputs=list(map(_for_kept_rows, lowered.inputs)) if only_kept_rows else lowered.inputs,
            weights=[weights.index(weight) for weight in lowered.weights],
            outputs=list(graph.results),
            number=number,
        )

    graphs = [model.embed, *blocks, *entry_points.values()]
    calls = [add(graph, number) for number, graph in enumerate(graphs)]
    states = list(backend.states.values())
    operations = (x.op for x in in_order(x for graph in graphs for x in graph.results.values()))
    manifest = Manifest(
        plugin=plugin,
        target=target.name,
        parameters=[*model.parameters.values(), *cuts],
        weights=weights,
        states=states,
        windows=list(dict.fromkeys(s.window for s in states if isinstance(s, PagedState))),
        whole_sequences=any(
            isinstance(op, Attend) and op.batched and op.cache is None for op in operations
        ),
        skipping_block=pruned.number if pruned and pruned.skips_attention else -1,
        step=step_signature(calls),
        embed=calls[0],
        blocks=calls[1 : 1 + len(blocks)],
        entry_points=dict(zip(entry_points, calls[1 + len(blocks) :], strict=True)),
        widths={name: each.results[output_of(name)].size for name, each in entry_points.items()},
        picture=add(model.picture) if model.picture else None,
    )
    if isinstance(target, Gpu):
        _check_indices(manifest)
    module = backend.builder.get()
    for name, function in functions.items():
        module[name] = relax.utils.copy_with_new_vars(function).with_attr("global_symbol", name)
    return module, manifest


def _for_kept_rows(source: Input) -> Input:
    of_picks = isinstance(source, RowAdapters) and source.entry_point is not None
    return Kept(source) if isinstance(source, RowInput) and not of_picks else source


def _check_indices(manifest: Manifest) -> None:
    for weight in manifest.weights:
        if math.prod(weight.shape) > LARGEST_TENSOR:
            raise ModelbayError(
                f"{weight.parameter} takes {in_bytes(weight.nbytes)}, more than one tensor on a "
                "GPU may. Choose a smaller quantization, or more tensor_parallel_shards."
            )


def write_objects(
    module: tvm.IRModule,
    target: Target,
    folder: Path,
    manifest: Manifest | None = None,
    dump: IrDump | None = None,
    cache: Path | None = None,
) -> None:
    """Write `model-*.o`, and a CPU's thread pool or a GPU's source. No linker is needed.

    With the folder `cache`, each of our kernels gets its own object file, which is cached there.
    """

    def write_cached(name: str, kernel: tvm.tirx.PrimFunc) -> None:
        assert cache is not None
        write_kernel(kernel, tvm_target(target), cache, folder / f"model-{name}.o")

    def keep(_: str, files: list[str]) -> None:
        for number, file in enumerate(files):
            shutil.copyfile(file, folder / f"model-{number}.o")

    executable = build(module, target, manifest, dump, write_cached if cache and not dump else None)
    export = without_tvm_extras()(executable.export_library)
    if isinstance(target, Isa):
        export("unused", fcompile=keep)
        _write_pool(folder / "pool.o", target)
        return
    source = folder / f"kernels.{SOURCE_SUFFIXES[target.kind]}"
    source.write_bytes(device_source(executable).encode())
    pack = nvcc.packer(source, target) if target.kind == "cuda" else None
    export("unused", fcompile=keep, fpack_imports=pack)


def device_source(executable: relax.VMExecutable) -> str:
    return str(executable.mod.imports[0].imports[0].inspect_source())


def build(
    module: tvm.IRModule,
    device: Target,
    manifest: Manifest | None = None,
    dump: IrDump | None = None,
    compile_kernel: Callable[[str, tvm.tirx.PrimFunc], None] | None = None,
) -> relax.VMExecutable:
    """Run TVM's passes and code generator. With a manifest, the function `step` is added.

    If `compile_kernel` is given, our kernels are passed to it and left out of the executable.
    """
    target, on_gpu = tvm_target(device), isinstance(device, Gpu)
    passes = [
        relax.transform.CanonicalizeBindings(),
        relax.transform.FuseTransposeMatmul(),
        *(stock_gpu if on_gpu else stock).library_dispatch_passes(target),
        # A reshape that stays an operator becomes a view. TVM's own pass for that reads every
        # kernel's body, and cannot read ours.
        relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.DeadCodeElimination(),
        dlight.ApplyDefaultSchedule(*(gpu_schedules() if on_gpu else [PlainSchedule()])),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        *stock.finalize_passes(target),
    ]
    if isinstance(device, Gpu) and device.system_lib_prefix is not None:
        passes.append(_prefix_symbols(device.system_lib_prefix))
    relax_pipeline = tvm.transform.Sequential(dump.around(passes) if dump else passes)
    # Even if a GPU is present, TVM must only keep the kernels' source, and not load them.
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
    with target:
        module, code = relax_pipeline(module), relax.ExecBuilder()
        # These are the steps of `relax.build`, with our own bytecode added.
        module = vm_build._vmcodegen(code, module)
        if manifest:
            emit_step(code, manifest)
        kernels = vm_build._filter_tir(module)
        for name, kernel in list(kernels.functions_items()):
            if compile_kernel and LOW_LEVEL in kernel.attrs:
                compile_kernel(name.name_hint, kernel)
                del kernels[name]
        executable = vm_build._vmlink(
            code,
            target,
            kernels,
            tir_pipeline=GPU_PIPELINE if on_gpu else TIR_PIPELINE,
            system_lib=False,  # The prefix decides this; TVM fails if it has to look it up.
        )
    if dump:
        dump.generated(executable)
        if isinstance(device, Gpu):
            dump.write(f"kernels.{SOURCE_SUFFIXES[device.kind]}", device_source(executable))
    return executable


def _prefix_symbols(prefix: str) -> tvm.transform.Pass:
    """A pass that prefixes each kernel's symbol. TVM's own pass cannot read our kernels."""

    @tvm.transform.module_pass(opt_level=0)
    def add_prefix(module: tvm.IRModule, context: object) -> tvm.IRModule:
        module = module.with_attr("system_lib_prefix", prefix)
        for name, function in module.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc):
                module[name] = function.with_attr("global_symbol", prefix + name.name_hint)
        return module

    return add_prefix


def _write_pool(path: Path, isa: Isa) -> None:
    on_windows, files = system(triple_of(isa)) == "windows", resources.files(cpu)
    names = "pool.ll", "pool_windows.ll" if on_windows else "pool_posix.ll"
    text = string.Template("".join(files.joinpath(name).read_text() for name in names)).substitute(
        SPINS=SPINS,
        TURNS=TURNS,
        PAUSE={"x86_64": "pause", "aarch64": "isb"}.get(isa.machine or machine(), ""),
        EXPORT="dllexport" if on_windows else "",
    )
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "pool.ll")
        # Take the target lines from an empty module. Their data layout also sets the symbol
        # mangling: a leading underscore on macOS.
        empty = tvm.get_global_func("codegen.LLVMModuleCreate")(str(llvm_target(isa)), "pool")
        head = re.findall(r"^target .*\n", empty.inspect_source("ll"), re.MULTILINE)
        file.write_text("".join(head) + text)
        tvm.runtime.load_module(str(file)).write_to_file(str(path))
