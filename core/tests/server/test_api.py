"""The routes, driven with the `openai` package and compared with an engine in this process."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import psutil
import pydantic
import pytest
import tiny
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from served import wait_for

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 24}
SWITCH = {
    "type": "function",
    "function": {
        "name": "switch",
        "parameters": {
            "type": "object",
            "properties": {"room": {"enum": ["hall", "attic"]}, "on": {"type": "boolean"}},
            "required": ["room", "on"],
            "additionalProperties": False,
        },
    },
}


def post(server, path, **body):
    return httpx.post(server.url + path, json=body, timeout=60)


def test_a_chat_reply_is_the_engines(server, client, engine):
    expected = engine.chat.completions.create(messages=HELLO, **GREEDY)
    reply = client.chat.completions.create(model="any name", messages=HELLO, **GREEDY)
    assert reply.choices[0].message.content == expected.choices[0].message.content
    assert reply.choices[0].finish_reason == expected.choices[0].finish_reason
    assert reply.usage.total_tokens == expected.usage.total_tokens
    assert reply.model == server.model


def test_a_stream_adds_up_to_the_reply_and_ends_with_the_usage(client, engine):
    request = {"messages": HELLO, "n": 2, "temperature": 1, "seed": 3, "max_tokens": 30}
    expected = engine.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        model="", stream=True, stream_options={"include_usage": True}, **request
    )
    for choice in expected.choices:
        deltas = [c.choices[0].delta for c in chunks if c.choices[0].index == choice.index]
        assert "".join(delta.content or "" for delta in deltas) == choice.message.content
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert last.choices == []
    assert last.usage.completion_tokens == expected.usage.completion_tokens


def test_replies_pass_the_openai_packages_validation(server):
    chat = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = ChatCompletion.model_validate(post(server, "/v1/chat/completions", **chat).json())
    response = post(server, "/v1/chat/completions", stream=True, **chat)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [ChatCompletionChunk.model_validate_json(e.removeprefix("data: ")) for e in events]
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == whole.choices[0].logprobs.content
    text = Completion.model_validate(post(server, "/v1/completions", prompt="a", **GREEDY).json())
    assert text.usage.prompt_tokens == 1


def test_echo_scores_each_prompt(client, engine):
    prompts = [tiny.random_ids(20, seed) for seed in range(3)]
    reply = client.completions.create(model="", prompt=prompts, max_tokens=0, echo=True, logprobs=1)
    for choice, ids in zip(reply.choices, prompts, strict=True):
        first, *others = choice.logprobs.token_logprobs
        assert first is None
        assert others == tiny.prompt_logprobs(engine, ids).tolist()


def test_concurrent_streams_do_not_mix(client, engine):
    def streamed(prompt):
        chunks = client.completions.create(model="", prompt=prompt, stream=True, **GREEDY)
        return "".join(chunk.choices[0].text for chunk in chunks)

    prompts = [tiny.random_ids(5 + seed, seed) for seed in range(16)]
    expected = engine.completions.create(prompt=prompts, **GREEDY)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(streamed, prompts)) == [choice.text for choice in expected.choices]


def test_mlcs_debug_config_ignores_the_end_token(server):
    request = {"prompt": "a", "max_tokens": 5, "logit_bias": {tiny.END: 100}}
    stopped = post(server, "/v1/completions", **request).json()
    went_on = post(server, "/v1/completions", debug_config={"ignore_eos": True}, **request).json()
    assert [r["usage"]["completion_tokens"] for r in (stopped, went_on)] == [1, 5]


def test_a_schema_is_obeyed(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        appealed: bool

    reply = client.chat.completions.parse(
        model="", messages=HELLO, response_format=Verdict, temperature=1, seed=1
    )
    assert json.loads(reply.choices[0].message.content).keys() == {"guilty", "appealed"}
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_a_tool_call_is_the_same_streamed_and_can_be_answered(client):
    request = {"model": "", "messages": HELLO, "tools": [SWITCH], "temperature": 0}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    choice = client.chat.completions.create(**request).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "switch")
    assert json.loads(call.function.arguments)["room"] in ("hall", "attic")
    with client.chat.completions.stream(**request) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name == "switch"
    assert json.loads(streamed.function.arguments) == json.loads(call.function.arguments)

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
    after = client.chat.completions.create(
        model="", messages=messages, tools=[SWITCH], max_tokens=1
    )
    assert after.usage.completion_tokens == 1


def test_embeddings_in_both_encodings(server, client, engine):
    texts = ["one", "and another"]
    expected = [item.embedding for item in engine.embeddings.create(input=texts).data]
    unpacked = client.embeddings.create(model="", input=texts)  # It asks for base64.
    plain = CreateEmbeddingResponse.model_validate(
        post(server, "/v1/embeddings", input=texts).json()
    )
    for reply in (unpacked, plain):
        np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-7)
    packed = post(server, "/v1/embeddings", input="one", encoding_format="base64").json()
    assert len(base64.b64decode(packed["data"][0]["embedding"])) == 4 * 96


def test_tokenize_and_detokenize(server, engine):
    expected = {"tokens": [104, 195, 169], "count": 3, "max_model_len": 1024}
    assert post(server, "/tokenize", prompt="hé").json() == expected
    assert post(server, "/tokenize", content="hé").json() == expected
    chat = post(server, "/tokenize", messages=HELLO).json()
    assert chat["tokens"] == engine.tokenizer.apply_chat_template(HELLO)
    offered = {"messages": HELLO, "tools": [SWITCH]}
    usage = engine.chat.completions.create(max_tokens=0, **offered).usage
    assert post(server, "/tokenize", **offered).json()["count"] == usage.prompt_tokens
    text = post(server, "/detokenize", tokens=[104, 195, 169, tiny.END]).json()
    assert text == {"prompt": "hé<|im_end|>", "content": "hé<|im_end|>"}


def test_models_and_health(server, client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len, model.takes_pictures) == (server.model, 1024, False)
    assert client.models.retrieve(server.model) == model
    with pytest.raises(openai.NotFoundError, match="Choose from"):
        client.models.retrieve("org/other")
    health = httpx.get(f"{server.url}/health")
    assert health.json() == {"status": "ok", "models": {server.model: "ready"}}


def test_metrics_count_requests_and_tokens(server, client):
    def requests(status):
        return server.metric("requests_total", route="/v1/completions", status=status) or 0

    good, bad, tokens = requests(200), requests(400), server.metric("prompt_tokens_total")
    client.completions.create(model="", prompt=[1] * 700, max_tokens=1)
    post(server, "/v1/completions", prompt=[])
    assert (requests(200), requests(400)) == (good + 1, bad + 1)
    wait_for(lambda: server.metric("prompt_tokens_total") >= tokens + 700)
    assert server.metric("worker_up") == 1


def test_the_front_process_loads_no_tvm(server):
    def has_tvm(process):
        return any("libtvm" in region.path for region in process.memory_maps())

    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("needs the processes' memory maps")
    assert has_tvm(server.worker())
    assert not has_tvm(psutil.Process(server.process.pid))
