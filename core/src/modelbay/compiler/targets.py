"""Translates our targets into TVM's."""

import os
import shutil
from pathlib import Path

import tvm

from modelbay.errors import ModelbayError
from modelbay.target import Gpu, Isa, Target, machine
from modelbay.target.gpu import not_in_tvm

SOURCE_SUFFIXES = {
    "cuda": "cu",
    "metal": "metal",
    "opencl": "cl",
    "webgpu": "wgsl",
    "vulkan": "spvasm",
    "rocm": "ll",
}


def require_generator(target: Target) -> None:
    """Refuse a target for which this build of TVM cannot generate code."""
    if isinstance(target, Isa):
        return
    missing = tvm.get_global_func(f"target.build.{target.kind}", allow_missing=True) is None
    if target.kind == "rocm":  # TVM has this generator, but links with ROCm's own tools.
        installed = os.environ.get("ROCM_PATH") or shutil.which("hipcc")
        missing = missing or not (installed or Path("/opt/rocm").exists())
    if missing:
        raise ModelbayError(not_in_tvm(target.kind))


def tvm_target(target: Target) -> tvm.target.Target:
    return llvm_target(target) if isinstance(target, Isa) else _gpu_target(target)


def llvm_target(isa: Isa) -> tvm.target.Target:
    options: dict[str, object] = {"kind": "llvm", "mattr": list(isa.llvm_features)}
    options["mtriple"] = triple_of(isa)
    if cpu := isa.cpu or {"x86_64": "x86-64-v2"}.get(isa.machine or machine()):
        options["mcpu"] = cpu
    return tvm.target.Target(options)


def triple_of(isa: Isa) -> str:
    if isa.triple or isa.machine in (None, machine()):
        return isa.triple or _own_triple()
    return f"{isa.machine}-unknown-linux-gnu"


def host_of(gpu: Gpu) -> dict[str, str]:
    return {"kind": "llvm", "mtriple": gpu.triple or _own_triple()}


def _own_triple() -> str:
    return str(tvm.target.codegen.llvm_get_system_triple())


def _gpu_target(gpu: Gpu) -> tvm.target.Target:
    options: dict[str, object] = {"kind": gpu.kind, "max_num_threads": gpu.threads}
    options["max_shared_memory_per_block"] = gpu.shared_bytes
    if gpu.architectures:
        options["arch"] = f"sm_{gpu.architectures[0]}"
    return tvm.target.Target(options, host=tvm.target.Target(host_of(gpu)))
