"""Draft heads, trees and the draft's length, on runners whose answers and times are known."""

import random

import pytest
from fake_runner import VOCABULARY, Reply, plan, reply_to, run, scheduler_for

from modelbay.engine.batching.sequence import Sequence

PROMPT = random.Random(0).choices(range(VOCABULARY), k=150)
HEAD = {"speculative_mode": "eagle", "draft_model": "x"}


def start(options, slot_bytes=0, step=0, row=0, **others):
    planned = plan({None: 1024}, slot_bytes, **options)
    scheduler, runner = scheduler_for(*planned, seconds=lambda c: row * len(c.tokens), **others)
    runner.step_seconds = step
    return scheduler, runner


def answer(scheduler, prompt, length):
    run(scheduler, [job := Reply(Sequence(prompt), length)])
    assert (job.error, job.tokens) == (None, reply_to(prompt, length))
    return job


@pytest.mark.parametrize("slot_bytes", [0, 2048])
@pytest.mark.parametrize("chunk", [23, 512])
def test_a_faultless_head_is_always_right_also_behind_a_cached_prefix(slot_bytes, chunk):
    options = HEAD | {"spec_draft_length": 3, "prefill_chunk_size": chunk}
    scheduler, _ = start(options, slot_bytes, noise=0)
    first = answer(scheduler, PROMPT, 201)
    assert answer(scheduler, [*first.sequence.tokens, 1, 2], 201).cached_tokens == 320
    counts = scheduler.metrics()
    assert counts["accepted_draft_tokens_total"] == counts["draft_tokens_total"] > 295


def test_a_head_goes_on_behind_a_prefix_that_only_the_model_has():
    scheduler, runner = start(HEAD | {"spec_draft_length": 3})
    answer(scheduler, PROMPT, 1)  # One token needs no guess, so the head has seen nothing.
    assert not runner.draft.steps
    assert answer(scheduler, PROMPT, 100).cached_tokens == 128
    assert scheduler.metrics()["draft_tokens_total"] > 0


@pytest.mark.parametrize("slot_bytes", [0, 2048])
@pytest.mark.parametrize("mode", ["eagle", "small_draft"])
def test_a_tree_takes_fewer_steps_than_a_chain(mode, slot_bytes):
    counts = []
    for width in (1, 4):
        options = HEAD | {
            "speculative_mode": mode,
            "spec_draft_length": 3,
            "spec_tree_width": width,
        }
        answer(scheduler := start(options, slot_bytes)[0], PROMPT, 400)
        counts.append(scheduler.metrics())
    chain, tree = counts
    assert chain["accepted_branches_total"] == 0 < tree["accepted_branches_total"]
    assert tree["steps_total"] < 0.85 * chain["steps_total"]
    assert tree["state_bytes_in_use"] == 0


def seconds_for(options, **costs):
    scheduler, runner = start(options, **costs)
    answer(scheduler, PROMPT[:5], 1000)
    return runner.now + (runner.draft.now if options else 0), scheduler.metrics()


@pytest.mark.parametrize("mode", ["eagle", "small_draft"])
def test_a_useless_draft_costs_little(mode):
    costs = {"step": 0.7, "row": 0.3, "draft_seconds": 0.3, "noise": 1}
    plain, _ = seconds_for({}, **costs)
    fixed, _ = seconds_for(HEAD | {"speculative_mode": mode, "spec_draft_length": 4}, **costs)
    adapted, _ = seconds_for(HEAD | {"speculative_mode": mode}, **costs)
    assert adapted < 1.06 * plain < fixed / 2


def test_a_good_draft_is_as_fast_as_at_its_best_fixed_length():
    costs = {"step": 0.85, "row": 0.15, "draft_seconds": 0.08}
    best = min(seconds_for(HEAD | {"spec_draft_length": n}, **costs)[0] for n in range(1, 7))
    assert seconds_for(HEAD, **costs)[0] < 1.05 * best < 0.7 * seconds_for({}, **costs)[0]


def test_branches_are_used_only_where_rows_are_cheap():
    assert seconds_for(HEAD, step=0.99, row=0.01)[1]["accepted_branches_total"] > 50
    assert seconds_for(HEAD, step=0.7, row=0.3)[1]["accepted_branches_total"] < 5
