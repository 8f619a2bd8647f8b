import contextlib
import types
from pathlib import Path

import emulated
import pytest

from modelbay.runtime import ffi
from modelbay.runtime.device import open_device
from modelbay.runtime.memory import GpuMemory
from modelbay.target import cards


@pytest.fixture
def gpu(request, monkeypatch):
    if (kit := request.config.pluginmanager.get_plugin("in_a_kit")) and kit.TARGET:
        yield kit.absent_card(monkeypatch)
        return
    if request.param != "cuda":
        context = emulated.gpu(request.param, monkeypatch)
    elif cards.first_usable_card():
        context = contextlib.nullcontext(types.SimpleNamespace(name="cuda"))
    else:
        (pytest.fail if kit else pytest.skip)("There is no usable NVIDIA card.")
    with context as state:
        state.device = open_device(state.name)
        state.target = state.device.target
        yield state


@pytest.fixture
def compiled(request, tmp_path):
    """Has a function write object files, and gives their folder. A test may call it once."""
    if kit := request.config.pluginmanager.get_plugin("in_a_kit"):
        return lambda write: kit.compiled(request.node.name, write)
    return lambda write: write(tmp_path) or tmp_path


@pytest.fixture
def load(gpu, compiled, monkeypatch):
    """Compiles kernels together. Each becomes a function of arrays, which returns the last."""
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
    memory = GpuMemory(gpu.device)

    def on_arrays(function):
        def run(*arrays):
            tensors = [memory.copy(array, str(array.dtype)) for array in arrays]
            function(*tensors)
            for array, tensor in zip(arrays, tensors, strict=True):
                array[...] = ffi.read(tensor)
            return arrays[-1]

        return run

    def write(kernels, folder):
        import tvm

        from modelbay.compiler import nvcc
        from modelbay.compiler.schedule import GPU_PIPELINE
        from modelbay.compiler.targets import tvm_target

        named = {f"k{n}": k.with_attr("global_symbol", f"k{n}") for n, k in enumerate(kernels)}
        built = tvm.tirx.build(tvm.IRModule(named), tvm_target(gpu.target), GPU_PIPELINE)
        (source := folder / "kernels.cu").write_text(built.imports[0].inspect_source())
        built.export_library(
            "unused",
            fcompile=lambda _, files: [
                (folder / f"{n}.o").write_bytes(Path(file).read_bytes())
                for n, file in enumerate(files)
            ],
            fpack_imports=nvcc.packer(source, gpu.target) if gpu.target.kind == "cuda" else None,
        )

    def compile_kernels(*kernels):
        library = ffi.load_objects(sorted(compiled(lambda out: write(kernels, out)).glob("*.o")))
        return [on_arrays(library[f"k{n}"]) for n in range(len(kernels))]

    return compile_kernels
