"""Who gets how much of each step. Time is simulated."""

import sys

import numpy as np
import pytest
from fake_runner import Reply, plan, run, scheduler_for

from modelbay.engine.batching.scheduler import LOGITS_BYTES
from modelbay.engine.batching.sequence import Sequence
from modelbay.errors import ModelbayError


def start(seconds=lambda chunk: 0, vocab_size=4, **options):
    return scheduler_for(*plan({None: 1024}, **options), seconds=seconds, vocab_size=vocab_size)


def job(prompt, reply=1, token=0, **more):
    return Reply(Sequence([token + 100] * prompt), reply, **more)


def steps_until(scheduler, runner, jobs, done):
    before = len(runner.steps)
    run(scheduler, jobs, until=done)
    return len(runner.steps) - before


@pytest.mark.parametrize(
    "others",
    [
        lambda: [[job(7000)]],
        lambda: [[job(7000, token=n)] for n in range(1, 4)],
        lambda: [[job(8, token=n) for n in range(2000)]],
        lambda: [[job(8, 500, token=n) for n in range(2000)]],
    ],
    ids=["a long prompt", "long prompts", "many prompts", "many replies"],
)
def test_a_short_request_is_answered_in_the_next_step(others):
    scheduler, runner = start(max_num_sequence=16)
    run(scheduler, *others(), until=lambda: len(runner.steps) == 4)
    short = job(40, token=5000)
    assert steps_until(scheduler, runner, [short], lambda: short.finished) == 1


def test_requests_share_the_places_evenly():
    scheduler, _ = start(max_num_sequence=8)
    first, second = ([job(2, 100, token=n) for n in range(20)] for _ in "12")
    run(scheduler, first, until=lambda: first[0].generated == 5)
    run(scheduler, second, until=lambda: first[0].generated == 20)
    assert sum(each.generated > 0 for each in second) == 4
    assert scheduler.metrics()["preemptions_total"] == 4


def test_requests_take_turns_at_a_single_place():
    scheduler, runner = start(max_num_sequence=1)
    run(scheduler, *([job(2, token=n) for _ in range(3)] for n in range(2)))
    assert [step.chunks[0].tokens[0] for step in runner.steps] == [100, 101] * 3


def test_a_long_prompt_is_not_starved_by_short_ones():
    scheduler, _ = start()
    scheduler.add([long := job(2560)])
    for number in range(10):
        scheduler.add([job(400, token=number + 1)])
        scheduler.step()
    assert long.finished


def test_small_requests_pass_one_that_finds_no_memory_but_not_for_ever():
    scheduler, _ = start(max_num_sequence=4, max_total_seq_length=1024)
    run(scheduler, [first := job(500, 10)], until=lambda: first.generated)
    scheduler.add([large := job(1000, token=1)])
    small = [job(10, 8, token=2 + n) for n in range(100)]
    for each in small:
        scheduler.add([each])
        scheduler.step()
        if large.finished:
            break
    assert large.finished
    assert sum(each.finished for each in small) == 4


@pytest.mark.parametrize("limit", [{"max_num_sequence": 1}, {"max_total_seq_length": 128}])
def test_a_lower_priority_number_goes_first_and_takes_the_place_of_others(limit):
    scheduler, runner = start(**limit)
    usual, late, urgent = (job(70, 9, token=n, priority=p) for n, p in enumerate((0, 1, -1)))
    run(scheduler, [late], [usual], until=lambda: usual.generated == 2)
    assert steps_until(scheduler, runner, [urgent], lambda: urgent.finished) == 9
    run(scheduler, until=lambda: usual.finished)
    assert (late.generated, scheduler.metrics()["preemptions_total"]) == (0, 1)


def like_a_small_model(chunk):
    """Its cost doubles at another depth than the scheduler supposes."""
    return len(chunk.tokens) * 0.002 * (1 + (chunk.start + chunk.stop) / 2 / 1800)


def test_a_stream_keeps_its_pace_while_a_long_prompt_is_read():
    scheduler, runner = start(like_a_small_model)
    run(scheduler, [stream := job(20, 5000)], until=lambda: stream.generated)
    scheduler.add([long := job(8000, token=1)])
    times = [runner.now]
    while not long.finished:
        scheduler.step()
        times.append(runner.now)
    assert stream.generated == len(times)
    assert np.median(np.diff(times)) > 0.1 and np.diff(times).max() < 0.2


def test_a_long_prompt_alone_goes_in_large_steps_but_lets_others_in_within_a_second():
    scheduler, runner = start(like_a_small_model)
    run(scheduler, [long := job(8000)], until=lambda: long.sequence.computed > 7500)
    assert min(len(step.chunks[0].tokens) for step in runner.steps) >= 48
    arrival, short = runner.now - like_a_small_model(runner.steps[-1].chunks[0]), job(30, token=1)
    run(scheduler, [short], until=lambda: short.finished)
    assert runner.now - arrival < 1


def test_scoring_a_prompt_asks_for_a_bounded_number_of_logits():
    scheduler, runner = start(vocab_size=250_000)
    run(scheduler, *([job(300, token=n, scored=True)] for n in range(3)))
    rows = [len(step.logits) - len(step.chunks) for step in runner.steps]
    assert max(rows) == LOGITS_BYTES // 1_000_000
    assert sum(len(step.logits) for step in runner.steps) == 900


def test_a_cancelled_job_leaves_the_queue_at_the_next_step():
    scheduler, _ = start(max_num_sequence=1)
    run(scheduler, [first := job(2, 99)], [second := job(2)], until=lambda: first.generated)
    second.fail(ModelbayError("cancelled"))
    scheduler.step()
    assert second in scheduler.take_changed()
    assert scheduler.metrics()["sequences_waiting"] == 0


@pytest.mark.parametrize("together", [False, True])
def test_a_step_does_no_more_work_when_more_jobs_wait(together):
    def lines_run(waiting):
        scheduler, _ = start(max_num_sequence=4)
        jobs, count = [job(2, 3, token=n) for n in range(waiting)], 0
        run(scheduler, *([jobs] if together else [[each] for each in jobs]), until=lambda: True)

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            run(scheduler, until=lambda: jobs[12].finished)
        finally:
            sys.settrace(before)
        return count

    assert lines_run(3000) < 1.2 * lines_run(30)
