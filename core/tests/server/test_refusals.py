"""Bad requests, limits, keys and origins."""

import contextlib
import http.client
import json
import random
import socket

import httpx
import openai
import pytest
import tiny
from served import Served, wait_for

from modelbay.server.body import MAX_DEPTH, parse_body
from modelbay.server.failure import HttpError

HELLO = [{"role": "user", "content": "Hello"}]
KEY = {"authorization": "Bearer sesame"}
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def guarded(tiny_llama):
    flags = ["--api-key", "sesame", "--allow-origins", json.dumps([FRIEND]), "--enable-tracing"]
    flags += ["--allow-hosts", '["Proxy.test"]', "--allow-embedding-ids"]
    flags += ["--overrides", "context_window_size=64;tensor_parallel_shards=1;opt=O3"]
    with Served(tiny_llama, "-q", "q8", *flags) as running:
        yield running


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "from 0 to 100"),
        ({"n": 129}, "n", "from 1 to 128"),
        ({"extra_body": {"temprature": 1}}, "temprature", "Did you mean temperature"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "messages", "holds 1024"),
    ],
)
def test_a_bad_field_is_a_400_before_any_stream(client, stream, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.chat.completions.create(
            **{"model": "", "messages": HELLO, "stream": stream} | fields
        )
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert caught.value.code == ("context_length_exceeded" if param == "messages" else None)


def nested(depth):
    return b'{"prompt":"a","max_tokens":1,"metadata":%b}' % (
        b"[" * (depth - 1) + b"]" * (depth - 1)
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b"", 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "not valid JSON"),
        ("/v1/completions", b'{"temperature": NaN}', 400, "NaN is not a number"),
        ("/v1/completions", b"[]", 400, "must be a JSON object"),
        ("/v1/completions", b'{"model": 1}', 400, "model must be a string"),
        ("/v1/completions", b'{"prompt": "\\ud83d"}', 400, "half a character"),
        ("/v1/completions", nested(65), 400, "more than 64 deep"),
        ("/v1/completions", nested(100_000), 400, "more than 64 deep"),
        ("/v1/completions", b'{"prompt": "%b"}' % (b"a" * (8 << 20)), 413, "larger than 8 MiB"),
        ("/v1/completions", b'{"prompt": [%b[]]}' % (b"[]," * 200_000), 413, "200,000 arrays"),
        ("/tokenize", b"{}", 400, "exactly one of"),
        ("/detokenize", b'{"tokens": [300]}', 400, "0 to 299"),
        ("/chat/completions", b"{}", 404, "ends in /v1"),
        ("/v1/models", b"{}", 405, "Use GET"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_or_route_is_explained(server, path, body, status, words):
    response = httpx.post(server.url + path, content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_the_limits_leave_room_for_real_requests(server):
    assert httpx.post(f"{server.url}/v1/completions", content=nested(64)).status_code == 200
    picture = {"type": "image_url", "image_url": {"url": "data:," + "A" * (9 << 20)}}
    body = {"messages": [{"role": "user", "content": [picture]}]}
    response = httpx.post(f"{server.url}/v1/chat/completions", json=body)
    assert "takes no pictures" in response.json()["error"]["message"]


def test_brackets_inside_strings_do_not_count_as_nesting():
    dice = random.Random(0)
    for _ in range(200):
        value, depth = "", dice.choice([MAX_DEPTH, MAX_DEPTH + 1])
        for _ in range(depth):
            value = {"".join(dice.choices('[]{}"\\\n', k=dice.randrange(5))): value}
        body = json.dumps(value).encode()
        if depth == MAX_DEPTH:
            assert parse_body(body) == value
        else:
            with pytest.raises(HttpError, match="nested more than"):
                parse_body(body)


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(server):
    with contextlib.closing(http.client.HTTPConnection(server.url[len("http://") :])) as connection:
        connection.request("POST", "/v1/completions", headers={"content-length": (64 << 20) + 1})
        assert connection.getresponse().status == 413
    response = httpx.post(f"{server.url}/v1/completions", content=iter([b" " * (1 << 20)] * 65))
    assert "larger than 64 MiB" in response.json()["error"]["message"]


def test_a_full_queue_is_a_429_until_clients_leave(server, client, fault):
    with fault("stuck"), contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(server.connection("/v1/completions", prompt="a"))
        wait_for(lambda: server.metric("requests_in_flight") == 8)
        with pytest.raises(openai.RateLimitError, match="--max-queue"):
            client.completions.create(model="", prompt="a")
    server.wait_until_idle()
    assert client.completions.create(model="", prompt="a", max_tokens=1).usage.total_tokens == 2


def test_the_key_guards_all_but_the_page_and_the_probes(guarded):
    with pytest.raises(openai.AuthenticationError) as caught:
        guarded.client("sesam").completions.create(model="", prompt="a")
    assert caught.value.code == "invalid_api_key"
    assert [model.id for model in guarded.client("sesame").models.list()] == [guarded.model]
    paths = dict.fromkeys(["/", "/live", "/ready", "/health", "/metrics"], 200)
    paths |= {"/v1/models": 401, "/plugins": 401}
    assert {path: httpx.get(guarded.url + path).status_code for path in paths} == paths
    assert httpx.post(f"{guarded.url}/tokenize", json={"prompt": "a"}).status_code == 401


def test_a_server_on_loopback_answers_only_to_its_own_names(server, guarded):
    def status(running, host):
        return httpx.get(f"{running.url}/health", headers={"host": host}).status_code

    for host in ("localhost", "LOCALHOST.:80", "app.localhost:1", "127.0.0.1:8000", "[::1]:8000"):
        assert status(server, host) == 200
    for host in ("proxy.test", "localhost.site.test:8000", "127.0.0.1.site.test", "[", ""):
        assert status(server, host) == 403
    assert (status(guarded, "proxy.test:443"), status(guarded, "site.test")) == (200, 403)


def test_only_the_origins_asked_for_are_served(server, guarded):
    def from_page(running, origin):
        headers = KEY | {"origin": origin, "sec-fetch-site": "cross-site"}
        response = httpx.post(f"{running.url}/tokenize", json={"prompt": "a"}, headers=headers)
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert from_page(server, FRIEND) == (403, None)
    assert from_page(guarded, FRIEND) == (200, FRIEND)
    assert from_page(guarded, "http://localhost:4000") == (403, None)
    preflight = {"origin": FRIEND, "access-control-request-method": "POST"}
    preflight["access-control-request-headers"] = "authorization"
    assert httpx.options(f"{guarded.url}/v1/completions", headers=preflight).status_code == 200


def test_a_foreign_page_is_refused_where_browsers_do_not_say_that_it_is_foreign(server):
    def status(origin):
        headers = {"origin": origin, "host": "192.168.1.2:8000"}
        response = httpx.post(f"{server.url}/tokenize", json={"prompt": "a"}, headers=headers)
        return response.status_code

    assert [status(o) for o in ("http://site.test", "http://192.168.1.2:3000", "null")] == [403] * 3
    assert [status(o) for o in ("http://192.168.1.2:8000", "app://editor")] == [200] * 2


def test_a_request_for_one_particular_model_is_not_answered_by_another(server, client):
    assert client.completions.create(model="gpt-4o", prompt="a", max_tokens=1).model == server.model
    with pytest.raises(openai.NotFoundError, match=f"Choose from: {server.model}"):
        client.completions.create(model="org/another-model", prompt="a")
    with pytest.raises(openai.NotFoundError, match="text-embedding-3-small"):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    assert client.embeddings.create(model=server.model, input="a").model == server.model


def test_embeddings_take_token_ids_only_with_a_flag(client, guarded):
    for ids in ([1, 2], [[1, 2]]):
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="", input=ids)
    assert (
        guarded.client("sesame").embeddings.create(model="", input=[1, 2]).usage.total_tokens == 2
    )


def test_mlcs_overrides_are_honoured_or_noticed(guarded):
    assert guarded.client("sesame").models.retrieve(guarded.model).max_model_len == 64
    assert "opt has no effect" in guarded.log
    assert "enable_tracing has no effect" in guarded.log
    assert "tensor_parallel_shards" not in guarded.log


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--overrides", "max_num_sequences=2"], 1, "Did you mean max_num_sequence?"),
        (["--speculative-mode", "small_draft"], 1, "needs a draft model"),
        (["--model-lib", "absent.so"], 1, "absent.so"),
        (["--api-key", ""], 2, "not empty"),
    ],
)
def test_bad_flags_end_in_a_few_lines(tiny_llama, flags, status, words):
    result = tiny.cli("serve", tiny_llama, "--port", 0, *flags)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_a_model_that_cannot_load_is_named_and_ends_the_server(tiny_llama, tmp_path):
    result = tiny.cli("serve", tiny_llama, "--additional-models", tmp_path, "--port=0", "-q", "q8")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"Error: {tmp_path}: ")
    assert "has no config.json" in result.stderr


def test_a_taken_port_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = tiny.cli("serve", "./no-such-model", "--port", port)
    assert result.returncode == 1
    assert f"Cannot listen on port {port}" in result.stderr
