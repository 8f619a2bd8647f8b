"""TIR schedules and pipelines: simple schedules for TVM's own operators, and the slicing of a CPU's
parallel loops for the thread pool."""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir.transform import Pass
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import normalize_prim_func
from tvm.s_tir.dlight.base import try_inline

from modelbay.compiler.bindings import cut_chains
from modelbay.compiler.kernels.builder import LOW_LEVEL
from modelbay.compiler.kernels.cpu.ir import FENCE_SOURCE
from modelbay.compiler.kernels.gpu import overlap
from modelbay.target import SLICES

TIR_PIPELINE, GPU_PIPELINE = "modelbay.cpu", "modelbay.gpu"
_VECTOR = 16


class PlainSchedule(dlight.ScheduleRule):
    """Vectorize the last spatial loop, with reductions outside it; run the others in parallel."""

    def apply(
        self, func: tirx.PrimFunc, target: tvm.target.Target, tunable: bool
    ) -> s_tir.Schedule | None:
        schedule = s_tir.Schedule(func)
        blocks = normalize_prim_func(schedule)
        if blocks is None:
            return None
        for block in try_inline(schedule, blocks):
            loops = list(zip(block.dom_kind(), schedule.get_loops(block.block_rv), strict=False))
            spatial = [loop for kind, loop in loops if kind == "S"]
            if not spatial or "O" in block.dom_kind():
                continue
            extent = schedule.get(spatial[-1]).extent
            inner = []
            if isinstance(extent, tirx.IntImm) and extent.value % _VECTOR == 0:
                spatial[-1], lanes = schedule.split(spatial[-1], [None, _VECTOR])
                inner = [lanes]
            reductions = [loop for kind, loop in loops if kind == "R"]
            schedule.reorder(*spatial, *reductions, *inner)
            schedule.parallel(schedule.fuse(*spatial) if reductions else spatial[0])
            for lanes in inner:
                schedule.vectorize(lanes)
        return schedule


@tirx.transform.prim_func_pass(opt_level=0)
def _slice_parallel_loops(
    func: tirx.PrimFunc, module: tvm.IRModule, context: object
) -> tirx.PrimFunc:
    """Give every parallel loop `SLICES` iterations, each with an even share of the old ones.

    The pool hands out large runs of slices first and small ones last. TVM would round the size
    of each run up, and runs of different sizes would then overlap.
    """

    def rewrite(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        piece, step = tirx.Var("slice", "int64"), tirx.Var("step", "int64")
        zero, extent = tirx.const(0, "int64"), loop.extent.astype("int64")
        start, end = (tirx.truncdiv(extent * edge, SLICES) for edge in (piece, piece + 1))
        turn = loop.min + (start + step).astype(loop.loop_var.ty.dtype)
        body = tvm_ffi.structural_map(
            loop.body, (tirx.Var, lambda var: turn if var.same_as(loop.loop_var) else var)
        )
        share = tirx.For(step, zero, end - start, tirx.ForKind.SERIAL, body)
        return tirx.For(piece, zero, tirx.const(SLICES, "int64"), tirx.ForKind.PARALLEL, share)

    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, rewrite)))


@tirx.transform.prim_func_pass(opt_level=0)
def _define_fence(func: tirx.PrimFunc, module: tvm.IRModule, context: object) -> tirx.PrimFunc:
    source = tvm.ir.StringImm(FENCE_SOURCE)
    return func.with_body(tirx.AttrStmt(0, "pragma_import_llvm", source, func.body))


def gpu_schedules() -> list[dlight.ScheduleRule]:
    """The rules, in the order tried. TVM's matmul rule is left out: it takes 30 s to import."""
    return [dlight.gpu.Reduction(), dlight.gpu.GeneralReduction(), dlight.gpu.Fallback()]


def _split_pass(ours: list[Pass], others: Pass) -> Pass:
    """A pass that runs `ours` on our kernels, and `others` on TVM's own operators."""

    @tvm.transform.module_pass(opt_level=0)
    def lower(module: tvm.IRModule, context: object) -> tvm.IRModule:
        functions = dict(module.functions_items())
        low = {name: f for name, f in functions.items() if LOW_LEVEL in f.attrs}
        high = {name: f for name, f in functions.items() if name not in low}
        lowered = tvm.transform.Sequential(ours)(tvm.IRModule(low, attrs=module.attrs))
        lowered.update(others(tvm.IRModule(high, attrs=module.attrs)))
        return lowered

    return lower


def _pipeline(on_gpu: bool) -> tuple[Pass, Callable[[], Pass], Callable[[], Pass]]:
    """TVM's lowering for its own operators, and only the last steps of it for our kernels.

    Its analyses find nothing to do in those, and take minutes over the attention kernel.
    """
    stock, *final_passes = tirx.get_tir_pipeline("s_tir")
    steps = tirx.transform
    # On a GPU, flattening would widen the indices and split the vector loads.
    split = [steps.FlattenBuffer(), steps.SplitHostDevice()]
    if on_gpu:
        split = [overlap.launch_early, steps.SplitHostDevice(), overlap.add_waits]
    # A CPU's kernels go through more analyses, so shorter chains already cost seconds.
    cut = cut_chains(256, "local") if on_gpu else cut_chains(8, "global")
    lower = _split_pass([steps.ConvertSSA(), cut, *split, steps.MakePackedAPI()], stock)
    if on_gpu:
        return lower, final_passes[0], steps.LowerIntrin
    return tvm.transform.Sequential([lower, _slice_parallel_loops, _define_fence]), *final_passes


tirx.register_tir_pipeline(TIR_PIPELINE, lambda: _pipeline(on_gpu=False))
tirx.register_tir_pipeline(GPU_PIPELINE, lambda: _pipeline(on_gpu=True))
