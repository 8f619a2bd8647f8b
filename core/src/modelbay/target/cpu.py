"""The instruction sets that CPU kernels are generated for, and which of them this machine has."""

import os
from collections.abc import Iterable
from typing import Literal

import attrs

from modelbay.errors import RequestError
from modelbay.system import native
from modelbay.target.host import machine


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(names)


@attrs.frozen(kw_only=True)
class Isa:
    """A CPU target: an instruction set, and the parameters of its kernels."""

    name: str
    lanes: int
    """32-bit lanes in a vector."""
    accumulators: int
    """Vector registers that an inner loop may fill with sums."""
    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "plain"]
    """How four 8-bit products are added to a lane."""
    prefetch_bytes: int = 2048
    """How far ahead a matmul kernel prefetches the weights."""
    machine: str | None = None
    """The CPU architecture; `None` for that of this machine."""
    triple: str | None = None
    """The LLVM triple, when compiling for another machine."""
    cpu: str | None = None
    llvm_features: tuple[str, ...] = attrs.field(default=(), converter=_names)
    needs: tuple[str, ...] = attrs.field(default=(), converter=_names)
    """NumPy's names for the features that the processor must have."""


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
            name="avxvnni",
            lanes=8,
            accumulators=12,
            dot="vpdpbusd",
            machine="x86_64",
            cpu="x86-64-v3",
            llvm_features=("+avxvnni",),
            needs=(*_AVX2, "AVX_VNNI"),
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
"""The instruction sets by name, the fastest first."""


def available_isas() -> list[Isa]:
    # NumPy has asked both the processor and the operating system.
    from numpy._core._multiarray_umath import __cpu_features__

    features = __cpu_features__ | {"AVX_VNNI": native.has_avx_vnni()}  # NumPy does not detect it.
    return [
        isa
        for isa in ISAS.values()
        if isa.machine in (None, machine()) and all(features.get(name) for name in isa.needs)
    ]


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
