"""Live LoRA adapters on a GPU."""

import definitions
import formats
import numpy as np
import tiny
from adapters import random_factors, write_adapter
from emulated import on_a_card_and
from kernel_checks import in_form, normal, unset

import modelbay
from modelbay.quantization.formats import INT4
from modelbay.quantization.low_rank import pack_down, pack_up


@on_a_card_and("opencl", "webgpu")
def test_each_row_chooses_a_low_rank_term(gpu, load):
    from modelbay.compiler.kernels.choice import GpuKernels
    from modelbay.compiler.kernels.forms import Product
    from modelbay.layers.operations import Project

    kernels, (sizes, down, up) = GpuKernels(gpu.target), random_factors("bfloat16", 170, 45)
    stored = formats.in_16_bits(formats.stored((90, 170), INT4))
    (packing, matrix), exact = formats.packed(stored, gated=True), formats.values(stored)
    product = Product(operation=Project("relu", True), matrix=packing, low_rank=sizes)
    form = kernels.form_for(packing)
    reduce, multiply = load(kernels.reduce_rank(sizes, 170, form), kernels.matmul(product))
    for rows in (1, 7, 20):
        given, x = in_form(normal(0, rows, 170), form)
        adapters = np.resize(np.int32([2, -1, 0, 1, 3]), rows)
        reduced = reduce(given, adapters, pack_down(sizes, down), unset(rows, sizes.rank))
        got = multiply(given, matrix, adapters, reduced, pack_up(sizes, up, 45), unset(rows, 45))
        sums = x @ exact.T + definitions.low_rank(x, adapters, down, up)
        expected = sums[:, :45].clip(0) * sums[:, 45:]
        np.testing.assert_allclose(got, expected, atol=2e-3)


@on_a_card_and("opencl")
def test_a_model_with_adapters_matches_the_cpu(gpu, tiny_llama, tmp_path):
    folders = {
        n: write_adapter(tiny_llama, tmp_path / n, "_proj|lm_head", seed=ord(n)) for n in "ab"
    }
    request = {"prompt": tiny.random_ids(30), "max_tokens": 4, "temperature": 0, "ignore_eos": True}

    def replies(device):
        options = {"quantization": "q0f32", "device": device, "lora_modules": folders}
        with modelbay.Engine(tiny_llama, **options) as engine:
            for model in (None, *folders):
                scored = engine.completions.create(model=model, echo=True, logprobs=0, **request)
                # Without logprobs, the device chooses the tokens itself.
                drawn = engine.completions.create(model=model, return_token_ids=True, **request)
                yield scored.choices[0].logprobs.token_logprobs[1:], drawn.choices[0].token_ids

    for got, expected in zip(list(replies(gpu.name)), list(replies("cpu")), strict=True):
        np.testing.assert_allclose(got[0], expected[0], atol=1e-3)
        assert got[1] == expected[1]
