"""Programmatic dependent launch (sm_90 on): a kernel starts while the one before it still runs.

A decode step has hundreds of kernels that take a few microseconds each, so the memory bus would
idle between them. Each kernel therefore lets the next one start at once, and itself waits before it
touches anything but weights. A matmul uses that time to load its first weights.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.gpu import ptx
from modelbay.target import Gpu
from modelbay.target.gpu import OVERLAP

_EARLY_LAUNCH = "tirx.use_programtic_dependent_launch"  # As TVM spells it.


def wait_for_inputs(gpu: Gpu) -> None:
    """Wait here for the earlier kernels. A kernel that never calls this waits at its start."""
    if gpu.has(OVERLAP):
        T.evaluate(ptx.wait_for_earlier_kernels())


def _has_overlap(function: tirx.PrimFunc) -> bool:
    target = function.attrs["target"]
    return target.kind.name == "cuda" and int(target.attrs["arch"].removeprefix("sm_")) >= OVERLAP


@tirx.transform.prim_func_pass(opt_level=0)
def launch_early(function: tirx.PrimFunc, module: tvm.IRModule, context: object) -> tirx.PrimFunc:
    """Mark kernels for dependent launch. This pass runs before host and device code are split."""
    if not _has_overlap(function):
        return function
    return function.with_attr("tirx.kernel_launch_params", [_EARLY_LAUNCH])


@tirx.transform.prim_func_pass(opt_level=0)
def add_waits(function: tirx.PrimFunc, module: tvm.IRModule, context: object) -> tirx.PrimFunc:
    """Make each kernel release the next, and wait at its start unless it has a wait of its own.

    This pass runs after host and device code are split.
    """
    if not (_has_overlap(function) and function.attrs.get("tirx.is_global_func")):
        return function
    texts: list[str] = []
    tvm_ffi.structural_walk(
        function.body, (tvm.ir.StringImm, lambda text: texts.append(text.value))
    )
    calls = [
        ptx.start_next_kernel(),
        *([] if ptx.WAIT in texts else [ptx.wait_for_earlier_kernels()]),
    ]
    body = tirx.SeqStmt([*map(tirx.Evaluate, calls), function.body])
    # With `__restrict__` pointers, nvcc would hoist the loads of inputs above the wait.
    return function.with_body(body).with_attr("tirx.noalias", False)
