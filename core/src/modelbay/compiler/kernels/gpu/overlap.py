"""Kernels that begin while the one before them still runs, as they can from sm_90 on.

A decoding step has hundreds of kernels that take a few microseconds each, so the memory would idle
between them. Each therefore lets the next one start at once, and itself waits before it touches
anything but weights. A matrix kernel uses that time to load its first weights.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.script import builder as T  # noqa: N812

from modelbay.compiler.kernels.gpu import ptx
from modelbay.target import Gpu
from modelbay.target.gpu import OVERLAP

_EARLY_LAUNCH = "tirx.use_programtic_dependent_launch"  # As TVM spells it.


def wait_for_inputs(gpu: Gpu) -> None:
    """For a kernel that has something to do first. Any other waits at its start."""
    if gpu.has(OVERLAP):
        T.evaluate(ptx.wait_for_earlier_kernels())


def _has_overlap(function: tirx.PrimFunc) -> bool:
    target = function.attrs["target"]
    return target.kind.name == "cuda" and int(target.attrs["arch"].removeprefix("sm_")) >= OVERLAP


@tirx.transform.prim_func_pass(opt_level=0)
def launch_early(function: tirx.PrimFunc, module: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    """Before the host's code is split from the device's."""
    if not _has_overlap(function):
        return function
    return function.with_attr("tirx.kernel_launch_params", [_EARLY_LAUNCH])


@tirx.transform.prim_func_pass(opt_level=0)
def add_waits(function: tirx.PrimFunc, module: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    """After that split."""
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
    # nvcc would take what `__restrict__` pointers read for constant, and load it before the wait.
    return function.with_body(body).with_attr("tirx.noalias", False)
