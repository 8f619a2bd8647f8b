"""Attention over a quantized KV cache, with 16-bit integer products.

Values have 8 bits and keys 12, each with a scale per token and head. Real keys have a few outlier
channels, a hundred times larger than the rest. A Hadamard rotation, which the queries get too,
spreads those over all channels, and the four extra bits keep the rest precise enough beside them.

A head's page holds, in words:

    keys      [pair of dimensions][slot] as int16, for three quarters of the head. The fourth
              quarter lies in their low bits: see `_fourth_quarter`.
    values    [pair of slots][dimension][2] as bytes
    factors   [slot]: the key's scale as a float32. Its low 16 bits are also the inverse of the
              value's scale, as a bfloat16.
    logs      [slot]: the logarithm of the value's scale. Adding it to a score folds that scale into
              the softmax weight, so the highest score can serve as the scale of the int16 weights.
"""

import math

from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let, maximum, minimum, select
from modelbay.compiler.kernels.cpu.formulas import View, copy
from modelbay.compiler.kernels.cpu.functions import rough_exp2
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    aligned_stack,
    cast,
    fenced,
    fma,
    fold_lanes,
    hadamard,
    index,
    lanes_of,
    llvm,
    load,
    loop,
    prefetch,
    splat,
    store,
    viewed_as,
)
from modelbay.compiler.kernels.cpu.pages import CpuPageTable, padded_size
from modelbay.compiler.kernels.cpu.segment import RUN, SEGMENT, ScoreRow, Segment, Span
from modelbay.layers.operations import Attend
from modelbay.target import PAGE, Isa

_LARGEST_KEY = 2**15 - 24  # Leaves room for what `_pack_quarters` adds in rounding.
_LEAST_STEP = 1e-15  # The least scale. The product of two is not subnormal.
_LEAST_VALUE = 1e-12  # So that a scale's logarithm stays well within a softmax's range.
_WEIGHT_BITS, _LOG2_E = 14.99, math.log2(math.e)
_LINE = 16
_PHASES = (0, 0.3, 0.45, 0.62, 1)
"""Four loops run over each page. These are about the fractions of the page's time that have passed
before and after each; see `_prefetch`."""


def _key_size(attend: Attend) -> int:
    return padded_size(attend.head_dim)


def _values_start(attend: Attend) -> int:
    return PAGE * _key_size(attend) * 3 // 8


def _scales_start(attend: Attend) -> int:
    return _values_start(attend) + PAGE * padded_size(attend.value_dim) // 4


class IntegerSegment(Segment):
    @staticmethod
    def page_size(attend: Attend) -> int:
        return _scales_start(attend) + 2 * PAGE

    @staticmethod
    def query_size(attend: Attend) -> int:
        """A query is saved as pairs of int16, followed by its scale."""
        return _key_size(attend) // 2 + 1

    @staticmethod
    def keep_queries(attend: Attend, queries: View, into: Buffer, at: Value) -> None:
        size = _key_size(attend)
        with loop(attend.heads) as head:
            query = _Head(queries, head, size, rotated=True)
            top, whole = query.magnitudes()
            # With this scale, no dot product with int16 keys overflows int32, even after rounding.
            step = let(maximum(maximum(whole / (2**16 - size), top / (2**15 - 1)), _LEAST_STEP))
            start = let(at + head * (size // 2 + 1))
            with loop(size // _LINE) as line:
                codes = cast(query.rounded(line * _LINE, _LINE, 1.0 / step), "int16")
                store(into, start + line * (_LINE // 2), bits(f"float32x{_LINE // 2}", codes))
            store(into, start + size // 2, step / _rotation_size(size))

    @staticmethod
    def append(cache: CpuPageTable, keys: View, values: View, block: Buffer, row: Value) -> None:
        position, attend, pages = let(cache.position(row)), cache.attend, cache.pages
        size, value_size, slot = _key_size(attend), padded_size(attend.value_dim), position % PAGE
        with loop(attend.kv_heads) as head:
            start = cache.keys_at(row, head, position // PAGE)
            key, value = _Head(keys, head, size, rotated=True), _Head(values, head, value_size)
            ratio = bits("uint32", 127.0 / maximum(value.magnitudes()[0], _LEAST_VALUE)) >> _word(
                16
            )
            least = bits("uint32", maximum(key.magnitudes()[0] / _LARGEST_KEY, _LEAST_STEP))
            factors = let((least >> _word(16)) + _word(1) << _word(16) | let(ratio))
            ratio = let(bits("float32", factors << _word(16)))
            key_ratio = let(1.0 / bits("float32", factors))
            with loop(size // _LINE) as four:
                quarters = [key.rounded(n * size // 4 + four * 4, 4, key_ratio) for n in range(4)]
                for number, words in enumerate(_pack_quarters(quarters)):
                    store(pages, start + (number * size // 8 + four * 2) * PAGE + slot, words, PAGE)
            at = (start + _values_start(attend)) * 4 + slot // 2 * 2 * value_size + slot % 2
            with loop(value_size // _LINE) as line:
                codes = cast(value.rounded(line * _LINE, _LINE, ratio), "int8")
                store(viewed_as(pages, "int8"), let(at + line * _LINE * 2), codes, 2)
            at, log = let(start + _scales_start(attend) + slot), llvm("float32", "log", 1.0 / ratio)
            store(pages, at, bits("int32", factors))
            store(pages, at + PAGE, bits("int32", log))

    def score(self, scores: Buffer, pages: Span, end: Value) -> None:
        attend, lanes = self.cache.attend, self.isa.lanes
        steps = _key_size(attend) // 8
        queries, width = self.query_starts(4 * steps + 1), self.columns_at_once(PAGE)
        with loop(pages[1] - pages[0], start=pages[0]) as page:
            keys, next_keys = self.keys_at(page), self.keys_at(page + 1)
            upcoming = self._upcoming(page)
            with loop((minimum(end - page * PAGE, PAGE) + width - 1) // width) as part:
                sums, first = self.zeros(width, "int32"), let(keys + part * width)

                def held(pair: Value, column: int) -> Value:
                    at = first + pair * PAGE + column * lanes
                    return bits(f"int16x{2 * lanes}", load(self.cache.pages, at, lanes))

                parts, step = PAGE // width, self._unrolled
                ahead = let(select(part == parts - 1, next_keys, first + width))
                with loop(3 * steps // step) as turn:
                    turns = 3 * steps // step
                    self._prefetch(upcoming, 0, part * turns + turn, parts * turns)
                    for pair in (turn * step + n for n in range(step)):
                        self._prefetch_near(ahead + pair * PAGE, width)
                        columns = [held(pair, column) for column in range(len(sums))]
                        places = [query + pair for query in queries]
                        self._accumulate(sums, columns, self.queries.buffer, places)
                with loop(steps // step) as turn:
                    turns = steps // step
                    self._prefetch(upcoming, 1, part * turns + turn, parts * turns)
                    for pair in (turn * step + n for n in range(step)):
                        columns = [
                            _fourth_quarter(*(held(pair + n * steps, column) for n in range(3)))
                            for column in range(len(sums))
                        ]
                        places = [query + 3 * steps + pair for query in queries]
                        self._accumulate(sums, columns, self.queries.buffer, places)
                for column, cells in enumerate(sums):
                    slot = let(page * PAGE + part * width + column * lanes)
                    at = first + _scales_start(attend) + column * lanes
                    words, logs = (let(load(self.cache.pages, at + n, lanes)) for n in (0, PAGE))
                    scales, logs = (bits(f"float32x{lanes}", each) for each in (words, logs))
                    # A slot that was never written may hold anything. The clamp rules out NaN.
                    ratios = minimum(
                        words & splat(0x7FFF, lanes, "int32"), splat(0x7F00, lanes, "int32")
                    )
                    ratios = bits(f"float32x{lanes}", ratios << splat(16, lanes, "int32"))
                    store(scores, self._ratios + slot, ratios)
                    if attend.softcap:
                        store(scores, self._ratios + SEGMENT + slot, logs)
                    for number, (query, cell) in enumerate(zip(queries, cells, strict=True)):
                        own = splat(load(self.queries.buffer, query + 4 * steps), lanes)
                        score = cast(cell.get(), "float32") * scales
                        score = score * own if attend.softcap else fma(score, own, logs)
                        store(scores, number * SEGMENT + slot, score)

    def after_cap(self, scores: Value, runs: ScoreRow, slot: Value) -> Value:
        return scores + load(runs.scores, self._ratios + SEGMENT + slot, RUN)

    def weigh(self, runs: ScoreRow, top: Value) -> Value:
        """The weights become int16, scaled so that the largest nearly fills the range."""
        totals = CpuRegister(splat(0.0, RUN // 2))
        # If every score is masked, every weight becomes zero.
        power = let(_WEIGHT_BITS - maximum(top, -1e29) * _LOG2_E)
        with runs.each() as first:
            turn = (runs.at // SEGMENT * PAGE + first % PAGE) // RUN
            turns = self.queries.count * PAGE // RUN
            self._prefetch(self._upcoming(first // PAGE), 2, turn, turns)
            self._weigh_run(runs, first, power, totals)
        return fold_lanes(totals.get()) * 2**-_WEIGHT_BITS

    def _weigh_run(self, runs: ScoreRow, first: Value, power: Value, totals: CpuRegister) -> None:
        lanes = RUN // 2
        with loop(2) as half:
            slot = let(first + half * lanes)
            scores = load(runs.scores, runs.at + slot, lanes)
            weights = rough_exp2(fma(scores, splat(_LOG2_E, lanes), splat(power, lanes)))
            totals.set(fma(weights, load(runs.scores, self._ratios + slot, lanes), totals.get()))
            codes = llvm(f"int32x{lanes}", "lrint", weights)
            least, most = (splat(each, lanes, "int32") for each in (-(2**15), 2**15 - 1))
            codes = cast(maximum(minimum(codes, most), least), "int16")
            store(runs.scores, runs.at + slot // 2, bits(f"float32x{lanes // 2}", codes))

    def add_values(
        self, out: Buffer, stride: int, weights: Buffer, pages: Span, read: Span
    ) -> None:
        attend, lanes = self.cache.attend, self.isa.lanes
        codes = viewed_as(self.cache.pages, "int8")
        size = padded_size(attend.value_dim)
        width = self.columns_at_once(size)
        with loop(size // width) as part:
            sums = self.zeros(width, "int32")
            with loop(pages[1] - pages[0], start=pages[0]) as page:
                values = let((self.keys_at(page) + _values_start(attend)) * 4 + part * width * 2)
                ahead = let(self.keys_at(page + 1) + _values_start(attend) + part * width // 2)
                # The range may be rounded outwards: other slots in its runs have zero weight.
                slots, upcoming = 2 * self._unrolled, self._upcoming(page)
                first = let(maximum(read[0] - page * PAGE, 0) // slots)
                end = (minimum(read[1] - page * PAGE, PAGE) + slots - 1) // slots
                with loop(end - first, first) as turn:
                    turns = PAGE // slots
                    self._prefetch(upcoming, 3, part * turns + turn, size // width * turns)
                    for pair in (turn * self._unrolled + n for n in range(self._unrolled)):
                        self._prefetch_near(ahead + pair * (size // 2), width // 2)
                        starts = (values + (pair * size + n * lanes) * 2 for n in range(len(sums)))
                        columns = [cast(load(codes, at, 2 * lanes), "int16") for at in starts]
                        at = page * (PAGE // 2) + pair
                        places = [n * SEGMENT + at for n in range(self.queries.count)]
                        self._accumulate(sums, columns, weights, places)
            for column, cells in enumerate(sums):
                for query, cell in enumerate(cells):
                    step = splat(2**-_WEIGHT_BITS, lanes)
                    at = query * stride + part * width + column * lanes
                    store(out, at, cast(cell.get(), "float32") * step)

    @property
    def _unrolled(self) -> int:
        """The unroll factor. In decode a tile is too small to repay a loop iteration per step."""
        return 2 if self.queries.decoding else 1

    @property
    def _ratios(self) -> int:
        """The offset, in the scores' buffer, of the spare row with each value's inverse scale."""
        return self.queries.count * SEGMENT

    def _accumulate(
        self,
        sums: list[list[CpuRegister]],
        columns: list[Value],
        pairs: Buffer,
        places: list[Value],
    ) -> None:
        columns, lanes = [let(each) for each in columns], self.isa.lanes
        for query, place in enumerate(places):
            pair = let(bits(f"int16x{2 * lanes}", splat(load(pairs, place), lanes)))
            totals = _add_products(self.isa, [cells[query].get() for cells in sums], columns, pair)
            for cells, total in zip(sums, totals, strict=True):
                cells[query].set(total)

    def _prefetch_near(self, at: Value, words: int) -> None:
        """Prefetch into L1 during prefill, where a segment fits in L2 but not in L1."""
        for line in range(0, 0 if self.queries.decoding else words, _LINE):
            prefetch(self.cache.pages, at + line)

    def _upcoming(self, page: Value) -> Value:
        """The page to prefetch in decode: the same page of the next segment. `None` in prefill."""
        if self.queries.following is None:
            return None
        row, head, first = self.queries.following
        return self.cache.keys_at(row, head, first + page)

    def _prefetch(self, page: Value, phase: int, turn: Value, turns: int) -> None:
        """Prefetch one iteration's share of the upcoming page.

        The page is spread over all four loops (`phase`), so that the memory bus never idles.
        """
        start, stop = (int(self.cache.page_size * each) for each in _PHASES[phase : phase + 2])
        each = -(-(stop - start) // turns)
        for line in range(0, each if page is not None else 0, _LINE):
            prefetch(self.cache.pages, page + start + turn * each + line, level=2)


def _add_products(isa: Isa, totals: list[Value], columns: list[Value], pair: Value) -> list[Value]:
    """Add to each lane of each total the dot product of its column's two int16 with `pair`."""
    if isa.dot != "vpmaddubsw":
        return [_dot(isa, t, column, pair) for t, column in zip(totals, columns, strict=True)]
    sums = []
    for n in range(0, len(totals), 2):  # Two multiplications and then two additions run fastest.
        products = [fenced(llvm("int32x8", "x86.avx2.pmadd.wd", c, pair)) for c in columns[n:][:2]]
        sums += [fenced(t + p) for t, p in zip(totals[n:], products, strict=False)]
    return sums


def _dot(isa: Isa, total: Value, a: Value, b: Value) -> Value:
    ints = f"int32x{isa.lanes}"
    if isa.dot == "vpdpbusd":
        return llvm(ints, f"x86.avx512.vpdpwssd.{32 * isa.lanes}", total, a, b)
    products = let(cast(a, "int32") * cast(b, "int32"))
    even, odd = (tirx.Shuffle([products], list(range(n, 2 * isa.lanes, 2))) for n in (0, 1))
    return total + even + odd


def _fourth_quarter(a: Value, b: Value, c: Value) -> Value:
    """Rebuild the int16 whose 12 high bits are stored in the 4 low bits of `a`, `b` and `c`.

    Their higher bits are not masked off, which saves instructions; `_pack_quarters` compensates.
    """
    four = splat(4, lanes_of(a), "int16")
    return ((a << four) + b << four) + c << four


def _pack_quarters(all_quarters: list[Value]) -> list[Value]:
    """Pack four vectors of 16-bit numbers into three, as words. Each keeps 12 bits of precision."""
    *quarters, last = all_quarters
    size = lanes_of(last)

    def each(number: int) -> Value:
        return splat(number, size, "int32")

    missing, held = let(last + each(8) >> each(4)), []
    for own in reversed(quarters):
        low = let(missing & each(15))
        held.append(nearest := let((own - low + each(8) & each(-16)) + low))
        missing = let(missing - nearest >> each(4))
    return [bits(f"int32x{size // 2}", cast(x, "int16")) for x in reversed(held)]


def _rotation_size(size: int) -> int:
    """The size of the Hadamard blocks: the largest power of two that divides `size`."""
    return size & -size


class _Head:
    """One head's vector on the stack, zero-padded to `size`, ready to be quantized.

    If `rotated`, it is multiplied by unnormalized Hadamard matrices, which also scales its norm by
    the square root of `_rotation_size`.
    """

    def __init__(self, heads: View, head: Value, size: int, rotated: bool = False) -> None:
        self._values, self._lines = aligned_stack(size), size // _LINE
        store(self._values, size - _LINE, splat(0.0, _LINE))
        copy(heads.entry(head), View.dense(self._values, 0, heads.shape[1:]))
        if rotated:
            self._rotate(_rotation_size(size))

    def magnitudes(self) -> tuple[Value, Value]:
        """The largest absolute value, and the sum of the absolute values."""
        tops, sums = CpuRegister(splat(0.0, _LINE)), CpuRegister(splat(0.0, _LINE))
        with loop(self._lines) as line:
            own = let(llvm(f"float32x{_LINE}", "fabs", load(self._values, line * _LINE, _LINE)))
            tops.set(maximum(tops.get(), own))
            sums.set(sums.get() + own)
        return fold_lanes(tops.get(), maximum), fold_lanes(sums.get())

    def rounded(self, start: Value, lanes: int, factor: Value) -> Value:
        scaled = load(self._values, start, lanes) * splat(factor, lanes)
        return let(llvm(f"int32x{lanes}", "lrint", scaled))

    def _rotate(self, block: int) -> None:
        with loop(self._lines) as line:
            store(self._values, line * _LINE, hadamard(load(self._values, line * _LINE, _LINE)))
        with loop(int(math.log2(block // _LINE))) as stage, loop(self._lines // 2) as pair:
            apart = let(index(1) << stage)
            first = let(((pair >> stage << stage) + pair) * _LINE)
            a, b = (let(load(self._values, first + n, _LINE)) for n in (0, apart * _LINE))
            store(self._values, first, a + b)
            store(self._values, first + apart * _LINE, a - b)


def _word(value: int) -> Value:
    return splat(value, 1, "uint32")
