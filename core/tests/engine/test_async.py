import asyncio

import pytest
from served import wait_for

import modelbay

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 20}
# So many sequences take far longer than a test needs to interrupt them.
ENDLESS = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(tiny_llama):
    engine = modelbay.AsyncEngine(tiny_llama, quantization="q8", mode="local")
    yield engine
    asyncio.run(engine.close())


def tokens_once_idle(engine):
    names = ("sequences_running", "sequences_waiting", "kv_pages_in_use")
    wait_for(lambda: not any(engine.metrics()[name] for name in names))
    return engine.metrics()["generated_tokens_total"]


def test_concurrent_replies_are_those_of_the_plain_engine(running, engine):
    prompts = ["one", "two", "three", "four", "five"]

    async def all_at_once():
        replies = (running.completions.create(prompt=prompt, **GREEDY) for prompt in prompts)
        return [reply.choices[0].text for reply in await asyncio.gather(*replies)]

    expected = engine.completions.create(prompt=prompts, **GREEDY)
    assert asyncio.run(all_at_once()) == [choice.text for choice in expected.choices]


def test_a_stream_adds_up_to_the_reply(running, engine):
    async def streamed():
        request = {"messages": HELLO, "stream_options": {"include_usage": True}, **GREEDY}
        return [c async for c in await running.chat.completions.create(stream=True, **request)]

    *chunks, last = asyncio.run(streamed())
    expected = engine.chat.completions.create(messages=HELLO, **GREEDY)
    assert (
        "".join(c.choices[0].delta.content for c in chunks) == expected.choices[0].message.content
    )
    assert last.usage.total_tokens == expected.usage.total_tokens


def test_embeddings(running, engine):
    reply = asyncio.run(running.embeddings.create(input="one"))
    assert reply.data[0].embedding == engine.embeddings.create(input="one").data[0].embedding


def test_a_bad_request_fails_before_its_stream(running):
    with pytest.raises(modelbay.RequestError, match="top_p must be"):
        asyncio.run(running.completions.create(prompt="a", stream=True, extra_body={"top_p": 2}))


async def cancel_the_task(engine):
    task = asyncio.create_task(engine.completions.create(**ENDLESS))
    while not engine.metrics()["sequences_running"]:
        await asyncio.sleep(0.001)
    task.cancel()


async def close_the_stream(engine):
    async with await engine.completions.create(stream=True, **ENDLESS) as stream:
        await anext(stream)


async def abandon_the_stream(engine):
    await anext(await engine.completions.create(stream=True, **ENDLESS))


async def abort(engine):
    with pytest.raises(modelbay.ModelbayError, match="aborted"):
        async for _ in await engine.completions.create(stream=True, request_id="x", **ENDLESS):
            await engine.abort("x")


@pytest.mark.parametrize("leave", [cancel_the_task, close_the_stream, abandon_the_stream, abort])
def test_leaving_frees_the_place(running, leave):
    before = tokens_once_idle(running)
    asyncio.run(leave(running))
    assert tokens_once_idle(running) - before < 128 * 1000 / 2


def test_closing_fails_the_requests_in_flight(tiny_llama):
    async def interrupted():
        async with modelbay.AsyncEngine(tiny_llama, quantization="q8", mode="local") as engine:
            stream = await engine.completions.create(stream=True, **ENDLESS)
            await anext(stream)
        return [chunk async for chunk in stream]

    with pytest.raises(modelbay.ModelbayError, match="closed before the reply was complete"):
        asyncio.run(interrupted())
