"""The GPU kernels against NumPy, on sizes that fit no tile."""

import attrs
import definitions
import formats
import kernel_checks
import numpy as np
import pytest
from emulated import on_a_card_and
from formats import IQ4_NL, MXFP4, Q4_K, Q6_K

from modelbay.checkpoint.rows import joined_rows
from modelbay.engine.decoding.sampling import Sampler, Sampling
from modelbay.quantization.formats import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    INT4,
    Quantized,
)
from modelbay.runtime import ffi


@pytest.fixture
def kernels(gpu):
    from modelbay.compiler.kernels.choice import GpuKernels

    return GpuKernels(gpu.target)


def product(matrix, activation=None, **more):
    from modelbay.compiler.kernels.forms import Product
    from modelbay.layers.operations import Project

    return Product(operation=Project(activation, matrix.gated), matrix=matrix, **more)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def unset(*shape):
    return np.full(shape, np.nan, np.float32)


def as_multiplied(gpu, format, x, weights):
    """The operands as tiles round them: not at all, but for tensor cores."""
    if format == FLOAT32 or not gpu.target.has(80):
        return x, weights
    if format.is_float8 and gpu.target.has(89):
        groups = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
        factor = np.float32(448) / np.abs(groups).max(-1, keepdims=True)
        rounded = (groups * factor).astype(E4M3.dtype).astype(float) / factor
        return rounded.reshape(len(x), -1)[:, : x.shape[1]], weights
    dtype = format.dtype if format == BFLOAT16 else np.float16
    return (each.astype(np.float32).astype(dtype).astype(float) for each in (x, weights))


def allowed_error(gpu, rows):
    """For weights of about unit size, which tensor cores round to 16 bits."""
    return 0.05 if rows > 16 and gpu.target.has(80) else 2e-4


@pytest.mark.parametrize("format", [*formats.CORE, *formats.PUBLISHED, *formats.UNUSUAL], ids=str)
@on_a_card_and("opencl")
def test_products_and_lookups_in_every_format(gpu, kernels, load, format):
    inputs, outputs = 298, 77
    packing, matrix, exact = formats.random_matrix([(outputs, format)], inputs)
    multiply, look_up = load(
        kernels.matmul(product(packing, residual=True)), kernels.lookup(packing)
    )
    for rows in (1, 7, 70):
        x, residual = normal(rows, rows, inputs), normal(1, rows, outputs)
        got = multiply(x, matrix, residual, unset(rows, outputs))
        x, weights = as_multiplied(gpu, format, x, exact) if rows > 16 else (x, exact)
        allowed = 0.02 if rows > 16 and format.is_float8 and gpu.target.has(89) else 2e-4
        np.testing.assert_allclose(got, x @ weights.T + residual, atol=allowed)
    ids = np.array([0, 76, 31, 32, 1, 1, 6, 8, 35], np.int32)
    got = look_up(ids, matrix, unset(9, inputs))
    np.testing.assert_allclose(got, exact[ids], rtol=0, atol=5e-7 * format.minimums)


@on_a_card_and("opencl", "webgpu")
def test_each_range_of_rows_has_its_format(gpu, kernels, load):
    packing, matrix, exact = formats.random_matrix([(70, Q4_K), (10, Q6_K), (20, MXFP4)], 298)
    multiply, look_up = load(kernels.matmul(product(packing, biased=True)), kernels.lookup(packing))
    for rows in (1, 7, 20):
        x, bias = normal(0, rows, 298), normal(1, 100)
        got = multiply(x, matrix, formats.packed_bias(bias, packing), unset(rows, 100))
        np.testing.assert_allclose(got, x @ exact.T + bias, atol=allowed_error(gpu, rows))
    got = look_up(np.arange(100, dtype="i4"), matrix, unset(100, 298))
    np.testing.assert_allclose(got, exact, atol=5e-7)


@on_a_card_and("opencl")
def test_a_product_for_each_head(gpu, kernels, load):
    """With a gate in another format than the value, and rows far beyond the range of float16."""
    gates, values = (formats.stored((3 * 21, 40), format) for format in (IQ4_NL, INT4))
    values = attrs.evolve(values, exponents=np.resize(np.int8([-40, 0, 30, 0]), 63))
    whole = joined_rows("", [21, 21], [formats.tensor(gates), formats.tensor(values)])
    packing, matrix = formats.pack(whole, [(21, IQ4_NL), (21, INT4)], gated=True, stack=3)
    (run,) = load(kernels.matmul(product(packing, biased=True)))
    sizes = np.stack([np.ones((3, 21)), 2.0 ** values.exponents.reshape(3, 21)], axis=1)
    bias = (normal(1, 3, 2, 21) * sizes).astype("f4")
    for rows in (1, 7, 70):
        x = normal(0, rows, 3, 40)
        got = run(
            x.reshape(rows, -1), matrix, formats.packed_bias(bias.ravel(), packing), unset(rows, 63)
        )
        sums = np.einsum("rhi,hsoi->rhso", x, whole.whole().reshape(3, 2, 21, 40)) + bias
        expected, got = (sums / sizes).prod(axis=2), got.reshape(rows, 3, 21) / sizes[:, 1]
        np.testing.assert_allclose(got, expected, atol=5 * allowed_error(gpu, rows))


@pytest.mark.filterwarnings("ignore:invalid value")  # Some of the codes are NaN.
@on_a_card_and("opencl", "webgpu")
def test_every_small_float_decodes_exactly(kernels, load):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    stored = [Quantized(f, codes.view(f.dtype), np.ones((8, 1), "f4")) for f in (E4M3, E5M2)]
    stored.append(Quantized(FLOAT16, np.arange(65536, dtype="u2").view("f2").reshape(8, -1)))
    matrices = [formats.packed(rows) for rows in stored]
    runs = load(*(kernels.lookup(packing) for packing, _ in matrices))
    for rows, (_, matrix), run in zip(stored, matrices, runs, strict=True):
        got = run(np.arange(8, dtype="i4"), matrix, unset(*rows.codes.shape))
        np.testing.assert_array_equal(got, formats.values(rows))


@on_a_card_and("opencl")
def test_activations_with_a_gate_and_a_bias(kernels, load):
    x = np.concatenate([np.linspace(-9, 9, 28), [-1e4, -100, 100, 1e4]]).astype("f4")[None]
    packing, matrix = formats.packed(np.eye(64, 32, dtype="f4"), gated=True)
    bias = np.repeat(np.float32([0, 3]), 32)
    runs = load(
        *(kernels.matmul(product(packing, n, biased=True)) for n in definitions.ACTIVATIONS)
    )
    for function, run in zip(definitions.ACTIVATIONS.values(), runs, strict=True):
        got = run(x, matrix, bias, unset(1, 32))
        np.testing.assert_allclose(got, 3 * function(x.astype(float)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
@on_a_card_and("opencl", "webgpu")
def test_random_formulas(kernels, load, seed):
    kernel_checks.random_formulas(kernels, load, seed)


@on_a_card_and("opencl")
def test_a_wide_norm(kernels, load):
    kernel_checks.wide_norm(kernels, load)


@pytest.mark.parametrize("case", kernel_checks.SCANS)
@on_a_card_and("opencl")
def test_scans_in_ragged_steps(kernels, load, case):
    kernel_checks.scan(kernels, load, case)


@pytest.mark.parametrize("case", ["awkward", "one key head", "softcap", "learned", "encoder"])
@on_a_card_and("opencl")
def test_attention_in_ragged_steps(kernels, load, case):
    kernel_checks.attention(kernels, load, case, length=150)


@on_a_card_and("opencl", "webgpu")
def test_the_cache_rounds_as_numpy_does_and_reports_what_is_too_large(kernels, load):
    kernel_checks.float16_cache(kernels, load)


@pytest.mark.parametrize("gated", [True, False])
@on_a_card_and("opencl")
def test_experts_one_by_one_and_in_tiles(kernels, load, gated):
    kernel_checks.experts(kernels, load, gated)


@pytest.mark.parametrize("vocabulary", [300, 70001])
@on_a_card_and("opencl", "webgpu")
def test_the_device_chooses_the_token_that_the_host_would(load, vocabulary):
    from modelbay.compiler.kernels.gpu.sampling import choose_tokens

    (run,) = load(choose_tokens(vocabulary))
    logits = normal(0, 40 if vocabulary < 1000 else 6, vocabulary) * 3 - 20
    logits[0, [270, 290]], logits[1, :256], logits[2, -1] = 5, -np.inf, 30
    settings = Sampling(seed=3)
    temperatures = np.resize([0, 1, 0.7, 0, 2, 1e-4], len(logits))
    samplers = [
        Sampler(attrs.evolve(settings, temperature=t), [], n) for n, t in enumerate(temperatures)
    ]
    draws = np.float32([sampler.plan(0) for sampler in samplers])
    got = run(logits, draws, np.zeros(len(logits), "i4"))
    assert got.tolist() == [s.choose(row.copy()) for s, row in zip(samplers, logits, strict=True)]
    logits[0, 7], logits[1, -1], logits[2] = -np.nan, np.inf, -np.inf
    assert run(logits[:4], draws[:4], np.zeros(4, "i4")).tolist() == [-1, -1, -1, got[3]]


@on_a_card_and("opencl", "webgpu")
def test_operators_that_have_no_kernel_of_ours(gpu, tmp_path):
    from tvm.relax.frontend import nn

    from modelbay.compiler.library import write_objects
    from modelbay.runtime.memory import GpuMemory

    class Raw(nn.Module):
        def forward(self, x, w):
            weights = nn.op.softmax(nn.op.matmul(x, w))
            return nn.op.pad(weights, [0, 0, 1, 2]) - nn.op.sum(x, axis=1, keepdims=True)

    specs = {"x": nn.spec.Tensor(["rows", 70], "float32"), "w": nn.spec.Tensor([70, 45], "float32")}
    write_objects(Raw().export_tvm({"forward": specs})[0], gpu.target, tmp_path)
    machine, memory = ffi.load_library(tmp_path)["vm_load_executable"](), GpuMemory(gpu.device)
    machine["vm_initialization"](*memory.machine_settings)
    x, w = normal(0, 9, 70), normal(1, 70, 45) / 8
    with ffi.writing(given := memory.copy(0 * x, "float32")) as array:
        array[...] = x
    weights = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    expected = np.pad(weights, ((0, 0), (1, 2))) - x.sum(1, keepdims=True)
    got = ffi.read(machine["forward"](given, memory.copy(w, "float32")))
    np.testing.assert_allclose(got, expected, atol=1e-5)
