"""Real clients make a call, send its result and read the answer, streamed and not."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest
from assistant import CITY, FUNCTION, KEY

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("stream", [False, True])]

ASK = [{"role": "user", "content": "How is it in Rome?"}]
ANSWER = "It is sunny."


@pytest.fixture(autouse=True)
def nothing_is_reported_elsewhere(monkeypatch):
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "OTEL_SDK_DISABLED", "DO_NOT_TRACK"):
        monkeypatch.setenv(name, "true")


@pytest.fixture
def weather():
    """The tool. It must be called once, for Rome."""
    asked = []

    def weather(city: str) -> str:
        """For a city."""
        asked.append(city)
        return "sun"

    yield weather
    assert asked == ["Rome"]


def test_openai_chat(assistant, weather, stream):
    def reply(messages):
        request = {"model": "any", "messages": messages}
        request["tools"] = [{"type": "function", "function": FUNCTION}]
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as chunks:
            return chunks.get_final_completion().choices[0].message

    with assistant.client(KEY) as client:
        (call,) = (first := reply(ASK)).tool_calls
        result = weather(**json.loads(call.function.arguments))
        last = reply([*ASK, first, {"role": "tool", "tool_call_id": call.id, "content": result}])
    assert last.content == ANSWER


def test_openai_responses(assistant, weather, stream):
    def reply(items):
        request = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]}
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    with assistant.client(KEY) as client:
        *_, call = output = reply(ASK).output
        result = {"call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
        last = reply([*ASK, *output, {"type": "function_call_output", **result}])
    assert last.output_text == ANSWER


def test_anthropic(assistant, weather, stream):
    import anthropic

    def reply(messages):
        request = {"model": "any", "max_tokens": 2048, "messages": messages}
        request["tools"] = [{"name": "weather", "input_schema": CITY}]
        request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        if not stream:
            return client.messages.create(**request).content
        with client.messages.stream(**request) as events:
            return events.get_final_message().content

    with anthropic.Anthropic(base_url=assistant.url, api_key=KEY, max_retries=0) as client:
        *_, call = blocks = reply(ASK)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        assert reply(ASK + turns)[0].text == ANSWER


def test_ollama(assistant, weather, stream):
    import ollama

    def reply(messages):
        given = client.chat("assistant", messages, tools=[weather], stream=stream)
        return [line.message for line in (given if stream else [given])]

    with ollama.Client(assistant.url, headers={"authorization": f"Bearer {KEY}"}) as client:
        (first,) = (message for message in reply(ASK) if message.tool_calls)
        result = weather(**first.tool_calls[0].function.arguments)
        last = reply([*ASK, first, {"role": "tool", "tool_name": "weather", "content": result}])
    assert "".join(message.content for message in last) == ANSWER


@pytest.mark.parametrize("route", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents(assistant, weather, route, stream):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{assistant.url}/v1", api_key=KEY) as client:
            model = getattr(agents, route)("any", client)
            agent = agents.Agent("a", tools=[agents.function_tool(weather)], model=model)
            if not stream:
                return await agents.Runner.run(agent, ASK)
            result = agents.Runner.run_streamed(agent, ASK)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert asyncio.run(run()).final_output == ANSWER


@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any", "anthropic:any"])
def test_pydantic_ai(assistant, weather, model, stream, monkeypatch):
    import pydantic_ai

    for vendor, url in (("OPENAI", f"{assistant.url}/v1"), ("ANTHROPIC", assistant.url)):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)

    async def run():
        # The Messages API thinks only if it is asked to, and this model knows no other way.
        settings = {"anthropic_thinking": {"type": "adaptive"}}
        async with pydantic_ai.Agent(model, tools=[weather], model_settings=settings) as agent:
            if not stream:
                return (await agent.run(ASK[0]["content"])).output
            async with agent.run_stream(ASK[0]["content"]) as result:
                return await result.get_output()

    pydantic_ai.Agent.instrument_all(False)
    assert asyncio.run(run()) == ANSWER


@pytest.mark.parametrize("mode", ["TOOLS", "RESPONSES_TOOLS"])
def test_instructor(assistant, mode, stream):
    """It forces a call. A reply that its validator refuses gets a result that says why."""
    import instructor

    seen = []

    class Place(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")
        city: Literal["Rome"]

        @pydantic.field_validator("city")
        @classmethod
        def refuse_the_first(cls, city):
            seen.append(city)
            assert stream or len(seen) > 1, "say it again"
            return city

    with assistant.client(KEY) as client:
        patched = instructor.from_openai(client, mode=getattr(instructor.Mode, mode))
        request = {"model": "any", "messages": list(ASK), "response_model": Place}
        place = list(patched.create_partial(**request))[-1] if stream else patched.create(**request)
    assert place.city == "Rome" and (stream or seen == ["Rome", "Rome"])
