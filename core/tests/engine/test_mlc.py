"""Programs written for MLC-LLM."""

import asyncio

import pytest
import tiny

from modelbay import AsyncMLCEngine, EngineConfig, MLCEngine, ModelbayError, RequestError

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 20}


@pytest.fixture(scope="module")
def expected(engine):
    return engine.chat.completions.create(messages=HELLO, **GREEDY).choices[0].message.content


def test_the_usual_program(tiny_llama, expected):
    model = str(tiny_llama)
    engine = MLCEngine(model)
    stream = engine.chat.completions.create(messages=HELLO, model=model, stream=True, **GREEDY)
    assert "".join(c.delta.content for response in stream for c in response.choices) == expected
    reply = engine.completions.create(
        prompt="a",
        max_tokens=3,
        logit_bias={tiny.END: 100},
        request_id="mine",
        extra_body={"debug_config": {"ignore_eos": True}},
    )
    assert (reply.id, reply.usage.completion_tokens) == ("mine", 3)
    engine.abort("mine")
    assert engine.metrics()["sequences_total"] == 2
    engine.terminate()
    with pytest.raises(ModelbayError, match="closed"):
        engine.completions.create(prompt="a")


def test_the_usual_asynchronous_program(tiny_llama, expected):
    async def program():
        engine = AsyncMLCEngine(str(tiny_llama), "cpu:0", mode="server")
        stream = await engine.chat.completions.create(messages=HELLO, stream=True, **GREEDY)
        text = "".join([response.choices[0].delta.content async for response in stream])
        await engine.abort("none")
        metrics = await engine.metrics()
        engine.terminate()
        return text, metrics["sequences_total"]

    assert asyncio.run(program()) == (expected, 1)


def test_the_config_is_honoured_or_noticed(tiny_llama, capsys):
    config = EngineConfig(prefix_cache_mode="disable")
    config.sliding_window_size = -1
    options = {"quantization": "q8", "context_window_size": 64, "enable_tracing": True}
    engine = MLCEngine(tiny_llama, engine_config=config, **options)
    notices = [line.split()[0] for line in capsys.readouterr().err.splitlines() if "effect" in line]
    assert notices == ["enable_tracing"]
    replies = [engine.completions.create(prompt=[1] * 60, ignore_eos=True) for _ in range(2)]
    assert replies[1].usage.total_tokens == 64
    assert replies[1].usage.prompt_tokens_details.cached_tokens == 0
    engine.terminate()


def test_a_draft_model(tiny_llama, expected):
    config = EngineConfig(speculative_mode="small_draft")
    engine = MLCEngine(tiny_llama, engine_config=config, draft_model=tiny_llama)
    reply = engine.chat.completions.create(messages=HELLO, **GREEDY)
    assert reply.choices[0].message.content == expected
    assert engine.metrics()["steps_total"] < reply.usage.completion_tokens
    engine.terminate()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (EngineConfig(mode="server"), "mode is 'local', but engine_config.mode is 'server'"),
        (EngineConfig(speculative_mode="small_draft"), "draft_model goes together"),
        (EngineConfig(speculative_mode="medusa"), "speculative_mode must be one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny_llama, config, words):
    with pytest.raises(RequestError, match=words):
        MLCEngine(tiny_llama, mode="local", engine_config=config)
