"""Windows and slots, in real libraries: however a reply is scheduled, its bits are the same."""

import shutil
from itertools import chain

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.testing import write_example

EXAMPLES = {"windowed": ("modelbay-gemma", "gemma3"), "recurrent": ("modelbay-rwkv", None)}
PROMPTS = [tiny.random_ids(length, seed) for seed, length in enumerate((1, 64, 131, 250))]
PROMPTS.append([7, 8, 9, 10] * 15)


def start(model, **options):
    return modelbay.Engine(model, quantization="q8", threads=1, **options)


def complete(engine, prompts, **fields):
    usual = {"temperature": 0, "max_tokens": 24, "logprobs": 0, "ignore_eos": True}
    return engine.completions.create(prompt=prompts, return_token_ids=True, **usual | fields)


def bits(reply):
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in reply.choices]


@pytest.fixture(scope="module", params=EXAMPLES)
def model(request, tmp_path_factory):
    plugin, example = EXAMPLES[request.param]
    return write_example(plugin, tmp_path_factory.mktemp(request.param), example)


@pytest.fixture(scope="module")
def alone(model):
    with start(model, prefix_cache_mode="disable") as engine:
        return [bits(complete(engine, prompt))[0] for prompt in PROMPTS]


def test_batched_in_chunks_and_from_snapshots(model, alone):
    with start(model, prefill_chunk_size=37) as engine:
        assert bits(complete(engine, PROMPTS)) == bits(complete(engine, PROMPTS)) == alone
        assert engine.metrics()["cached_tokens_total"] == 128 + 192
        assert engine.metrics()["state_bytes_in_use"] == 0


def test_copies_of_a_prompt_and_the_next_turn(model, alone):
    tokens, scores = alone[3]
    with start(model) as engine:
        assert bits(complete(engine, PROMPTS[3], n=3)) == [alone[3]] * 3
        assert engine.metrics()["cached_tokens_total"] == 2 * 192
        turn = complete(engine, PROMPTS[3] + tokens[:20], max_tokens=4)
    assert bits(turn) == [(tokens[20:], scores[20:])]
    assert turn.usage.prompt_tokens_details.cached_tokens == 256


def test_after_preemption(model, alone, monkeypatch):
    step = Scheduler.step

    def step_unless_the_second_request_is_due(self):
        counters = self.metrics()
        if counters["generated_tokens_total"] != 10 or counters["sequences_waiting"]:
            step(self)

    monkeypatch.setattr(Scheduler, "step", step_unless_the_second_request_is_due)
    with start(model, max_num_sequence=1) as engine:
        with complete(engine, PROMPTS[3], stream=True) as stream:
            chunks = [next(stream) for _ in range(10)]
            assert bits(complete(engine, PROMPTS[2], priority=-1)) == [alone[2]]
            chunks += stream
        assert engine.metrics()["preemptions_total"] == 1
    tokens, scores = zip(*(bits(chunk)[0] for chunk in chunks), strict=True)
    assert (list(chain(*tokens)), list(chain(*scores))) == alone[3]


@pytest.mark.parametrize("mode", ["prompt_lookup", "small_draft"])
def test_with_speculation(model, alone, mode, tmp_path):
    options = {"speculative_mode": mode, "prefill_chunk_size": 100}
    if mode == "small_draft":  # One that is often right, but not always.
        options["draft_model"] = shutil.copytree(model, tmp_path / "draft")
        random, file = np.random.default_rng(0), options["draft_model"] / "model.safetensors"
        tensors = load_file(file).items()
        save_file({n: t * random.normal(1, 0.1, t.shape).astype(t.dtype) for n, t in tensors}, file)
    with start(model, **options) as engine:
        assert bits(complete(engine, PROMPTS)) == alone
        counters = engine.metrics()
    assert counters["accepted_draft_tokens_total"] < counters["draft_tokens_total"]
    assert counters["accepted_draft_tokens_total"] or mode == "prompt_lookup"
