"""The abstract operations that layers emit and the compiler lowers.

In Relax each is a call to an external function that does not exist, with its fields as JSON.
"""

import json
from collections.abc import Sequence
from typing import Any

import attrs
import tvm
from tvm import relax
from tvm.relax.frontend.nn import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2")


@attrs.frozen
class Lookup:
    """(ids, matrix) -> the matrix's rows."""


@attrs.frozen
class Project:
    """(x, matrix[, bias]) -> activation(x @ matrix.T + bias).

    If gated, the activated first half of the result multiplies the second half.
    """

    activation: str | None = attrs.field(validator=attrs.validators.in_((None, *ACTIVATIONS)))
    gated: bool


@attrs.frozen
class Normalize:
    """(x, gain[, bias]) -> each row at unit size, times (gain + offset), plus bias."""

    eps: float
    centre: bool
    offset: float


@attrs.frozen(kw_only=True)
class Attend:
    """Attention over rows that hold all query heads, then the key heads, then the value heads.

    Causal: (qkv, rows, page table, pages[, angles]); it stores the new keys and values.
    With a `span`: (qkv); each run of `span` rows attends to the whole of itself.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    rotated: int = 0
    interleaved: bool = False
    span: int | None = None


@attrs.frozen
class Mix:
    """(x, router logits, gate and up matrices, down matrices) -> the chosen experts' sum."""

    count: int
    chosen: int
    renormalize: bool
    inner: int
    activation: str


def _nested_tuples(value: Any) -> Any:
    return tuple(map(_nested_tuples, value)) if isinstance(value, list | tuple) else value


@attrs.frozen
class Recur:
    """(rows, page table, pages, inputs...) -> `output` for each token; it stores `state`.

    A formula is (function, formulas...), ("state", n), ("input", n) or ("number", value).
    """

    initial: tuple[float, ...] = attrs.field(converter=_nested_tuples)
    output: tuple[Any, ...] = attrs.field(converter=_nested_tuples)
    state: tuple[Any, ...] = attrs.field(converter=_nested_tuples)


Operation = Lookup | Project | Normalize | Attend | Mix | Recur
_PREFIX = "modelbay."
_KINDS = {kind.__name__: kind for kind in Operation.__args__}


def emit(operation: Operation, inputs: Sequence[Tensor | None], shape: Sequence[Any]) -> Tensor:
    """Add an operation to the function being traced. Inputs that are `None` are left out."""
    fields = tvm.ir.StringImm(json.dumps(attrs.asdict(operation)))
    arguments = (fields, *(tensor._expr for tensor in inputs if tensor is not None))
    name = _PREFIX + type(operation).__name__
    call = relax.call_dps_packed(name, arguments, relax.TensorType(shape, "float32"))
    return Tensor(_expr=relax.BlockBuilder.current().emit(call))


def read(value: relax.Expr) -> tuple[Operation, list[relax.Var]] | None:
    """The operation and inputs of an expression that `emit` made; `None` for any other."""
    if not is_call(value, "relax.call_dps_packed"):
        return None
    name = str(value.args[0].global_symbol)
    if not name.startswith(_PREFIX):
        return None
    fields, *inputs = value.args[1].fields
    return _KINDS[name.removeprefix(_PREFIX)](**json.loads(fields.value)), inputs


def is_call(value: relax.Expr, operator: str) -> bool:
    return isinstance(value, tvm.ir.Call) and value.op.same_as(tvm.ir.Op.get(operator))


def check_rows(layer: object, x: Tensor, width: int) -> None:
    """Kernels check no shape at run time, so a layer checks its input while it is traced."""
    if (
        x.ndim != 2
        or x.dtype != "float32"
        or not isinstance(x.shape[1], int)
        or x.shape[1] != width
    ):
        raise ValueError(f"{type(layer).__name__} takes float32 [tokens, {width}], but got {x}")
