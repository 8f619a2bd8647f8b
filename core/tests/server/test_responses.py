"""`/v1/responses`, held against the types of OpenAI's SDK."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from assistant import FUNCTION, KEY, LONG, OTHER_KEY, chat_tokens, events, post, weather_chat
from openai.types.responses import Response, ResponseStreamEvent

from modelbay.server.stored import ResponseStore, StoredResponse

TOOLS = [{"type": "function", **FUNCTION}]
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def api(assistant):
    with assistant.client(KEY) as opened:
        yield opened.responses


def respond(server, **body):
    """The whole reply, once it has been checked against the stream and the SDK's types."""
    whole = Response.model_validate(post(server, "/v1/responses", **body).json())
    stream = events(post(server, "/v1/responses", **body, stream=True).text)
    typed = list(map(EVENT.validate_python, stream))
    assert [event.sequence_number for event in typed] == list(range(len(typed)))
    assert (typed[0].type, typed[-1].type) == ("response.created", f"response.{whole.status}")
    last = typed[-1].response
    assert [e.item for e in typed if e.type == "response.output_item.done"] == last.output
    for item in last.output:
        text = "".join(e.delta for e in typed if e.type.endswith(".delta") and e.item_id == item.id)
        parts = [part.text for part in getattr(item, "content", ())]
        assert [text] == (parts or [item.input if "custom" in item.type else item.arguments])
    plain = [[i.model_dump(exclude={"id", "call_id"}) for i in r.output] for r in (whole, last)]
    assert plain[0] == plain[1]
    return whole


def test_text_and_thinking_are_items(assistant):
    reply = respond(assistant, input="(think)", metadata={"a": "b"}, seed=1)
    thinking, message = reply.output
    assert (thinking.content[0].text, reply.output_text) == ("Let me see.", "Four.")
    assert (reply.status, message.status, reply.model) == ("completed", "completed", "assistant")
    assert reply.usage.output_tokens == 6 and reply.metadata == {"a": "b"}
    assert 2 <= reply.usage.output_tokens_details.reasoning_tokens <= 4


def test_a_stream_has_its_events_in_order(assistant):
    stream = events(post(assistant, "/v1/responses", input="?", tools=TOOLS, stream=True).text)
    kinds = [kind for kind, _ in itertools.groupby(e["type"].partition(".")[2] for e in stream)]
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]


def test_calls_follow_text(assistant):
    message, *calls = respond(assistant, input="(two calls)", tools=TOOLS).output
    assert message.content[0].text == "I will look."
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Rome"}, {"city": "Oslo"}]
    assert len({call.call_id for call in calls}) == 2


def test_a_reply_that_is_cut_off_is_incomplete(assistant):
    reply = respond(assistant, input="Hi", max_output_tokens=2)
    assert (reply.output_text, reply.output[0].status) == ("Hello there,", "incomplete")
    assert reply.incomplete_details.reason == "max_output_tokens"
    (call,) = respond(assistant, input="(long call)", tools=TOOLS, max_output_tokens=2).output
    assert (call.status, call.arguments.strip()) == ("incomplete", LONG.strip())


def test_items_give_the_prompt_of_the_same_chat(assistant, api):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Rome?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see."}]},
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "weather",
            "arguments": '{"city": "Rome"}',
        },
        {"type": "function_call_output", "call_id": "c1", "output": "sun"},
    ]
    request = {"instructions": "Be brief.", "input": items, "tools": TOOLS}
    tokens = chat_tokens(assistant, weather_chat(), tools=CHAT_TOOLS)
    assert respond(assistant, **request).usage.input_tokens == tokens
    assert api.input_tokens.count(**request).input_tokens == tokens


def test_a_response_goes_on_from_a_stored_one(assistant, api):
    first = api.create(instructions="Forgotten.", input="Rome?", tools=TOOLS)
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "sun"}
    request = {"instructions": "Be brief.", "tools": TOOLS}
    second = api.create(previous_response_id=first.id, input=[result], **request)
    assert second.output_text == "It is sunny."
    assert second.usage.input_tokens == chat_tokens(assistant, weather_chat(), tools=CHAT_TOOLS)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    by_reference = api.create(input=[weather_chat()[1], *references, result], **request)
    assert by_reference.usage.input_tokens == second.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match=r"input\[2\].id must name a stored item"):
        api.create(input=references * 2)

    assert api.retrieve(first.id) == first
    api.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(first.id)
    third = api.create(previous_response_id=second.id, input="Sure?", **request)
    more = [{"role": "assistant", "content": "It is sunny."}, {"role": "user", "content": "Sure?"}]
    assert third.usage.input_tokens == chat_tokens(
        assistant, weather_chat() + more, tools=CHAT_TOOLS
    )


def test_only_its_own_key_finds_a_response(assistant, api):
    stored, unstored = api.create(input="Hi"), api.create(input="Hi", store=False)
    with assistant.client(OTHER_KEY) as other:
        for asker, response in ((other.responses, stored), (api, unstored)):
            with pytest.raises(openai.BadRequestError, match="is not stored"):
                asker.create(previous_response_id=response.id, input="And?")
            with pytest.raises(openai.BadRequestError, match="must name a stored item"):
                asker.create(input=[{"id": response.output[0].id}])
            for action in (asker.retrieve, asker.delete):
                with pytest.raises(openai.NotFoundError):
                    action(response.id)
    assert api.retrieve(stored.id).output_text == "Hello there, friend."


def test_stored_text_counts_towards_a_body(assistant, api):
    padded = {"input": "Hi", "client_metadata": "a" * ((8 << 20) - 2000)}
    first = api.create(input="a" * 3000)
    assert post(assistant, "/v1/responses", **padded).status_code == 200
    assert (
        post(assistant, "/v1/responses", **padded, previous_response_id=first.id).status_code == 413
    )


def test_a_full_store_takes_from_the_key_that_holds_the_most():
    entry = StoredResponse(b"1" * 1000, b"[]", b"[]")
    store = ResponseStore(4 * entry.size)
    store.put("modest", "oldest", entry.pack())
    for number in range(10):
        store.put("busy", str(number), entry.pack())
        assert store.find("busy", "0")
    store.put("busy", "too large", StoredResponse(b"1" * 10_000, b"[]", b"[]").pack())
    assert [number for number in range(10) if store.find("busy", str(number))] == [0, 8, 9]
    assert store.find("modest", "oldest") == entry and not store.find("busy", "too large")


def test_structured_text(api):
    class Verdict(pydantic.BaseModel):
        ok: Literal["yes"]

    assert api.parse(input="Hi", text_format=Verdict).output_parsed == Verdict(ok="yes")
    form = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    assert api.create(input="Hi", text={"format": form}).output_text.strip() == "7"


def test_logprobs_belong_to_the_text(assistant):
    scores = respond(assistant, input="Hi", top_logprobs=2).output[0].content[0].logprobs
    assert [score.token for score in scores] == ["Hello", " there,", " friend."]
    assert {len(score.top_logprobs) for score in scores} == {2}


def test_custom_tools_and_namespaces(assistant):
    inner = [{"type": "function", "name": "find"}]
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "maps", "tools": inner},
    ]
    (custom,) = respond(assistant, input="(custom)", tools=tools).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    (call,) = respond(assistant, input="(namespace)", tools=tools).output
    assert (call.type, call.namespace, call.name) == ("function_call", "maps", "find")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "done"}
    items = [{"role": "user", "content": "Go"}, custom.model_dump(), result]
    assert respond(assistant, input=items, tools=tools).output_text == "It is sunny."


def test_the_choice_of_tools_binds(assistant):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "name": name, "parameters": empty} for name in ("one", "two")]
    two = {"type": "function", "name": "two"}
    for choice in (two, {"type": "allowed_tools", "mode": "required", "tools": [two]}):
        request = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert respond(assistant, input="Hi", **request).output[-1].name == "two"


def test_the_oldest_turns_are_dropped_only_on_request(assistant):
    turns = [{"role": role, "content": "a" * 480} for role in ("user", "assistant") * 6]
    request = {"instructions": "Be brief.", "input": [*turns, {"role": "user", "content": "Hi"}]}
    error = post(assistant, "/v1/responses", **request).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    reply = post(assistant, "/v1/responses", **request, truncation="auto")
    kept = [weather_chat()[0], *request["input"][6:]]
    assert reply.json()["usage"]["input_tokens"] == chat_tokens(assistant, kept)
    assert "oldest turns" in reply.headers["x-modelbay-notice"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": "\ud800"}, "input"),
        ({"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools[1].name"),
        ({"text": {"format": {"type": "json_schema", "schema": []}}}, "text.format.schema"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"previous_response_id": 1}, "previous_response_id"),
        ({"metadata": {"a": []}}, "metadata"),
        *(({name: value}, name) for name, value in (("background", True), ("n", 2), ("sed", 1))),
    ],
)
def test_a_refusal_names_the_clients_field(assistant, fields, param):
    reply = post(assistant, "/v1/responses", **{"input": "Hi"} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert error["message"].startswith(param)
