"""Turns a traced Relax function into a graph of `Formula`s, for sharding and lowering.

A node stands for a tensor of `rows_of(node)` rows, and its shape is that of one row. The first axis
stays: [tokens, heads, size] has the shape (1, heads, size), and [tokens * heads, size] has (heads,
size). A node without rows is the same for every token. An operator that works within a row becomes
primitives, and any other is left to TVM.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs
import tvm
from tvm import relax, tirx

from modelbay.compiler.operators import as_primitives, constant_of
from modelbay.compiler.trace import TracedFunction, output_of
from modelbay.layers import operations
from modelbay.layers.formula import (
    Argument,
    Elementwise,
    Formula,
    ReshapeTerm,
    Shape,
    as_formula,
    broadcast,
    in_order,
    node,
    with_ndim,
)
from modelbay.layers.operations import Rowwise
from modelbay.manifest import TOKENS, ParameterInfo
from modelbay.manifest.inputs import AdjustmentField, Adjustments, Draws, Input, Picks, TokenMasks

Rows: TypeAlias = tvm.ir.Expr | None
"""A symbolic number of rows, or `None` for a value that is the same for every token."""
_LARGEST_ROW = 1 << 16
"""The largest row that is always fused. A vision tower's tensor can be one huge row, which TVM's
own schedules spread over the threads."""


@attrs.frozen(eq=False)
class FunctionInput:
    """An argument of the function."""

    var: relax.Var
    rows: Rows


@attrs.frozen(eq=False)
class ParameterValue:
    """A parameter of the model."""

    info: ParameterInfo


@attrs.frozen(eq=False)
class TvmExpr:
    """An expression that TVM compiles. The node's inputs stand for `variables`."""

    value: relax.Expr
    variables: tuple[relax.Var, ...]
    ty: relax.Type
    rows: Rows


@attrs.frozen(eq=False)
class RegroupRows:
    """The same values, divided into a different number of rows."""

    rows: Rows


@attrs.frozen(eq=False)
class TakeRows:
    """(x, indices) -> those rows of `x`."""

    rows: Rows


@attrs.frozen
class Collective:
    """An all-reduce or all-gather across the shards, which all run them in order of `number`."""

    function: str
    number: int


@attrs.frozen
class ChooseTokens:
    """(logits, draws, adjustments, masks) -> an int32 token for each row."""


@attrs.frozen(eq=False, kw_only=True)
class Graph:
    """One function of the model: `embed`, a block, an entry point or the vision tower."""

    name: str
    inputs: dict[Input, relax.Var]
    results: dict[str, Formula]
    """The results, by the names of the streams that they become."""
    tokens: Rows
    """The step's number of tokens, or a tower's number of patches if it takes `Patches`."""
    kernels: dict[relax.GlobalVar, tirx.PrimFunc]
    """The plugin's own kernels."""


@functools.cache
def rows_of(x: Formula) -> Rows:
    if isinstance(x.op, FunctionInput | TvmExpr | RegroupRows | TakeRows):
        return x.op.rows
    return next((rows for rows in map(rows_of, x.inputs) if rows is not None), None)


def info_of(parameter: Formula) -> ParameterInfo:
    assert isinstance(parameter.op, ParameterValue)
    return parameter.op.info


def build_graph(traced: TracedFunction, parameters: Mapping[relax.Var, ParameterInfo]) -> Graph:
    builder = _Builder(parameters, traced.bindings, traced.units)
    for var in traced.inputs.values():
        layout = builder.layout(var.ty, varies=True)
        given = node(FunctionInput(var, layout and layout[0]), (), layout[1] if layout else ())
        builder.nodes[var] = given
        if layout is None:
            builder.irregular.add(given)
    for var, value in traced.bindings.items():
        builder.nodes[var] = builder.translate(value, var.ty)
    return Graph(
        name=traced.name,
        inputs=traced.inputs,
        results={n: builder.by_lead(builder.node_of(v), v.ty) for n, v in traced.results.items()},
        tokens=traced.units[-1] if traced.units else None,
        kernels=traced.kernels,
    )


def choosing_tokens(logits: Graph) -> Graph:
    """Derive the entry point `TOKENS` from that of the logits, by sampling from each row."""
    (scores,) = logits.results.values()
    rows = rows_of(scores)
    fields, lines, words = (tirx.Var(name, "int64") for name in ("fields", "lines", "words"))
    tables: dict[Input, relax.Var] = {
        Draws(): relax.Var("draws", relax.TensorType([rows, fields], "float32")),
        Adjustments(): relax.Var(
            "adjustments", relax.TensorType([lines, len(AdjustmentField)], "float32")
        ),
        TokenMasks(): relax.Var("masks", relax.TensorType([words], "uint32")),
    }
    given = (node(FunctionInput(table, rows), (), (1, 1)) for table in tables.values())
    chosen = node(ChooseTokens(), (scores, *given), (1,))
    inputs = {Picks(TOKENS) if isinstance(k, Picks) else k: v for k, v in logits.inputs.items()}
    return attrs.evolve(
        logits, name=TOKENS, inputs=inputs | tables, results={output_of(TOKENS): chosen}
    )


class _Builder:
    """Translates Relax expressions into nodes."""

    def __init__(
        self,
        parameters: Mapping[relax.Var, ParameterInfo],
        bindings: Mapping[relax.Var, relax.Expr],
        units: Sequence[tirx.Var],
    ) -> None:
        self.parameters, self.bindings, self.units = parameters, bindings, units
        self.nodes: dict[relax.Var, Formula] = {}
        self.irregular: set[Formula] = set()
        """Tuples, and tensors whose rows have no fixed shape. Only TVM can read them."""
        self._analyzer = tvm.sym.Analyzer()
        self._counts: list[tvm.ir.Expr] = list(units)

    def node_of(self, value: relax.Expr) -> Formula:
        if not isinstance(value, relax.Var):
            array = constant_of(value)
            if array is not None and array.size == 1:
                return with_ndim(as_formula(float(array.item())), array.ndim)
            return self._tvm_expr(value, value.ty)
        if value not in self.nodes:
            if value not in self.parameters:
                raise ValueError(
                    f"{value.name} was made outside this function. Pass a tensor between blocks "
                    "in batch.streams, and keep a Parameter as an attribute of a module"
                )
            info = self.parameters[value]
            self.nodes[value] = node(ParameterValue(info), (), tuple(info.shape))
        return self.nodes[value]

    def layout(self, ty: relax.Type, varies: bool) -> tuple[Rows, Shape] | None:
        """The rows and the shape of a node of this type; `None` if no node can represent it."""
        if not isinstance(ty, relax.TensorType) or ty.shape is None:
            return None
        sizes = [self._analyzer.simplify(size) for size in ty.shape]
        fixed = tuple(size.value for size in sizes[1:] if isinstance(size, tirx.IntImm))
        if len(fixed) < len(sizes) - 1 or 0 in fixed or (varies and not sizes):
            return None
        if not varies and (not sizes or isinstance(sizes[0], tirx.IntImm)):
            return None, tuple(size.value for size in sizes)
        for unit in self.units:
            line = tvm.sym.detect_linear_equation(sizes[0], [unit])
            is_multiple = line and all(isinstance(term, tirx.IntImm) for term in line)
            if is_multiple and line[0].value > 0 and line[1].value == 0:
                return unit, (line[0].value, *fixed)
        return self._count(sizes[0]), (1, *fixed)

    def translate(self, value: relax.Expr, ty: relax.Type) -> Formula:
        if isinstance(value, relax.Var):
            return self.node_of(value)
        if found := operations.read(value):
            return self._in_layout(self._operation(*found, ty), ty)
        if operations.is_call(value, "relax.reshape"):
            source = self.node_of(value.args[0])
            if source not in self.irregular and self.layout(ty, rows_of(source) is not None):
                return self._in_layout(source, ty)
        fused = self._primitives(value, ty)
        return self._tvm_expr(value, ty) if fused is None else fused

    def by_lead(self, x: Formula, ty: relax.Type) -> Formula:
        """`x` with one row for each entry of the first axis of `ty`, as kernels expect."""
        layout = self.layout(ty, varies=True)
        if layout is None:
            raise ValueError(f"a layer needs fixed sizes after the first axis, but got {ty}")
        return _regrouped(x, self._count(ty.shape[0]), (1, *layout[1][1:]))

    def _count(self, size: tvm.ir.Expr) -> tvm.ir.Expr:
        """The canonical object for a number of rows, so that counts can be compared with `is`."""
        for known in self._counts:
            if self._analyzer.can_prove_equal(known, size):
                return known
        self._counts.append(size)
        return size

    def _in_layout(self, x: Formula, ty: relax.Type) -> Formula:
        layout = self.layout(ty, rows_of(x) is not None)
        assert layout is not None
        return _regrouped(x, *layout)

    def _operation(
        self, operation: operations.Operation, inputs: list[relax.Var], ty: relax.Type
    ) -> Formula:
        nodes, per_row = list(map(self.node_of, inputs)), operation.takes_rows(len(inputs))
        varying = [x for x, varies in zip(nodes, per_row, strict=True) if varies]
        # In a formula, one row may hold several entries of the first axis. In a kernel it may not.
        as_is = isinstance(operation, Rowwise) and all(rows_of(x) is not None for x in varying)
        for place, (var, varies) in enumerate(zip(inputs, per_row, strict=True)):
            if varies and not as_is:
                nodes[place] = self.by_lead(nodes[place], var.ty)
            elif not varies and rows_of(nodes[place]) is not None:
                raise ValueError(
                    f"{type(operation).__name__} takes a tensor of {var.ty.shape} that is the "
                    "same for every token, but this one depends on the tokens"
                )
        if isinstance(operation, Rowwise):
            return _for_each_entry(operation, nodes)
        return node(operation, tuple(nodes), (1, *(int(size) for size in list(ty.shape)[1:])))

    def _primitives(self, value: relax.Expr, ty: relax.Type) -> Formula | None:
        """A Relax operator as primitives, or `None` if it must be left to TVM."""
        item = None
        if isinstance(value, relax.TupleGetItem):
            value, item = self.bindings.get(value.tuple_value), value.index
        if not isinstance(value, tvm.ir.Call) or not isinstance(value.op, tvm.ir.Op):
            return None
        listed = (
            x for arg in value.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg])
        )
        tensors = [each for each in listed if isinstance(each.ty, relax.TensorType)]
        inputs = list(map(self.node_of, tensors))
        varies = any(rows_of(x) is not None for x in inputs)
        layout = self.layout(ty, varies)
        if not inputs or layout is None or not self.irregular.isdisjoint(inputs):
            return None
        rows, shape = layout
        if any(rows_of(x) is not None and rows_of(x) is not rows for x in inputs):
            return None
        # Primitives work row by row, so they cannot broadcast along the first axis as NumPy would.
        for x in inputs if varies else ():
            spans_rows = rows_of(x) is None and x.ndim == len(shape) and x.shape[0] > 1
            if spans_rows or (rows_of(x) is not None and x.ndim < len(shape) and len(inputs) > 1):
                return None
        dtypes = [str(each.ty.dtype) for each in tensors]
        result = as_primitives(value, inputs, dtypes, item, has_rows=varies)
        if result is None or result.shape != shape or (rows is None) == varies:
            return None
        largest = max(x.size for x in (result, *inputs))
        return None if largest > _LARGEST_ROW and (len(shape) > 2 or not varies) else result

    def _tvm_expr(self, value: relax.Expr, ty: relax.Type) -> Formula:
        free = relax.analysis.free_vars(value)
        variables = tuple(var for var in free if not isinstance(var.ty, tvm.ir.PrimType))
        inputs = tuple(map(self.node_of, variables))
        varies = any(rows_of(x) is not None or x in self.irregular for x in inputs)
        layout = self.layout(ty, varies)
        rows, shape = layout or (None, ())
        made = node(TvmExpr(value, variables, ty, rows), inputs, shape)
        if layout is None:
            self.irregular.add(made)
        return made


def _regrouped(x: Formula, rows: Rows, shape: Shape) -> Formula:
    if rows_of(x) is rows:
        return x.reshape(*shape)
    return node(RegroupRows(rows), (x,), shape)


def _for_each_entry(operation: Rowwise, inputs: Sequence[Formula]) -> Formula:
    """Apply a row's formula to each entry along the first axis of the inputs that have rows."""
    made: dict[Formula, Formula] = {}
    for each in in_order([operation.formula]):
        if isinstance(each.op, Argument):
            x = inputs[each.op.number]
            made[each] = x if operation.per_row[each.op.number] else with_ndim(x, x.ndim + 1)
            continue
        operands = [made[x] for x in each.inputs]
        lead = max((x.shape[0] for x in operands), default=1)
        if not isinstance(each.op, Elementwise):
            operands = [broadcast(x, (lead, *x.shape[1:])) for x in operands]
        if isinstance(each.op, ReshapeTerm):
            made[each] = operands[0].reshape(lead, *each.shape)
        else:
            made[each] = node(each.op, tuple(operands), (lead, *each.shape))
    result = made[operation.formula]
    if rows_of(result) is None:
        raise ValueError("a function given to rowwise must use a tensor that has rows")
    return result
