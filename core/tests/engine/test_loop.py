"""The loss of a worker, without Ray."""

import queue
import threading

import pytest
from fake_runner import Reply, plan, reply_to, scheduler_for

from modelbay.cluster import local
from modelbay.engine.batching.loop import Loop, Ticket
from modelbay.engine.batching.sequence import Sequence
from modelbay.errors import ModelbayError, WorkerLostError

PROMPT = [1, 2, 3] * 50


def ask(loop, length=3):
    """The job, and the last event."""
    job, events = Reply(Sequence(PROMPT), length), queue.SimpleQueue()
    loop.submit(Ticket([job], events.put, stream=False))
    while isinstance(event := events.get(timeout=60), list):
        pass
    return job, event


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("idle", [False, True])
def test_requests_fail_with_a_lost_worker_and_the_next_one_starts_afresh(stages, idle):
    lost, refusals = threading.Event(), [ModelbayError("Ray found no room")]

    def seconds(chunk):
        if lost.is_set() and chunk.start > 160:
            raise WorkerLostError("It died.")
        return 0

    def restart():
        if refusals:
            raise refusals.pop()
        lost.clear()

    options, budget = plan({None: 1024}, 1024, pipeline_parallel_stages=stages)
    loop = Loop(scheduler_for(options, budget, seconds=seconds)[0], 1, restart)
    try:
        assert ask(loop)[1] is None
        lost.set()
        if idle:
            loop.lose(WorkerLostError("It died."))
        else:
            assert "It died. Send the request again" in str(ask(loop, 50)[1])
        with pytest.raises(WorkerLostError):
            loop.check_workers()
        assert "no room" in str(ask(loop)[1])
        job, event = ask(loop, 50)
        assert (event, job.tokens, job.cached_tokens) == (None, reply_to(PROMPT, 50), 0)
        loop.check_workers()
        assert loop.metrics()["state_bytes_in_use"] == 0
    finally:
        loop.close()


@pytest.mark.parametrize("module", ["ray", "torch"])
def test_a_missing_module_is_traced_to_the_extra_that_brings_it(module, monkeypatch):
    monkeypatch.setattr(local.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelbayError, match=rf"modelbay\[{module}\].*core\[{module}\]"):
        local.require(module)
