"""Ollama's API, through its own client, which checks every reply's types."""

import json
import math

import ollama
import pytest
from assistant import FUNCTION, KEY, LONG, chat_tokens, post, weather_chat

from modelbay.server.ollama_routes import read_keep_alive

TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def client(assistant):
    with ollama.Client(assistant.url, headers={"authorization": f"Bearer {KEY}"}) as opened:
        yield opened


def chat(client, content, **fields):
    """The whole reply, once it has been checked against the stream."""
    request = {"model": "assistant:latest", "messages": [{"role": "user", "content": content}]}
    whole, lines = (
        client.chat(**request | fields),
        list(client.chat(**request | fields, stream=True)),
    )
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    for part in ("content", "thinking"):
        assert "".join(getattr(line.message, part) or "" for line in lines) == (
            getattr(whole.message, part) or ""
        )
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert calls == list(whole.message.tool_calls or ())
    assert (lines[-1].done_reason, lines[-1].eval_count) == (whole.done_reason, whole.eval_count)
    return whole


def test_thinking_text_and_calls(client):
    reply = chat(client, "(think)", think=True)
    assert (reply.message.thinking, reply.message.content) == ("Let me see.", "Four.")
    assert (reply.model, reply.done_reason, reply.eval_count) == ("assistant", "stop", 6)
    message = chat(client, "(two calls)", tools=TOOLS).message
    assert [call.function.arguments["city"] for call in message.tool_calls] == ["Rome", "Oslo"]
    cut = chat(client, "(long call)", tools=TOOLS, options={"num_predict": 2})
    assert cut.done_reason == "length" and LONG.strip() in cut.message.content


def test_a_reply_is_streamed_unless_told_otherwise(assistant):
    reply = post(assistant, "/api/generate", model="assistant", prompt="Hi")
    assert reply.headers["content-type"] == "application/x-ndjson"
    pieces = [json.loads(line)["response"] for line in reply.text.splitlines()]
    assert pieces == ["Hello", " there,", " friend.", ""]


def test_messages_give_the_prompt_of_the_same_chat(assistant):
    call = {"function": {"name": "weather", "arguments": {"city": "Rome"}}}
    messages = [
        *weather_chat()[:2],
        {"role": "assistant", "content": "", "thinking": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_name": "weather", "content": "sun"},
    ]
    for think, effort in ((None, None), (False, "none"), ("high", "high")):
        reply = post(
            assistant, "/api/chat", messages=messages, tools=TOOLS, think=think, stream=False
        )
        tokens = chat_tokens(assistant, weather_chat(), tools=TOOLS, reasoning_effort=effort)
        assert reply.json()["prompt_eval_count"] == tokens


def test_generate_uses_the_template_unless_raw(assistant, client):
    reply = client.generate("assistant", "Rome?", system="Be brief.")
    assert reply.prompt_eval_count == chat_tokens(assistant, weather_chat()[:2])
    raw = client.generate("assistant", "Rome?", raw=True, logprobs=True)
    assert (raw.response, raw.prompt_eval_count) == ("Hello there, friend.", len("Rome?"))
    assert "".join(score.token for score in raw.logprobs) == raw.response


def test_options_act_as_the_chat_routes_fields(server):
    messages = [{"role": "user", "content": "Hi"}]
    shared = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 3}
    options = shared | {"repeat_penalty": 1.5, "num_predict": 12, "num_ctx": 2048, "mirostat": 0}
    ours = post(server, "/api/chat", messages=messages, options=options, stream=False).json()
    fields = shared | {"repetition_penalty": 1.5, "max_tokens": 12}
    theirs = post(server, "/v1/chat/completions", messages=messages, **fields).json()
    assert ours["message"]["content"] == theirs["choices"][0]["message"]["content"]


def test_stops_and_formats(client):
    assert chat(client, "Hi", options={"stop": [","]}).message.content == "Hello there"
    assert chat(client, "Hi", format={"const": 7}).message.content.strip() == "7"
    assert json.loads(chat(client, "(json)", format="json").message.content) == {"ok": True}


def test_embeddings_are_those_of_openais_route(server):
    expected = post(server, "/v1/embeddings", input=["a", "bc"]).json()["data"]
    with ollama.Client(server.url) as client:
        reply = client.embed(server.model, ["a", "bc"])
        assert reply.embeddings == [each["embedding"] for each in expected]
        assert client.embeddings(server.model, "a").embedding == reply.embeddings[0]
        with pytest.raises(ollama.ResponseError, match="context"):
            client.embed(server.model, "a" * 2000)
        assert client.embed(server.model, "a" * 2000, truncate=True).prompt_eval_count == 1024


def test_what_is_served(client):
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("assistant")
    assert listed.model == loaded.model == "assistant" and listed.size > 0 and loaded.size > 0
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "q0f32")
    assert loaded.context_length == shown.modelinfo["llama.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools", "thinking"]


def test_an_empty_request_only_loads(client):
    assert client.chat("assistant").done_reason == "load"
    assert client.generate("assistant", keep_alive="5m").done_reason == "load"


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(None, None), (0, 0), ("0", 0), (1.5, 1.5), ("1h30m", 5400), ("250ms", 0.25)]
    + [(for_ever, math.inf) for for_ever in (-1, "-1", "-1m", 10**400)],
)
def test_keep_alive_is_read_as_ollama_reads_it(given, seconds):
    assert read_keep_alive(given) == seconds


def test_errors_are_a_text_that_names_the_field(client):
    for status, words, action in [
        (404, "not served", lambda: client.show("other")),
        (404, "modelbay pull", lambda: client.pull("other")),
        (400, "keep_alive must", lambda: chat(client, "Hi", keep_alive="soon")),
        (400, "options.top_p must", lambda: chat(client, "Hi", options={"top_p": 7})),
        (400, "options.mirostat is not", lambda: chat(client, "Hi", options={"mirostat": 2})),
        (400, "context is not", lambda: client.generate("assistant", "Hi", context=[1])),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as caught:
            action()
        assert caught.value.status_code == status and isinstance(caught.value.error, str)
