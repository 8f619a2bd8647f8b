"""Checks against NumPy that the kernels of every target must pass.

`kernels` is a target's `CpuKernels` or `GpuKernels`. `load` compiles some of them into functions of
arrays, which return their last argument. TVM is imported only when a check runs.
"""

import itertools
import random

import attrs
import definitions
import formats
import numpy as np

from modelbay.manifest.inputs import RowField
from modelbay.quantization.formats import BFLOAT16, FLOAT16, Quantized, in_groups


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def unset(*shape):
    return np.full(shape, np.nan, np.float32)


def plain():
    from modelbay.compiler.kernels.forms import Form

    return Form.PLAIN


def program(shapes, per_row, output=None, result=None):
    """A `Program` whose inputs are its sources. It outputs a function of them, or the `result`."""
    from modelbay.compiler.kernels.program import RESULT, Program, ProgramInput
    from modelbay.layers.formula import argument, node

    inputs = tuple(argument(number, shape) for number, shape in enumerate(shapes))
    sources = tuple(map(ProgramInput, shapes, per_row))
    if output:
        return Program(sources=sources, output=output(*inputs))
    return Program(sources=sources, inputs=inputs, output=node(RESULT, (), result))


def in_form(x, form):
    """Convert rows to a GPU's form. Also return their values after that rounding."""
    if form is plain():
        return x, x
    dtype = (FLOAT16 if form.value == "float16" else BFLOAT16).dtype
    halves = in_groups(x.astype(dtype)).reshape(len(x), -1, 2, 4, 4).swapaxes(2, 3)
    return flat(halves).view(np.uint32), x.astype(dtype).astype(np.float32)


def flat(rows):
    return np.ascontiguousarray(rows).reshape(len(rows), -1)


def row_table(chunks, positions, ends=None, saves=-1):
    table = np.full((len(chunks), len(RowField)), -1, np.int32)
    table[:, RowField.INDEX], table[:, RowField.CHUNK] = positions, chunks
    table[:, RowField.SPAN_END] = positions + 1 if ends is None else ends
    table[:, RowField.SAVE] = saves
    return table


def steps(counts):
    """For each step of two sequences: every row's sequence and position, and the chunks."""
    done = np.zeros(2, int)
    for each in counts:
        sequences = np.repeat([0, 1], each)
        positions = np.concatenate([np.arange(n) + at for n, at in zip(each, done, strict=True)])
        slots = np.where(done > 0, [0, 1], -1)
        yield sequences, positions, np.array([[0, each[0]], each, slots], np.int32).T.copy()
        done += each


def _random_step(dice, x, values, other, others):
    """Apply one random operation both to a formula and to its NumPy values for all rows."""
    from modelbay.layers import Formula

    axis = dice.randrange(-x.ndim, 0)
    size = x.shape[axis]
    match dice.randrange(11):
        case 0:
            return (x * 0.5).tanh() + x.sigmoid(), np.tanh(values / 2) + 1 / (1 + np.exp(-values))
        case 1:
            return x - x.mean(axis, keepdims=True), values - values.mean(axis, keepdims=True)
        case 2:
            return x + x.max(axis, keepdims=True), values + values.max(axis, keepdims=True)
        case 3 if size > 1:
            start = dice.randrange(size // 2 + 1)
            key = (..., slice(start, size), *[slice(None)] * (-1 - axis))
            return x[key], values[key]
        case 4 if x.size < 500:
            return Formula.concat([x * 2, x], axis), np.concatenate([values * 2, values], axis)
        case 5:
            return x.transpose(axis), values.swapaxes(axis, -1)
        case 6:
            first = dice.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
            return x.reshape(first, -1), values.reshape(len(values), first, -1)
        case 7 if x.shape[-1] <= other.size:
            return x * other[: x.shape[-1]], values * others[: x.shape[-1]]
        case 8:
            weights = np.exp(values - values.max(axis, keepdims=True))
            return x.softmax(axis) * size, weights / weights.mean(axis, keepdims=True)
        case 9:
            count = min(x.shape[-1], 5)
            return x.gather(x.top_k(count)), -np.sort(-values)[..., :count]
    return (x > 0).where(x.softplus(), x + np.log(2)), np.where(
        values > 0, np.logaddexp(0, values), values + np.log(2)
    )


def random_formulas(kernels, load, seed):
    dice, expected = random.Random(seed), []
    rows, vector = normal(seed, 9, 3, 2, 35), normal(1, 80)

    def formula(x, other):
        values = rows.astype(float)
        for _ in range(7):
            x, values = _random_step(dice, x, values, other, vector)
        expected.append(flat(values))
        return x

    programs = [program([(3, 2, 35), (80,)], [True, False], formula) for _ in range(5)]
    runs = load(*(kernels.rowwise(each, plain()) for each in programs))
    for run, values in zip(runs, expected, strict=True):
        got = run(flat(rows), vector, unset(*values.shape))
        np.testing.assert_allclose(got, values, rtol=2e-4, atol=2e-4)


def wide_norm(kernels, load):
    from modelbay.layers import LayerNorm

    x, gain, bias = normal(0, 3, 2500) + 50, normal(1, 2500), normal(2, 2500)
    norm = program([(2500,)] * 3, [True, False, False], LayerNorm(2500, 0.5)._normalize)
    (run,) = load(kernels.rowwise(norm, plain()))
    unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.5)
    np.testing.assert_allclose(run(x, gain, bias, unset(3, 2500)), unit * gain + bias, atol=1e-4)


def long_chain(kernels, load):
    """Each step uses the last one twice, so a compiler that expands the chain never finishes."""

    def chain(x, tanh):
        for _ in range(30):
            x = x * x * 0.01 + x * 0.99
        for _ in range(15):
            x = x + tanh(x) * 0.1
        return x

    x = np.tanh(normal(0, 3, 40))
    deep = program([(40,)], [True], lambda row: chain(row, lambda v: v.tanh()))
    (run,) = load(kernels.rowwise(deep, plain()))
    np.testing.assert_allclose(run(x, unset(3, 40)), chain(x, np.tanh), atol=1e-4)


def _delta_rule(states, q, k, v, decay):
    memory = states[0] * decay
    memory = memory + k[:, None] * ((v - k @ memory) * 0.05)[None, :]
    return [memory], q @ memory


def _rows_apart(states, a, b):
    """A recurrence that reduces along the last axis, and has a second state."""
    memory = states[0] * 0.9 + a[:, None] * b[None, :]
    return [memory, states[1] * 0.5 + a[:, None] * b[None, :2]], memory @ b + states[1].sum(-1)


def _mixing(states, x):
    """Every value of the state depends on every other, and the two swap."""
    return [states[1] + x - states[0].mean(-1), states[0] * 0.5], states[0]


SCANS = {
    "delta rule": (_delta_rule, [(20, 96)], [(2, 20), (2, 20), (4, 96), (4,)], "float32"),
    "odd columns": (_delta_rule, [(7, 37)], [(1, 7), (4, 7), (4, 37), (2,)], "float32"),
    "rows apart": (_rows_apart, [(24, 16), (24, 2)], [(4, 24), (2, 16)], "float32"),
    "mixing": (_mixing, [(10,), (10,)], [(4, 10)], "float32"),
    "bfloat16": (_delta_rule, [(8, 64)], [(2, 8), (2, 8), (4, 64), (4,)], "bfloat16"),
}
"""A step that NumPy can run too, its states, and its inputs for 4 heads. The last of four inputs is
the same for every token."""


def scan(kernels, load, case):
    """Returns the outputs, which must be the same on a CPU however the steps are cut."""
    from modelbay.layers.formula import argument, elementwise
    from modelbay.layers.operations import Recur

    step, states, shapes, dtype = SCANS[case]
    per_token = tuple(number < 3 for number in range(len(shapes)))
    inputs = [normal(n, 2, 40, *shape) for n, shape in enumerate(shapes[:3])]
    constants = [np.linspace(0.5, 0.9, shape[0], dtype="f4") for shape in shapes[3:]]
    sizes = [*states, *(shape[1:] for shape in shapes)]
    given = [argument(number, shape) for number, shape in enumerate(sizes)]
    updates, output = step(given[: len(states)], *given[len(states) :])
    recur = Recur(
        heads=4,
        initial=(0.25,) * len(states),
        dtypes=(dtype,) * len(states),
        updates=tuple(x if dtype == "float32" else elementwise(dtype, x) for x in updates),
        output=output,
        per_token=per_token,
    )
    expected = np.zeros((2, 40, 4, *output.shape))
    for sequence, head in itertools.product(range(2), range(4)):
        state = [np.full(shape, 0.25) for shape in states]
        for token in range(40):
            own = [
                x[head * len(x) // 4] for x in (*(x[sequence, token] for x in inputs), *constants)
            ]
            state, expected[sequence, token, head] = step(state, *own)

    (run,) = load(
        kernels.scan(recur, program(shapes, per_token, result=(4, *output.shape)), plain())
    )

    def in_steps(*counts):
        slots, got = unset(2, *kernels.slot_shape(recur)), unset(2, 40, 4 * output.size)
        for sequences, positions, chunks in steps(counts):
            last = np.diff(sequences, append=2) > 0
            places = row_table(sequences, positions, saves=np.where(last, sequences, -1))
            rows = [flat(x[sequences, positions]) for x in inputs]
            out = unset(len(places), got.shape[-1])
            got[sequences, positions] = run(*rows, *constants, places, chunks, slots, out)
        return got

    whole, ragged = in_steps((40, 40)), in_steps((1, 3), (20, 1), (1, 1), (18, 35))
    for got in (whole, ragged):
        allowed = 1e-4 if dtype == "float32" else 0.05
        np.testing.assert_allclose(got, expected.reshape(got.shape), atol=allowed, rtol=allowed)
    return whole, ragged


ATTENTIONS = {
    "awkward": ((6, 2, 18, 18), "float32", {"window": 70}),
    "one key head": ((11, 1, 80, 80), "float16", {}),
    "no groups": ((2, 2, 96, 96), "float16", {"window": 37}),
    "large group": ((16, 1, 128, 128), "float16", {"window": 300}),
    "softcap": ((2, 1, 256, 256), "float16", {"softcap": 2.0}),
    "learned": (
        (4, 2, 40, 24),
        "float32",
        {"has_slopes": True, "bias_reach": 5, "has_sinks": True, "both_ways": True, "window": 50},
    ),
    "learned, in halves": (
        (14, 2, 40, 24),
        "float16",
        {"has_slopes": True, "bias_reach": 5, "has_sinks": True, "both_ways": True, "window": 50},
    ),
    "latent": ((5, 1, 44, 36), "float16", {"values_in_keys": True}),
    "encoder": ((2, 2, 32, 32), "float32", {"both_ways": True, "window": 65, "cache": None}),
}


_ATTENTION_ERRORS = {"float32": 2e-5, "float16": 4e-3, "int8": 0.02}
"""A value of up to 5 is rounded to 1/254 of that in int8."""


def _attend(sizes, **more):
    from modelbay.layers.operations import Attend, KVCache

    sizes = dict(zip(("heads", "kv_heads", "head_dim", "value_dim"), sizes, strict=True))
    attend = Attend(**sizes, **{"scale": sizes["head_dim"] ** -0.5, "cache": KVCache()} | more)
    heads, (kv_heads, size, value_size) = attend.heads, attend.kv_shape
    shapes = [(heads, size), (kv_heads, size), (kv_heads, value_size)]
    if attend.has_sinks:
        shapes += [(heads,), (heads, 2 * attend.bias_reach + 1), (heads,)]
    per_row = [number < 3 for number in range(len(shapes))]
    return attend, shapes, program(shapes, per_row, result=(heads, value_size))


def _unwritten_pages(kernels, attend, dtype, count):
    """Pages full of NaNs, which attention must never let into a result."""
    shape, word = kernels.page(attend, dtype)
    pages = np.empty((count, *shape), word)
    pages.view(np.uint8)[...] = 255
    return pages


def block(kernels, number, places):
    """The block's number and, on a CPU, a `skipped` argument that skips no row."""
    return [np.int32([number]), *[np.full(len(places), -1, np.int32)] * hasattr(kernels, "isa")]


def attention(kernels, load, case, length, integers=False):
    """Returns the outputs, as `scan` does."""
    sizes, dtype, more = ATTENTIONS[case]
    dtype = "int8" if integers else dtype
    attend, shapes, fused = _attend(sizes, **more)
    qkv = [normal(n, 2, length, *shape) for n, shape in enumerate(shapes[:3])]
    if attend.values_in_keys:
        qkv[2] = qkv[1][..., : attend.value_dim].copy()
    learned = [np.abs(normal(n, *shape)) / 4 for n, shape in enumerate(shapes[3:])]
    ends = np.arange(length) + 1
    if attend.both_ways:
        ends[slice(70, 140) if attend.cache else slice(None)] = 140 if attend.cache else length
    expected = [
        definitions.attention(attend, *each, *learned, ends=ends) for each in zip(*qkv, strict=True)
    ]
    (run,) = load(kernels.attention(attend, fused, dtype, plain()))
    each = -(-length // 64)
    table = np.random.default_rng(0).permutation(2 * each).reshape(2, each).astype(np.int32)

    def in_steps(*counts):
        pages, got = _unwritten_pages(kernels, attend, dtype, 2 * each), unset(*np.shape(expected))
        for sequences, positions, chunks in steps(counts):
            places = row_table(sequences, positions, ends[positions])
            state = [table, pages, *block(kernels, 0, places)] if attend.cache else [chunks]
            rows, out = (
                [flat(x[sequences, positions]) for x in qkv],
                unset(len(places), got.shape[2]),
            )
            got[sequences, positions] = run(*rows, *learned, places, *state, out)
        return got

    rest = length - 146
    cuts = [(1, 0), (62, 3), (1, 1), (1, 137), (77, 1), (4, 2), (rest - 1, rest + 1), (1, 1)]
    results = (
        in_steps((length, length)),
        in_steps(*cuts if attend.cache else [(length, 0), (0, length)]),
    )
    for got in results:
        np.testing.assert_allclose(got, expected, atol=_ATTENTION_ERRORS[dtype])
    return results


def float16_cache(kernels, load):
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype("f4")
    ties = ((halves[1:] + halves[:-1]) / 2)[::31]
    values = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
    values, keys = np.resize(values.astype("f4"), (27, 128)), np.zeros((27, 128), "f4")
    values[25, 100], keys[26, 3] = -7e4, 1e30
    attend, _, fused = _attend((1, 1, 128, 128))
    (run,) = load(kernels.attention(attrs.evolve(attend, scale=1.0), fused, "float16", plain()))
    # Each row is a sequence of its own, so it attends to its own value alone.
    places, table = row_table(np.arange(27), np.zeros(27)), np.arange(27, dtype="i4")[:, None]
    pages = _unwritten_pages(kernels, attend, "float16", 27)
    got = run(
        0 * values, keys, values, places, table, pages, *block(kernels, 5, places), unset(27, 128)
    )
    np.testing.assert_array_equal(got[:25], values[:25].astype("f2").astype("f4"))
    assert places[:, RowField.OVERFLOW].tolist() == [-1] * 25 + [5, 5]


def float_records(x):
    padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)])
    blocks = np.split(padded.reshape(len(x), -1, 32), range(64, len(x), 64))
    return np.concatenate([block.swapaxes(0, 1).ravel() for block in blocks]).reshape(padded.shape)


def experts(kernels, load, gated, format=None):
    from modelbay.compiler.kernels.forms import Form, Product
    from modelbay.layers.formula import argument
    from modelbay.layers.operations import Project
    from modelbay.quantization.panels import padded_places

    count, inner, width, sides = 5, 40, 50, 1 + gated
    clamped = argument(0, ()).minimum(0.5) * (argument(1, ()) + 1)
    operations = Project(clamped if gated else "relu2", gated), Project(None, False)
    ups, downs = normal(0, count * sides * inner, width) / 7, normal(1, count * width, inner) / 6
    products, matrices, biases, padded = [], [], [], []
    for operation, weights in zip(operations, (ups, downs), strict=True):
        stored = Quantized(format, weights.astype(format.dtype)) if format else weights
        packing, matrix = formats.packed(stored, operation.gated, count)
        last = weights is downs
        products.append(Product(operation=operation, matrix=packing, biased=True, residual=last))
        matrices.append(matrix)
        biases.append(normal(2, len(weights)))
        padded.append(np.zeros(packing.padded_rows, "f4"))
        padded[-1][padded_places(len(weights), operation.gated, count)] = biases[-1]
    (run,) = load(kernels.experts(3, *products))
    for rows in (3, 90):
        x, weights = normal(3, rows, width), normal(4, rows, 3)
        # Nobody chooses the third, and a row may choose one twice.
        ids = np.random.default_rng(5).choice([0, 0, 0, 1, 3, 4], (rows, 3))
        sums = (x @ ups.T + biases[0]).reshape(rows, count, sides, inner).transpose(2, 0, 1, 3)
        hidden = sums[0].clip(None, 0.5) * (sums[1] + 1) if gated else sums[0].clip(0) ** 2
        each = np.einsum("rei,eoi->reo", hidden, downs.reshape(count, width, inner))
        each += biases[1].reshape(count, width)
        expected = np.einsum("rco,rc->ro", each[np.arange(rows)[:, None], ids], weights)
        routing = np.concatenate([ids, weights], 1).astype("f4")
        routing[1, :3] = np.nan, -3, 1e9  # They must spoil only their own row.
        given = x if kernels.experts_read is Form.PLAIN else float_records(x)
        got = run(given, routing, *matrices, *padded, x, unset(rows, width)) - x
        got, expected = np.delete(got, 1, 0), np.delete(expected, 1, 0)
        allowed = 2e-3 * np.abs(expected).max() if format else 1e-4
        np.testing.assert_allclose(got, expected, atol=allowed)
