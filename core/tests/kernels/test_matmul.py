"""The matrix kernels against NumPy, on sizes that fit no tile."""

import definitions
import formats
import numpy as np
import pytest

from modelbay.compiler.kernels.cpu.lookup import lookup
from modelbay.compiler.kernels.cpu.matmul import matmul
from modelbay.compiler.kernels.cpu.norm import reform
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.targets import llvm_target
from modelbay.layers.operations import ACTIVATIONS, Project
from modelbay.quantization.formats import Format, Quantized
from modelbay.quantization.panels import pack, read_records
from modelbay.target import ISAS, choose_isa

INPUTS, OUTPUTS = 170, 45


def packed(weights, format):
    """The panels, and the values that they hold."""
    rows = formats.stored(weights, format)
    return pack(rows, format), formats.values(rows)


def records(build, isa, x, form):
    _, shape, dtype = form.spec("x", *x.shape)
    return build(reform(x.shape[1], form), isa)(x, np.zeros(shape, dtype))


@pytest.mark.parametrize("format", Format)
def test_products_are_exact_for_the_rounded_operands(build, isa, format):
    random = np.random.default_rng(0)
    weights = random.normal(size=(OUTPUTS, INPUTS)).astype(np.float32)
    weights[0], weights[0, ::32] = 1, -1  # The largest codes, against the largest activations.
    matrix, exact = packed(weights, format)
    product = Product(
        operation=Project(None, False), inputs=INPUTS, outputs=OUTPUTS, format=format, residual=True
    )
    run = build(matmul(isa, product), isa)
    x = random.normal(size=(135, INPUTS)).astype(np.float32)
    x[0], x[1] = 1, 0
    results = {}
    for rows in (1, 2, 7, 65, 135):
        given = records(build, isa, x[:rows], Form.read_by(format))
        rounded = read_records(given)[:, :INPUTS] if format.integer_products else x[:rows]
        residual = np.full((rows, OUTPUTS), 3, np.float32)
        results[rows] = run(given, matrix, residual, np.zeros_like(residual))
        np.testing.assert_allclose(rounded, x[:rows], atol=np.abs(x).max() / 250)
        np.testing.assert_allclose(results[rows], rounded @ exact.T.astype(float) + 3, atol=1e-4)
    for rows, result in results.items():
        np.testing.assert_array_equal(result, results[135][:rows])


@pytest.mark.parametrize("format", Format)
def test_lookup_reads_the_rows_of_panels(build, isa, format):
    weights = np.random.default_rng(1).normal(size=(OUTPUTS, INPUTS)).astype(np.float32)
    matrix, exact = packed(weights, format)
    ids = np.array([0, 44, 31, 32, 1, 1, 7, 8, 33], np.int32)
    got = build(lookup(OUTPUTS, INPUTS, format), isa)(ids, matrix, np.zeros((9, INPUTS), "f4"))
    np.testing.assert_array_equal(got, exact[ids])


@pytest.mark.parametrize("format", [Format.E4M3, Format.E5M2])
def test_every_float8_code_decodes_exactly(build, isa, format):
    import torch

    codes = np.arange(256, dtype=np.uint8)[:, None]
    exact = torch.from_numpy(codes).view(getattr(torch, format.value)).float().numpy()
    matrix = pack(Quantized(codes.view(format.dtype), np.ones((256, 1), "f4"), 1), format)
    ids = np.arange(256, dtype=np.int32)
    rows = build(lookup(256, 1, format), isa)(ids, matrix, np.zeros((256, 1), "f4"))
    np.testing.assert_array_equal(rows, exact)
    np.testing.assert_array_equal(np.signbit(rows), np.signbit(exact))

    product = Product(operation=Project(None, False), inputs=1, outputs=256, format=format)
    run = build(matmul(isa, product), isa)
    for count in (1, 3):
        ones = records(build, isa, np.ones((count, 1), "f4"), Form.FLOAT_RECORDS)
        np.testing.assert_array_equal(
            run(ones, matrix, np.zeros((count, 256), "f4"))[0], exact[:, 0]
        )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_their_definitions(build, name):
    x = np.concatenate([np.linspace(-9, 9, 316), [-1e4, -100, 100, 1e4]]).reshape(10, 32)
    expected = definitions.ACTIVATIONS[name](x)
    isa = choose_isa()
    product = Product(operation=Project(name, False), inputs=32, outputs=32, format=Format.FLOAT32)
    identity, _ = packed(np.eye(32, dtype=np.float32), Format.FLOAT32)
    given = records(build, isa, x.astype(np.float32), Form.FLOAT_RECORDS)
    got = build(matmul(isa, product), isa)(given, identity, np.zeros((10, 32), np.float32))
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("name", "instruction"), [("avx512vnni", "vpdpbusd"), ("dotprod", "sdot")])
def test_other_processors_get_their_dot_product_instruction(name, instruction):
    import tvm

    from modelbay.compiler.schedule import TIR_PIPELINE

    product = Product(operation=Project(None, False), inputs=64, outputs=64, format=Format.INT4)
    kernel = matmul(ISAS[name], product).with_attr("global_symbol", "main")
    built = tvm.tirx.build(kernel, llvm_target(ISAS[name]), TIR_PIPELINE)
    assert instruction in built.inspect_source("asm")
