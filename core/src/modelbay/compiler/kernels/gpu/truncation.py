"""Top-k, top-p and min-p without sorting: each becomes a threshold on a row's logits.

The threshold is found by radix selection on the logits' sort keys, four bits at a time from the
highest. In each pass, blocks make a histogram of the next four bits over the tokens that match the
threshold so far: of counts for top-k, and of weights for top-p. The next pass starts by reading the
threshold's digit from that histogram.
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
    INFINITY_KEY,
    exp,
    from_sort_key,
    select_float,
    sort_key,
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
    store,
    strided_loop,
    unrolled,
    word,
    zeros,
)
from modelbay.manifest.inputs import DrawField
from modelbay.target import STRETCH

_BINS, _DIGITS = 16, 8
_EACH = 8  # Tokens per thread.
_SIGN = 0x80000000


@attrs.frozen(eq=False)
class Logits:
    """The rows of logits, with each row's sampling parameters (`DrawField`)."""

    values: Buffer
    rows: Value
    vocabulary: int
    draws: Buffer
    fields: Value

    def field(self, row: Value, field: Value) -> Value:
        return self.draws[row * self.fields + (int(field) if isinstance(field, int) else field)]

    def order(self, row: Value, token: Value) -> Value:
        """The `sort_key` of a token's logit. Past the vocabulary it is that of -infinity."""
        own = sort_key(self.values[row * self.vocabulary + minimum(token, self.vocabulary - 1)])
        return let(select(token < self.vocabulary, own, integer(-INFINITY_KEY)))

    def weight(self, row: Value, order: Value, top: Value) -> Value:
        """The unnormalized probability of the logit with sort key `order`, relative to `top`."""
        power = let(
            (from_sort_key(order) - from_sort_key(top)) * self.field(row, DrawField.SHARPNESS)
        )
        return let(select(both(order > -INFINITY_KEY, power > real(-80)), exp(power), real(0)))

    def peak(self, row: Value, tops: Buffer, thread: Value, compare: Reducer) -> Value:
        """A row's highest sort key, from each stretch's in `tops`. It needs `STRETCH` threads."""
        stretches, highest = ceil_div(self.vocabulary, STRETCH), GpuRegister(integer(-INFINITY_KEY))
        with strided_loop(stretches, thread, STRETCH) as stretch:
            highest.set(maximum(highest.get(), tops[row * stretches + stretch]))
        return compare(highest.get(), maximum)


def find_thresholds(logits: Logits, tops: Buffer, thresholds: Buffer) -> None:
    """Write, for each row, the lowest sort key that sampling keeps."""
    peaks = scratch(logits.rows, "int32")
    with launch(STRETCH, logits.rows) as (thread, row):
        peak = logits.peak(row, tops, thread, Reducer(thread, STRETCH, "int32"))
        with when(thread == 0):
            store(peaks, row, peak)
            store(thresholds, row, integer(-INFINITY_KEY))
    with loop(logits.fields - int(DrawField.TOP_P)) as cut:  # Top-k comes first, if it is there.
        _raise_thresholds(logits, peaks, thresholds, let(logits.fields - 1 - cut))
    with for_each(logits.rows) as (row,):
        least = sort_key(let(from_sort_key(let(peaks[row])) - logits.field(row, DrawField.GAP)))
        store(thresholds, row, maximum(thresholds[row], least))


def _raise_thresholds(logits: Logits, peaks: Buffer, thresholds: Buffer, field: Value) -> None:
    """Apply top-k or top-p, whichever `field` names, to the tokens that are still kept."""
    rows, blocks = logits.rows, ceil_div(logits.vocabulary, THREADS * _EACH)
    sums = scratch(_DIGITS * rows * blocks * _BINS)
    # After each pass: the threshold's digits so far, and the count or weight still to be kept.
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
            digits.set(digits.get() << word(4) | word(_choose_digit(totals, wanted)))
        with when(both(turn == _DIGITS, block == 0, thread == 0, limit > real(0))):
            store(thresholds, row, bits("int32", digits.get() ^ word(_SIGN)))
        with when(turn < _DIGITS):
            with when(both(block == 0, thread == 0)):
                store(found, turn * rows + row, digits.get())
                store(missing, turn * rows + row, wanted.get())
            own, threshold, peak = zeros(_BINS), let(thresholds[row]), let(peaks[row])
            with unrolled(_EACH) as step:
                order = logits.order(row, let((block * _EACH + step) * THREADS + thread))
                key = let((bits("uint32", order) ^ word(_SIGN)) >> word(28 - 4 * turn))
                with when(both(key >> word(4) == digits.get(), order >= threshold)):
                    amount = let(select_float(counts, real(1), logits.weight(row, order, peak)))
                    with unrolled(_BINS) as n:
                        store(own, n, own[n] + select(key & word(15) == word(n), amount, real(0)))
            bins.write(own, sums, ((turn * rows + row) * blocks + block) * _BINS)


def _choose_digit(totals: Buffer, wanted: GpuRegister) -> Value:
    """The highest digit at which the histogram, summed from the top, reaches `wanted`.

    If none does, because each pass rounds its sums differently, it is the lowest digit that has
    tokens. The bins above the digit are subtracted from `wanted`.
    """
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
    """Sums 16-bin histograms across a block, in a fixed order."""

    _WAYS = THREADS // _BINS

    def __init__(self, thread: Value) -> None:
        self._thread, self._all = thread, shared(THREADS * (_BINS + 1))
        self._parts, self._totals = shared(THREADS), shared(_BINS)

    def add_up(self, table: Buffer, start: Value, lines: int, stride: int = _BINS) -> Buffer:
        """Sum a table of `lines` histograms, one for each block or thread."""
        thread, part = self._thread, GpuRegister(real(0))
        with strided_loop(lines, thread // _BINS, self._WAYS) as line:
            part.add(table[start + line * stride + thread % _BINS])
        store(self._parts, thread, part.get())
        barrier()
        with when(thread < _BINS):
            parts = [self._parts[way * _BINS + thread] for way in range(self._WAYS)]
            store(self._totals, thread, sum(parts[1:], parts[0]))
        barrier()
        return self._totals

    def write(self, own: Buffer, table: Buffer, start: Value) -> None:
        """Sum the threads' histograms `own`, and store the result in `table` at `start`."""
        with unrolled(_BINS) as n:
            store(self._all, self._thread * (_BINS + 1) + n, own[n])
        barrier()
        totals = self.add_up(self._all, 0, THREADS, _BINS + 1)
        with when(self._thread < _BINS):
            store(table, start + self._thread, totals[self._thread])
