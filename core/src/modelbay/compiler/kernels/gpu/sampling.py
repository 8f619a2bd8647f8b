"""A token for each row of logits, so that only its id crosses to the host.

As in the engine's sampler, one random number picks a stretch of the vocabulary and another a token
in it. So a seed gives the same reply whichever side chooses, but for rounding.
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
from modelbay.compiler.kernels.gpu.functions import INFINITE, exp, order_of, with_order
from modelbay.compiler.kernels.gpu.ir import (
    Reducer,
    Register,
    barrier,
    both,
    ceil_div,
    integer,
    launch,
    loop,
    narrow,
    real,
    scratch,
    shared,
    spread,
    store,
)
from modelbay.target import STRETCH


@kernel
def choose_tokens(vocabulary: int) -> None:
    """A row of `draws` is 1 / temperature, or 0 for the likeliest token, and two numbers in (0, 1].

    A row whose largest logit is not a finite number gives -1.
    """
    size, stretches = size_variable("rows"), ceil_div(vocabulary, STRETCH)
    logits, draws, out = arguments(
        ("logits", (size, vocabulary), "float32"),
        ("draws", (size, 3), "float32"),
        ("out", (size,), "int32"),
    )
    rows = narrow(size)
    tops, bests = scratch(rows * stretches, "int32"), scratch(rows * stretches, "int32")
    masses = scratch(rows * stretches)

    def order_at(row: Value, token: Value) -> Value:
        own = order_of(logits[row * vocabulary + minimum(token, vocabulary - 1)])
        return let(select(token < vocabulary, own, integer(-INFINITE)))

    def weight(row: Value, order: Value, top: Value) -> Value:
        power = let((with_order(order) - with_order(top)) * draws[row * 3])
        return let(select(both(order > -INFINITE, power > real(-80)), exp(power), real(0)))

    with launch(STRETCH, rows, stretches) as (thread, row, stretch):
        compare, add = Reducer(thread, STRETCH, "int32"), Reducer(thread, STRETCH)
        token = let(stretch * STRETCH + thread)
        order = order_at(row, token)
        top = compare(order, maximum)
        best = compare(select(order == top, token, integer(vocabulary)), minimum)
        mass = add(weight(row, order, top), operator.add)
        with when(thread == 0):
            for buffer, value in ((tops, top), (bests, best), (masses, mass)):
                store(buffer, row * stretches + stretch, value)

    with launch(STRETCH, rows) as (thread, row):
        compare, picked = Reducer(thread, STRETCH, "int32"), shared(1, "int32")
        coarse, fine = shared(stretches), shared(STRETCH)
        highest, earliest = Register(integer(-INFINITE)), Register(integer(vocabulary))
        with spread(stretches, thread, STRETCH) as stretch:
            highest.set(maximum(highest.get(), tops[row * stretches + stretch]))
        top = compare(highest.get(), maximum)
        with spread(stretches, thread, STRETCH) as stretch:
            at = let(row * stretches + stretch)
            store(coarse, stretch, masses[at] * weight(row, let(tops[at]), top))
            with when(tops[at] == top):
                earliest.set(minimum(earliest.get(), bests[at]))
        best, sampled = compare(earliest.get(), minimum), draws[row * 3] > real(0)
        with when(thread == 0):
            count = select(sampled, integer(stretches), integer(0))
            store(picked, 0, _pick(coarse, let(count), draws[row * 3 + 1]) * STRETCH)
        barrier()
        store(fine, thread, weight(row, order_at(row, let(picked[0] + thread)), top))
        barrier()
        with when(thread == 0):
            chosen = Register(best)
            with when(sampled):
                chosen.set(picked[0] + _pick(fine, STRETCH, draws[row * 3 + 2]))
            finite = both(top > -INFINITE, top < INFINITE)
            store(out, row, select(finite, chosen.get(), integer(-1)))


def _pick(weights: Buffer, count: Value, share: Value) -> Value:
    """Where the running sum reaches a share of the whole. It is never at a weight of zero."""
    whole, before, place = Register(real(0)), Register(real(0)), Register(integer(0))
    with loop(count) as at:
        whole.add(weights[at])
    with loop(count) as at:
        with when(both(weights[at] > real(0), before.get() < whole.get() * share)):
            place.set(at)
        before.add(weights[at])
    return let(place.get())
