"""Top-k, top-p and min-p without sorting: each comes down to a floor for a row's logits.

A floor is found four bits at a time, from the highest. In each pass, blocks add up the tokens that
agree with it so far, by their next four bits: they count them for top-k, and weigh them for top-p.
The next pass first reads from those sums which digit the floor has.
"""

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    bits,
    let,
    maximum,
    minimum,
    select,
    when,
)
from modelbay.compiler.kernels.gpu.functions import (
    INFINITE,
    either_value,
    exp,
    order_of,
    with_order,
)
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    GpuRegister,
    Reducer,
    barrier,
    both,
    ceil_div,
    for_each,
    integer,
    launch,
    loop,
    real,
    scratch,
    shared,
    spread,
    store,
    unrolled,
    word,
    zeros,
)
from modelbay.manifest.inputs import DrawField
from modelbay.target import STRETCH

_BINS, _DIGITS = 16, 8
_EACH = 8  # Tokens for a thread.
_SIGN = 0x80000000


@attrs.frozen(eq=False)
class Logits:
    """With the settings of each row's draw."""

    values: Buffer
    rows: Value
    vocabulary: int
    draws: Buffer
    fields: Value

    def field(self, row: Value, field: Value) -> Value:
        return self.draws[row * self.fields + (int(field) if isinstance(field, int) else field)]

    def order(self, row: Value, token: Value) -> Value:
        own = order_of(self.values[row * self.vocabulary + minimum(token, self.vocabulary - 1)])
        return let(select(token < self.vocabulary, own, integer(-INFINITE)))

    def weight(self, row: Value, order: Value, top: Value) -> Value:
        power = let((with_order(order) - with_order(top)) * self.field(row, DrawField.SHARPNESS))
        return let(select(both(order > -INFINITE, power > real(-80)), exp(power), real(0)))

    def peak(self, row: Value, tops: Buffer, thread: Value, compare: Reducer) -> Value:
        """The highest order in a row, from that of each stretch, for a block of `STRETCH`."""
        stretches, highest = ceil_div(self.vocabulary, STRETCH), GpuRegister(integer(-INFINITE))
        with spread(stretches, thread, STRETCH) as stretch:
            highest.set(maximum(highest.get(), tops[row * stretches + stretch]))
        return compare(highest.get(), maximum)


def find_floors(logits: Logits, tops: Buffer, floors: Buffer) -> None:
    """For each row, the least order that is kept."""
    peaks = scratch(logits.rows, "int32")
    with launch(STRETCH, logits.rows) as (thread, row):
        peak = logits.peak(row, tops, thread, Reducer(thread, STRETCH, "int32"))
        with when(thread == 0):
            store(peaks, row, peak)
            store(floors, row, integer(-INFINITE))
    with loop(logits.fields - int(DrawField.TOP_P)) as cut:  # Top-k comes first, if it is there.
        _raise_floors(logits, peaks, floors, let(logits.fields - 1 - cut))
    with for_each(logits.rows) as (row,):
        least = order_of(let(with_order(let(peaks[row])) - logits.field(row, DrawField.GAP)))
        store(floors, row, maximum(floors[row], least))


def _raise_floors(logits: Logits, peaks: Buffer, floors: Buffer, field: Value) -> None:
    rows, blocks = logits.rows, ceil_div(logits.vocabulary, THREADS * _EACH)
    sums = scratch(_DIGITS * rows * blocks * _BINS)
    # After each pass: the floor's digits so far, and how much more must lie at or above it.
    found, missing = scratch(_DIGITS * rows, "uint32"), scratch(_DIGITS * rows)
    with loop(_DIGITS + 1) as turn, launch(THREADS, rows, blocks) as (thread, row, block):
        bins, counts = _Bins(thread), field == int(DrawField.TOP_K)
        limit, before = let(logits.field(row, field)), let(maximum(turn - 1, 0) * rows + row)
        digits, wanted = GpuRegister(word(0)), GpuRegister(limit)
        with when(turn > 0):
            totals = bins.add_up(sums, before * blocks * _BINS, blocks)
            with when(turn > 1):
                digits.set(found[before])
                wanted.set(missing[before])
            with when(both(turn == 1, field == int(DrawField.TOP_P))):
                wanted.set(limit * sum((totals[n] for n in range(1, _BINS)), totals[0]))
            digits.set(digits.get() << word(4) | word(_settle(totals, wanted)))
        with when(both(turn == _DIGITS, block == 0, thread == 0, limit > real(0))):
            store(floors, row, bits("int32", digits.get() ^ word(_SIGN)))
        with when(turn < _DIGITS):
            with when(both(block == 0, thread == 0)):
                store(found, turn * rows + row, digits.get())
                store(missing, turn * rows + row, wanted.get())
            own, floor, peak = zeros(_BINS), let(floors[row]), let(peaks[row])
            with unrolled(_EACH) as step:
                order = logits.order(row, let((block * _EACH + step) * THREADS + thread))
                key = let((bits("uint32", order) ^ word(_SIGN)) >> word(28 - 4 * turn))
                with when(both(key >> word(4) == digits.get(), order >= floor)):
                    amount = let(either_value(counts, real(1), logits.weight(row, order, peak)))
                    with unrolled(_BINS) as n:
                        store(own, n, own[n] + select(key & word(15) == word(n), amount, real(0)))
            bins.write(own, sums, ((turn * rows + row) * blocks + block) * _BINS)


def _settle(totals: Buffer, wanted: GpuRegister) -> Value:
    """The highest digit at which the sum from above reaches what is wanted, or the lowest that has
    any tokens: sums of other passes are rounded differently. What lies above is then not wanted."""
    digit, above, passed = GpuRegister(integer(0)), GpuRegister(real(0)), GpuRegister(real(0))
    with unrolled(_BINS) as step:
        own = let(totals[_BINS - 1 - step])
        with when(both(own > real(0), passed.get() < wanted.get())):
            digit.set(_BINS - 1 - step)
            above.set(passed.get())
        passed.add(own)
    wanted.set(wanted.get() - above.get())
    return let(digit.get())


class _Bins:
    """A block's sums of 16 bins, in a fixed order."""

    _WAYS = THREADS // _BINS

    def __init__(self, thread: Value) -> None:
        self._thread, self._all = thread, shared(THREADS * (_BINS + 1))
        self._parts, self._totals = shared(THREADS), shared(_BINS)

    def add_up(self, table: Buffer, start: Value, lines: int, stride: int = _BINS) -> Buffer:
        """Of a table with a line of bins for each block or thread."""
        thread, part = self._thread, GpuRegister(real(0))
        with spread(lines, thread // _BINS, self._WAYS) as line:
            part.add(table[start + line * stride + thread % _BINS])
        store(self._parts, thread, part.get())
        barrier()
        with when(thread < _BINS):
            parts = [self._parts[way * _BINS + thread] for way in range(self._WAYS)]
            store(self._totals, thread, sum(parts[1:], parts[0]))
        barrier()
        return self._totals

    def write(self, own: Buffer, table: Buffer, start: Value) -> None:
        """The sums of each thread's `own` become a line of a table."""
        with unrolled(_BINS) as n:
            store(self._all, self._thread * (_BINS + 1) + n, own[n])
        barrier()
        totals = self.add_up(self._all, 0, THREADS, _BINS + 1)
        with when(self._thread < _BINS):
            store(table, start + self._thread, totals[self._thread])
