"""Formulas, scans, attention and experts against NumPy."""

import functools

import kernel_checks
import numpy as np
import pytest
import sampling_checks

from modelbay.target import choose_isa


@pytest.fixture
def on(build):
    from modelbay.compiler.kernels.choice import CpuKernels

    def load(isa, *kernels):
        return [build(kernel, isa) for kernel in kernels]

    return lambda isa: (CpuKernels(isa), functools.partial(load, isa))


@pytest.mark.parametrize("seed", range(3))
def test_random_formulas(on, seed):
    kernel_checks.random_formulas(*on(choose_isa()), seed)


def test_a_wide_norm(on, isa):
    kernel_checks.wide_norm(*on(isa))


def test_a_long_chain_of_formulas(on):
    kernel_checks.long_chain(*on(choose_isa()))


@pytest.mark.parametrize("case", kernel_checks.SCANS)
def test_a_scan_gives_the_same_bits_however_it_is_cut(on, case):
    np.testing.assert_array_equal(*kernel_checks.scan(*on(choose_isa()), case))


def test_a_scan_on_every_instruction_set(on, isa):
    np.testing.assert_array_equal(*kernel_checks.scan(*on(isa), "odd columns"))


@pytest.mark.parametrize(
    ("case", "integers"),
    [
        *((case, False) for case in kernel_checks.ATTENTIONS if "halves" not in case),
        *((case, True) for case in ("one key head", "large group", "softcap", "learned")),
    ],
)
def test_attention_gives_the_same_bits_however_it_is_cut(on, case, integers):
    results = kernel_checks.attention(*on(choose_isa()), case, length=600, integers=integers)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("integers", [False, True])
def test_attention_on_every_instruction_set(on, isa, integers):
    results = kernel_checks.attention(*on(isa), "awkward", length=600, integers=integers)
    np.testing.assert_array_equal(*results)


def test_the_cache_rounds_as_numpy_does_and_reports_what_is_too_large(on):
    kernel_checks.float16_cache(*on(choose_isa()))


@pytest.mark.parametrize("gated", [True, False])
def test_experts_with_biases_and_an_activation_of_their_own(on, gated):
    kernel_checks.experts(*on(choose_isa()), gated)


@pytest.mark.parametrize("vocabulary", [300, 20001])
def test_the_library_chooses_the_token_that_the_sampler_would(on, vocabulary):
    sampling_checks.same_tokens_as_the_sampler(*on(choose_isa()), vocabulary)


def test_drawn_tokens_follow_the_exact_distribution(on):
    sampling_checks.exact_distribution(*on(choose_isa()))
