"""However a reply is scheduled, it is the same, down to the bits of its log-probabilities."""

import concurrent.futures

import numpy as np
import pytest
import tiny

import modelbay

PROMPTS = [tiny.random_ids(length, seed) for seed, length in enumerate((1, 63, 64, 250, 530))]
PROMPTS.append([7, 8, 9, 10] * 20)


def replies(engine, prompts, **fields):
    usual = {"temperature": 0, "max_tokens": 70, "logprobs": 0, "ignore_eos": True}
    reply = engine.completions.create(prompt=prompts, return_token_ids=True, **usual | fields)
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in reply.choices]


def start(model, **options):
    return modelbay.Engine(model, quantization="q8", **options)


@pytest.fixture(scope="module")
def alone(tiny_llama):
    with start(tiny_llama, prefix_cache_mode="disable") as engine:
        return [replies(engine, [prompt])[0] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def similar(tmp_path_factory):
    """A draft model that is often right, but not always."""
    random, tensors = np.random.default_rng(1), tiny.llama_tensors(tiny.LLAMA)
    noisy = {n: t * random.normal(1, 0.1, t.shape).astype("f4") for n, t in tensors.items()}
    return tiny.write_llama(tmp_path_factory.mktemp("similar"), noisy)


@pytest.mark.parametrize("chunk", [1, 7, 64, 512])
def test_in_a_batch_with_any_chunk_size(tiny_llama, alone, chunk):
    with start(tiny_llama, prefill_chunk_size=chunk) as engine:
        assert replies(engine, PROMPTS) == alone


def test_from_several_threads(engine, alone):
    with concurrent.futures.ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(lambda prompt: replies(engine, [prompt])[0], PROMPTS)) == alone


def test_from_the_prefix_cache(tiny_llama, alone):
    with start(tiny_llama) as engine:
        replies(engine, PROMPTS)
        assert engine.metrics()["cached_tokens_total"] == 0
        assert replies(engine, PROMPTS) == alone
        assert engine.metrics()["cached_tokens_total"] == 192 + 512 + 64


def test_after_preemption(tiny_llama, alone):
    with start(tiny_llama, max_total_seq_length=640) as engine:
        assert replies(engine, PROMPTS) == alone
        assert engine.metrics()["preemptions_total"] > 0
        assert engine.metrics()["kv_pages_in_use"] == 0


@pytest.mark.parametrize("mode", ["prompt_lookup", "small_draft"])
@pytest.mark.parametrize("tight", [False, True])
def test_with_speculation(tiny_llama, similar, alone, mode, tight):
    options = {"draft_model": similar} if mode == "small_draft" else {}
    options |= {"max_total_seq_length": 640} if tight else {}
    with start(tiny_llama, speculative_mode=mode, **options) as engine:
        assert replies(engine, PROMPTS) == alone
        counters = engine.metrics()
    assert 0 < counters["accepted_draft_tokens_total"] < counters["draft_tokens_total"]


def test_speculation_leaves_the_distribution_alone(engine, tiny_llama, similar):
    """The second token is the first that can be drafted. Its frequencies must be the model's."""
    allowed = dict.fromkeys(range(4), 100)
    fields = {"prompt": [5, 6], "temperature": 1, "logit_bias": allowed, "return_token_ids": True}

    def chances(prompt):
        scores = [tiny.prompt_logprobs(engine, [*prompt, token])[-1] for token in range(4)]
        return np.exp(scores) / np.exp(scores).sum()

    expected = np.stack([first * chances([5, 6, t]) for t, first in enumerate(chances([5, 6]))])
    counts = np.zeros((4, 4))
    draft = tiny.llama_tensors(tiny.LLAMA)
    draft["lm_head.weight"][4:] = 0  # So that it mostly guesses an allowed token.
    folder = tiny.write_llama(similar.parent / "guessing", draft)
    with start(
        tiny_llama, speculative_mode="small_draft", draft_model=folder, spec_draft_length=4
    ) as drafting:
        for seed in range(16):
            for choice in drafting.completions.create(
                max_tokens=3, n=125, seed=seed, **fields
            ).choices:
                counts[tuple(choice.token_ids[:2])] += 1
        assert drafting.metrics()["accepted_draft_tokens_total"] > 100
    chi_square = ((counts - 2000 * expected) ** 2 / (2000 * expected)).sum()
    assert chi_square < 37.7  # 15 degrees of freedom, p = 0.001


def test_longrope_recomputes_with_the_long_factors_on_crossing(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [1.0, 1.5, 2, 3, 4, 5, 6, 7]}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 100, **factors}
    with start(tiny.write_llama(tmp_path, rope_scaling=scaling)) as engine:
        prompt = tiny.random_ids(90)
        [(tokens, scores)] = replies(engine, [prompt], max_tokens=20)
        short = tiny.prompt_logprobs(engine, prompt + tokens[:10])
        long = tiny.prompt_logprobs(engine, prompt + tokens)
        # Pages cached under the short factors must not serve a long sequence.
        assert replies(engine, [prompt + tokens[:15]], max_tokens=5) == [(tokens[15:], scores[15:])]
    assert scores[:10] == list(short[-10:]) != list(long[-20:-10])
    assert scores[11:] == list(long[-9:])


def test_attention_sinks_keep_the_start_and_the_recent_past(engine, tiny_llama):
    prompt = tiny.random_ids(300)
    with start(tiny_llama, context_window_size=128, attention_sink_size=4) as endless:
        [(tokens, scores)] = replies(endless, [prompt], max_tokens=400)
    assert len(tokens) == 400
    kept = prompt[:4] + prompt[4 + 3 * 62 :]
    assert replies(engine, [kept], max_tokens=15) == [(tokens[:15], scores[:15])]
    slid = (kept + tokens[:15])[:4] + (kept + tokens[:15])[4 + 62 :]
    assert replies(engine, [slid], max_tokens=10) == [(tokens[15:25], scores[15:25])]
