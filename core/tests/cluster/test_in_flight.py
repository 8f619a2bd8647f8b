"""The scheduler with several steps in flight. One runner stands for all stages, so no Ray runs."""

import random

import pytest

import modelbay
from modelbay.engine.batching import pacing
from modelbay.engine.batching.stepper import Stepper
from modelbay.loading.options import Options

ASKED = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 1}


@pytest.fixture
def steps(monkeypatch):
    """For each step that began: how many were then in flight, and its chunks' lengths."""
    log, flying = [], []
    begin, finish = Stepper.begin, Stepper.finish

    def watched_begin(self, chunks):
        flying.append(None)
        log.append((len(flying), [len(chunk.tokens) for chunk in chunks]))
        return begin(self, chunks)

    def watched_finish(self, pending):
        flying.pop()
        finish(self, pending)

    monkeypatch.setattr(Options, "uses_ray", False)
    monkeypatch.setattr(pacing, "ALONE_SECONDS", 1000)  # However busy this machine is.
    monkeypatch.setattr(Stepper, "begin", watched_begin)
    monkeypatch.setattr(Stepper, "finish", watched_finish)
    return log


def replies(engine, prompts, **more):
    choices = engine.completions.create(prompt=prompts, **ASKED | more).choices
    return [(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]


def staged(model, stages, **options):
    return modelbay.Engine(model, quantization="q8", pipeline_parallel_stages=stages, **options)


def test_the_chunks_of_one_prompt_follow_each_other(tiny_llama, steps):
    with staged(tiny_llama, 2, prefill_chunk_size=200) as engine:
        replies(engine, [[7] * 450], max_tokens=1)
    assert steps == [(1, [100]), (2, [100]), (3, [100]), (3, [100]), (3, [50])]


def test_replies_are_shared_out_among_the_stages(tiny_llama, steps):
    with staged(tiny_llama, 2) as engine:
        replies(engine, [[n, n] for n in range(6)], max_tokens=10)
    assert steps[2:-1] == [(2, [1, 1, 1])] * 16


@pytest.mark.parametrize(
    ("options", "counter"),
    [
        ({}, "cached_tokens_total"),
        ({"max_total_seq_length": 320}, "preemptions_total"),
        ({"speculative_mode": "prompt_lookup"}, "accepted_draft_tokens_total"),
        ({"speculative_mode": "prompt_lookup", "max_total_seq_length": 320}, "preemptions_total"),
        ({"sliding_window_size": 192, "max_total_seq_length": 384}, "preemptions_total"),
    ],
)
def test_replies_are_those_of_one_stage(tiny_llama, steps, options, counter):
    chance = random.Random(0)
    shared = chance.choices(range(256), k=70)
    prompts = [shared + chance.choices(range(4), k=chance.randint(1, 90)) for _ in range(7)]
    window = {name: value for name, value in options.items() if name == "sliding_window_size"}
    with staged(tiny_llama, 1, **window) as plain:
        expected = replies(plain, prompts, max_tokens=90)
        scores = replies(plain, prompts[:2], max_tokens=0, echo=True)
    for stages in (2, 4):
        with staged(tiny_llama, stages, prefill_chunk_size=100, **options) as engine:
            for _ in range(2):
                assert replies(engine, prompts, max_tokens=90) == expected
            assert replies(engine, prompts[:2], max_tokens=0, echo=True) == scores
            assert engine.metrics()[counter] > 0


def test_requests_that_leave_in_flight_spoil_nothing(tiny_llama, engine, steps):
    prompts = [[n] * 300 for n in range(4)]
    with staged(tiny_llama, 3, prefill_chunk_size=90) as pipelined:
        with pipelined.completions.create(prompt=prompts, stream=True, **ASKED) as stream:
            next(stream)
        assert replies(pipelined, prompts, max_tokens=5) == replies(engine, prompts, max_tokens=5)
