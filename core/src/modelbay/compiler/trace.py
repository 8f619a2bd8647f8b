"""Run a plugin's `forward` methods to get Relax graphs of abstract operations."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
from tvm import relax, tirx
from tvm.relax.frontend import nn

from modelbay.errors import RequestError
from modelbay.layers import Batch, LanguageModel
from modelbay.layers.sharding import Shard
from modelbay.manifest import ParameterInfo
from modelbay.plugin import ModelConfig


@attrs.frozen(eq=False)
class Graph:
    """One traced function."""

    name: str
    arguments: list[relax.Var]
    inputs: list[tuple[dict[str, Any], relax.Var]]
    """What the layers asked of the batch."""
    parameters: dict[relax.Var, ParameterInfo]
    bindings: dict[relax.Var, relax.Expr]
    result: relax.Var
    kernels: dict[relax.GlobalVar, tirx.PrimFunc]
    """The plugin's own, from `op.tensor_expr_op` and the like."""


@attrs.frozen(eq=False)
class TracedModel:
    parameters: list[ParameterInfo]
    embed: Graph
    blocks: list[Graph]
    finish: Graph
    head: Graph
    picture: Graph | None


def list_parameters(model: LanguageModel) -> dict[relax.Var, ParameterInfo]:
    found: dict[relax.Var, ParameterInfo] = {}
    for name, parameter in model.named_parameters():
        if str(parameter.dtype) != "float32":
            raise TypeError(f"the parameter {name} is {parameter.dtype}; declare it as float32")
        role = parameter.attrs.get("role")
        info = ParameterInfo(names=[], shape=list(parameter.shape), role=role and role.value)
        found.setdefault(parameter._expr, info).names.append(name)
    return found


def trace_model(
    model: LanguageModel, config: ModelConfig, shard: tuple[int, int] | None = None
) -> TracedModel:
    """`shard` is (which, of how many). It splits the blocks and the head."""
    parameters = list_parameters(model)
    hidden = config.hidden_size

    def trace(
        name: str,
        forward: Callable[..., nn.Tensor],
        specs: dict[str, tuple[list[Any], str]],
        width: int,
        keeps_rows: bool = False,
    ) -> Graph:
        graph = _trace(name, forward, specs, parameters)
        result, rows = nn.Tensor(_expr=graph.result), graph.arguments[0].ty.shape[0]
        if (
            result.shape[1:] != [width]
            or str(result.dtype) != "float32"
            or (keeps_rows and not rows.same_as(result.shape[0]))
        ):
            raise TypeError(f"{name} must return float32 [tokens, {width}], but gave {result}")
        return graph

    def finish(x: nn.Tensor, pick: nn.Tensor, batch: Batch) -> nn.Tensor:
        return model.finish(nn.op.take(x, pick, axis=0))

    def head(x: nn.Tensor, pick: nn.Tensor, batch: Batch) -> nn.Tensor:
        return model.head(finish(x, pick, batch))

    def picture(*arrays: Any) -> nn.Tensor:
        return model.embed_picture(**dict(zip(picture_specs, arrays[:-1], strict=True)))

    rows: dict[str, tuple[list[Any], str]] = {"x": (["tokens", hidden], "float32")}
    picked = rows | {"pick": (["picked"], "int32")}
    picture_specs = {name: (s.shape, s.dtype) for name, s in model.picture_inputs().items()}
    embed = trace("embed", model.embed, {"ids": (["tokens"], "int32")}, hidden, keeps_rows=True)
    tower = trace("embed_picture", picture, picture_specs, hidden) if picture_specs else None
    with Shard(*shard, parameters).tracing() if shard else contextlib.nullcontext():
        blocks = [trace("block", block, rows, hidden, keeps_rows=True) for block in model.blocks()]
        last = trace("finish", finish, picked, hidden)
        logits = trace("head", head, picked, config.vocab_size)
    if shard:
        _check_cuts([*blocks, last, logits, *filter(None, [tower])])
    return TracedModel(list(parameters.values()), embed, blocks, last, logits, tower)


def _check_cuts(graphs: list[Graph]) -> None:
    """A worker knows a weight by its name, so it can hold only one cut of it."""
    cuts: dict[str, object] = {}
    for graph in graphs:
        read = (var for value in graph.bindings.values() for var in relax.analysis.free_vars(value))
        for info in filter(None, map(graph.parameters.get, read)):
            if cuts.setdefault(info.names[0], info.cut) != info.cut:
                raise RequestError(
                    f"This model cannot be split into shards: layers that split in different ways "
                    f"share {info.names[0]}. Use pipeline_parallel_stages instead."
                )


def _trace(
    name: str,
    forward: Callable[..., nn.Tensor],
    specs: dict[str, tuple[list[Any], str]],
    parameters: dict[relax.Var, ParameterInfo],
) -> Graph:
    sizes: dict[str, tirx.Var] = {}

    def size(value: int | str) -> Any:
        return (
            sizes.setdefault(value, tirx.Var(value, "int64")) if isinstance(value, str) else value
        )

    arguments = [
        nn.Tensor.placeholder([size(value) for value in shape], dtype, argument)
        for argument, (shape, dtype) in specs.items()
    ]
    batch, builder = Batch(size("tokens")), relax.BlockBuilder()
    with builder.function(name):
        with builder.dataflow():
            output = forward(*arguments, batch)
            if not isinstance(output, nn.Tensor):
                raise TypeError(f"{name} must return a Tensor, but gave {type(output).__name__}")
            result = builder.emit_output(output._expr)
        builder.emit_func_output(result, [argument._expr for argument in arguments])
    module = builder.get()
    bindings = {b.var: b.value for block in module[name].body.blocks for b in block.bindings}
    return Graph(
        name=name,
        arguments=[argument._expr for argument in arguments],
        inputs=[(needs, tensor._expr) for needs, tensor in batch._inputs],
        parameters=parameters,
        bindings=bindings,
        result=result,
        kernels={var: f for var, f in module.functions_items() if isinstance(f, tirx.PrimFunc)},
    )
