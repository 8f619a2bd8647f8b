"""Compiles CUDA source for each architecture, and puts the result into the library.

Left alone, TVM would embed the source, and compile it each time that the library is loaded.
"""

import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import tvm

from modelbay.compiler.targets import host_of
from modelbay.errors import ModelbayError
from modelbay.target import Gpu, toolkit


def compile_source(source: Path, gpu: Gpu) -> bytes:
    """A fat binary, with a cubin for each of the target's architectures."""
    if (nvcc := toolkit.find_nvcc()) is None:
        raise ModelbayError(f"Cannot compile for {gpu.name}: {toolkit.missing_compiler()}")
    cubins = [f"-gencode=arch=compute_{n},code=sm_{n}" for n in gpu.architectures]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "kernels.fatbin")
        command = [str(nvcc), "--fatbin", "-w", *cubins, "-o", str(out), str(source)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            lines = (done.stderr + done.stdout).strip().splitlines() or ["it gave no reason"]
            cause = next((line for line in lines if "error" in line or "fatal" in line), lines[0])
            raise ModelbayError(
                f"{nvcc} could not compile for {gpu.name}: {cause.strip():.300}\n"
                f"The kernels need CUDA 13, and a g++ that it supports. Run: {toolkit.INSTALL}"
            ) from RuntimeError("\n".join(lines[:100]))
        return out.read_bytes()


def packer(source: Path, gpu: Gpu) -> Callable[[tvm.runtime.Module, bool, str, str], str]:
    """The `fpack_imports` of `export_library`: it writes an object with bytecode and cubins."""

    def pack(module: tvm.runtime.Module, system_lib: bool, prefix: str, folder: str) -> str:
        blob = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        blob = _with_binary(blob, source.read_bytes(), compile_source(source, gpu))
        generate = tvm.get_global_func("codegen.codegen_blob")
        path = str(Path(folder, "imports.o"))
        generate(blob, system_lib, json.dumps(host_of(gpu)), prefix).write_to_file(path)
        return path

    return pack


def _with_binary(blob: bytes, source: bytes, binary: bytes) -> bytes:
    """Replace the CUDA source in TVM's serialized modules by the compiled fat binary.

    The blob ends with the CUDA module: its kind, then its (format, signatures, code).
    """
    cuda, code = _sized(b"cuda"), _sized(source)
    format_at = blob.rindex(cuda, 0, len(blob) - len(code))
    before, signatures = blob[8 : format_at - 8], blob[format_at + len(cuda) : -len(code)]
    if blob != _sized(before + _sized(cuda + signatures + code)):
        raise RuntimeError("TVM has packed the library in an unknown way")
    return _sized(before + _sized(_sized(b"fatbin") + signatures + _sized(binary)))


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
