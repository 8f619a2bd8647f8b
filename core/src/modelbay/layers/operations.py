"""The abstract operations that layers emit and the compiler lowers.

In Relax, each is a call to a placeholder external function. The call's first argument is a key by
which `read` finds the `Operation` again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import attrs
import tvm
from tvm import relax, tirx
from tvm.relax.frontend.nn import Tensor

from modelbay.layers.formula import ACTIVATIONS, Formula, Shape, argument

T = TypeVar("T")


class Operation:
    def takes_rows(self, count: int) -> tuple[bool, ...]:
        """For each of `count` inputs, whether it varies by row, as opposed to being a weight."""
        return (True, *[False] * (count - 1))


@attrs.frozen
class Lookup(Operation):
    """(ids, matrix) -> the matrix's rows."""


@attrs.frozen
class Project(Operation):
    """(x, matrix[, bias]) -> activation(x @ matrix.T + bias).

    If gated, the activated first half of the result multiplies the second half. An activation that
    is a formula gets both halves. With `heads`, `x` is split into that many equal parts, each with
    its own matrix.
    """

    activation: str | Formula | None = attrs.field()
    gated: bool
    heads: int = 1

    @activation.validator
    def _is_known(self, _: object, value: object) -> None:
        if not isinstance(value, Formula | None) and value not in ACTIVATIONS:
            raise ValueError(f"an activation is one of {', '.join(ACTIVATIONS)}, not {value!r}")

    @property
    def formula(self) -> Formula:
        """The epilogue: one output, from its dot product and, if gated, the second half's."""
        if isinstance(self.activation, Formula):
            return self.activation
        first, second = argument(0, ()), argument(1, ())
        first = first.activate(self.activation) if self.activation else first
        return first * second if self.gated else first


@attrs.frozen
class Rowwise(Operation):
    """Applies a formula to each row. Its n-th argument is a row of the n-th input if `per_row[n]`,
    and otherwise that whole input."""

    formula: Formula
    per_row: tuple[bool, ...]

    def takes_rows(self, count: int) -> tuple[bool, ...]:
        return self.per_row


class KVCache:
    """A KV cache that one layer writes and later layers also read; see `attend`."""

    def __init__(self) -> None:
        self.writer: Attend | None = None


@attrs.frozen(kw_only=True)
class Attend(Operation):
    """(q[, k, v][, slopes][, bias][, sinks]) -> attention, as `attend` describes it."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    has_keys: bool = True
    values_in_keys: bool = False
    """Whether the values are a prefix of the keys, and so are not cached separately."""
    has_slopes: bool = False
    bias_reach: int | None = None
    has_sinks: bool = False
    both_ways: bool = False
    batched: bool = True
    """Whether the rows are a step's tokens. If not, every `span` rows are one sequence."""
    span: int | None = None
    cache: KVCache | None = attrs.field(default=None, repr=False)
    shares_cache: bool = False

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return self.kv_heads, self.head_dim, self.value_dim

    def takes_rows(self, count: int) -> tuple[bool, ...]:
        return tuple(place < (3 if self.has_keys else 1) for place in range(count))

    def named(self, inputs: Sequence[T]) -> list[T | None]:
        """`inputs` as [q, k, v, slopes, bias, sinks], with `None` for the absent ones."""
        given, keys = iter(inputs), self.has_keys
        present = True, keys, keys, self.has_slopes, self.bias_reach is not None, self.has_sinks
        return [next(given) if each else None for each in present]


@attrs.frozen(kw_only=True)
class Recur(Operation):
    """A scan: (inputs...) -> `output` for each token and head; `updates` are the new states.

    The formulas' arguments are the states and then the inputs, for one head.
    """

    heads: int | None
    initial: tuple[float, ...]
    dtypes: tuple[str, ...]
    updates: tuple[Formula, ...]
    output: Formula
    per_token: tuple[bool, ...]

    def takes_rows(self, count: int) -> tuple[bool, ...]:
        return self.per_token


@attrs.frozen
class ExpertProduct(Operation):
    """(x, routing, up, down[, up's bias[, down's bias]]) -> the chosen experts' weighted sum.

    A row of `routing` holds the `chosen` experts' ids, then their weights.
    """

    count: int
    chosen: int
    inner: int
    up: Project

    def takes_rows(self, count: int) -> tuple[bool, ...]:
        return tuple(place < 2 for place in range(count))


_PREFIX = "modelbay."
_EMITTED: dict[str, Operation] = {}


def emit(
    operation: Operation, inputs: Sequence[Tensor | None], shape: Sequence[int | tvm.ir.Expr]
) -> Tensor:
    """Add an operation to the function being traced. Inputs that are `None` are left out."""
    key = f"{len(_EMITTED)}: {operation}"
    _EMITTED[key] = operation
    arguments = (tvm.ir.StringImm(key), *(each._expr for each in inputs if each is not None))
    name = _PREFIX + type(operation).__name__
    call = relax.call_dps_packed(name, arguments, relax.TensorType(shape, "float32"))
    return Tensor(_expr=relax.BlockBuilder.current().emit(call))


def read(value: relax.Expr) -> tuple[Operation, list[relax.Var]] | None:
    """The operation and inputs of an expression that `emit` made; `None` for any other."""
    if not is_call(value, "relax.call_dps_packed"):
        return None
    if not str(value.args[0].global_symbol).startswith(_PREFIX):
        return None
    key, *inputs = value.args[1].fields
    return _EMITTED[key.value], inputs


def is_call(value: relax.Expr, operator: str) -> bool:
    return isinstance(value, tvm.ir.Call) and value.op.same_as(tvm.ir.Op.get(operator))


def fixed_shape(x: Tensor, skip: bool = False) -> Shape:
    """The shape of `x`, which must be static. With `skip`, the first axis is left out."""
    sizes = x.shape[skip:]
    if not all(isinstance(size, int) for size in sizes):
        raise ValueError(f"only the first axis of a tensor may vary, and with the tokens; got {x}")
    return tuple(sizes)


def has_rows_of(x: Tensor, other: Tensor | tirx.Var) -> bool:
    """Whether the first axis of `x` equals that of another tensor, or a size variable."""
    count = other.shape[0] if isinstance(other, Tensor) else other
    if not x.ndim or isinstance(x.shape[0], int) != isinstance(count, int):
        return False
    if isinstance(count, int):  # Ranks must match too: a vector of that length does not have rows.
        return x.shape[0] == count and x.ndim == other.ndim
    return bool(tvm.sym.Analyzer().can_prove_equal(x.shape[0], count))


def check_rows(layer: object, x: Tensor, width: int) -> None:
    """Check a layer's input while it is traced, since kernels check no shapes at run time."""
    if (
        x.ndim != 2
        or x.dtype != "float32"
        or not isinstance(x.shape[1], int)
        or x.shape[1] != width
    ):
        raise ValueError(f"{type(layer).__name__} takes float32 [tokens, {width}], but got {x}")
