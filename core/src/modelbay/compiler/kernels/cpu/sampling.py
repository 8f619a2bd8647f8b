"""Samples a token for each row of logits. It matches the engine's sampler, up to rounding.

A token's weight is its unnormalized probability. Top-k and top-p each become a threshold on the
weight, found bit by bit without sorting. One random number then picks a stretch of `STRETCH`
tokens, and another picks a token within it.
"""

from collections.abc import Callable

from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    bits,
    branch,
    kernel,
    let,
    maximum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    fold_lanes,
    heap,
    index,
    llvm,
    load,
    loop,
    parallel,
    splat,
    store,
)
from modelbay.compiler.kernels.forms import sampling_specs
from modelbay.manifest.inputs import AdjustmentField, DrawField
from modelbay.target import STRETCH

_LANES = 32
_MASKED = float("-inf")


@kernel
def choose_tokens(vocabulary: int) -> None:
    rows, fields, changes, words = map(size_variable, ("rows", "fields", "changes", "words"))
    logits, draws, adjustments, masks, out = arguments(
        *sampling_specs(rows, vocabulary, fields, changes, words)
    )
    stretches = -(-vocabulary // STRETCH)
    scratch = heap(rows * stretches * (STRETCH + 1))
    _adjust(logits, vocabulary, adjustments, changes)
    with parallel(rows) as number:

        def field(which: DrawField) -> Value:
            own = load(draws, number * fields + tirx.min(index(int(which)), fields - 1))
            return let(select(fields > int(which), own, splat(0.0, 1)))

        row = _Row(scratch, let(number * stretches * (STRETCH + 1)), stretches)
        top = row.fill(logits, number * vocabulary, vocabulary, masks, field(DrawField.MASK))
        store(out, number, splat(-1, 1, "int32"))
        with when(llvm("float32", "fabs", top) <= splat(3.4e38, 1)):
            branch(
                field(DrawField.SHARPNESS) > 0.0,
                lambda: store(out, number, row.draw(top, field, fields).astype("int32")),
                lambda: store(out, number, row.find(top).astype("int32")),
            )


def _adjust(logits: Buffer, vocabulary: int, table: Buffer, lines: Value) -> None:
    """Apply the penalties and biases of the adjustments' table to the logits, in place."""
    with loop(lines) as line:
        row, token, penalty, bias = (
            let(load(table, line * len(AdjustmentField) + int(n))) for n in AdjustmentField
        )
        with when(row >= 0.0):
            at = let(index(row) * vocabulary + index(token))
            value = let(load(logits, at))
            store(logits, at, value * tirx.if_then_else(value > 0.0, 1.0 / penalty, penalty) + bias)


class _Row:
    """Scratch memory for sampling one row.

    It holds the logits, padded to whole stretches, which `draw` turns into weights. After them
    comes a summary of each stretch: its maximum, and at the end of `draw` its total weight.
    """

    def __init__(self, scratch: Buffer, start: Value, stretches: int) -> None:
        self._scratch, self._start, self._stretches = scratch, start, stretches
        self._summaries = let(start + stretches * STRETCH)

    def fill(self, logits: Buffer, at: Value, count: int, masks: Buffer, mask: Value) -> Value:
        """Copy the logits in, apply the token mask, and summarize each stretch by its maximum.

        Returns the highest logit, or NaN if any logit is NaN.
        """
        store(self._scratch, self._summaries - STRETCH, splat(_MASKED, STRETCH))
        with loop(count // _LANES) as run:
            self._put(run * _LANES, load(logits, at + run * _LANES, _LANES))
        if rest := count % _LANES:
            self._put(count - rest, load(logits, at + count - rest, rest))
        with when(mask >= 0.0), loop(words := -(-count // _LANES)) as run:
            word = splat(bits("int32", load(masks, index(mask) * words + run)), _LANES)
            allowed = word << tirx.Ramp(31, -1, _LANES) < splat(0, _LANES, "int32")
            self._put(
                run * _LANES, select(allowed, self._get(run * _LANES), splat(_MASKED, _LANES))
            )
        top = CpuRegister(splat(_MASKED, 1))
        with loop(self._stretches) as stretch:
            highest = self._reduce(stretch, _MASKED, _max_or_nan, lambda x: x)
            store(self._scratch, self._summaries + stretch, highest)
            top.set(_max_or_nan(top.get(), highest))
        return let(top.get())

    def find(self, logit: Value) -> Value:
        """The first token whose logit is `logit`, for greedy decoding."""
        stretch = _first_where(self._stretches, lambda n: self._summary(n) == logit)
        return stretch * STRETCH + _first_where(STRETCH, lambda n: self._token(stretch, n) == logit)

    def draw(self, top: Value, field: Callable[[DrawField], Value], fields: Value) -> Value:
        """Sample a token with temperature, top-k, top-p and min-p. `top` is the highest logit."""
        sharpness, gap = field(DrawField.SHARPNESS), field(DrawField.GAP)
        with loop(self._stretches * STRETCH // _LANES) as run:
            power = let((self._get(run * _LANES) - splat(top, _LANES)) * splat(sharpness, _LANES))
            likely = power > splat(-80.0, _LANES)
            self._put(run * _LANES, select(likely, exp(power, 120), splat(0.0, _LANES)))
        with loop(self._stretches) as stretch:
            store(
                self._scratch,
                self._summaries + stretch,
                self._reduce(stretch, 0.0, maximum, lambda x: x),
            )
        least, count, share = (
            CpuRegister(splat(0.0, 1)),
            field(DrawField.TOP_K),
            field(DrawField.TOP_P),
        )
        with when(count > 0.0):
            least.set(self._find_threshold(count, counting=True))
        with when(share > 0.0):
            wanted = let(share * self._total(let(least.get()), counting=False))
            least.set(maximum(least.get(), self._find_threshold(wanted, counting=False)))
        with when(fields > int(DrawField.GAP)):
            least.set(maximum(least.get(), exp(splat(0.0, 1) - gap * sharpness, 120)))
        threshold = let(least.get())
        with loop(self._stretches) as stretch, when(self._summary(stretch) > 0.0):
            mass = CpuRegister(splat(0.0, 1))
            with when(self._summary(stretch) >= threshold):
                mass.set(self._sum(stretch, threshold, counting=False))
            store(self._scratch, self._summaries + stretch, mass.get())
        stretch = _pick(self._stretches, self._summary, field(DrawField.COARSE))

        def weight(n: Value) -> Value:
            return self._token(stretch, n) * (self._token(stretch, n) >= threshold).astype(
                "float32"
            )

        return stretch * STRETCH + _pick(STRETCH, weight, field(DrawField.FINE))

    def _find_threshold(self, wanted: Value, counting: bool) -> Value:
        """The highest threshold that keeps `wanted` tokens if `counting`, else `wanted` weight."""
        found = CpuRegister(splat(0, 1, "int32"))
        with loop(30) as step:  # No weight exceeds 1.0, whose highest set bit is bit 29.
            tried = let(found.get() | splat(1 << 29, 1, "int32") >> step.astype("int32"))
            with when(self._total(bits("float32", tried), counting) >= wanted):
                found.set(tried)
        return let(bits("float32", found.get()))

    def _total(self, threshold: Value, counting: bool) -> Value:
        total, threshold = CpuRegister(splat(0.0, 1)), let(threshold)
        with loop(self._stretches) as stretch, when(self._summary(stretch) >= threshold):
            total.set(total.get() + self._sum(stretch, threshold, counting))
        return let(total.get())

    def _sum(self, stretch: Value, threshold: Value, counting: bool) -> Value:
        def term(x: Value) -> Value:
            own = splat(1.0, _LANES) if counting else x
            return select(x < splat(threshold, _LANES), splat(0.0, _LANES), own)

        return self._reduce(stretch, 0.0, lambda a, b: a + b, term)

    def _reduce(
        self,
        stretch: Value,
        start: float,
        combine: Callable[[Value, Value], Value],
        term: Callable[[Value], Value],
    ) -> Value:
        result = CpuRegister(splat(start, _LANES))
        with loop(STRETCH // _LANES) as run:
            result.set(
                combine(result.get(), term(let(self._get(stretch * STRETCH + run * _LANES))))
            )
        return fold_lanes(result.get(), combine)

    def _summary(self, stretch: Value) -> Value:
        return load(self._scratch, self._summaries + stretch)

    def _token(self, stretch: Value, place: Value) -> Value:
        return load(self._scratch, self._start + stretch * STRETCH + place)

    def _get(self, at: Value) -> Value:
        return load(self._scratch, self._start + at, _LANES)

    def _put(self, at: Value, values: Value) -> None:
        store(self._scratch, self._start + at, values)


def _max_or_nan(a: Value, b: Value) -> Value:
    """The maximum, or NaN if either operand is NaN."""
    return llvm(a.ty.dtype, "maximum", a, b)


def _first_where(count: int, holds: Callable[[Value], Value]) -> Value:
    """The first index below `count` at which `holds` is true, or 0 if there is none."""
    place = CpuRegister(index(0))
    with loop(count) as step, when(holds(count - 1 - step)):
        place.set(count - 1 - step)
    return let(place.get())


def _pick(count: int, weight: Callable[[Value], Value], share: Value) -> Value:
    """The index where the cumulative weight reaches `share` of the total; never one of weight 0."""
    whole, before = (CpuRegister(splat(0.0, 1, "float64")) for _ in range(2))
    with loop(count) as at:
        whole.set(whole.get() + weight(at).astype("float64"))
    wanted, place = let(whole.get() * share.astype("float64")), CpuRegister(index(0))
    with loop(count) as at:
        with when(tirx.all(weight(at) > 0.0, before.get() < wanted)):
            place.set(at)
        before.set(before.get() + weight(at).astype("float64"))
    return let(place.get())
