"""The GPUs that kernels are generated for, and what each of them offers."""

import re

import attrs

from modelbay.errors import RequestError

ARCHITECTURES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
"""The NVIDIA architectures that CUDA 13 compiles for."""
TENSOR_CORES, FLOAT8 = 80, 89
"""The first architectures with the float16 and the FP8 tensor-core instructions that we use."""
OVERLAP = 90
"""The first architecture on which a kernel can start before the previous one has ended."""


@attrs.frozen(kw_only=True)
class Gpu:
    """A GPU target. The default limits are those that WebGPU guarantees."""

    name: str
    kind: str
    """TVM's name for the language of the kernels."""
    architectures: tuple[int, ...] = ()
    """The NVIDIA architectures, oldest first. They share one source, written for the oldest."""
    threads: int = 256
    """The most threads in a block."""
    shared_bytes: int = 16384
    triple: str | None = None
    """The host's LLVM triple; `None` for this machine."""
    system_lib_prefix: str | None = None
    """Set if an application links the objects into itself, and finds them by this prefix."""

    def has(self, architecture: int) -> bool:
        """Whether all of the target's architectures are at least this new."""
        return min(self.architectures, default=0) >= architecture


def cuda(*architectures: int) -> Gpu:
    ordered = tuple(sorted(set(architectures)))
    name = f"cuda:{in_words(ordered, ',')}"
    return Gpu(name=name, kind="cuda", architectures=ordered, threads=512, shared_bytes=49152)


def in_words(architectures: tuple[int, ...] | list[int], separator: str = ", ") -> str:
    return separator.join(f"sm_{number}" for number in architectures)


def read_architectures(text: str) -> Gpu:
    """Parse `sm_86` or `sm_80,sm_90`."""
    known = {f"sm_{number}": number for number in ARCHITECTURES}
    names = re.split(r"\s*[,;+]\s*", text)
    if unknown := [name for name in names if name not in known]:
        raise RequestError(
            f"{unknown[0]!r} is not an architecture that CUDA 13 compiles for. Use a card's "
            f"number, as in cuda:0, or some of {in_words(ARCHITECTURES)}, as in cuda:sm_80,sm_90."
        )
    return cuda(*(known[name] for name in names))


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu(name="metal", kind="metal", shared_bytes=32768, triple="arm64-apple-darwin"),
        Gpu(name="iphone", kind="metal", triple="arm64-apple-ios", system_lib_prefix=""),
        Gpu(name="opencl", kind="opencl"),
        Gpu(name="android", kind="opencl", triple="aarch64-linux-android", system_lib_prefix=""),
        Gpu(
            name="webgpu", kind="webgpu", triple="wasm32-unknown-unknown-wasm", system_lib_prefix=""
        ),
        Gpu(name="vulkan", kind="vulkan"),
        Gpu(name="rocm", kind="rocm", shared_bytes=65536),
    )
}


def not_in_tvm(kind: str) -> str:
    name = {"rocm": "ROCm", "opencl": "OpenCL"}.get(kind, kind.capitalize())
    return (
        f"This TVM has no {name}: its wheel leaves that out. Install one built with "
        f"USE_{kind.upper()}=ON, or choose another --device."
    )
