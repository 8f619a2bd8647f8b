"""One server as a team runs it: a file of settings, several keys, probes, a log and reloads."""

import contextlib
import hashlib
import json
import signal
import socket
import threading

import httpx
import openai
import pytest
import tiny
from served import Served, is_alive, wait_for

SHORT = {"prompt": "a", "max_tokens": 8, "temperature": 0}
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}
SECRET = "swordfish"
SETTINGS = {
    "quantization": "q8",
    "api-key": ["ann", "bob"],
    "log-format": "json",
    "max-queue-mib": 4,
    "grace-period": 1,
}


class Team(Served):
    def __init__(self, root, environment):
        self.root, self.folder = root, tiny.write_llama(root / "private" / "llama")
        self.model = "llama"
        self.write()
        super().__init__(None, "--config", root / "serve.toml", wait=False, env=environment)
        self.source = str(self.folder)
        self.http = httpx.Client(base_url=self.url, timeout=120)

    def write(self, **changes):
        values = {"model": str(self.folder)} | SETTINGS | changes
        lines = [f"{key} = {json.dumps(v)}" for key, v in values.items() if v is not None]
        (self.root / "serve.toml").write_text("\n".join(lines))

    def reload(self, outcome="done", **changes):
        before = self.metric("reloads_total", model=None, outcome=outcome)
        self.write(**changes)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.metric("reloads_total", model=None, outcome=outcome) > before)

    def post(self, route="/v1/completions", key="ann", headers=(), **body):
        headers = {"authorization": f"Bearer {key}", **dict(headers)}
        return self.http.post(route, json=body, headers=headers)

    def text(self):
        return self.post(**SHORT).raise_for_status().json()["choices"][0]["text"]

    def line(self, request_id):
        def lines():
            entries = map(json.loads, self.log.rpartition("\n")[0].splitlines())
            return [entry for entry in entries if entry.get("id") == request_id]

        (found,) = wait_for(lines)
        return found

    def line_of(self, response):
        return self.line(response.headers["x-request-id"])

    @contextlib.contextmanager
    def unread(self, request_id, body, missing=0):
        """A client that sends all but the `missing` last bytes, and reads nothing."""
        data = json.dumps(body).encode()
        head = (
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        )
        head += f"Authorization: Bearer ann\r\nX-Request-Id: {request_id}\r\n\r\n"
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
            client.connect(("127.0.0.1", httpx.URL(self.url).port))
            client.sendall(head.encode() + data[: len(data) - missing])
            yield client


@pytest.fixture(scope="module")
def team(tmp_path_factory, fault):
    """`while_loading` has its answers from before the model was ready."""
    with contextlib.ExitStack() as stack:
        with fault("loading"):
            server = stack.enter_context(Team(tmp_path_factory.mktemp("team"), fault.environment))
            stack.callback(server.http.close)
            wait_for(lambda: 'purpose","progress":0.25' in server.http.get("/ready").text, 600)
            key = {"authorization": "Bearer ann"}
            paths = ("/live", "/ready", "/health", "/v1/models")
            server.while_loading = {path: server.http.get(path, headers=key) for path in paths}
            server.while_loading["request"] = server.post(**SHORT)
        wait_for(lambda: server.http.get("/health").status_code == 200, 600)
        yield server


def test_the_port_opens_before_the_model_is_ready(team):
    answers = team.while_loading
    assert [answer.status_code for answer in answers.values()] == [200, 503, 503, 503, 503]
    state = {"status": "loading", "stage": "Compiling on purpose", "progress": 0.25}
    assert answers["/ready"].json() == {"ready": False, "models": {"llama": state}}
    assert "Compiling on purpose, 25%" in answers["request"].json()["error"]["message"]
    assert answers["request"].headers["retry-after"]
    ready = {"ready": True, "models": {"llama": {"status": "ready"}}}
    assert team.http.get("/ready").json() == team.http.get("/ready?model=llama").json() == ready


def test_no_answer_shows_a_local_path(team):
    assert team.post(model=team.source, **SHORT).json()["model"] == "llama"
    answers = [team.http.get(path) for path in ("/", "/health", "/ready", "/metrics", "/absent")]
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    answers += [
        team.http.get("/v1/models", headers={"authorization": "Bearer ann"}),
        team.post(model="org/other", **SHORT),
        team.post("/v1/chat/completions", messages=[{"role": "user", "content": picture}]),
        team.post(prompt="panic"),
    ]
    assert "llama is a text model" in answers[-2].text
    assert "with tokenizer.json" in answers[-1].text
    for answer in [*answers, *team.while_loading.values()]:
        assert str(team.root.parent) not in answer.text
    assert team.http.get("/ready", params={"model": team.source}).status_code == 404


def test_each_key_has_a_prefix_cache_of_its_own(team):
    def cached(key, **fields):
        usage = team.post(key=key, prompt="p" * 200, max_tokens=1, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("ann"), cached("ann"), cached("bob"), cached("bob")] == [0, 192, 0, 192]
    tenant = hashlib.sha256(b"ann").hexdigest()
    salt = hashlib.sha256(json.dumps([tenant, None], separators=(",", ":")).encode()).hexdigest()
    assert [cached("bob", cache_salt=guess) for guess in (salt, tenant, "ann")] == [0, 0, 0]
    assert [cached("ann", cache_salt="ann"), cached("ann", cache_salt="ann")] == [0, 192]
    assert team.post(cache_salt=1, **SHORT).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_an_id_and_one_line_in_the_log(team, stream):
    given = {"x-request-id": f"trace-{stream}"}
    fields = {"prompt": "abc", "n": 2, "max_tokens": 5, "ignore_eos": True, "stream": stream}
    line = team.line_of(team.post(key="bob", headers=given, **fields))
    assert 0 < line.pop("ttft_s") <= line.pop("duration_s")
    assert line.pop("time").endswith("Z")
    assert line == {
        "level": "info",
        "message": "request",
        "id": f"trace-{stream}",
        "client": "127.0.0.1",
        "key": 2,
        "method": "POST",
        "path": "/v1/completions",
        "model": "llama",
        "status": 200,
        "reason": "length",
        "prompt_tokens": 3,
        "cached_tokens": 0,
        "completion_tokens": 10,
    }


def test_the_log_says_why_a_request_failed_but_holds_none_of_its_text(team):
    refused = team.metric("refused_keys_total", model=None)
    answers = [
        team.post(prompt=SECRET, temperature=SECRET),
        team.post(prompt=SECRET, **{SECRET: 1}),
        team.post(prompt=SECRET, model=f"org/{SECRET}"),
        team.post(prompt=f"panic {SECRET}"),
        team.post(f"/v1/completions?key={SECRET}", key=SECRET),
    ]
    assert all(SECRET in answer.text for answer in answers[:4])
    lines = [team.line_of(answer) for answer in answers]
    assert [(n["status"], n["reason"], n.get("detail", "").split(":")[0]) for n in lines] == [
        (400, "invalid_request", "temperature"),
        (400, "invalid_request", ""),
        (404, "model_not_found", ""),
        (500, "server_error", "ValueError at sitecustomize.py"),
        (401, "invalid_api_key", ""),
    ]
    team.wait_for_log("The worker printed something")
    assert SECRET not in team.log
    assert team.metric("refused_keys_total", model=None) == refused + 1


def test_a_client_that_leaves_is_logged_with_its_tokens(team, fault):
    with fault("slow"):
        with team.unread("left", LONG | {"stream": True}) as client:
            client.recv(1)
        line = team.line("left")
    assert (line["status"], line["reason"], line["prompt_tokens"]) == (499, "client_left", 1)
    assert line["completion_tokens"] > 0


def test_a_client_cannot_forge_a_line_of_the_text_log(server):
    response = httpx.get(f"{server.url}/a%0AERROR%1B status=200", headers={"x-request-id": 'x"y=1'})
    line = server.wait_for_log(r'(?m)^.* id="x\\"y=1".*\n')[0]
    assert r' path="/a\nERROR\u001b status=200" status=404 reason=no_route ' in line
    assert response.headers["x-request-id"] == 'x"y=1'
    made = httpx.get(f"{server.url}/live", headers={"x-request-id": "x" * 999}).headers
    assert len(made["x-request-id"]) == 32


def assert_only_large_requests_are_refused(team, **large):
    answer = team.post(**large)
    assert (answer.status_code, answer.json()["error"]["code"]) == (429, "queue_full")
    assert answer.headers["retry-after"]
    assert team.post("/tokenize", prompt="a").status_code == 200


def test_bodies_that_are_being_read_take_bounded_memory(team):
    large = SHORT | {"metadata": "m" * (3 << 20)}
    with team.unread("unfinished", large, missing=1):
        wait_for(lambda: team.metric("buffered_bytes", model=None) > 2 << 20)
        assert_only_large_requests_are_refused(team, **large)
    wait_for(lambda: team.metric("buffered_bytes", model=None) == 0)
    assert team.post(**SHORT, metadata="m" * (5 << 20)).status_code == 200  # Alone, any size fits.


def test_waiting_sequences_take_bounded_memory(team, fault):
    many = {"prompt": ["a"] * 6, "n": 128, "max_tokens": 1}
    with fault("stuck"):
        with team.unread("many", many):
            wait_for(lambda: team.metric("queued_bytes"))
            assert_only_large_requests_are_refused(team, **many)
        wait_for(lambda: team.metric("queued_bytes") == 0)
    team.wait_until_idle()


def test_a_stream_that_is_not_read_is_ended(team):
    with team.unread("deaf", LONG | {"n": 16, "logprobs": 20, "stream": True}) as client:
        wait_for(lambda: team.metric("buffered_bytes", model=None))
        team.wait_until_idle()
        assert team.metric("buffered_bytes", model=None) < 1 << 20
        received = b""
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += client.recv(1 << 16)
    assert b"slow_client" in received[-300:]
    assert team.line("deaf")["completion_tokens"] < 16_000


def test_a_reload_takes_new_keys_and_names_without_a_new_worker(team):
    worker = team.worker()
    team.reload(**{"api-key": ["bob", "cy"], "served-model-name": "main"})
    assert [team.post(key=key, **SHORT).status_code for key in ("ann", "bob")] == [401, 200]
    assert team.post(key="cy", **SHORT).json()["model"] == "main"
    assert team.post(key="cy", model="any", **SHORT).status_code == 404
    team.reload()
    assert team.post(model="main", **SHORT).status_code == 404
    assert team.worker() == worker


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max-queue": 0}, "max-queue in "),
        ({"api-key": None}, "No API key is left"),
        ({"host": "localhost"}, "needs a restart"),
        ({"api-key": "cy", "quantization": "q77"}, "q77"),
    ],
)
def test_a_bad_reload_changes_nothing(team, changes, words):
    worker, expected = team.worker(), team.text()
    team.reload("failed", **changes)
    team.wait_for_log(f"The reload failed.*{words}")
    assert (team.worker(), team.text()) == (worker, expected)
    assert team.post(key="cy", **SHORT).status_code == 401


def test_a_reload_serves_a_replaced_folder_and_loses_no_request(team, fault):
    old_worker, old, statuses, done = team.worker(), team.text(), [], threading.Event()

    def keep_asking():
        while not done.wait(0.02):
            statuses.append(team.post(**SHORT | {"max_tokens": 1}).status_code)

    asker = threading.Thread(target=keep_asking)
    with fault("slow"):
        stream = team.client("ann").completions.create(
            model="", prompt="a", stream=True, extra_body=LONG
        )
        tiny.write_llama(team.folder, seed=1)
        asker.start()
        try:
            team.reload()
            assert team.text() != old
        finally:
            done.set()
            asker.join()
        assert is_alive(old_worker)
    chunks = list(stream)
    assert chunks[-1].choices[0].finish_reason == "length"
    assert "".join(chunk.choices[0].text for chunk in chunks).startswith(old[:2])
    assert set(statuses) == {200}
    wait_for(lambda: not is_alive(old_worker))


def test_a_restart_does_not_serve_a_replaced_folder_until_a_reload(team):
    old = team.text()
    tiny.write_llama(team.folder, seed=2)
    team.worker().kill()
    team.wait_for_log("model.safetensors has changed")
    health = team.http.get("/health")
    assert (health.status_code, health.json()["models"]) == (503, {"llama": "replaced"})
    with pytest.raises(openai.InternalServerError, match="its files were replaced"):
        team.client("ann").completions.create(model="llama", **SHORT)
    team.reload()
    assert team.text() != old


def test_a_client_that_stops_reading_does_not_block_sigterm(team):
    """It comes last, since it ends the server."""
    with team.unread("stalled", LONG | {"n": 2, "logprobs": 20, "stream": True}):
        wait_for(lambda: team.metric("buffered_bytes", model=None))
        team.process.terminate()
        assert team.process.wait(60) == 0
    assert all(json.loads(line)["level"] for line in team.log.splitlines())
    assert team.line("stalled")["status"] != 200
