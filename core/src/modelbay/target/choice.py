"""Resolves `--device` and `--host` to a target."""

import re

import attrs

from modelbay.errors import ModelbayError, RequestError
from modelbay.target import cards
from modelbay.target.cpu import ISAS, Isa, choose_isa
from modelbay.target.gpu import GPUS, Gpu, read_architectures
from modelbay.target.host import machine, read_triple

Target = Isa | Gpu
"""What a library is compiled for."""

_USUAL_ISA = {"x86_64": "avx2", "aarch64": "dotprod"}


def card_number(device: str) -> int | None:
    """The card's index in `cuda` or `cuda:1`; `None` for any other device."""
    named = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)
    return int(named[1] or 0) if named else None


def compile_target(device: str, host: str = "auto", system_lib_prefix: str | None = None) -> Target:
    """The target that `compile --device --host` names. This machine need not have it.

    With a `system_lib_prefix`, a GPU's library is made to be linked into an application.
    """
    triple = read_triple(host)
    if device == "auto":
        card = None if triple else cards.first_usable_card()
        device = f"cuda:{card.index}" if card else "cpu"
    kind, colon, detail = device.partition(":")
    if kind == "cpu":
        if system_lib_prefix:
            raise RequestError(
                "--system-lib-prefix is not supported for a CPU's library. Leave it out, and "
                "link each model into a shared library of its own."
            )
        return _cpu(detail if colon else None, triple)
    gpu = _gpu(device)
    if triple and machine(triple) == "wasm32" and gpu.kind != "webgpu":
        raise RequestError(f"{device} cannot run under {triple}. Use --device webgpu.")
    if system_lib_prefix is not None:
        if not re.fullmatch(r"([A-Za-z_]\w*)?", system_lib_prefix, re.ASCII):
            raise RequestError(
                f"The prefix {system_lib_prefix!r} cannot begin a symbol. Use letters, digits, _."
            )
        gpu = attrs.evolve(gpu, system_lib_prefix=system_lib_prefix)
    elif triple and gpu.kind == "webgpu" and machine(triple) != "wasm32":
        gpu = attrs.evolve(gpu, system_lib_prefix=None)
    return attrs.evolve(gpu, triple=triple or gpu.triple)


def usual_isa(triple: str | None) -> Isa:
    """The instruction set that nearly every CPU of the triple's, or this, architecture has."""
    return _cpu(_USUAL_ISA.get(machine(triple), "portable"), triple)


def _cpu(name: str | None, triple: str | None) -> Isa:
    if name is not None and name not in ISAS:
        raise RequestError(f"There is no instruction set {name!r}. Choose from {', '.join(ISAS)}.")
    if triple is None:
        return ISAS[name] if name else choose_isa()
    if machine(triple) not in _USUAL_ISA:
        raise RequestError(f"The CPU kernels do not run under {triple}. Use --device webgpu.")
    isa = ISAS[name or _USUAL_ISA[machine(triple)]]
    if isa.machine not in (None, machine(triple)):
        raise RequestError(f"{isa.name} is for {isa.machine}, not {triple}. Use --device cpu.")
    return attrs.evolve(isa, machine=machine(triple), triple=triple)


def _gpu(device: str) -> Gpu:
    if (number := card_number(device)) is not None:
        if not cards.survey().cards:
            raise ModelbayError(
                "There is no CUDA device here to take the architecture from. Name one, as in "
                "--device cuda:sm_86 or cuda:sm_80,sm_90."
            )
        return cards.find_card(number).target
    if device.startswith("cuda:"):
        return read_architectures(device.removeprefix("cuda:"))
    if gpu := GPUS.get(device.removesuffix(":0")):
        return gpu
    raise RequestError(
        f"The device {device!r} is not supported. Use auto, cpu, cpu:ISA, cuda, cuda:N, "
        f"cuda:sm_NN, {', '.join(GPUS)}."
    )
