"""The GPU kernels against NumPy, on sizes that fit no tile."""

import attrs
import definitions
import formats
import kernel_checks
import numpy as np
import pytest
import sampling_checks
from emulated import on_a_card_and
from formats import IQ4_NL, MXFP4, Q4_K, Q6_K
from kernel_checks import in_form, normal, unset

from modelbay.checkpoint.rows import joined_rows
from modelbay.manifest.formats import rotate_groups
from modelbay.quantization.formats import (
    BFLOAT16,
    E4M3,
    E5M2,
    FLOAT16,
    INT4,
    INT5,
    NORMAL4_BLOCKS,
    Quantized,
    in_groups,
)
from modelbay.runtime import ffi
from modelbay.runtime.machine import load_library, start_machine
from modelbay.runtime.memory import GpuMemory


@pytest.fixture
def kernels(gpu):
    from modelbay.compiler.kernels.choice import GpuKernels

    return GpuKernels(gpu.target)


def product(matrix, activation=None, **more):
    from modelbay.compiler.kernels.forms import Product
    from modelbay.layers.operations import Project

    return Product(operation=Project(activation, matrix.gated), matrix=matrix, **more)


def allowed_error(kernels, packing, x, weights):
    """The tolerance for each output.

    Tensor cores round a scale, and then a weight, to bfloat16: each by 2**-8 at most. The errors of
    a sum's terms are independent, and this is six standard deviations.
    """
    share = 1e-5 if kernels.form_for(packing).value == "plain" else 2**-6
    return share * np.sqrt(x**2 @ (weights**2).swapaxes(-1, -2)) + 1e-5


def in_float8(x):
    groups = in_groups(x)
    factor = np.float32(448) / np.abs(groups).max(-1, keepdims=True)
    rounded = (groups * factor).astype(E4M3.dtype).astype(float) / factor
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


@pytest.mark.parametrize("format", [*formats.CORE, *formats.PUBLISHED, *formats.UNUSUAL], ids=str)
@on_a_card_and("opencl")
def test_products_and_lookups_in_every_format(kernels, load, format):
    inputs, outputs = 298, 77
    packing, matrix, exact = formats.random_matrix([(outputs, format)], inputs)
    multiply, look_up = load(
        kernels.matmul(product(packing, residual=True)), kernels.lookup(packing)
    )
    for rows in (1, 7, 13, 70):
        given, x = in_form(normal(rows, rows, inputs), kernels.form_for(packing))
        residual = normal(1, rows, outputs)
        got = multiply(given, matrix, residual, unset(rows, outputs))
        error = np.abs(got - x @ exact.T - residual)
        np.testing.assert_array_less(error, allowed_error(kernels, packing, x, exact))
    ids = np.array([0, 76, 31, 32, 1, 1, 6, 8, 35], np.int32)
    got = look_up(ids, matrix, unset(9, inputs))
    np.testing.assert_allclose(got, exact[ids], rtol=0, atol=5e-7 * format.minimums)


@pytest.mark.parametrize(
    ("format", "inputs"),
    [(INT4, 200), (INT5, 96), (NORMAL4_BLOCKS, 1100), (BFLOAT16, 200)],
    ids=str,
)
@on_a_card_and()
def test_tensor_cores_are_exact_for_weights_that_fit_16_bits(kernels, load, format, inputs):
    """With a gate, and a result in 16 bits too."""
    from modelbay.compiler.kernels.forms import Form

    stored = formats.in_16_bits(formats.stored((2 * 300, inputs), format))
    (packing, matrix), form = formats.packed(stored, gated=True), Form.BFLOAT16_RECORDS
    (run,) = load(kernels.matmul(product(packing, "relu", form=form)))
    for rows in (1, 16, 17, 65):
        given, x = in_form(normal(0, rows, inputs).round(), form)
        sums = x @ formats.values(stored).T
        expected = in_form((sums[:, :300].clip(0) * sums[:, 300:]).astype("f4"), form)[0]
        got = run(given, matrix, np.full_like(expected, 2**32 - 1))
        got, expected = (each.view(BFLOAT16.dtype).astype(float) for each in (got, expected))
        np.testing.assert_allclose(got, expected, rtol=0 if format.has_codes else 2**-7, atol=1e-3)


@on_a_card_and("opencl")
def test_the_input_of_a_rotated_matrix(kernels, load):
    from modelbay.compiler.kernels.forms import Form

    (rotate,), x = load(kernels.rotate(75, Form.PLAIN)), normal(0, 5, 75)
    np.testing.assert_allclose(rotate(x, unset(5, 75)), rotate_groups(x), atol=1e-5)


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
@on_a_card_and()
def test_prompts_are_multiplied_in_fp8_where_the_quantization_says_so(gpu, kernels, load, format):
    if not gpu.target.has(89):
        pytest.skip("The card has no FP8.")
    packing, matrix, exact = formats.random_matrix([(77, format)], 298)
    (run,) = load(kernels.matmul(product(packing, float8_arithmetic=True)))
    given, x = in_form(normal(0, 70, 298), kernels.form_for(packing))
    np.testing.assert_allclose(run(given, matrix, unset(70, 77)), in_float8(x) @ exact.T, atol=0.02)


@on_a_card_and("opencl", "webgpu")
def test_each_range_of_rows_has_its_format(kernels, load):
    packing, matrix, exact = formats.random_matrix([(70, Q4_K), (10, Q6_K), (220, MXFP4)], 298)
    multiply, look_up = load(kernels.matmul(product(packing, biased=True)), kernels.lookup(packing))
    for rows in (1, 7, 20):
        (given, x), bias = in_form(normal(0, rows, 298), kernels.form_for(packing)), normal(1, 300)
        got = multiply(given, matrix, formats.packed_bias(bias, packing), unset(rows, 300))
        error = np.abs(got - x @ exact.T - bias)
        np.testing.assert_array_less(error, allowed_error(kernels, packing, x, exact))
    got = look_up(np.arange(100, dtype="i4"), matrix, unset(100, 298))
    np.testing.assert_allclose(got, exact[:100], atol=5e-7)


@on_a_card_and("opencl")
def test_a_product_for_each_head(kernels, load):
    """With a gate in another format than the value, and rows far beyond the range of float16."""
    gates, values = (formats.stored((3 * 21, 40), format) for format in (IQ4_NL, INT4))
    values = attrs.evolve(values, exponents=np.resize(np.int8([-40, 0, 30, 0]), 63))
    whole = joined_rows("", [21, 21], [formats.tensor(gates), formats.tensor(values)])
    packing, matrix = formats.pack(whole, [(21, IQ4_NL), (21, INT4)], gated=True, stack=3)
    (run,) = load(kernels.matmul(product(packing, biased=True)))
    sizes = np.stack([np.ones((3, 21)), 2.0 ** values.exponents.reshape(3, 21)], axis=1)
    bias = (normal(1, 3, 2, 21) * sizes).astype("f4")
    for rows in (1, 7, 70):
        _, x = in_form(normal(0, rows, 120), kernels.form_for(packing))
        got = run(x, matrix, formats.packed_bias(bias.ravel(), packing), unset(rows, 63))
        weights = whole.whole().reshape(3, 2, 21, 40)
        sums = np.einsum("rhi,hsoi->rhso", x.reshape(rows, 3, 40), weights) + bias
        expected, got = (sums / sizes).prod(axis=2), got.reshape(rows, 3, 21) / sizes[:, 1]
        heads = x.reshape(rows, 3, 1, 1, 40)
        each = allowed_error(kernels, packing, heads, weights / sizes[..., None])[..., 0, :]
        allowed = (each * (np.abs(sums / sizes) + each)[:, :, ::-1]).sum(axis=2)
        np.testing.assert_array_less(np.abs(got - expected), allowed)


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


@on_a_card_and("opencl", "webgpu")
def test_a_long_chain_of_formulas(kernels, load):
    kernel_checks.long_chain(kernels, load)


@pytest.mark.parametrize("case", kernel_checks.SCANS)
@on_a_card_and("opencl")
def test_scans_in_ragged_steps(kernels, load, case):
    kernel_checks.scan(kernels, load, case)


@pytest.mark.parametrize("case", [each for each in kernel_checks.ATTENTIONS if each != "no groups"])
@on_a_card_and("opencl")
def test_attention_in_ragged_steps(kernels, load, case):
    kernel_checks.attention(kernels, load, case, length=290 if case == "large group" else 150)


@on_a_card_and("opencl", "webgpu")
def test_the_cache_rounds_as_numpy_does_and_reports_what_is_too_large(kernels, load):
    kernel_checks.float16_cache(kernels, load)


@pytest.mark.parametrize("gated", [True, False])
@on_a_card_and("opencl")
def test_experts_one_by_one_and_in_tiles(kernels, load, gated):
    kernel_checks.experts(kernels, load, gated)


@on_a_card_and()
def test_experts_on_tensor_cores(kernels, load):
    kernel_checks.experts(kernels, load, True, FLOAT16)


@pytest.mark.parametrize("vocabulary", [300, 20001])
@on_a_card_and("opencl", "webgpu")
def test_the_device_chooses_the_token_that_the_host_would(kernels, load, vocabulary):
    sampling_checks.same_tokens_as_the_sampler(kernels, load, vocabulary)


@on_a_card_and()
def test_drawn_tokens_follow_the_exact_distribution(kernels, load):
    sampling_checks.exact_distribution(kernels, load)


@on_a_card_and("opencl", "webgpu")
def test_operators_that_have_no_kernel_of_ours(gpu, compiled):
    def write(folder):
        from tvm.relax.frontend import nn

        from modelbay.compiler.library import write_objects

        class Raw(nn.Module):
            def forward(self, x, w):
                weights = nn.op.softmax(nn.op.matmul(x, w))
                return nn.op.pad(weights, [0, 0, 1, 2]) - nn.op.sum(x, axis=1, keepdims=True)

        shapes = {"x": ["rows", 70], "w": [70, 45]}
        specs = {name: nn.spec.Tensor(shape, "float32") for name, shape in shapes.items()}
        write_objects(Raw().export_tvm({"forward": specs})[0], gpu.target, folder)

    memory = GpuMemory(gpu.device)
    machine = start_machine(load_library(compiled(write)), memory.machine_settings)
    x, w = normal(0, 9, 70), normal(1, 70, 45) / 8
    with ffi.writing(given := memory.copy(0 * x, "float32")) as array:
        array[...] = x
    weights = np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True)
    expected = np.pad(weights, ((0, 0), (1, 2))) - x.sum(1, keepdims=True)
    got = ffi.read(machine["forward"](given, memory.copy(w, "float32")))
    np.testing.assert_allclose(got, expected, atol=1e-5)
