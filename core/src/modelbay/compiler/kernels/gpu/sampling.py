"""Samples a token for each row of logits on the device, so that only its id goes to the host.

As in the engine's sampler, one random number picks a stretch of the vocabulary and another a token
in it. A seed therefore gives the same reply on the host and on the device, up to rounding.
"""

import operator

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    maximum,
    minimum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import sampling_specs
from modelbay.compiler.kernels.gpu.functions import INFINITY_KEY, from_sort_key, select_float
from modelbay.compiler.kernels.gpu.ir import (
    GpuRegister,
    Reducer,
    barrier,
    both,
    ceil_div,
    for_each,
    integer,
    launch,
    loop,
    narrow,
    real,
    scratch,
    shared,
    store,
    strided_loop,
    word,
)
from modelbay.compiler.kernels.gpu.truncation import Logits, find_thresholds
from modelbay.manifest.inputs import AdjustmentField, DrawField
from modelbay.target import STRETCH


@kernel
def choose_tokens(vocabulary: int) -> None:
    size, fields, changes, words = map(size_variable, ("rows", "fields", "changes", "words"))
    values, draws, adjustments, masks, out = arguments(
        *sampling_specs(size, vocabulary, fields, changes, words)
    )
    logits = Logits(values, narrow(size), vocabulary, draws, narrow(fields))
    rows, stretches = logits.rows, ceil_div(vocabulary, STRETCH)
    tops, bests = scratch(rows * stretches, "int32"), scratch(rows * stretches, "int32")
    masses, thresholds = scratch(rows * stretches), scratch(rows, "int32")
    truncates = logits.fields > int(DrawField.GAP)
    with when(words > 1):
        _mask(logits, masks)
    with when(changes > 1):
        _adjust(logits, adjustments, narrow(changes))

    def weight(row: Value, order: Value, top: Value, truncated: Value) -> Value:
        threshold = GpuRegister(integer(-INFINITY_KEY))
        with when(truncated):
            threshold.set(thresholds[row])
        return let(select(order >= threshold.get(), logits.weight(row, order, top), real(0)))

    with loop(select(truncates, integer(2), integer(1))) as turn:
        with when(turn == 1):
            find_thresholds(logits, tops, thresholds)
        with launch(STRETCH, rows, stretches) as (thread, row, stretch):
            compare, add = Reducer(thread, STRETCH, "int32"), Reducer(thread, STRETCH)
            token = let(stretch * STRETCH + thread)
            order = logits.order(row, token)
            top = compare(order, maximum)
            best = compare(select(order == top, token, integer(vocabulary)), minimum)
            mass = add(weight(row, order, top, turn == 1), operator.add)
            with when(thread == 0):
                for buffer, value in ((tops, top), (bests, best), (masses, mass)):
                    store(buffer, row * stretches + stretch, value)

    with launch(STRETCH, rows) as (thread, row):
        compare, picked = Reducer(thread, STRETCH, "int32"), shared(1, "int32")
        coarse, fine = shared(stretches), shared(STRETCH)
        top, earliest = logits.peak(row, tops, thread, compare), GpuRegister(integer(vocabulary))
        with strided_loop(stretches, thread, STRETCH) as stretch:
            at = let(row * stretches + stretch)
            store(coarse, stretch, masses[at] * logits.weight(row, let(tops[at]), top))
            with when(tops[at] == top):
                earliest.set(minimum(earliest.get(), bests[at]))
        best = compare(earliest.get(), minimum)
        sampled = logits.field(row, DrawField.SHARPNESS) > real(0)
        with when(thread == 0):
            count = let(select(sampled, integer(stretches), integer(0)))
            store(picked, 0, _pick(coarse, count, logits.field(row, DrawField.COARSE)) * STRETCH)
        barrier()
        store(fine, thread, weight(row, logits.order(row, let(picked[0] + thread)), top, truncates))
        barrier()
        with when(thread == 0):
            chosen = GpuRegister(best)
            with when(sampled):
                chosen.set(picked[0] + _pick(fine, STRETCH, logits.field(row, DrawField.FINE)))
            finite = both(top > -INFINITY_KEY, top < INFINITY_KEY)
            store(out, row, select(finite, chosen.get(), integer(-1)))


def _mask(logits: Logits, masks: Buffer) -> None:
    """Set the logits that a row's token mask forbids to -infinity."""
    with for_each(logits.rows, logits.vocabulary) as (row, token):
        number = let(integer(logits.field(row, DrawField.MASK)))
        with when(number >= 0):
            allowed = masks[number * ceil_div(logits.vocabulary, 32) + token // 32]
            with when(allowed >> word(token % 32) & word(1) == word(0)):
                banned = from_sort_key(let(integer(-INFINITY_KEY)))
                store(logits.values, row * logits.vocabulary + token, banned)


def _adjust(logits: Logits, adjustments: Buffer, count: Value) -> None:
    """Apply the penalties and biases of the adjustments' table to the logits, in place."""
    with for_each(count) as (number,):
        row, token, penalty, bias = (
            let(adjustments[number * len(AdjustmentField) + int(n)]) for n in AdjustmentField
        )
        with when(row >= real(0)):
            at = let(integer(row) * logits.vocabulary + integer(token))
            value = let(logits.values[at])
            factor = select_float(value > real(0), real(1) / penalty, penalty)
            store(logits.values, at, value * factor + bias)


def _pick(weights: Buffer, count: Value, share: Value) -> Value:
    """The index where the cumulative weight reaches `share` of the total; never one of weight 0."""
    whole, before, place = GpuRegister(real(0)), GpuRegister(real(0)), GpuRegister(integer(0))
    with loop(count) as at:
        whole.add(weights[at])
    wanted = let(whole.get() * share)
    with loop(count) as at:
        place.set(select(both(weights[at] > real(0), before.get() < wanted), at, place.get()))
        before.add(weights[at])
    return let(place.get())
