"""A traced model to object files and their manifest."""

import shutil
import string
import tempfile
from importlib import resources
from pathlib import Path

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.cpu_generic import pipeline as stock
from tvm.s_tir import dlight

from modelbay.compiler.dump import Dump
from modelbay.compiler.lower import Backend, lower
from modelbay.compiler.schedule import TIR_PIPELINE, PlainSchedule
from modelbay.compiler.trace import Graph, TracedModel
from modelbay.manifest import Call, Manifest, Weight
from modelbay.quantization.layout import Layout
from modelbay.target import Isa, machine

SPINS = 2000
"""Turns for which a waiting thread of the pool keeps its core, some tens of microseconds."""
TURNS = 10000
"""Turns after which an idle worker sleeps, a few milliseconds."""


def lower_model(
    model: TracedModel, plugin: str, layout: Layout, isa: Isa
) -> tuple[tvm.IRModule, Manifest]:
    backend = Backend(isa, layout)
    functions: dict[str, relax.Function] = {}
    weights: list[Weight] = []

    def add(graph: Graph) -> Call:
        lowered = lower(graph, backend)
        equal = (n for n, f in functions.items() if tvm_ffi.structural_equal(f, lowered.function))
        name = next(equal, f"{graph.name}_{len(functions)}")
        functions.setdefault(name, lowered.function)
        for weight in lowered.weights:
            if weight not in weights:
                weights.append(weight)
        numbers = [weights.index(weight) for weight in lowered.weights]
        return Call(function=name, inputs=lowered.inputs, weights=numbers)

    picture_arguments = model.picture.arguments if model.picture else []
    manifest = Manifest(
        plugin=plugin,
        target=isa.name,
        parameters=model.parameters,
        weights=weights,
        embed=add(model.embed),
        blocks=[add(block) for block in model.blocks],
        finish=add(model.finish),
        head=add(model.head),
        picture=add(model.picture) if model.picture else None,
        picture_inputs={var.name: str(var.ty.dtype.dtype) for var in picture_arguments},
    )
    module = backend.builder.get()
    for name, function in functions.items():
        module[name] = relax.utils.copy_with_new_vars(function).with_attr("global_symbol", name)
    return module, manifest


def llvm_target(isa: Isa) -> tvm.target.Target:
    options: dict[str, object] = {"kind": "llvm", "mattr": list(isa.llvm_features)}
    options["mtriple"] = _triple(isa)
    if cpu := isa.cpu or {"x86_64": "x86-64-v2"}.get(machine()):
        options["mcpu"] = cpu
    return tvm.target.Target(options)


def _triple(isa: Isa) -> str:
    if isa.machine in (None, machine()):
        return str(tvm.target.codegen.llvm_get_system_triple())
    return f"{isa.machine}-unknown-linux-gnu"


def write_objects(module: tvm.IRModule, isa: Isa, folder: Path, dump: Dump | None = None) -> None:
    """Write `model-*.o` and the thread pool's `pool.o`. No linker is needed."""
    target = llvm_target(isa)
    passes = [
        relax.transform.CanonicalizeBindings(),
        relax.transform.FuseTransposeMatmul(),
        *stock.library_dispatch_passes(target),
        # A reshape that stays an operator becomes a view. TVM's own pass for that reads every
        # kernel's body, and cannot read ours.
        relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
        relax.transform.AnnotateTIROpPattern(),
        relax.transform.FuseOps(),
        relax.transform.FuseTIR(),
        relax.transform.DeadCodeElimination(),
        dlight.ApplyDefaultSchedule(PlainSchedule()),
        relax.transform.ToNonDataflow(),
        relax.transform.RemovePurityChecking(),
        relax.transform.CallTIRRewrite(),
        *stock.finalize_passes(target),
    ]
    relax_pipeline = tvm.transform.Sequential(dump.around(passes) if dump else passes)
    with target:
        executable = tvm.compile(
            module, target, relax_pipeline=relax_pipeline, tir_pipeline=TIR_PIPELINE
        )
    if dump:
        dump.generated(executable)

    def keep(_: str, files: list[str]) -> None:
        for number, file in enumerate(files):
            shutil.copyfile(file, folder / f"model-{number}.o")

    executable.export_library("unused", fcompile=keep)
    _write_pool(folder / "pool.o", isa)


def _write_pool(path: Path, isa: Isa) -> None:
    source = resources.files("modelbay.compiler.kernels.cpu").joinpath("pool.ll").read_text()
    pause = {"x86_64": "pause", "aarch64": "isb"}.get(isa.machine or machine(), "")
    text = string.Template(source).substitute(SPINS=SPINS, TURNS=TURNS, PAUSE=pause)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "pool.ll")
        file.write_text(f'target triple = "{_triple(isa)}"\n{text}')
        tvm.runtime.load_module(str(file)).write_to_file(str(path))
