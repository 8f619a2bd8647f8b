"""Rules, as data, that turn a checkpoint's tensors into a model's parameters.

A pattern is a run of whole dot-separated parts, found anywhere in a name: `mlp.up_proj` matches
`layers.3.mlp.up_proj.weight` and its bias. `*` stands for any one part, and a leading `^` ties
the pattern to the start of the name. A rule that matches nothing does nothing, so one list can
serve several layouts.

Tied weights need no rule: layers that share a parameter accept it under either of its names.
"""

import functools
import re

import attrs

from modelbay.manifest.converters import as_tuple


@attrs.frozen
class Rename:
    """Replace the first match of `pattern` by `to`; an empty `to` removes it."""

    pattern: str
    to: str


@attrs.frozen
class Fuse:
    """Concatenate the rows of `parts` into `pattern`.

    A part's name replaces the pattern's last part: `mlp.gate_up_proj` with the parts `gate_proj`
    and `up_proj` is made of `mlp.gate_proj` and `mlp.up_proj`.
    """

    pattern: str
    parts: tuple[str, ...] = attrs.field(converter=as_tuple)


@attrs.frozen
class Regroup:
    """De-interleave a fused matrix, such as queries, keys and values that are stored head by head.

    Each stored group holds `rows[0]` rows of the first part, then `rows[1]` of the second, and so
    on. The result has all rows of the first part, then all rows of the second.
    """

    pattern: str
    rows: tuple[int, ...] = attrs.field(converter=as_tuple)


@attrs.frozen
class Stack:
    """Join the rows of `pattern.0.x`, `pattern.1.x` and so on into `pattern.x`, as for experts."""

    pattern: str


@attrs.frozen
class Transpose:
    """Swap the two axes of each matching matrix. Vectors, such as a bias, are left alone.

    With `matrices`, the rows form that many matrices, such as one for each head, and each is
    transposed separately. So is each matrix of a tensor with three axes, and the results' rows are
    concatenated.
    """

    pattern: str
    matrices: int = 1


@attrs.frozen
class Reshape:
    """Read the same values in another shape, in which one size may be -1."""

    pattern: str
    shape: tuple[int, ...] = attrs.field(converter=as_tuple)


@attrs.frozen
class Split:
    """Split `pattern` into `parts` with the given numbers of `rows`. They are named as in
    `Fuse`."""

    pattern: str
    parts: tuple[str, ...] = attrs.field(converter=as_tuple)
    rows: tuple[int, ...] = attrs.field(converter=as_tuple)


@attrs.frozen
class Reorder:
    """Permute the rows, or with `columns` the columns: row n becomes the stored row `order[n]`.

    With `repeats`, the order applies within each of that many equal ranges, such as each expert's
    rows.
    """

    pattern: str
    order: tuple[int, ...] = attrs.field(converter=as_tuple)
    columns: bool = False
    repeats: int = 1

    @order.validator
    def _has_each_once(self, _: object, order: tuple[int, ...]) -> None:
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"the order for {self.pattern} must have each number from 0 on once")


@attrs.frozen
class Shift:
    """Add a number to every value, as for a norm's gain that is stored plus or minus 1."""

    pattern: str
    by: float


@attrs.frozen
class Logarithm:
    """Replace each value by log(abs(value)), as for a decay that is stored as -exp(x)."""

    pattern: str


@attrs.frozen
class Ignore:
    """Leave out tensors that the model does not use. `because` tells the reader why."""

    pattern: str
    because: str


Rule = (
    Rename
    | Fuse
    | Split
    | Regroup
    | Reorder
    | Stack
    | Transpose
    | Reshape
    | Shift
    | Logarithm
    | Ignore
)


def expert_rules(*, width: int, inner: int, first: str = "gate_up_proj") -> list[Rule]:
    """The rules for the `experts` of an `ExpertMLPs`, stored one by one or as two 3-D tensors.

    Pass `first="up_proj"` for experts without a gate. Put these rules after a `Fuse` of gate and
    up.
    """
    stacked = {f"experts.{first}": width, "experts.down_proj": inner}
    return [
        *(Reshape(name, (-1, columns)) for name, columns in stacked.items()),
        # Stacked tensors come with and without `.weight`: strip it, then add it.
        *(Rename(f"{name}.weight", name) for name in stacked),
        *(Rename(name, f"{name}.weight") for name in stacked),
        Stack("experts"),
    ]


def find(pattern: str, name: str) -> re.Match[str] | None:
    """The first match of a pattern in a tensor's name."""
    return _compile(pattern).search(name)


@functools.cache
def _compile(pattern: str) -> re.Pattern[str]:
    parts = pattern.removeprefix("^").split(".")
    body = r"\.".join("[^.]+" if part == "*" else re.escape(part) for part in parts)
    return re.compile(("^" if pattern.startswith("^") else "(?<![^.])") + body + "(?![^.])")
