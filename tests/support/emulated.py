"""OpenCL on PoCL and WebGPU on lavapipe, behind TVM's runtime, whose wheel has neither.

A library's host code looks each kernel up by name, at last among the global functions, so Python
can supply the launches. The memory is the host's, but TVM and NumPy take it for a device's.
"""

import contextlib
import ctypes
import functools
import io
import os
import re
import struct
import types

import numpy as np
import pytest

from modelbay.pipeline.gpu_trial import steps, verdict
from modelbay.runtime import device, ffi

_EXISTS, _FREE_MEMORY = 0, 15
_SCALARS = {(0, 32): np.int32, (0, 64): np.int64, (1, 32): np.uint32, (2, 32): np.float32}


def on_a_card_and(*emulators):
    """Marks a test that takes the fixture `gpu`."""
    kinds = [pytest.param(name, marks=pytest.mark.targets) for name in emulators]
    kinds.append(pytest.param("cuda", marks=pytest.mark.gpu))
    return pytest.mark.parametrize("gpu", kinds, indirect=True)


@contextlib.contextmanager
def gpu(kind, patch, memory=1 << 26):
    """Makes `--device opencl` or `webgpu` work. Libraries must take turns: kernels share names."""
    state = types.SimpleNamespace(name=kind, memory=memory, launched=[])
    register, ask = ffi.tvm_ffi.register_global_func, ffi.function("runtime.GetDeviceAttr")

    def attribute(device_type, number, which):
        if device_type == ffi.CPU:
            return ask(device_type, number, which)
        return {_EXISTS: number == 0, _FREE_MEMORY: state.memory}.get(which)

    empty = ffi.tvm_ffi.system_lib("emulated")

    def load(data):
        for name, run in {"opencl": _opencl, "webgpu": _webgpu}[kind](_Reader(data)):

            def launch(*arguments, name=name, run=run):
                state.launched.append(name)
                run(*arguments)

            register(name, launch, override=True)
        return empty

    patch.setattr(device, "_OTHER_GPUS", (*device._OTHER_GPUS, kind))
    # No child process has this emulation.
    patch.setattr(verdict, "run_in_child", functools.partial(steps.compare, begin=lambda _: None))
    register(f"device_api.{kind}", ffi.function("device_api.cpu"), override=True)
    register(f"ffi.Module.load_from_bytes.{kind}", load, override=True)
    register("runtime.GetDeviceAttr", attribute, override=True)
    try:
        yield state
    finally:
        register("runtime.GetDeviceAttr", ask, override=True)
        ffi.tvm_ffi.remove_global_func(f"device_api.{kind}")


class _Reader(io.BytesIO):
    """Of a device module as TVM saves it."""

    def count(self):
        return int.from_bytes(self.read(8), "little")

    def text(self):
        return self.read(self.count()).decode()

    def many(self, read):
        return [read() for _ in range(self.count())]

    def signatures(self):
        """For each kernel, its arguments' types (`None` for a pointer), and its launch's axes."""

        def one():
            name, _ = self.text(), self.text()
            kinds = self.many(lambda: _SCALARS.get(tuple(self.read(4)[:2])))
            axes = self.many(self.text)
            self.many(lambda: self.read(4))
            return name, (kinds, axes)

        return dict(self.many(one))

    def sources(self):
        return dict(self.many(lambda: (self.text(), self.text())))


def _extents(axes, values, prefix):
    return [dict(zip(axes, values, strict=False)).get(f"{prefix}.{axis}", 1) for axis in "xyz"]


def _opencl(reader):
    reader.text()
    signatures, parts = reader.signatures(), re.split(r"// Function: (\w+)", reader.text())
    sources = dict(zip(parts[1::2], parts[2::2], strict=True))
    for name, (kinds, axes) in signatures.items():
        yield name, functools.partial(_launch_opencl, sources[name], name, kinds, axes)


@functools.cache
def _pocl():
    # PoCL would spend seconds on vectorizing each kernel over its threads.
    os.environ.update(POCL_WORK_GROUP_METHOD="loops", POCL_MAX_PTHREAD_COUNT="1")
    os.environ.setdefault("POCL_CACHE_DIR", os.path.join(os.environ["MODELBAY_HOME"], "pocl"))
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    import pyopencl as cl

    (platform,) = [each for each in cl.get_platforms() if "Portable" in each.name]
    return cl, cl.CommandQueue(cl.Context(platform.get_devices()[:1]))


@functools.cache
def _opencl_kernel(source, name):
    cl, queue = _pocl()
    return cl.Kernel(cl.Program(queue.context, source).build("-w -cl-opt-disable"), name)


def _launch_opencl(source, name, kinds, axes, *arguments):
    (cl, queue), kernel = _pocl(), _opencl_kernel(source, name)
    for place, (kind, value) in enumerate(zip(kinds, arguments, strict=False)):
        pointer = (
            None if kind else np.frombuffer((ctypes.c_char * 1).from_address(value.value), "u1")
        )
        kernel.set_arg(place, kind(value) if kind else cl.SVM(pointer))
    grid, block = (_extents(axes, arguments[len(kinds) :], p) for p in ("blockIdx", "threadIdx"))
    cl.enqueue_nd_range_kernel(queue, kernel, np.multiply(grid, block).tolist(), block).wait()


def _webgpu(reader):
    signatures, sources = reader.signatures(), reader.sources()
    for name, (kinds, axes) in signatures.items():
        yield name, functools.partial(_launch_webgpu, sources[name], name, kinds, axes)


@functools.cache
def lavapipe():
    """With the limits that every browser grants, and no optional feature."""
    os.environ["LP_NUM_THREADS"] = "1"
    import wgpu

    adapter = wgpu.gpu.request_adapter_sync(force_fallback_adapter=True)
    limits = {
        "max-compute-workgroup-storage-size": 16384,
        "max-compute-invocations-per-workgroup": 256,
        "max-storage-buffers-per-shader-stage": 8,
    }
    return wgpu, adapter.request_device_sync(required_limits=limits)


@functools.cache
def _pipeline(source, name):
    _, gpu = lavapipe()
    stage = {"module": gpu.create_shader_module(code=source), "entry_point": name}
    return gpu.create_compute_pipeline(layout="auto", compute=stage)


@functools.cache
def _size_of_allocation():
    function = ctypes.CDLL(None).malloc_usable_size  # Kernels are given bare pointers.
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_size_t
    return function


def _launch_webgpu(source, name, kinds, axes, *arguments):
    (wgpu, gpu), pipeline = lavapipe(), _pipeline(source, name)
    given = list(zip(kinds, arguments, strict=False))
    grid, usage = _extents(axes, arguments[len(kinds) :], "blockIdx"), wgpu.BufferUsage
    memories = [
        (ctypes.c_char * (_size_of_allocation()(pointer) // 4 * 4)).from_address(pointer.value)
        for kind, pointer in given
        if not kind
    ]
    stored = usage.STORAGE | usage.COPY_SRC
    buffers = [gpu.create_buffer_with_data(data=memory, usage=stored) for memory in memories]
    scalars = b"".join(kind(value).tobytes() for kind, value in given if kind)
    scalars += struct.pack("I", grid[0])
    buffers.append(gpu.create_buffer_with_data(data=scalars, usage=usage.UNIFORM))
    entries = [{"binding": n, "resource": {"buffer": buffer}} for n, buffer in enumerate(buffers)]
    encoder = gpu.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    layout = pipeline.get_bind_group_layout(0)
    compute.set_bind_group(0, gpu.create_bind_group(layout=layout, entries=entries))
    compute.dispatch_workgroups(*grid)
    compute.end()
    gpu.queue.submit([encoder.finish()])
    modes = re.findall(r"var<storage, (\w+)>", source)
    for mode, memory, buffer in zip(modes, memories, buffers, strict=False):
        if mode == "read_write":
            ctypes.memmove(memory, bytes(gpu.queue.read_buffer(buffer)), len(memory))
