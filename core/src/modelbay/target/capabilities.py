"""Checks that a target can do what is asked of it, before anything is compiled or loaded."""

from modelbay.errors import ModelbayError, RequestError
from modelbay.json_types import JsonObject
from modelbay.target import toolkit
from modelbay.target.choice import Target
from modelbay.target.cpu import Isa
from modelbay.target.gpu import FLOAT8, Gpu, in_words
from modelbay.target.host import machine, system


def check_capabilities(target: Target, quantization: str, *, float8_arithmetic: bool) -> None:
    """Refuse a quantization that needs what the target lacks. A CPU decodes every format."""
    if isinstance(target, Isa):
        return
    if float8_arithmetic and not target.has(FLOAT8):
        lacking = in_words([number for number in target.architectures if number < FLOAT8])
        raise RequestError(
            f"{quantization} multiplies in FP8, which {lacking or target.name} cannot do: that "
            f"takes an NVIDIA card of sm_{FLOAT8} or newer (RTX 40, L4, H100).\n"
            "Use the quantization q8, which is as small and runs on every device."
        )


def check_compiler(target: Target) -> None:
    if (
        isinstance(target, Gpu)
        and target.kind == "cuda"
        and (missing := toolkit.missing_compiler())
    ):
        raise ModelbayError(f"Cannot compile for {target.name}: {missing}")


def describe(target: Target) -> JsonObject:
    """The description of a target that a packaged library stores, as JSON."""
    if isinstance(target, Gpu):
        host = {"machine": machine(target.triple), "system": system(target.triple)}
        own = {"architectures": list(target.architectures)}
        prefix = {"system_lib_prefix": target.system_lib_prefix}
        return {"name": target.name, "kind": target.kind} | host | own | prefix
    foreign = target.machine not in (None, machine())
    return {
        "name": target.name,
        "kind": "cpu",
        "machine": target.machine or machine(),
        "system": "linux" if foreign and not target.triple else system(target.triple),
        "features": list(target.needs),
    }


def cannot_run(described: JsonObject, here: Target) -> str | None:
    """Why a library compiled for `described` cannot run on `here`; `None` if it can."""
    ours, built = describe(here), f"it was compiled for {described.get('name')}"
    if described.get("kind") != ours["kind"]:
        device = f"the CPU ({here.name})" if isinstance(here, Isa) else here.name
        return f"{built}, but the device is {device}"
    for key in ("machine", "system"):
        if described.get(key, ours[key]) != ours[key]:
            return f"{built} on {described[key]}, but this is {ours[key]}"
    if described.get("system_lib_prefix") is not None:
        return f"{built} as part of an application, not for modelbay to load on {here.name}"
    if isinstance(here, Isa):
        missing = [name for name in described.get("features", ()) if name not in here.needs]
        return (
            f"{built}, but this CPU ({here.name}) lacks {', '.join(missing)}" if missing else None
        )
    for card in here.architectures:
        # A cubin also runs on the later cards of its own generation.
        if not any(n // 10 == card // 10 and n <= card for n in described.get("architectures", ())):
            return f"{built}, but this card is sm_{card}"
    return None
