"""A recurrence along each sequence.

Its state lives in the sequence's pages: each holds the state after the last token that falls in
it. A full page is thus a snapshot, which the prefix cache can share and a sequence can return to.
"""

from typing import Any

from modelbay.compiler.kernels.builder import (
    Value,
    arguments,
    kernel,
    let,
    maximum,
    select,
    size_variable,
)
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import index, load, loop, parallel, splat, store
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.formulas import Formulas
from modelbay.layers.operations import Recur
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.target import PAGE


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
        formulas = Formulas(values, exp, lambda number: splat(number, GROUP))
        Rows(out, rows, width).put(row, group, formulas.evaluate(recur.output))
        for number, formula in enumerate(recur.state):
            store(stored, after + number * GROUP, formulas.evaluate(formula))
