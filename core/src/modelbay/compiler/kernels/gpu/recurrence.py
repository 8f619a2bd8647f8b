"""A recurrence along each sequence, with a thread for each channel of each sequence.

As on the CPU, each of a sequence's pages holds the state after the last token that falls in it.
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
    when,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.formulas import Formulas
from modelbay.compiler.kernels.gpu.functions import exp
from modelbay.compiler.kernels.gpu.ir import for_each, loop, narrow, real, store
from modelbay.layers.operations import Recur
from modelbay.target import PAGE


def state_shape(recur: Recur, width: int) -> tuple[int, int]:
    return len(recur.initial), width


@kernel
def recurrence(recur: Recur, width: int, per_token: tuple[bool, ...]) -> None:
    rows, pages, sequences, columns = map(size_variable, ("rows", "pages", "sequences", "columns"))
    places, table, stored, *inputs, out = arguments(
        ("places", (rows, 2), "int32"),
        ("table", (sequences, columns), "int32"),
        ("stored", (pages, *state_shape(recur, width)), "float32"),
        *(
            (f"input{number}", (rows, width) if varies else (width,), "float32")
            for number, varies in enumerate(per_token)
        ),
        Form.PLAIN.spec("out", rows, width),
    )
    rows, columns = narrow(rows), narrow(columns)
    with (
        for_each(narrow(sequences), width) as (sequence, channel),
        loop(rows) as row,
        when(places[row * 2 + 1] == sequence),
    ):

        def state_at(token: Value) -> Value:
            page = table[sequence * columns + token // PAGE]
            return let(page * len(recur.initial) * width + channel)

        position = let(places[row * 2])
        before, after = state_at(maximum(position - 1, 0)), state_at(position)
        known: dict[tuple[Any, ...], Value] = {}
        for number, initial in enumerate(recur.initial):
            kept = stored[before + number * width]
            known["state", number] = let(select(position == 0, real(initial), kept))
        for number, (source, varies) in enumerate(zip(inputs, per_token, strict=True)):
            known["input", number] = let(source[row * width + channel if varies else channel])
        formulas = Formulas(known, exp, real)
        store(out, row * width + channel, formulas.evaluate(recur.output))
        for number, formula in enumerate(recur.state):
            store(stored, after + number * width, formulas.evaluate(formula))
