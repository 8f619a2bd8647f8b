"""The matrix kernels against NumPy, on sizes that fit no tile."""

import os
import subprocess
from pathlib import Path

import attrs
import definitions
import formats
import numpy as np
import pytest
from adapters import random_factors
from formats import IQ4_NL, Q4_K, Q5_1, Q6_K

import modelbay
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.compiler.kernels.cpu.lookup import lookup
from modelbay.compiler.kernels.cpu.low_rank import reduce_rank
from modelbay.compiler.kernels.cpu.matmul import head_matmul, matmul
from modelbay.compiler.kernels.cpu.rowwise import rowwise
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.program import Program, ProgramInput
from modelbay.compiler.targets import llvm_target
from modelbay.layers.formula import argument
from modelbay.layers.operations import ACTIVATIONS, Project
from modelbay.manifest.formats import rotate_groups
from modelbay.pipeline.weights.tensors import decoded, in_formats
from modelbay.quantization.formats import (
    E4M3,
    E5M2,
    FLOAT16,
    INT3,
    INT4,
    INT8,
    INT8_COARSE,
    INT8_ROTATED,
    Quantized,
    RowRange,
)
from modelbay.quantization.low_rank import pack_down, pack_up
from modelbay.quantization.records import read_activations
from modelbay.quantization.rounding import round_nearest
from modelbay.target import ISAS, choose_isa

INPUTS, OUTPUTS = 300, 45
PLAIN = Project(None, False)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def records(build, isa, x, packing):
    """Convert `x` to the form that a matrix reads. Also return the values after that rounding."""
    form = Form.read_by(packing)
    _, shape, dtype = form.spec("x", *x.shape)
    copy = Program(sources=(ProgramInput(x.shape[1:], True),), output=argument(0, x.shape[1:]))
    given = build(rowwise(copy, form), isa)(x, np.zeros(shape, dtype))
    return given, read_activations(given, form.words)[:, : x.shape[1]] if form.is_int8 else x


def check_products(build, isa, format):
    packing, matrix, exact = formats.random_matrix([(OUTPUTS, format)], INPUTS)
    run = build(matmul(isa, Product(operation=PLAIN, matrix=packing, residual=True)), isa)
    x, results = normal(0, 135, INPUTS), {}
    x[0], x[1] = 1, 0  # The largest activations meet the first row's largest codes.
    for rows in (1, 2, 7, 65, 135):
        given, rounded = records(build, isa, x[:rows], packing)
        residual = np.full((rows, OUTPUTS), 3, np.float32)
        results[rows] = run(given, matrix, residual, np.zeros_like(residual))
        np.testing.assert_allclose(rounded, x[:rows], atol=np.abs(x).max() / 250)
        np.testing.assert_allclose(results[rows], rounded @ exact.T + 3, atol=1e-4, rtol=1e-6)
    for rows, result in results.items():
        np.testing.assert_array_equal(result, results[135][:rows])


@pytest.mark.parametrize("format", formats.CORE, ids=str)
def test_products_are_exact_for_the_rounded_operands(build, isa, format):
    check_products(build, isa, format)


@pytest.mark.parametrize("format", formats.PUBLISHED, ids=str)
def test_products_in_formats_from_outside_the_core(build, format):
    check_products(build, choose_isa(), format)


@pytest.mark.targets
@pytest.mark.parametrize("format", [*formats.PUBLISHED, *formats.UNUSUAL], ids=str)
def test_all_that_a_descriptor_can_say_on_every_instruction_set(build, isa, format):
    check_products(build, isa, format)


@pytest.mark.parametrize("format", [INT8_ROTATED, INT8_COARSE], ids=str)
def test_rotated_products_are_exact_at_the_extremes_and_tame_outliers(build, isa, format):
    codes = np.random.default_rng(0).integers(-128, 128, (OUTPUTS, 320)).astype(np.int8)
    codes[0], codes[1] = -128, 127
    stored = Quantized(format, codes, np.full((OUTPUTS, 10), 2**-7, np.float16))
    packing, matrix = formats.packed(stored)
    multiply, form = (
        build(matmul(isa, Product(operation=PLAIN, matrix=packing)), isa),
        Form.read_by(packing),
    )
    x = normal(0, 70, 320)
    # The rotated inputs that overflow first: all equal, only one pair, only one lane's eight.
    for row, places in enumerate((slice(None), [0, 1], [0, 1, 4, 5, 8, 9, 12, 13])):
        x[row] = 0
        x[row, places] = 1
    x[:3] = rotate_groups(x[:3])
    x[3, 7] = 100
    given, _ = records(build, isa, x, packing)
    got = multiply(given, matrix, np.zeros((70, OUTPUTS), "f4"))
    rounded = read_activations(given, form.words)
    np.testing.assert_allclose(got, rounded @ (codes / 128).T, atol=2e-4)
    np.testing.assert_allclose(rotate_groups(rounded), x, atol=0.7)
    # Unrotated, the outlier's neighbours would be rounded in steps of 100 / 127.
    errors = (rotate_groups(rounded) - x)[3, :32]
    assert errors.std() < 100 / 127 / 12**0.5 / (1 if format.coarse_inputs else 3)


def test_published_formats_take_the_int8_path():
    assert all(format.integer_products for format in formats.PUBLISHED)


@pytest.mark.parametrize("format", [*formats.CORE, *formats.PUBLISHED, *formats.UNUSUAL], ids=str)
def test_lookup_reads_the_rows_of_panels(build, format):
    packing, matrix, exact = formats.random_matrix([(OUTPUTS, format)], INPUTS)
    ids = np.array([0, 44, 31, 32, 1, 1, 7, 8, 33], np.int32)
    got = build(lookup(packing), choose_isa())(ids, matrix, np.zeros((9, INPUTS), "f4"))
    np.testing.assert_allclose(got, exact[ids], rtol=0, atol=5e-7 * format.minimums)


@pytest.mark.parametrize(
    ("ranges", "gated"),
    [
        ([(70, Q4_K), (10, Q6_K), (20, Q4_K)], False),
        ([(OUTPUTS, Q6_K), (OUTPUTS, IQ4_NL)], True),
        ([(60, INT4), (30, FLOAT16)], True),
    ],
)
def test_each_range_of_rows_has_its_format(build, ranges, gated):
    isa, (packing, matrix, exact) = choose_isa(), formats.random_matrix(ranges, INPUTS, gated)
    product = Product(operation=Project(None, gated), matrix=packing, biased=True)
    run, bias, results = build(matmul(isa, product), isa), normal(1, len(exact)), {}
    for rows in (1, 5):
        given, rounded = records(build, isa, normal(0, 5, INPUTS)[:rows], packing)
        out = np.zeros((rows, packing.outputs), "f4")
        results[rows] = run(given, matrix, formats.packed_bias(bias, packing), out)
        sums = (rounded @ exact.T + bias).reshape(rows, packing.sides, -1)
        np.testing.assert_allclose(results[rows], sums.prod(axis=1), atol=2e-3 if gated else 1e-4)
    np.testing.assert_array_equal(results[1], results[5][:1])
    if not gated:
        ids = np.arange(len(exact), dtype=np.int32)
        got = build(lookup(packing), isa)(ids, matrix, np.zeros(exact.shape, "f4"))
        np.testing.assert_allclose(got, exact, atol=5e-7)


@pytest.mark.parametrize(("format", "error"), [(INT8, 0.01), (FLOAT16, 0.001), (Q6_K, 0.04)])
def test_rows_beyond_the_range_of_float16_keep_their_precision(build, format, error):
    sizes = 10.0 ** np.linspace(-20, 20, OUTPUTS, dtype="f4")
    weights, bias, isa = normal(0, OUTPUTS, INPUTS) * sizes[:, None], sizes * 3, choose_isa()
    given = StoredTensor("w", weights.shape, "F32", lambda start, stop: weights[start:stop])
    rounded = in_formats(given, [RowRange(OUTPUTS, format)], round_nearest)
    packing, matrix = formats.pack(rounded, [(OUTPUTS, format)])
    exact = decoded(rounded, [format]).whole()
    assert ((exact - weights) / sizes[:, None]).std(axis=1).max() < error
    run = build(matmul(isa, Product(operation=PLAIN, matrix=packing, biased=True)), isa)
    for rows in (1, 3):
        given, x = records(build, isa, normal(1, rows, INPUTS), packing)
        got = run(
            given, matrix, formats.packed_bias(bias, packing), np.zeros((rows, OUTPUTS), "f4")
        )
        np.testing.assert_allclose(got / sizes, x @ exact.T.astype(float) / sizes + 3, atol=1e-4)
    ids = np.arange(OUTPUTS, dtype=np.int32)
    np.testing.assert_array_equal(build(lookup(packing), isa)(ids, matrix, 0 * weights), exact)


@pytest.mark.parametrize(
    ("format", "outputs", "form"), [(Q5_1, 21, Form.PLAIN), (FLOAT16, 64, Form.INT8_RECORDS)]
)
def test_a_product_for_each_head(build, format, outputs, form):
    heads, inputs, isa = 3, 40, choose_isa()
    packing, matrix, exact = formats.random_matrix([(outputs, format)], inputs, stack=heads)
    product = Product(operation=PLAIN, matrix=packing, biased=True, form=form)
    run, bias, results = build(head_matmul(isa, product), isa), normal(1, heads * outputs), {}
    for rows in (1, 70):
        x, (_, shape, dtype) = normal(0, 70, heads * inputs)[:rows], form.spec("", rows, len(bias))
        got = run(x, matrix, formats.packed_bias(bias, packing), np.zeros(shape, dtype))
        results[rows] = read_activations(got) if form.is_int8 else got
        rounded = records(build, isa, x.reshape(-1, inputs), packing)[1].reshape(rows, heads, -1)
        sums = np.einsum("rhi,hoi->rho", rounded, exact.reshape(heads, outputs, inputs))
        allowed = np.abs(sums).max() / 200 if form.is_int8 else 1e-4
        np.testing.assert_allclose(results[rows], sums.reshape(rows, -1) + bias, atol=allowed)
    np.testing.assert_array_equal(results[1], results[70][:1])


def test_each_row_chooses_a_low_rank_term(build, isa):
    packing, matrix, exact = formats.random_matrix([(2 * OUTPUTS, INT4)], INPUTS, gated=True)
    sizes, down, up = random_factors("bfloat16", INPUTS, OUTPUTS)
    reduce = build(reduce_rank(isa, sizes, INPUTS, Form.read_by(packing)), isa)
    product = Product(operation=Project("relu", True), matrix=packing, low_rank=sizes)
    results = {}
    for rows in (1, 70):
        x, adapters = normal(0, 70, INPUTS)[:rows], np.resize(np.int32([2, -1, 0, 1, 3]), rows)
        given, rounded = records(build, isa, x, packing)
        reduced = reduce(given, adapters, pack_down(sizes, down), normal(3, rows, sizes.rank))
        operands = given, matrix, adapters, reduced, pack_up(sizes, up, OUTPUTS)
        out = np.zeros((rows, OUTPUTS), "f4")
        results[rows] = build(matmul(isa, product), isa)(*operands, out)
        sums = rounded @ exact.T + definitions.low_rank(rounded, adapters, down, up)
        expected = sums[:, :OUTPUTS].clip(0) * sums[:, OUTPUTS:]
        np.testing.assert_allclose(results[rows], expected, atol=2e-3)
    np.testing.assert_array_equal(results[1], results[70][:1])


@pytest.mark.parametrize("format", [E4M3, E5M2], ids=str)
def test_every_float8_code_decodes_exactly(build, isa, format):
    import torch

    codes = np.arange(256, dtype=np.uint8)[:, None]
    exact = torch.from_numpy(codes).view(getattr(torch, format.name)).float().numpy()
    stored = Quantized(format, codes.view(format.dtype), np.ones((256, 1), "f4"))
    packing, matrix = formats.packed(stored)
    ids = np.arange(256, dtype=np.int32)
    rows = build(lookup(packing), isa)(ids, matrix, np.zeros((256, 1), "f4"))
    np.testing.assert_array_equal(rows, exact)
    np.testing.assert_array_equal(np.signbit(rows), np.signbit(exact))

    run = build(matmul(isa, Product(operation=PLAIN, matrix=packing)), isa)
    for count in (1, 3):
        ones, _ = records(build, isa, np.ones((count, 1), "f4"), packing)
        np.testing.assert_array_equal(
            run(ones, matrix, np.zeros((count, 256), "f4"))[0], exact[:, 0]
        )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_their_definitions(build, name):
    x = np.concatenate([np.linspace(-9, 9, 316), [-1e4, -100, 100, 1e4]]).reshape(10, 32)
    expected = definitions.ACTIVATIONS[name](x)
    isa, (packing, identity) = choose_isa(), formats.packed(np.eye(32, dtype=np.float32))
    product = Product(operation=Project(name, False), matrix=packing)
    given, _ = records(build, isa, x.astype(np.float32), packing)
    got = build(matmul(isa, product), isa)(given, identity, np.zeros((10, 32), np.float32))
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("avx512vnni", ["vpdpbusd", "vpshufb"]),
        ("avxvnni", ["vpdpbusd", "vpshufb"]),
        ("dotprod", ["sdot", "tbl"]),
    ],
)
def test_other_processors_get_their_own_instructions(name, instructions):
    import tvm

    from modelbay.compiler.schedule import TIR_PIPELINE

    packing, *_ = formats.random_matrix([(64, IQ4_NL)], 64)
    kernel = matmul(ISAS[name], Product(operation=PLAIN, matrix=packing))
    named = kernel.with_attr("global_symbol", "main")
    code = tvm.tirx.build(named, llvm_target(ISAS[name]), TIR_PIPELINE).inspect_source("asm")
    assert all(instruction in code for instruction in instructions)


@pytest.mark.parametrize("format", [Q4_K, INT3], ids=str)
def test_a_shards_inputs_may_start_inside_a_block(build, format):
    isa, (whole, matrix, exact) = choose_isa(), formats.random_matrix([(OUTPUTS, format)], INPUTS)
    packing = attrs.evolve(whole, first_input=96, inputs=INPUTS - 96)
    run = build(matmul(isa, Product(operation=PLAIN, matrix=packing)), isa)
    for rows in (1, 3):
        given, rounded = records(build, isa, normal(0, rows, packing.inputs), packing)
        got = run(given, matrix, np.zeros((rows, OUTPUTS), "f4"))
        np.testing.assert_allclose(got, rounded @ exact[:, 96:].T, atol=1e-4)


ON_ARM = """
import sys
from pathlib import Path
import numpy as np
from modelbay.runtime import ffi

for file in map(Path, sys.argv[1:]):
    tensors = [ffi.tensor(array, str(array.dtype)) for array in np.load(file).values()]
    ffi.load_objects([file.with_suffix(".o")])["main"](*tensors)
    np.save(file.with_suffix(".npy"), ffi.read(tensors[-1]))
"""


@pytest.mark.arm
def test_every_kind_of_format_on_arm(build, tmp_path):
    import tvm

    from modelbay.compiler.schedule import TIR_PIPELINE

    arm, root, expected = ISAS["dotprod"], Path(os.environ["MODELBAY_ARM_ROOT"]), {}
    for format in [INT3, *formats.PUBLISHED, *formats.UNUSUAL]:
        packing, matrix, exact = formats.random_matrix([(OUTPUTS, format)], INPUTS)
        kernel = matmul(arm, Product(operation=PLAIN, matrix=packing))
        named = kernel.with_attr("global_symbol", "main")
        built = tvm.tirx.build(named, llvm_target(arm), TIR_PIPELINE)
        built.write_to_file(str(tmp_path / f"{format}.o"))
        # A full block of rows, and then a single one.
        given, rounded = records(build, choose_isa(), normal(0, 65, INPUTS), packing)
        np.savez(file := tmp_path / f"{format}.npz", given, matrix, np.zeros((65, OUTPUTS), "f4"))
        expected[file] = rounded @ exact.T
    path = f"PYTHONPATH={root / 'site'}{os.pathsep}{Path(modelbay.__file__).parent.parent}"
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-E", path]
    program = [root / "usr/bin/python3", "-B", "-c", ON_ARM, *expected]
    subprocess.run([*emulator, *program], check=True, timeout=300)
    for file, values in expected.items():
        np.testing.assert_allclose(np.load(file.with_suffix(".npy")), values, atol=1e-4)
