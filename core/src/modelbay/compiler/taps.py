"""Exposes the input and output of each module in a block as streams, for `verify` to compare."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import attrs
from tvm import relax
from tvm.relax.frontend import nn

from modelbay import layers
from modelbay.compiler.trace import ModelFunctions, TracedFunction, trace_model
from modelbay.layers import operations
from modelbay.manifest.inputs import HIDDEN, Stream
from modelbay.manifest.taps import Tap
from modelbay.plugin import ModelConfig


@attrs.frozen(eq=False)
class _Recorded:
    """The first argument or the result of a module that was called inside a block."""

    var: relax.Var
    path: list[tuple[str, str]]
    given: relax.Var | None
    """For a result, the first argument."""
    is_input: bool


def trace_with_taps(
    model: layers.LanguageModel, config: ModelConfig, about: Path
) -> ModelFunctions[TracedFunction]:
    """Trace a model with the extra streams `embed.output`, and `N.TAP` for each tap of block N.

    The file `about` gets a list of `Tap`s for each block. The last is the block's own result.
    """
    with _recording() as seen:
        traced = trace_model(model, config)
    exposed = [_exposed(block, seen, number) for number, block in enumerate(traced.blocks)]
    about.write_text(json.dumps([list(map(attrs.asdict, taps)) for _, taps in exposed]))
    results = traced.embed.results | {"embed.output": traced.embed.results[HIDDEN]}
    embed = attrs.evolve(traced.embed, results=results)
    return attrs.evolve(traced, embed=embed, blocks=[block for block, _ in exposed])


@contextlib.contextmanager
def _recording() -> Iterator[list[_Recorded]]:
    """Patch `nn.Module.__call__` to record the first argument and the result of nested modules."""
    seen: list[_Recorded] = []
    callers: list[nn.Module] = []
    plain_call = nn.Module.__call__

    def call(module: nn.Module, *args: object, **kwargs: object) -> object:
        callers.append(module)
        try:
            names, given = dict(_named_modules(callers[0], "")), _rows(next(iter(args), None))
            path = [(names.get(id(each), _kind(each)), _kind(each)) for each in callers[1:]]
            if path and given is not None:
                seen.append(_Recorded(given, path, None, is_input=True))
            result = plain_call(module, *args, **kwargs)
            if path and (made := _rows(result)) is not None:
                seen.append(_Recorded(made, path, given, is_input=False))
            return result
        finally:
            callers.pop()

    nn.Module.__call__ = call
    try:
        yield seen
    finally:
        nn.Module.__call__ = plain_call


def _rows(x: object) -> relax.Var | None:
    """The variable of `x` if it can be a stream: float32, with only its first axis dynamic."""
    if not isinstance(x, nn.Tensor) or str(x.dtype) != "float32" or not x.ndim:
        return None
    varies = [not isinstance(size, int) for size in x.shape]
    return x._expr if varies[0] and not any(varies[1:]) else None


def _exposed(
    block: TracedFunction, seen: list[_Recorded], number: int
) -> tuple[TracedFunction, list[Tap]]:
    own: dict[relax.Var, _Recorded] = {}
    for each in seen:
        if each.var in block.bindings:
            own.setdefault(each.var, each)
    places = {var: place for place, var in enumerate(own)}
    tapped, taps = [*own.values(), _Recorded(block.results[HIDDEN], [], None, is_input=False)], []
    for each in tapped:
        near = _sources(each.var, block, stop=own)
        found = (operations.read(block.bindings[var]) for var in near if var in block.bindings)
        streams = (x for x, var in block.inputs.items() if isinstance(x, Stream) and var in near)
        taps.append(
            Tap(
                path=each.path,
                is_input=each.is_input,
                given=places.get(each.given),
                after=[places[var] for var in _sources(each.var, block) if var in places],
                operations=sorted({_name(operation) for operation, _ in filter(None, found)}),
                streams=[stream.name for stream in streams if stream.name != HIDDEN],
            )
        )
    results = {f"{number}.{place}": each.var for place, each in enumerate(tapped)}
    return attrs.evolve(block, results=block.results | results), taps


def _sources(
    var: relax.Var, block: TracedFunction, stop: Collection[relax.Var] = ()
) -> set[relax.Var]:
    """`var` and the variables that it is computed from, up to but without those in `stop`."""
    sources, pending = {var}, [var]
    while pending:
        if (value := block.bindings.get(pending.pop())) is not None:
            new = {x for x in relax.analysis.free_vars(value) if x not in stop} - sources
            sources |= new
            pending += new
    return sources


def _name(operation: operations.Operation) -> str:
    is_activated = isinstance(operation, operations.Project) and operation.activation is not None
    return "Activation" if is_activated else type(operation).__name__


def _kind(module: nn.Module) -> str:
    """The name of the public layer that a module is or extends, or else of its own class."""
    kinds = (kind.__name__ for kind in type(module).__mro__)
    ours = (name for name in kinds if name in layers.__all__ and name != "Module")
    return next(ours, type(module).__name__)


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[int, str]]:
    children = enumerate(module) if isinstance(module, nn.ModuleList) else vars(module).items()
    for name, child in children:
        if isinstance(child, nn.Module):
            yield id(child), f"{prefix}{name}"
            yield from _named_modules(child, f"{prefix}{name}.")
