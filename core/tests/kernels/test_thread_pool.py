import threading

import pytest
import tiny

import modelbay
from modelbay.runtime.threads import split_work
from modelbay.target import SLICES


def test_tasks_cover_every_slice_once_for_any_number_of_threads():
    for threads in range(1, 257):
        ranges = split_work(threads)
        tasks = [task for own in ranges for task in own]
        assert len(ranges) == threads and all(0 < len(own) <= 32 for own in ranges)
        covered = [s for n, of in tasks for s in range(n * SLICES // of, (n + 1) * SLICES // of)]
        assert covered == list(range(SLICES))
        assert len(tasks) >= threads


@pytest.mark.parametrize("threads", [1, 3, 24])
def test_the_number_of_threads_changes_no_bit(engine, tiny_llama, threads):
    before, ids = threading.active_count(), tiny.random_ids(400)
    with modelbay.Engine(tiny_llama, quantization="q8", threads=threads) as other:
        assert threading.active_count() == before + threads
        assert list(tiny.prompt_logprobs(other, ids)) == list(tiny.prompt_logprobs(engine, ids))
    assert threading.active_count() == before
