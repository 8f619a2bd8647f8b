"""The instruction sets that kernels are generated for, and which of them this machine has."""

import contextlib
import math
import os
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import attrs

from modelbay.errors import RequestError

PAGE = 64
"""Tokens in a page of the KV cache."""

ROW_BLOCK = 64
"""Rows of activations that share one unpacking of the weights."""

SLICES = 256
"""Every parallel loop is cut into this many equal slices, which the thread pool hands out."""


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen(kw_only=True)
class Isa:
    name: str
    lanes: int
    """32-bit lanes in a vector."""
    accumulators: int
    """Vector registers that an inner loop may fill with sums."""
    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "plain"]
    """How four 8-bit products are added to a lane."""
    prefetch_bytes: int = 2048
    """How far ahead of its reading a matrix kernel asks for the weights."""
    machine: str | None = None
    """The architecture; `None` for whichever this is."""
    cpu: str | None = None
    llvm_features: tuple[str, ...] = attrs.field(default=(), converter=_names)
    needs: tuple[str, ...] = attrs.field(default=(), converter=_names)
    """NumPy's names for the features that the processor must have."""


Target = Isa
"""What a library is compiled for."""

_AVX2 = ("AVX2", "FMA3", "F16C")
ISAS = {
    isa.name: isa
    for isa in (
        Isa(
            name="avx512vnni",
            lanes=16,
            accumulators=24,
            dot="vpdpbusd",
            prefetch_bytes=8192,
            machine="x86_64",
            cpu="x86-64-v4",
            llvm_features=("+avx512vnni",),
            needs=(*_AVX2, "AVX512_SKX", "AVX512VNNI"),
        ),
        Isa(
            name="avx2",
            lanes=8,
            accumulators=12,
            dot="vpmaddubsw",
            machine="x86_64",
            cpu="x86-64-v3",
            needs=_AVX2,
        ),
        Isa(
            name="dotprod",
            lanes=4,
            accumulators=24,
            dot="sdot",
            machine="aarch64",
            cpu="generic",
            llvm_features=("+neon", "+dotprod"),
            needs=("ASIMDDP",),
        ),
        Isa(name="portable", lanes=8, accumulators=6, dot="plain"),
    )
}
"""The best comes first."""


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def gpu_names() -> list[str]:
    """The NVIDIA cards that the driver knows."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True)
        return listed.stdout.splitlines()
    return []


def available_isas() -> list[Isa]:
    # NumPy has asked both the processor and the operating system.
    from numpy._core._multiarray_umath import __cpu_features__ as features

    return [
        isa
        for isa in ISAS.values()
        if isa.machine in (None, machine()) and all(features.get(name) for name in isa.needs)
    ]


def compile_target(device: str, host: str = "auto") -> Target:
    """What `compile --device --host` name; it need not be present."""
    if device not in ("auto", "cpu") or host != "auto":
        raise RequestError(f"The device {device!r} is not supported. Use cpu or auto.")
    return choose_isa()


def check_capabilities(target: Target, quantization: str, *, float8_arithmetic: bool) -> None:
    """Refuse a quantization that needs what the target lacks. A CPU decodes every format."""


def choose_isa() -> Isa:
    """The best instruction set here, unless `MODELBAY_ISA` forces one."""
    available = {isa.name: isa for isa in available_isas()}
    name = os.environ.get("MODELBAY_ISA") or next(iter(available))
    if name not in available:
        raise RequestError(
            f"MODELBAY_ISA is {name!r}, which this processor cannot run. "
            f"Unset it, or choose from {', '.join(available)}."
        )
    return available[name]
