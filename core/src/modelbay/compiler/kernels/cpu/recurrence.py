"""A recurrence along each sequence.

Its state lives in the sequence's pages: each holds the state after the last token that falls in
it. A full page is thus a snapshot, which the prefix cache can share and a sequence can return to.
"""

import operator
from typing import Any

from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import (
    Value,
    arguments,
    index,
    kernel,
    let,
    load,
    loop,
    maximum,
    parallel,
    select,
    size_variable,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import Form, Rows
from modelbay.layers.operations import Recur
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.target import PAGE

_FUNCTIONS: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": maximum,
    "exp": exp,
}


def state_shape(recur: Recur, width: int) -> tuple[int, int, int]:
    return whole_groups(width), len(recur.initial), GROUP


@kernel
def recurrence(recur: Recur, width: int, per_token: tuple[bool, ...]) -> None:
    rows, pages, sequences, columns = map(size_variable, ("rows", "pages", "sequences", "columns"))
    groups, states, _ = shape = state_shape(recur, width)
    places, table, stored, *inputs, out = arguments(
        ("places", (rows, 2), "int32"),
        ("table", (sequences, columns), "int32"),
        ("stored", (pages, *shape), "float32"),
        *(
            (f"input{number}", (rows, width) if varies else (width,), "float32")
            for number, varies in enumerate(per_token)
        ),
        Form.PLAIN.spec("out", rows, width),
    )
    with parallel(groups) as group, loop(rows) as row:
        position, sequence = (let(index(load(places, row * 2 + field))) for field in (0, 1))

        def state_at(token: Value) -> Value:
            page = index(load(table, sequence * columns + token // PAGE))
            return let((page * groups + group) * states * GROUP)

        before, after = state_at(maximum(position - 1, 0)), state_at(position)
        values: dict[tuple[Any, ...], Value] = {}
        for number, initial in enumerate(recur.initial):
            kept = load(stored, before + number * GROUP, GROUP)
            values["state", number] = let(select(position == 0, splat(initial, GROUP), kept))
        for number, (source, varies) in enumerate(zip(inputs, per_token, strict=True)):
            values["input", number] = Rows(source, rows, width).get(row if varies else 0, group)
        Rows(out, rows, width).put(row, group, _evaluate(recur.output, values))
        for number, formula in enumerate(recur.state):
            store(stored, after + number * GROUP, _evaluate(formula, values))


def _evaluate(formula: tuple[Any, ...], known: dict[tuple[Any, ...], Value]) -> Value:
    name, *operands = formula
    if name == "number":
        return splat(operands[0], GROUP)
    if formula not in known:
        known[formula] = let(_FUNCTIONS[name](*(_evaluate(each, known) for each in operands)))
    return known[formula]
