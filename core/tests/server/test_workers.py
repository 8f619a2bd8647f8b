"""Several models, and what happens when a client, a worker or the server goes away."""

import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import openai
import psutil
import pytest
import tiny
from served import Served, is_alive, wait_for

from modelbay.cli.serve import read_settings, serve
from modelbay.server.dispatcher import Dispatcher

LONG = {"prompt": "a", "max_tokens": 1000, "temperature": 0}
SHORT = {"prompt": "a", "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return str(tiny.write_llama(tmp_path_factory.mktemp("other"), seed=1))


@pytest.fixture(scope="module")
def pair(tiny_llama, other, fault):
    flags = ["--additional-models", other, "-q", "q8", "--hang-timeout", 2]
    with Served(tiny_llama, *flags, env=fault.environment) as running:
        yield running


def begun_stream(server, model):
    request = LONG | {"stream": True, "extra_body": {"ignore_eos": True}}
    return server.client().completions.create(model=model, **request)


def short_reply(server, model):
    return server.client().completions.create(model=model, **SHORT).choices[0].text


def wait_until_healthy(server):
    wait_for(lambda: httpx.get(f"{server.url}/health").status_code == 200)


def test_requests_go_to_the_model_that_they_name(pair, other, engine):
    first = engine.completions.create(**SHORT).choices[0].text
    assert short_reply(pair, pair.model) == short_reply(pair, "") == first
    assert short_reply(pair, other) != first
    with pytest.raises(openai.NotFoundError, match=Path(other).name) as caught:
        short_reply(pair, "third")
    assert caught.value.code == "model_not_found"


def test_the_embedding_model_answers_for_embeddings_and_the_draft_is_not_served(tiny_llama, other):
    flags = ["--embedding-model", other, "--speculative-mode", "small_draft", "-q", "q8"]
    with Served(tiny_llama, "--additional-models", tiny_llama, *flags) as server:
        client = server.client()
        assert [model.id for model in client.models.list()] == [server.model, Path(other).name]
        assert client.embeddings.create(model="", input="a").model == Path(other).name
        with pytest.raises(openai.NotFoundError, match="text-embedding-3-small"):
            client.embeddings.create(model="text-embedding-3-small", input="a")
        assert client.embeddings.create(model=server.model, input="a").model == server.model
        assert client.completions.create(model="any", **SHORT).model == server.model
        assert 0 < wait_for(lambda: server.metric("generated_tokens_total")) <= 8
        assert server.metric("steps_total") < 8


def test_each_library_goes_to_its_own_model():
    flags = "a --model-lib a.so --speculative-mode small_draft --additional-models d,d.so b,b.so c"
    flags += " --embedding-model e --embedding-model-lib e.so"
    served = read_settings(serve.make_context("serve", flags.split())).models
    libraries = [(m.options["model_lib"], m.options.get("draft_model_lib")) for m in served]
    assert libraries == [("a.so", "d.so"), ("b.so", None), (None, None), ("e.so", None)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(server, fault, stream):
    server.wait_until_idle()
    before = server.metric("generated_tokens_total")
    with fault("slow"):
        with server.connection("/v1/completions", stream=stream, ignore_eos=True, **LONG):
            wait_for(lambda: server.metric("sequences_running") == 1)
        server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 500
    assert "Traceback" not in server.log


def test_a_killed_worker_fails_only_its_own_requests_and_comes_back(pair, other, fault):
    expected = short_reply(pair, pair.model)
    with fault("slow"):
        doomed, bystander = begun_stream(pair, pair.model), begun_stream(pair, other)
        pair.worker().kill()
        with pytest.raises(openai.APIError, match="killed by SIGKILL") as caught:
            list(doomed)
    assert caught.value.code == "worker_lost"
    assert list(bystander)[-1].choices[0].finish_reason == "length"
    wait_until_healthy(pair)
    assert short_reply(pair, pair.model) == expected
    assert pair.metric("worker_restarts_total") >= 1
    assert pair.metric("worker_restarts_total", model=Path(other).name) == 0


@pytest.mark.parametrize("place", ["process", "engine", "tokenizer"])
def test_a_worker_that_hangs_is_replaced(pair, fault, place):
    worker = pair.worker()
    if place == "process":
        worker.suspend()
    with (
        fault("stuck" if place == "engine" else "slow"),
        pytest.raises(openai.InternalServerError, match="no progress for 2 seconds"),
    ):
        prompt = "never ends" if place == "tokenizer" else "a"
        pair.client().completions.create(model=pair.model, prompt=prompt)
    assert not is_alive(worker)
    wait_until_healthy(pair)


def test_a_long_reply_is_not_a_hang(pair, fault):
    request = {"prompt": "a", "max_tokens": 60, "extra_body": {"ignore_eos": True}}
    with fault("slow"):
        reply = pair.client().completions.create(model=pair.model, **request)
    assert reply.usage.completion_tokens == 60


def test_many_pictures_before_the_first_step_are_not_a_hang():
    metrics = {
        "sequences_running": 1,
        "sequences_waiting": 0,
        "steps_total": 0,
        "pictures_total": 0,
    }
    worker = mock.Mock(_done=0, _progress_at=time.monotonic() - 1000, _preparing={})
    worker._model.loop.metrics = lambda: metrics
    assert Dispatcher._heartbeat(worker)["stuck_seconds"] >= 1000
    metrics["pictures_total"] = 1
    assert Dispatcher._heartbeat(worker)["stuck_seconds"] == 0


def test_an_engine_that_fails_is_retried_until_it_loads_again(pair, other, fault):
    expected, worker = short_reply(pair, other), pair.worker(other)
    shutil.move(f"{other}/config.json", f"{other}/away")
    with fault("broken"), pytest.raises(openai.InternalServerError):
        short_reply(pair, other)
    wait_for(lambda: "has no config.json" in pair.log)
    assert not is_alive(worker)
    health = httpx.get(f"{pair.url}/health")
    assert (health.status_code, health.json()["models"][Path(other).name]) == (503, "restarting")
    with pytest.raises(openai.InternalServerError, match="is restarting"):
        short_reply(pair, other)
    shutil.move(f"{other}/away", f"{other}/config.json")
    wait_until_healthy(pair)
    assert short_reply(pair, other) == expected
    assert "Traceback" not in pair.log


def test_sigterm_finishes_the_requests_in_flight(tiny_llama, fault):
    with Served(tiny_llama, "-q", "q8", env=fault.environment) as server:
        worker = server.worker()
        with fault("slow"):
            stream = begun_stream(server, "")
            server.process.terminate()
            worker.terminate()  # As systemd does.
            wait_for(lambda: "Finishing the requests in flight (1)" in server.log)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert not is_alive(worker)


def test_a_second_signal_stops_at_once(tiny_llama, fault):
    with Served(tiny_llama, "-q", "q8", env=fault.environment) as server, fault("slow"):
        worker, stream = server.worker(), begun_stream(server, "")
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Finishing" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="server was stopped"):
            list(stream)
        assert server.process.wait(60) == 0
        assert not is_alive(worker)
        assert "Traceback" not in server.log


def test_a_server_stopped_while_loading_leaves_no_worker(tiny_llama, fault):
    command = [sys.executable, "-m", "modelbay", "serve", tiny_llama, "--port", "0"]
    for stop in (psutil.Popen.terminate, psutil.Popen.kill):
        with fault("loading"), psutil.Popen(command, env=fault.environment) as server:
            (worker,) = wait_for(server.children)
            stop(server)
            wait_for(lambda worker=worker: not is_alive(worker))


def test_a_killed_server_leaves_no_worker(tiny_llama):
    with Served(tiny_llama, "-q", "q8") as server:
        worker = server.worker()
        server.process.kill()
        wait_for(lambda: not is_alive(worker))
