"""Run a plugin's `forward` methods to get Relax functions of abstract operations."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import attrs
from tvm import relax, tirx
from tvm.relax.frontend import nn

from modelbay.layers import Batch, LanguageModel, Patches
from modelbay.layers.formula import Shape
from modelbay.layers.operations import fixed_shape, has_rows_of
from modelbay.manifest import FEATURES, FED_BACK, LOGITS, TOKENS, ParameterInfo
from modelbay.manifest.inputs import (
    HIDDEN,
    Input,
    Picks,
    PictureArray,
    PictureRows,
    Stream,
    TokenIds,
)
from modelbay.plugin import HeadConfig, ModelConfig

TOWER = "embed_picture"
Tensors = dict[str, nn.Tensor]
F = TypeVar("F")
G = TypeVar("G")


@attrs.frozen(eq=False, kw_only=True)
class TracedFunction:
    """One function of the model, as Relax bindings."""

    name: str
    inputs: dict[Input, relax.Var]
    bindings: dict[relax.Var, relax.Expr]
    results: dict[str, relax.Var]
    """The results, by the names of the streams that they become."""
    units: list[tirx.Var]
    """The variables that count tokens."""
    kernels: dict[relax.GlobalVar, tirx.PrimFunc]
    """The plugin's own kernels, from `op.tensor_expr_op` and the like."""


@attrs.frozen(eq=False, kw_only=True)
class ModelFunctions(Generic[F]):
    """All the functions of a model, either as traced or as graphs."""

    parameters: dict[relax.Var, ParameterInfo]
    embed: F
    blocks: list[F]
    entry_points: dict[str, F]
    picture: F | None

    def map(self, change: Callable[[F], G]) -> "ModelFunctions[G]":
        return ModelFunctions(
            parameters=self.parameters,
            embed=change(self.embed),
            blocks=list(map(change, self.blocks)),
            entry_points={name: change(each) for name, each in self.entry_points.items()},
            picture=None if self.picture is None else change(self.picture),
        )


def output_of(entry_point: str) -> str:
    """The name of an entry point's output stream. The dot keeps it apart from plugins' streams."""
    return f"{entry_point}.output"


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
    model: LanguageModel, config: ModelConfig, feature_blocks: Sequence[int] = ()
) -> ModelFunctions[TracedFunction]:
    tracer, parameters = _Tracer(model, config), list_parameters(model)
    blocks, entry_points = list(model.blocks()), dict(model.entry_points())
    if feature_blocks:
        entry_points[FEATURES] = lambda x, batch: nn.op.concat(
            [x if n == len(blocks) else batch.streams[_input_of(n)] for n in feature_blocks], 1
        )
    return ModelFunctions(
        parameters=parameters,
        picture=tracer.picture() if model.picture_inputs() else None,
        embed=tracer.embed(),
        blocks=[
            tracer.block(block, _input_of(number) if number in feature_blocks else None)
            for number, block in enumerate(blocks)
        ],
        entry_points={name: tracer.entry_point(name, f) for name, f in entry_points.items()},
    )


def _input_of(block: int) -> str:
    return f"input_of_block_{block}"


class _Tracer:
    """Traces a model's functions. Call it in the order of a step, since each may add streams."""

    def __init__(self, model: LanguageModel, config: ModelConfig) -> None:
        self._model, self._config = model, config
        self._streams: dict[str, Shape] = {}
        self._logits = config.vocab_size
        if isinstance(config, HeadConfig):
            self._streams = {FEATURES: (config.feature_size,), FED_BACK: (config.hidden_size,)}
            self._logits = config.draft_vocab_size
        self._features: dict[str, int] = {}
        """The width of each feature tensor of a picture. The tower returns them concatenated."""

    def picture(self) -> TracedFunction:
        size = functools.cache(lambda each: tirx.Var(each, "int64"))
        inputs: dict[Input, nn.Tensor] = {}
        arguments: dict[str, nn.Tensor | Batch] = {}
        units: list[tirx.Var] = []
        for name, spec in self._model.picture_inputs().items():
            if isinstance(spec, Patches):
                if units:
                    raise ValueError("picture_inputs can have only one Patches")
                arguments[name] = batch = Batch(size(spec.count), {})
                batch._inputs, units = inputs, [batch.tokens]
                batch._input(PictureArray(name, "int32", places=True), (3,), "int32")
            else:
                shape = [size(each) if isinstance(each, str) else each for each in spec.shape]
                array = nn.Tensor.placeholder(shape, spec.dtype, name)
                arguments[name] = inputs[PictureArray(name, str(spec.dtype))] = array

        def forward() -> Tensors:
            made = self._model.embed_picture(**arguments)
            others = dict(made) if isinstance(made, Mapping) else {HIDDEN: made}
            first = _checked("embed_picture", others.pop(HIDDEN, None), self._config.hidden_size)
            features = {HIDDEN: first}
            for name, x in others.items():
                features[name] = _checked(f"embed_picture, as {name!r},", x, rows=first)
            self._features = {name: x.shape[1] for name, x in features.items()}
            return {HIDDEN: nn.op.concat(list(features.values()), 1) if others else first}

        return _trace(TOWER, forward, inputs, units)

    def embed(self) -> TracedFunction:
        def forward(batch: Batch) -> nn.Tensor:
            ids, width = batch._input(TokenIds(), (), "int32"), self._config.hidden_size
            if not self._features:
                return self._model.embed(ids, batch)
            sizes = [1, *self._features.values()]
            rows = batch._input(PictureRows(sum(sizes) - 1), (sum(sizes),), "float32")
            cuts = [sum(sizes[:end]) for end in range(1, len(sizes))]
            is_picture, features, *others = nn.op.split(rows, cuts, axis=1)
            batch.streams.update(zip(list(self._features)[1:], others, strict=True))
            batch._pictures = is_picture, features
            words = _checked("embed", self._model.embed(ids, batch), width, batch.tokens)
            return batch.with_pictures(words)

        return self._in_step("embed", forward)

    def block(self, block: nn.Module, keep_input_as: str | None = None) -> TracedFunction:
        def forward(batch: Batch) -> nn.Tensor:
            if keep_input_as:
                batch.streams[keep_input_as] = self._hidden(batch)
            return block(self._hidden(batch), batch)

        return self._in_step("block", forward)

    def entry_point(
        self, name: str, function: Callable[[nn.Tensor, Batch], nn.Tensor]
    ) -> TracedFunction:
        if not name.isidentifier() or name == TOKENS:
            raise ValueError(
                f"an entry point is named by an identifier, but not {TOKENS!r}: {name}"
            )
        picked = tirx.Var("picked", "int64")
        pick = nn.Tensor.placeholder([picked], "int32", "pick")
        batch = Batch(tirx.Var("tokens", "int64"), self._streams, pick)
        batch._inputs[Picks(name)] = pick
        width = self._logits if name == LOGITS else None

        def forward() -> Tensors:
            result = function(self._hidden(batch), batch)
            return {output_of(name): _checked(f"the entry point {name!r}", result, width, picked)}

        return _trace(name, forward, batch._inputs, [picked, batch._step_tokens])

    def _hidden(self, batch: Batch) -> nn.Tensor:
        return batch._input(Stream(HIDDEN), (self._config.hidden_size,), "float32")

    def _in_step(self, name: str, function: Callable[[Batch], nn.Tensor]) -> TracedFunction:
        batch = Batch(tirx.Var("tokens", "int64"), self._streams)

        def forward() -> Tensors:
            hidden = _checked(name, function(batch), self._config.hidden_size, batch.tokens)
            return {HIDDEN: hidden, **batch._streams.written}

        traced = _trace(name, forward, batch._inputs, [batch.tokens])
        self._streams |= {key: fixed_shape(x, True) for key, x in batch._streams.written.items()}
        return traced


def _checked(
    name: str, x: object, width: int | None = None, rows: nn.Tensor | tirx.Var | None = None
) -> nn.Tensor:
    if not isinstance(x, nn.Tensor):
        raise TypeError(f"{name} must return a Tensor, but gave {type(x).__name__}")
    fits = x.ndim == 2 and isinstance(x.shape[1], int) and width in (None, x.shape[1])
    if not (fits and str(x.dtype) == "float32" and (rows is None or has_rows_of(x, rows))):
        raise TypeError(f"{name} must return float32 [tokens, {width or 'width'}], but gave {x}")
    return x


def _trace(
    name: str,
    forward: Callable[[], Tensors],
    inputs: Mapping[Input, nn.Tensor],
    units: Sequence[tirx.Var],
) -> TracedFunction:
    """Record the operations of `forward`, which may add to `inputs` as it runs."""
    builder = relax.BlockBuilder()
    with builder.function("traced"):
        with builder.dataflow():
            results = {key: builder.emit_output(x._expr) for key, x in forward().items()}
        builder.emit_func_output(list(results.values()), [x._expr for x in inputs.values()])
    module = builder.get()
    return TracedFunction(
        name=name,
        inputs={source: x._expr for source, x in inputs.items()},
        bindings={b.var: b.value for block in module["traced"].body.blocks for b in block.bindings},
        results=results,
        units=list(units),
        kernels={var: f for var, f in module.functions_items() if isinstance(f, tirx.PrimFunc)},
    )
