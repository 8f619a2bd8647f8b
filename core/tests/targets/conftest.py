import contextlib
import tempfile
import types
from pathlib import Path

import emulated
import pytest

from modelbay.runtime import ffi
from modelbay.runtime.device import open_device
from modelbay.target import cards


@pytest.fixture
def gpu(request, monkeypatch):
    if request.param != "cuda":
        context = emulated.gpu(request.param, monkeypatch)
    elif cards.first_usable_card():
        context = contextlib.nullcontext(types.SimpleNamespace(name="cuda"))
    else:
        pytest.skip("There is no usable NVIDIA card.")
    with context as state:
        state.device = open_device(state.name)
        state.target = state.device.target
        yield state


@pytest.fixture
def load(gpu, monkeypatch):
    """Compiles kernels together. Each becomes a function of arrays, which returns the last."""
    import tvm

    from modelbay.compiler import nvcc
    from modelbay.compiler.schedule import GPU_PIPELINE
    from modelbay.compiler.targets import tvm_target
    from modelbay.runtime.memory import GpuMemory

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

    def compile_kernels(*kernels):
        named = {f"k{n}": k.with_attr("global_symbol", f"k{n}") for n, k in enumerate(kernels)}
        built = tvm.tirx.build(tvm.IRModule(named), tvm_target(gpu.target), GPU_PIPELINE)
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "kernels.cu")
            source.write_text(built.imports[0].inspect_source())
            library = built.export_library(
                "unused",
                fcompile=lambda _, files: ffi.load_objects(map(Path, files)),
                fpack_imports=nvcc.packer(source, gpu.target) if gpu.name == "cuda" else None,
            )
        return [on_arrays(library[name]) for name in named]

    return compile_kernels
