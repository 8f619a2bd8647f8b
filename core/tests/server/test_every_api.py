"""What holds on each route that generates: keys, the log, the prefix cache, and streams."""

import contextlib
import json
import re

import httpx
import pydantic
import pytest
from assistant import KEY, OTHER_KEY, events, post
from openai.types.responses import ResponseStreamEvent

from modelbay.server.body import parse_body
from modelbay.server.failure import HttpError

PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat")


def asking(path, text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"input" if "responses" in path else "messages": messages, "stream": False} | fields


@contextlib.contextmanager
def streams(server, text):
    """One for each API, all sent before any is read."""
    with contextlib.ExitStack() as stack:
        requests = {p: server.connection(p, **asking(p, text, stream=True)) for p in PATHS}
        yield {path: stack.enter_context(request) for path, request in requests.items()}


@pytest.mark.parametrize("path", PATHS)
def test_keys_are_checked_logged_and_kept_apart(assistant, path):
    body = asking(path, f"A secret for {path}. " * 10)
    assert post(assistant, path, "wrong", **body).status_code == 401
    cached = []
    for number, key in enumerate((KEY, KEY, OTHER_KEY)):
        id = f"{path}-{number}"
        reply = httpx.post(
            assistant.url + path, json=body, headers={"x-api-key": key, "x-request-id": id}
        )
        assert reply.headers["x-request-id"] == reply.headers["request-id"] == id
        line = assistant.wait_for_log(f"id={id} .*")[0]
        assert (
            f"key={1 + (key == OTHER_KEY)} method=POST path={path} model=assistant status=200"
            in line
        )
        cached.append(int(re.search(r"cached_tokens=(\d+) completion_tokens=4 ", line)[1]))
    assert cached[0] == cached[2] == 0 < cached[1]
    assert "secret" not in assistant.log and assistant.metric(
        "requests_total", route=path, status=200
    )


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_vendors_tool_is_left_out_with_a_notice(assistant, path, stream):
    tools = [{"type": "web_search_20250305"}, {"type": "private\r\nx: y"}]
    reply = post(assistant, path, **asking(path, "Hi", tools=tools, stream=stream))
    notice = reply.headers["x-modelbay-notice"]
    assert "Hello" in reply.text and "web_search" in notice and "private" not in notice
    assistant.wait_for_log(f"id={reply.headers['x-request-id']} .* notice=.Left out web_search")


def test_a_stream_shows_life_before_its_first_token_and_can_still_fail(server, fault):
    with contextlib.ExitStack() as stack, fault("broken"):
        with fault("stuck"):
            waiting = stack.enter_context(streams(server, "Hi"))
            replies = {path: connection.getresponse() for path, connection in waiting.items()}
            first = [reply.readline().decode() for reply in replies.values()]
        chat, responses, messages, lines = (reply.read().decode() for reply in replies.values())
    assert {reply.status for reply in replies.values()} == {200}
    assert first[:3] == [": keep-alive\n"] * 3 and json.loads(first[3])["message"]["content"] == ""

    assert json.loads(chat.rpartition("data: ")[2])["error"]["type"] == "server_error"
    typed = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events(responses[1:]))
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert [event.type for event in typed[-3:]] == [
        "response.in_progress",
        "error",
        "response.failed",
    ]
    assert typed[-1].response.id == typed[0].response.id
    start, ping, *_, error = events(messages[1:])
    assert (start["type"], ping["type"], error["error"]["type"]) == (
        "message_start",
        "ping",
        "api_error",
    )
    assert "on purpose" in json.loads(lines.splitlines()[-1])["error"]


def test_a_client_that_hangs_up_frees_its_place(server, fault):
    with fault("slow"), streams(server, "Hi") as waiting:
        for connection in waiting.values():
            connection.getresponse().close()
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "the base URL ends in /v1"),
        ("/v1/v1/messages", "take /v1 off the base URL"),
        ("/v1/api/chat", "take /v1 off the base URL"),
        ("/v1/audio/speech", "this server has /v1/chat/completions, "),
        ("/api/blobs", "this server has /api/chat, "),
    ],
)
def test_a_404_blames_the_base_url_only_when_that_is_the_cause(assistant, path, advice):
    reply = post(assistant, path)
    assert reply.status_code == 404 and advice in reply.text
    assert ("base URL" in reply.text) == ("base URL" in advice)


def test_pictures_do_not_count_as_text_in_any_api():
    large = "A" * (9 << 20)
    for picture in ({"image_url": f"data:,{large}"}, {"data": large}, {"images": ["A", large]}):
        assert parse_body(json.dumps(picture).encode()) == picture
    for text in ({"images": ["A"] * (2 << 20)}, {"data": f"a {large}"}):
        with pytest.raises(HttpError, match="Pictures aside"):
            parse_body(json.dumps(text).encode())
