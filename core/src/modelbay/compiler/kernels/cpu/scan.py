"""The scan of a recurrent layer along each sequence.

A task takes some columns of one head of one sequence. It loads their state from the sequence's
slot, keeps it in the L1 cache while all the chunk's tokens run, and saves it after each row that
names a slot. A slot holds the tasks' states one after another, so those copies are contiguous.
"""

from collections.abc import Callable, Sequence

import attrs

from modelbay.compiler.columns import Columns, find_columns
from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    bits,
    branch,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.formulas import LANES, CpuEvaluator, View, copy
from modelbay.compiler.kernels.cpu.ir import (
    aligned_stack,
    cast,
    for_each_row,
    heap,
    index,
    load,
    loop,
    parallel,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.cpu.rowwise import CpuFusedProgram
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.program import Program
from modelbay.layers.formula import Formula, argument, in_order
from modelbay.layers.operations import Recur
from modelbay.manifest.inputs import ChunkField, RowField

_TASK_FLOATS = 4096
"""A task's state should fit in half of an L1 cache."""
_WIDEST = 256


@attrs.frozen
class _TaskPlan:
    """How a head's state is split into tasks of `width` columns."""

    recur: Recur
    """The recurrence that one task runs."""
    columns: Columns | None
    """`None` if the columns depend on each other; one task then takes the whole head."""
    width: int
    count: int
    """Tasks per head."""

    @classmethod
    def plan(cls, recur: Recur) -> "_TaskPlan":
        if (columns := find_columns(recur)) is None:
            return cls(recur, None, 0, 1)
        each = sum(update.size for update in recur.updates) // columns.count
        least = LANES if columns.axis == -1 else 1
        most = max(least, min(_WIDEST, _TASK_FLOATS // each))
        widths = [n for n in range(1, most + 1) if columns.count % n == 0]
        width = max(widths, key=lambda n: (n % least == 0, n))
        if 4 * width < min(least, columns.count):  # Vectors matter more than the cache.
            width = columns.count
        return cls(columns.for_tasks(width), columns, width, columns.count // width)

    @property
    def vectors(self) -> list[int]:
        """The size of each state in vectors."""
        return [-(-update.size // LANES) for update in self.recur.updates]

    @property
    def words(self) -> list[int]:
        """The size of each state in a slot, in words. A bfloat16 state takes half as many."""
        dtypes = zip(self.vectors, self.recur.dtypes, strict=True)
        return [count * LANES // (1 if dtype == "float32" else 2) for count, dtype in dtypes]


def slot_shape(recur: Recur) -> tuple[int, ...]:
    tasks = _TaskPlan.plan(recur)
    return (recur.heads or 1) * tasks.count, sum(tasks.words)


@kernel
def scan(recur: Recur, program: Program, form: Form) -> None:
    rows, sequences, slots = map(size_variable, ("rows", "sequences", "slots"))
    tasks, heads, shape = _TaskPlan.plan(recur), recur.heads or 1, slot_shape(recur)
    *sources, places, chunks, stored, out = arguments(
        *program.specs(rows),
        ("places", (rows, len(RowField)), "int32"),
        ("chunks", (sequences, len(ChunkField)), "int32"),
        ("stored", (slots, *shape), "float32"),
        form.spec("out", rows, program.output.size),
    )
    fused, size = CpuFusedProgram(program, sources), heads * recur.output.size
    inputs = fused.stage(program.inputs, recur.per_token, rows)
    direct = form is Form.PLAIN and not program.has_epilogue
    results = out if direct else heap(rows * size)

    def result_of(row: Value) -> View:
        return View.dense(results, row * size, (heads, *recur.output.shape))

    # Sequences vary fastest, so that a long sequence is spread over all threads.
    with parallel(shape[0] * sequences) as number:
        task, sequence = let(number // sequences), let(number % sequences)
        head, column = let(task // tasks.count), let(task % tasks.count * tasks.width)
        first, count, slot = (
            let(index(load(chunks, sequence * len(ChunkField) + field))) for field in ChunkField
        )
        states = _States(tasks, stored, lambda slot: let((slot * shape[0] + task) * shape[1]))
        branch(slot < 0, states.begin, lambda: states.load(slot))
        with loop(count, start=first) as row:
            views = [find(row) for find in inputs]
            if recur.heads:
                views = [view.entry(head // (heads // view.shape[0])) for view in views]
            output = result_of(row).entry(head)
            if tasks.columns:
                output = output.sliced(tasks.columns.output_axis, column, tasks.width)
            _step(tasks.recur, states.views, views, output, column)
            save = let(index(load(places, row * len(RowField) + RowField.SAVE)))
            with when(save >= 0):
                states.save(save)
    if not direct:
        written = CpuRows(out, rows, program.output.size, form)
        for_each_row(rows, lambda row: fused.write(written, row, result_of(row)))


def _step(
    recur: Recur, states: Sequence[View], inputs: Sequence[View], output: View, column: Value
) -> None:
    """Run one token: write its output, and update the states, in place where that is safe."""
    roots = [*recur.updates, recur.output]
    evaluator = CpuEvaluator(roots, dict(enumerate([*states, *inputs])), column)
    later = []
    for number, (update, state) in enumerate(zip(recur.updates, states, strict=True)):
        if _is_read_elsewhere(argument(number, state.shape), update, roots) or not evaluator.update(
            update, state
        ):
            copy(evaluator.value(update), new := View.temporary(state.shape))
            later.append((new, state))
    evaluator.store(recur.output, output)
    for new, state in later:
        copy(new, state)


def _is_read_elsewhere(state: Formula, update: Formula, roots: Sequence[Formula]) -> bool:
    """Whether anything but its own update reads the old state."""
    return state in in_order(roots, lambda x: x is update)


class _States:
    """A task's states on the stack, with their copies from and to a slot."""

    def __init__(
        self, tasks: _TaskPlan, stored: Buffer, start_of: Callable[[Value], Value]
    ) -> None:
        self._tasks, self._stored, self._start_of = tasks, stored, start_of
        self.views = [
            View.dense(aligned_stack(count * LANES), 0, update.shape)
            for count, update in zip(tasks.vectors, tasks.recur.updates, strict=True)
        ]

    def begin(self) -> None:
        tasks = self._tasks
        for view, count, value in zip(self.views, tasks.vectors, tasks.recur.initial, strict=True):
            copy(value, View.dense(view.buffer, 0, (count * LANES,)))

    def load(self, slot: Value) -> None:
        def emit(buffer: Buffer, at: Value, word: Value, halved: bool) -> None:
            values = load(self._stored, word, LANES // 2 if halved else LANES)
            if halved:
                high = cast(bits(f"uint16x{LANES}", values), "uint32")
                values = bits(f"float32x{LANES}", high << splat(16, LANES, "uint32"))
            store(buffer, at, values)

        self._for_vectors(slot, emit)

    def save(self, slot: Value) -> None:
        def emit(buffer: Buffer, at: Value, word: Value, halved: bool) -> None:
            values = load(buffer, at, LANES)
            if halved:
                high = bits(f"uint32x{LANES}", values) >> splat(16, LANES, "uint32")
                values = bits(f"float32x{LANES // 2}", cast(high, "uint16"))
            store(self._stored, word, values)

        self._for_vectors(slot, emit)

    def _for_vectors(self, slot: Value, emit: Callable[[Buffer, Value, Value, bool], None]) -> None:
        start, tasks = self._start_of(slot), self._tasks
        for view, count, words in zip(self.views, tasks.vectors, tasks.words, strict=True):
            with loop(count) as n:
                emit(view.buffer, n * LANES, start + n * (words // count), words < count * LANES)
            start = start + words
