"""Whole models through the engine on a GPU, against the same on the CPU."""

import ctypes
import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulated
import numpy as np
import pytest
import tiny
from emulated import on_a_card_and
from PIL import Image

import modelbay
from modelbay.quantization.formats import INT4, INT6
from modelbay.quantization.rounding import round_nearest
from modelbay.quantization.search import round_searched
from modelbay.runtime import ffi, graphs
from modelbay.runtime.runner import LocalRunner
from modelbay.target import cards
from modelbay.testing import write_example

PROMPTS = [tiny.random_ids(90), [7, 8, 9] * 6, [1]]
SAMPLINGS = [
    {},
    {"temperature": 0.8, "seed": 5},
    {"temperature": 0.8, "seed": 5, "top_p": 0.5},
    {"temperature": 2, "seed": 5, "top_k": 9, "min_p": 0.3, "repetition_penalty": 1.5},
    {"frequency_penalty": 2, "logit_bias": {"65": 3}},
    {"temperature": 1, "seed": 5, "ignore_eos": False, "regex": "[a-f]{9}"},
]
REFERENCE = Path(__file__).parents[4] / "shared" / "reference" / "check.py"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    @functools.cache
    def write(family):
        return write_example(f"modelbay-{family}", tmp_path_factory.mktemp(family) / "model")

    return write


def replies(engine, prompts=PROMPTS, **fields):
    fields = {"temperature": 0, "max_tokens": 5, "ignore_eos": True} | fields
    reply = engine.completions.create(prompt=prompts, return_token_ids=True, **fields)
    return reply.choices


def tokens(engine, prompts=PROMPTS, **fields):
    return [choice.token_ids for choice in replies(engine, prompts, **fields)]


def look(engine):
    """The likeliest log-probabilities after a picture."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 30, 3), np.uint8))
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "Hi"}]
    reply = engine.chat.completions.create(
        messages=[{"role": "user", "content": content}],
        max_tokens=1,
        logprobs=True,
        top_logprobs=20,
    )
    return np.array([top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs])


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *((family, "q0f32") for family in ("llama", "mixtral", "phi3v", "rwkv")),
        *((family, "q4") for family in ("mixtral", "phi3v")),  # Llama's has a closer test below.
    ],
)
@on_a_card_and("opencl")
def test_prefill_and_batched_decoding_match_the_cpu(gpu, tiny_llama, example, family, quantization):
    model = tiny_llama if family == "llama" else example(family)
    with modelbay.Engine(model, quantization=quantization, device=gpu.name) as engine:
        manifest = engine._model.manifest
        assert manifest.target == gpu.target.name
        choices = replies(engine, echo=True, logprobs=0)
        assert tokens(engine) == [choice.token_ids for choice in choices]  # Chosen on the device.
        ours = [np.array(choice.logprobs.token_logprobs[1:]) for choice in choices]
        ours += [look(engine)] if family == "phi3v" else []
    with modelbay.Engine(model, quantization=quantization, device="cpu") as engine:
        assert engine._model.manifest.weights == manifest.weights  # One file serves both.
        texts = [prompt + c.token_ids for prompt, c in zip(PROMPTS, choices, strict=True)]
        theirs = [tiny.prompt_logprobs(engine, ids) for ids in texts]
        theirs += [look(engine)] if family == "phi3v" else []
    for got, expected in zip(ours, theirs, strict=True):
        if quantization == "q0f32":
            np.testing.assert_allclose(got, expected, atol=1e-4)
        else:  # The CPU rounds activations to 8 bits, which may also send a token to other experts.
            assert np.median(np.abs(got - expected)) < 0.03


@on_a_card_and("opencl")
def test_an_encoder_in_rotated_weights_gives_the_cpus_vectors(gpu, example):
    vectors = []
    for device in (gpu.name, "cpu"):
        with modelbay.Engine(example("mpnet"), quantization="q8_rotated", device=device) as engine:
            vectors.append(
                [each.embedding for each in engine.embeddings.create(input=PROMPTS).data]
            )
    assert np.multiply(*vectors).sum(1).min() > 0.999


@on_a_card_and("opencl")
def test_sampling_and_speculation_give_the_cpus_replies(gpu, tiny_llama):
    requests = [
        *SAMPLINGS,
        {"temperature": 0.1, "seed": 1, "max_tokens": 12, "prompts": PROMPTS[:1]},
        {"max_tokens": 0},
    ]
    with modelbay.Engine(tiny_llama, quantization="q0f32", device="cpu") as engine:
        expected = [tokens(engine, **fields) for fields in requests]
        vector = engine.embeddings.create(input="Hi").data[0].embedding
    options = {
        "speculative_mode": "small_draft",
        "draft_model": tiny_llama,
        "prefill_chunk_size": 37,
    }
    with modelbay.Engine(tiny_llama, quantization="q0f32", device=gpu.name, **options) as engine:
        assert [tokens(engine, **fields) for fields in requests] == expected
        counts = engine.metrics()
        assert counts["draft_tokens_total"] > counts["accepted_draft_tokens_total"] > 0
        assert counts["cached_tokens_total"] > 0
        got = engine.embeddings.create(input="Hi").data[0].embedding
    np.testing.assert_allclose(got, vector, atol=1e-5)


@on_a_card_and("opencl")
def test_a_plain_step_allocates_nothing_and_fetches_no_logits(gpu, tiny_llama, monkeypatch):
    with modelbay.Engine(tiny_llama, quantization="q0f32", device=gpu.name) as engine:
        for fields in SAMPLINGS:
            tokens(engine, [[1]], **fields)
        submit, steps = LocalRunner.submit, []
        monkeypatch.setattr(LocalRunner, "submit", lambda *a: steps.append(a[1]) or submit(*a))
        monkeypatch.setattr(ffi, "allocate", None)
        for fields in SAMPLINGS:
            tokens(engine, [[2]], **fields)
    assert len(steps) >= 4 * len(SAMPLINGS) and not any(step.logits for step in steps)


@on_a_card_and()
def test_a_decoding_step_is_one_launch_with_one_copy_each_way(gpu, tiny_llama, monkeypatch):
    calls, call = [], graphs._Driver._call
    monkeypatch.setattr(graphs._Driver, "_call", lambda *a: calls.append(a[1]) or call(*a))
    emulated_card = hasattr(driver := cards.load_driver(), "emulated_counts")
    with modelbay.Engine(tiny_llama, quantization="q4", device=gpu.name) as engine:
        for fields in SAMPLINGS[:-1]:
            first = tokens(engine, [[1]], **fields)
            calls.clear()
            if emulated_card:
                (counts := (ctypes.c_long * 4).in_dll(driver, "emulated_counts"))[:] = [0] * 4
            assert tokens(engine, [[1]], **fields) == first
            assert calls == ["cuGraphLaunch", "cuStreamSynchronize"] * 5
            if emulated_card:  # Graphs, other launches, and the copies.
                assert list(counts) == [5, 0, 5, 5]


@on_a_card_and()
def test_graphs_keep_their_memory_while_others_use_the_card(gpu, tiny_llama):
    options = {"quantization": "q4", "device": gpu.name, "gpu_memory_utilization": 0.05}
    with modelbay.Engine(tiny_llama, **options) as one:
        alone = tokens(one, [[1]], max_tokens=12)
        with modelbay.Engine(tiny_llama, **options) as other, ThreadPoolExecutor() as pool:
            prompts = pool.map(lambda n: tokens(other, [tiny.random_ids(n, n)]), (20, 70, 40))
            assert [tokens(one, [[1]], max_tokens=12) for _ in range(3)] == [alone] * 3
            assert len(list(prompts)) == 3


@on_a_card_and("opencl")
def test_keys_beyond_float16_are_an_error(gpu, tmp_path):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors["model.layers.1.self_attn.k_proj.weight"] *= 1e6
    model = tiny.write_llama(tmp_path, tensors)
    with (
        modelbay.Engine(model, quantization="q4", device=gpu.name) as engine,
        pytest.raises(modelbay.ModelbayError, match="keys or values of block 1 exceed"),
    ):
        tokens(engine)


@pytest.mark.targets
def test_the_budget_comes_from_the_devices_free_memory(tiny_llama, monkeypatch, capsys):
    start = functools.partial(modelbay.Engine, tiny_llama, quantization="q0f32", device="opencl")
    with emulated.gpu("opencl", monkeypatch, memory=1_600_000) as gpu:
        with start(gpu_memory_utilization=0.5) as engine:
            manifest = engine._model.manifest
            pages = (1_400_000 - manifest.weight_bytes) // 2 // manifest.state_bytes(64)
            assert engine.metrics()["kv_pages"] == pages > 0
        assert f"Memory limits the context to {pages * 64} " in capsys.readouterr().err
        with pytest.raises(modelbay.ModelbayError, match="A KV cache of 4096 tokens takes"):
            start(max_total_seq_length=4096)
        gpu.memory = 500_000
        with pytest.raises(modelbay.ModelbayError, match=r"is free on opencl:0\. Use the quant"):
            start()
        with pytest.raises(modelbay.ModelbayError, match="There is no opencl:1"):
            start(device="opencl:1")


@pytest.mark.targets
def test_four_bits_as_wgsl_are_exact_for_the_rounded_weights(tiny_llama, tmp_path, monkeypatch):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    for name, values in tensors.items():
        if values.ndim == 2:
            rounded = (
                round_nearest(values, INT4) if "layers" in name else round_searched(values, INT6)
            )
            tensors[name] = rounded.values().copy()

    def scores(model, **options):
        with modelbay.Engine(model, **options) as engine:
            choices = replies(engine, echo=True, logprobs=0)
        return np.concatenate([choice.logprobs.token_logprobs[1:] for choice in choices])

    expected = scores(tiny.write_llama(tmp_path, tensors), quantization="q0f32", device="cpu")
    with emulated.gpu("webgpu", monkeypatch):
        got = scores(tiny_llama, quantization="q4", device="webgpu")
    np.testing.assert_allclose(got, expected, atol=5e-3)  # For the float16 cache.


@on_a_card_and()
def test_a_card_that_is_full_says_so(gpu):
    from modelbay.runtime.memory import GpuMemory

    with pytest.raises(modelbay.ModelbayError, match=r"could not give another 4.4 TB \(out of mem"):
        GpuMemory(gpu.device)._allocate([1 << 40], "float32")


@on_a_card_and()
def test_auto_takes_the_card_and_doctor_lists_it(gpu, tiny_llama):
    done = tiny.cli("run", tiny_llama, "Hi", "-q", "q4", "--max-tokens", 3)
    assert (done.returncode, "Using cuda:0 (" in done.stderr) == (0, True)
    assert "cuda:0, " in tiny.cli("doctor", "llama", "--quick").stdout


@pytest.mark.skipif(not REFERENCE.exists(), reason="The reference data is not here.")
@pytest.mark.parametrize("kind", ["cases", "real", "quality"])
@on_a_card_and()
def test_the_reference_checks(gpu, kind):
    subprocess.run([sys.executable, REFERENCE, kind, "--engine", "device=cuda"], check=True)
