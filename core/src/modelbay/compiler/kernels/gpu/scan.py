"""The scan of a recurrent layer, with a thread for each column of each head of each sequence.

The thread keeps its column of the state while the chunk's tokens run. A slot is float32 [value in a
column][head][column], so accesses are coalesced. If the columns depend on each other, one thread
takes a whole head.
"""

import itertools
from collections.abc import Callable

from modelbay.compiler.columns import find_columns
from modelbay.compiler.kernels.builder import (
    Value,
    arguments,
    branch,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu.formulas import GpuEvaluator, Reader, join_index, split_index
from modelbay.compiler.kernels.gpu.ir import for_each, local, loop, narrow, real, store
from modelbay.compiler.kernels.gpu.rowwise import GpuFusedProgram, reader
from modelbay.compiler.kernels.program import Program
from modelbay.layers.operations import Recur
from modelbay.manifest.inputs import ChunkField, RowField
from modelbay.target import Gpu


def slot_shape(recur: Recur) -> tuple[int, ...]:
    columns = find_columns(recur)
    count = columns.count if columns else 1
    return sum(update.size for update in recur.updates) // count, (recur.heads or 1) * count


@kernel
def scan(gpu: Gpu, recur: Recur, program: Program, form: Form) -> None:
    rows, sequences, slots = map(size_variable, ("rows", "sequences", "slots"))
    (values, threads), heads, columns = slot_shape(recur), recur.heads or 1, find_columns(recur)
    *sources, places, chunks, stored, out = arguments(
        *program.specs(rows),
        ("places", (rows, len(RowField)), "int32"),
        ("chunks", (sequences, len(ChunkField)), "int32"),
        ("stored", (slots, values, threads), "float32"),
        form.spec("out", rows, program.output.size),
    )
    fused, own = (
        GpuFusedProgram(gpu, program, sources, narrow(rows)),
        columns.for_tasks(1) if columns else recur,
    )
    inputs: dict[int, Callable[[Value], Reader]] = {}
    for per_row in (False, True):
        numbers = [n for n, varies in enumerate(recur.per_token) if varies == per_row]
        inputs.update(
            zip(numbers, fused.stage([program.inputs[n] for n in numbers], per_row), strict=True)
        )
    starts = list(itertools.accumulate((update.size for update in own.updates), initial=0))

    def of_head(number: int, row: Value, head: Value) -> Reader:
        x, read = program.inputs[number], inputs[number](row)
        first = head // (heads // x.shape[0]) * (x.size // x.shape[0]) if recur.heads else 0
        return lambda at: read(first + at)

    with (
        fused.result(heads * recur.output.size, out, form) as result,
        for_each(narrow(sequences), heads, threads // heads) as (sequence, head, column),
    ):
        state, thread = local(values), let(head * (threads // heads) + column)
        first, count, slot = (
            let(chunks[sequence * len(ChunkField) + n]) for n in map(int, ChunkField)
        )

        def begin() -> None:
            for update, start, initial in zip(own.updates, starts, own.initial, strict=False):
                with loop(update.size) as at:
                    store(state, start + at, real(initial))

        def resume() -> None:
            with loop(values) as at:
                store(state, at, stored[(slot * values + at) * threads + thread])

        branch(slot < 0, begin, resume)
        with loop(count) as token:
            row = let(first + token)
            readers = [reader(state, start) for start in starts[:-1]]
            readers += [of_head(number, row, head) for number in range(len(inputs))]
            step = GpuEvaluator(dict(enumerate(readers)), column)
            step.run_alone([*own.updates, own.output], kept=own.updates)
            with loop(own.output.size) as at:
                place = at
                if columns:
                    outer, _, inner = split_index(at, own.output.shape, columns.output_axis)
                    place = join_index(
                        outer, column, inner, recur.output.shape, columns.output_axis
                    )
                value = step.at(own.output, at)
                result.store(row, let(head * recur.output.size + place), value)
            for update, start in zip(own.updates, starts, strict=False):
                with loop(update.size) as at:
                    store(state, start + at, step.at(update, at))
            save = let(places[row * len(RowField) + int(RowField.SAVE)])
            with when(save >= 0), loop(values) as at:
                store(stored, (save * values + at) * threads + thread, state[at])
