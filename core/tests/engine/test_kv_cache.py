"""Pages, windows and slots under the scheduler, on a runner that checks what each chunk reads."""

import random

import numpy as np
import pytest
from fake_runner import OVERFLOWING, VOCABULARY, Reply, plan, reply_to, run, scheduler_for

from modelbay.engine.batching.sequence import ChunkState, Sequence
from modelbay.errors import ModelbayError

KIB, MIB = 1 << 10, 1 << 20
KINDS = {
    "attention": ({None: KIB}, 0),
    "window": ({100: KIB}, 0),
    "mixed": ({None: KIB, 65: KIB, 200: KIB}, 0),
    "hybrid": ({None: KIB}, 2 * KIB),
    "recurrent": ({}, 2 * KIB),
    "everything": ({None: KIB, 30: KIB}, 2 * KIB),
}
QWEN_3_5 = {None: 64 * 12 * KIB}, 18 * MIB
GEMMA_3 = {None: 64 * 4 * KIB, 512: 64 * 22 * KIB}, 0
each_kind = pytest.mark.parametrize("kind", KINDS)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def answer(scheduler, prompt, length=1, **more):
    run(scheduler, [job := Reply(Sequence(prompt, **more), length)])
    assert job.error is None
    assert job.tokens == reply_to(prompt, length, more.get("spans", ()))
    return job


def random_request(chance, earlier):
    """Prompts that often begin as earlier ones did, or go on from their replies."""
    start = chance.choice(earlier)
    start = start[: chance.choice([len(start), chance.randint(0, len(start))])][:400]
    prompt = start + chance.choices(range(VOCABULARY), k=chance.choice([1, 20, 64, 150]))
    spans = [(50, min(len(prompt), 135))] if chance.random() < 0.15 and len(prompt) > 52 else []
    if chance.random() < 0.05:
        prompt[chance.randrange(len(prompt))] = OVERFLOWING
    length, priority = chance.choice([1, 5, 70]), chance.choice([0, 0, 0, 1, -1])
    scored, reply = chance.random() < 0.1, reply_to(prompt, length, spans)
    if OVERFLOWING not in prompt:
        earlier.append(prompt + reply)
    copies = range(chance.choice([1, 1, 3]))
    jobs = [Reply(Sequence(prompt, spans=spans), length, priority, scored) for _ in copies]
    return jobs, None if OVERFLOWING in prompt else reply


@each_kind
@pytest.mark.parametrize("seed", range(12))
def test_any_traffic_gets_the_replies_of_a_model_without_a_cache(kind, seed):
    chance = random.Random(f"{kind} {seed}")
    options = chance.choice(
        [
            {},
            {"speculative_mode": "prompt_lookup"},
            {"speculative_mode": "small_draft", "draft_model": "x"},
            {"speculative_mode": "small_draft", "draft_model": "x", "spec_tree_width": 3},
            {"speculative_mode": "eagle", "draft_model": "x", "spec_draft_length": 3},
            {"speculative_mode": "eagle", "draft_model": "x", "spec_tree_width": 2},
        ]
    ) | {
        "max_num_sequence": chance.choice([1, 3, 16]),
        "prefill_chunk_size": chance.choice([23, 64, 200]),
        "pipeline_parallel_stages": chance.choice([1, 1, 2, 3]),
        "prefix_cache_mode": chance.choice(["radix"] * 5 + ["disable"]),
        "context_window_size": 640,
        "free": chance.choice([40 * KIB, 70 * KIB, MIB]),
    }
    speed = chance.choice([0, 0.01])
    scheduler, _ = scheduler_for(
        *plan(*KINDS[kind], **options), seconds=lambda chunk: speed * len(chunk.tokens)
    )
    earlier, expected, cancelled = [[]], {}, ModelbayError("cancelled")
    for _ in range(14):
        jobs, reply = random_request(chance, earlier)
        expected |= dict.fromkeys(jobs, reply)
        scheduler.add(jobs)
        for _ in range(chance.choice([0, 1, 5, 40])):
            scheduler.step()
        if chance.random() < 0.2 and not (job := chance.choice(list(expected))).finished:
            job.fail(cancelled)
    run(scheduler)
    for job, reply in expected.items():
        if job.error is not cancelled:
            assert (job.error and str(job.error), job.tokens) == (
                (None, reply) if reply else ("overflow", [])
            )
    assert scheduler.metrics()["state_bytes_in_use"] == 0


@each_kind
@pytest.mark.parametrize("length", [300, 320, 321, 323, 336, 383])
@pytest.mark.parametrize("kept", ["the reply", "most of the reply", "the prompt", "most of it"])
def test_a_second_turn_computes_at_most_64_old_tokens(kind, length, kept):
    scheduler, _ = scheduler_for(*plan(*KINDS[kind]))
    whole = answer(scheduler, text(length), 129).sequence.tokens
    ends = {"the reply": length + 129, "most of the reply": length + 125, "the prompt": length}
    end = ends.get(kept, length - 4)
    assert end - answer(scheduler, [*whole[:end], 5, *text(30)]).cached_tokens <= 64


@each_kind
def test_copies_of_a_prompt_and_requests_that_share_its_start_compute_it_once(kind):
    scheduler, runner = scheduler_for(*plan(*KINDS[kind]))
    prompt = text(2000)
    copies = [Reply(Sequence(prompt), 2) for _ in range(4)]
    other = Reply(Sequence([*prompt[:1300], 5]), 2)
    run(scheduler, copies, [other])
    assert [job.cached_tokens for job in (*copies, other)] == [0, 1984, 1984, 1984, 1280]
    assert [job.tokens for job in copies] == [reply_to(prompt, 2)] * 4
    assert runner.tokens == 2001 + 3 * 17 + 22


@each_kind
def test_a_start_that_two_prompts_had_in_common_is_kept_for_the_third(kind):
    scheduler, _ = scheduler_for(*plan(*KINDS[kind]))
    jobs = [answer(scheduler, [*text(700), 5 + n, *text(500)]) for n in range(3)]
    assert jobs[2].cached_tokens == 640


@each_kind
def test_a_preempted_reply_goes_on_from_its_last_page(kind):
    scheduler, runner = scheduler_for(*plan(*KINDS[kind], max_num_sequence=1))
    first = Reply(Sequence(text(300)), 200)
    run(scheduler, [first], until=lambda: first.generated == 150)
    run(scheduler, [Reply(Sequence([1]), 1, priority=-1)])
    assert (scheduler.metrics()["preemptions_total"], first.tokens) == (1, reply_to(text(300), 200))
    assert runner.tokens == 499 + 1 + (449 - 448)


@pytest.mark.parametrize("mode", ["prompt_lookup", "small_draft"])
def test_after_a_wrong_guess_only_the_right_guesses_are_computed_again(mode):
    draft = {"draft_model": "x"} if mode == "small_draft" else {}
    scheduler, runner = scheduler_for(*plan(*KINDS["hybrid"], speculative_mode=mode, **draft))
    answer(scheduler, text(300), 300)
    drafted, accepted = (scheduler.metrics()[f"{n}draft_tokens_total"] for n in ("", "accepted_"))
    assert 0 < accepted < drafted
    assert runner.tokens <= 600 + drafted


def test_32000_tokens_of_a_hybrid_hold_under_600_megabytes():
    scheduler, _ = scheduler_for(*plan(*QWEN_3_5))
    answer(scheduler, text(31800), 200)
    assert 32000 * 12 * KIB < scheduler.metrics()["state_bytes_peak"] < 0.6e9


def test_32000_tokens_with_windows_hold_under_a_quarter_of_all_pages():
    scheduler, _ = scheduler_for(*plan(*GEMMA_3))
    answer(scheduler, text(31800), 200)
    assert 32000 * 4 * KIB < scheduler.metrics()["state_bytes_peak"] < 32000 * 26 * KIB / 4


def test_snapshots_stay_within_their_budget():
    scheduler, _ = scheduler_for(*plan({}, 18 * MIB))
    for seed in range(60):
        answer(scheduler, text(70, seed))
    assert 400 * MIB < scheduler.metrics()["state_bytes_cached"] <= 512 * MIB
    assert scheduler.metrics()["state_bytes_peak"] < 600 * MIB


@pytest.mark.parametrize("shape", [QWEN_3_5, GEMMA_3])
def test_the_budget_fits_the_whole_context_first_and_then_more_sequences(shape):
    small, large = (plan(*shape, free=free)[1] for free in (10**9, 10**10))
    assert small.context == large.context == 32768
    assert 0.5e9 < small.bytes <= 0.6e9 and 5e9 < large.bytes <= 6e9


def test_too_little_memory_for_a_slot_is_refused():
    with pytest.raises(ModelbayError, match="with the recurrent state, takes"):
        plan(*QWEN_3_5, free=20 * MIB)


@each_kind
def test_nothing_is_shared_across_salts_spans_or_positions(kind):
    scheduler, _ = scheduler_for(*plan(*KINDS[kind]))
    prompt, moved = text(100), np.arange(300).reshape(100, 3)
    for different in ({}, {"salt": b"a"}, {"spans": [(5, 9)]}, {"positions": moved}):
        assert [answer(scheduler, prompt, **different).cached_tokens for _ in "12"] == [0, 64]


def test_a_span_is_never_cut():
    scheduler, runner = scheduler_for(*plan(*KINDS["attention"], prefill_chunk_size=16))
    answer(scheduler, text(200), spans=[(70, 150)])
    assert [(c.start, c.stop) for s in runner.steps for c in s.chunks if c.spans] == [(64, 150)]
    assert answer(scheduler, text(160), spans=[(70, 150)]).cached_tokens == 64


def test_a_span_that_cannot_fit_its_window_is_refused():
    options = {"prefill_chunk_size": 16, "max_num_sequence": 1, "prefix_cache_mode": "disable"}
    for span in ((0, 3000), (500, 3000)):
        scheduler, _ = scheduler_for(*plan(*KINDS["window"], **options))
        run(scheduler, [job := Reply(Sequence(text(3001), spans=[span]), 1)])
        assert "no room" in str(job.error)


def test_positions_go_on_from_the_highest_and_close_up_when_tokens_are_dropped():
    sequence = Sequence(range(5), positions=np.array([[0, 0, 0], [1, 1, 1], [1, 1, 2], [3, 3, 3]]))

    def positions(start):
        tokens = sequence.tokens[start:]
        return sequence.chunk(start, tokens, ChunkState([], None, {})).positions.tolist()

    assert positions(2) == [[1, 1, 2], [3, 3, 3], [4, 4, 4]]
    sequence.drop(1, 3)
    assert positions(0) == [[0, 0, 0], [1, 1, 1], [2, 2, 2]]


@each_kind
def test_attention_sinks_keep_the_system_prompt(kind):
    options = {"context_window_size": 256, "attention_sink_size": 4}
    scheduler, _ = scheduler_for(*plan(*KINDS[kind], **options))
    job, hopeless = (Reply(Sequence(text(300), system_tokens=n), 400) for n in (100, 256))
    run(scheduler, [job], [hopeless])
    assert (job.sequence.tokens[:100], job.generated) == (text(100), 400)
    assert "system prompt has 256 tokens" in str(hopeless.error)
