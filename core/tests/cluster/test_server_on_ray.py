"""A server whose model runs on Ray, and loses parts of it."""

import ipaddress

import httpx
import openai
import psutil
import pytest
from served import Served, is_alive, wait_for

# The `openai` package warns, in one word, at each use of `/v1/completions`.
pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore:deprecated$")]

SHORT = {"prompt": "a", "max_tokens": 8, "temperature": 0}


def begun_stream(server):
    request = {"prompt": "a", "stream": True, "extra_body": {"ignore_eos": True}}
    return server.client().completions.create(model="", max_tokens=600, **request)


def short_reply(server, **more):
    return server.client().completions.create(model="", **SHORT | more)


def health(server):
    response = httpx.get(f"{server.url}/health")
    return response.status_code, response.json()["status"]


def ray_workers(root):
    found = []
    for process in root.children(recursive=True):
        try:
            if process.cmdline()[:1] and process.cmdline()[0].startswith("ray::Worker"):
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found


def test_a_killed_stage_fails_its_stream_and_the_server_recovers(tiny_llama, engine, cluster):
    expected = engine.completions.create(**SHORT).choices[0].text
    flags = ["--ray-address", cluster.address, "--overrides", "pipeline_parallel_stages=2"]
    with Served(tiny_llama, "-q", "q8", *flags) as server:
        stream = begun_stream(server)
        (stage,) = ray_workers(psutil.Process(cluster.other._process.pid))
        stage.kill()
        with pytest.raises(openai.APIError, match=r"stage \d of 2 .* being restarted") as caught:
            list(stream)
        assert caught.value.code == "worker_lost"
        wait_for(lambda: health(server) == (200, "ok"), 180)
        assert short_reply(server).choices[0].text == expected
        assert server.metric("worker_restarts_total") == 1
        assert "Traceback" not in server.log
    wait_for(lambda: not ray_workers(psutil.Process()))


@pytest.fixture(scope="module")
def replicated(tiny_llama):
    pytest.importorskip("ray")
    with Served(tiny_llama, "-q", "q8", "--replicas", 2) as server:
        yield server


def test_a_local_ray_is_on_loopback_and_has_no_dashboard(replicated):
    started = psutil.Process(replicated.process.pid).children(recursive=True)
    ends = [
        end.ip.removeprefix("::ffff:")
        for process in started
        if is_alive(process)
        for connection in process.net_connections()
        for end in (connection.laddr, connection.raddr)
        if end
    ]
    assert len(ends) > 4
    assert all(ipaddress.ip_address(end).is_loopback for end in ends)
    commands = [" ".join(process.cmdline()) for process in started if is_alive(process)]
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_requests_find_the_replica_that_has_their_beginning(replicated):
    for turn, letter in enumerate("xyyxxy"):
        usage = short_reply(replicated, prompt=letter * 300 + str(turn)).usage
        assert usage.prompt_tokens_details.cached_tokens == (256 if turn > 1 else 0)
    assert [replicated.metric("replica_requests_total", replica=n) for n in (1, 2)] == [3, 3]


def test_a_killed_replica_fails_only_its_own_stream_and_comes_back(replicated, engine):
    expected = engine.completions.create(**SHORT).choices[0].text
    front = psutil.Process(replicated.process.pid)
    victim, _ = ray_workers(front)
    streams, errors = [begun_stream(replicated), begun_stream(replicated)], []
    victim.kill()
    wait_for(lambda: health(replicated) == (200, "degraded"))
    assert short_reply(replicated).choices[0].text == expected
    for stream in streams:
        try:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        except openai.APIError as error:
            errors.append(error.code)
    assert errors == ["worker_lost"]
    wait_for(lambda: health(replicated) == (200, "ok"), 180)
    assert [short_reply(replicated).choices[0].text for _ in range(2)] == [expected] * 2
    assert replicated.metric("worker_up") == 2


def test_a_replica_that_dies_while_idle_is_noticed(replicated):
    before = replicated.metric("worker_restarts_total")
    ray_workers(psutil.Process(replicated.process.pid))[0].kill()
    wait_for(lambda: replicated.metric("worker_restarts_total") == before + 1)


def test_a_local_ray_that_dies_is_replaced(replicated):
    wait_for(lambda: replicated.metric("worker_up"), 180)
    started = psutil.Process(replicated.process.pid).children(recursive=True)
    # Frozen, so that the stream cannot end before the death is noticed.
    stream = begun_stream(replicated)
    for worker in ray_workers(psutil.Process(replicated.process.pid)):
        worker.suspend()
    (head,) = (process for process in filter(is_alive, started) if process.name() == "gcs_server")
    head.kill()
    with pytest.raises(openai.APIError, match="being restarted"):
        list(stream)
    wait_for(lambda: not any(map(is_alive, started)))
    wait_for(lambda: health(replicated) == (200, "ok"), 180)
    assert short_reply(replicated).usage.prompt_tokens == 1


def test_a_killed_server_leaves_nothing(replicated):
    started = psutil.Process(replicated.process.pid).children(recursive=True)
    replicated.process.kill()
    wait_for(lambda: not any(map(is_alive, started)))
