"""`/v1/messages`, held against the types of Anthropic's SDK."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from assistant import CITY, FUNCTION, KEY, LONG, chat_tokens, events, post, weather_chat

TOOLS = [{"name": "weather", "description": "For a city.", "input_schema": CITY}]
THINK = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def client(assistant):
    with anthropic.Anthropic(base_url=assistant.url, api_key=KEY, max_retries=0) as opened:
        yield opened


def asking(content, **fields):
    messages = [{"role": "user", "content": content}]
    return {"model": "claude", "max_tokens": 64, "messages": messages} | fields


@pytest.fixture(scope="module")
def ask(assistant, client):
    def checked(content, **fields):
        """The whole reply, once it has been checked against the stream and the SDK's types."""
        request = asking(content, **fields)
        whole = Message.model_validate(post(assistant, "/v1/messages", **request).json())
        for event in events(post(assistant, "/v1/messages", **request, stream=True).text):
            EVENT.validate_python(event)
        with client.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
        varying = {"id": True, "usage": True, "content": {"__all__": {"id", "parsed_output"}}}
        assert whole.model_dump(exclude=varying) == streamed.model_dump(exclude=varying)
        assert whole.usage.output_tokens == streamed.usage.output_tokens
        assert prompt_tokens(whole) == prompt_tokens(streamed)
        return whole

    return checked


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_reply_says_why_it_stopped(ask):
    replies = [ask("Hi"), ask("Hi", max_tokens=1), ask("Hi", stop_sequences=["x", ", fr"])]
    assert [(r.content[0].text, r.stop_reason, r.stop_sequence) for r in replies] == [
        ("Hello there, friend.", "end_turn", None),
        ("Hello", "max_tokens", None),
        ("Hello there", "stop_sequence", ", fr"),
    ]
    room = 4096 - prompt_tokens(replies[0])
    assert ask("Hi" + "a" * (room - 1)).stop_reason == "model_context_window_exceeded"


def test_thinking_and_calls_are_blocks(ask):
    reply = ask("Rome?", tools=TOOLS, thinking=THINK)
    thinking, call = reply.content
    assert thinking.thinking == "Let me see." and thinking.signature
    assert (call.name, call.input, reply.stop_reason) == ("weather", {"city": "Rome"}, "tool_use")
    text, *calls = ask("(two calls)", tools=TOOLS).content
    assert [text.text, *(call.input["city"] for call in calls)] == ["I will look.", "Rome", "Oslo"]


def test_thinking_is_off_unless_it_is_asked_for(assistant, ask):
    messages = [{"role": "user", "content": "Hi"}]
    on, off = (chat_tokens(assistant, messages, reasoning_effort=e) for e in ("high", "none"))
    assert on != off == prompt_tokens(ask("Hi"))
    assert on == prompt_tokens(ask("Hi", thinking={"type": "adaptive"}))


def test_a_call_that_is_cut_off_is_not_made_up(client):
    reply = client.messages.create(**asking("(long call)", tools=TOOLS, max_tokens=2))
    assert reply.stop_reason == "max_tokens" and LONG.strip() in reply.content[0].text


def test_blocks_give_the_prompt_of_the_same_chat(assistant, client, ask):
    thinking = {"type": "thinking", "thinking": "Let me see.", "signature": "another server's"}
    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Rome"}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "sun"}],
    }
    system = ["x-anthropic-billing-header: cch=1;", "Be brief."]
    request = {
        "system": [
            {"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in system
        ],
        "messages": [
            {"role": "user", "content": "Rome?"},
            {"role": "assistant", "content": [thinking, call]},
            {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
        ],
        "tools": TOOLS,
        "thinking": THINK,
    }
    chat = [*weather_chat(), {"role": "user", "content": "Well?"}]
    tokens = chat_tokens(assistant, chat, tools=[{"type": "function", "function": FUNCTION}])
    assert prompt_tokens(ask("", **request)) == tokens
    assert client.messages.count_tokens(model="claude", **request).input_tokens == tokens


def test_a_last_message_of_the_assistant_is_continued(assistant, ask):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    tokens = chat_tokens(assistant, messages, continue_final_message=True, reasoning_effort="none")
    assert prompt_tokens(ask("", messages=messages)) == tokens


def test_a_text_model_is_told_of_a_picture_in_a_result(assistant):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [picture]}
    reply = post(assistant, "/v1/messages", **asking([result]))
    assert reply.json()["content"] == [{"type": "text", "text": "It is sunny."}]
    assert "picture" in reply.headers["x-modelbay-notice"]
    assert "takes no pictures" in post(assistant, "/v1/messages", **asking([picture])).text


def test_formats_and_forced_calls_bind(ask):
    form = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert ask("Hi", output_config=form).content[0].text.strip() == "7"
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"name": name, "input_schema": empty} for name in ("one", "two")]
    (call,) = ask("Hi", tools=tools, tool_choice={"type": "tool", "name": "two"}).content
    assert (call.name, call.input) == ("two", {})


def test_a_prompt_that_is_too_long_is_counted_but_refused(client):
    request = asking("a" * 5000)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**request, stream=True)
    del request["max_tokens"]
    assert 5000 < client.messages.count_tokens(**request).input_tokens < 5100


def test_errors_have_anthropics_form(client):
    pdf = {"type": "document", "source": {"type": "base64", "data": ""}}
    for asker, request, kind, words in [
        (client.with_options(api_key="wrong"), asking("Hi"), "authentication_error", "x-api-key"),
        (client, asking("Hi", model="no/model"), "not_found_error", "not served"),
        (client, asking([pdf]), "invalid_request_error", "messages[0].content[0].source.type"),
        (client, asking("Hi", stop_sequences=7), "invalid_request_error", "stop_sequences must"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            asker.messages.create(**request)
        body = anthropic.types.ErrorResponse.model_validate(caught.value.body)
        assert body.error.type == kind and words in body.error.message
        assert body.request_id == caught.value.request_id


def test_the_models_are_listed(client):
    (model,) = client.models.list()
    checked = anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (checked.id, checked.max_input_tokens) == ("assistant", 4096)
    assert client.models.retrieve("assistant") == model
