"""Makes streams of what the parts of each block read and wrote, for `verify` to compare."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from tvm import relax
from tvm.relax.frontend import nn

from modelbay import layers
from modelbay.compiler.trace import Functions, Traced, trace_model
from modelbay.layers.operations import Project
from modelbay.manifest.inputs import HIDDEN
from modelbay.plugin import ModelConfig

Tap = tuple[relax.Var, dict[str, Any]]


def trace_with_taps(
    model: layers.LanguageModel, config: ModelConfig, about: Path
) -> Functions[Traced]:
    """Adds the streams `embed.output`, and `N.output` and `N.TAP` for each block.

    The file `about` says what each block's taps are.
    """
    with _recording() as taps:
        traced = trace_model(model, config)
    exposed = [_exposed(block, taps, str(number)) for number, block in enumerate(traced.blocks)]
    about.write_text(json.dumps([described for _, described in exposed]))
    embed, _ = _exposed(traced.embed, [], "embed")
    return attrs.evolve(traced, embed=embed, blocks=[block for block, _ in exposed])


@contextlib.contextmanager
def _recording() -> Iterator[list[Tap]]:
    """Collect the first argument and the result of each module that is called inside a block."""
    taps: list[Tap] = []
    callers: list[nn.Module] = []
    plain_call = nn.Module.__call__

    def note(value: Any, side: str) -> None:
        has_rows = isinstance(value, nn.Tensor) and str(value.dtype) == "float32" and value.ndim > 1
        if has_rows and len(callers) > 1 and all(isinstance(n, int) for n in value.shape[1:]):
            names = dict(_named_modules(callers[0], ""))
            path = [[names.get(id(each), _kind(each)), _kind(each)] for each in callers[1:]]
            operation = getattr(callers[-1], "operation", None)
            activated = isinstance(operation, Project) and operation.activation is not None
            about = {"path": path, "kind": path[-1][1], "side": side, "activated": activated}
            taps.append((value._expr, about))

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        callers.append(module)
        try:
            note(next(iter(args), None), "input")
            result = plain_call(module, *args, **kwargs)
            note(result, "output")
            return result
        finally:
            callers.pop()

    nn.Module.__call__ = call
    try:
        yield taps
    finally:
        nn.Module.__call__ = plain_call


def _exposed(graph: Traced, taps: list[Tap], name: str) -> tuple[Traced, list[dict[str, Any]]]:
    own: dict[relax.Var, dict[str, Any]] = {}
    for var, about in taps:
        if var in graph.bindings:
            own.setdefault(var, about)
    streams = {f"{name}.{number}": var for number, var in enumerate(own)}
    streams[f"{name}.output"] = graph.results[HIDDEN]
    tapped = attrs.evolve(graph, results=graph.results | streams)
    return tapped, [about | {"after": _before(var, graph, own)} for var, about in own.items()]


def _before(var: relax.Var, graph: Traced, taps: dict[relax.Var, Any]) -> list[int]:
    """The numbers of the taps that `var` depends on."""
    sources: set[relax.Var] = set()
    pending = [var]
    while pending:
        if (value := graph.bindings.get(pending.pop())) is not None:
            new = set(relax.analysis.free_vars(value)) - sources
            sources |= new
            pending += new
    return [number for number, tap in enumerate(taps) if tap in sources]


def _kind(module: nn.Module) -> str:
    """The layer that a module is or extends; else the name of its own class."""
    kinds = (kind.__name__ for kind in type(module).__mro__)
    ours = (name for name in kinds if name in layers.__all__ and name != "Module")
    return next(ours, type(module).__name__)


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[int, str]]:
    children = enumerate(module) if isinstance(module, nn.ModuleList) else vars(module).items()
    for name, child in children:
        if isinstance(child, nn.Module):
            yield id(child), f"{prefix}{name}"
            yield from _named_modules(child, f"{prefix}{name}.")
