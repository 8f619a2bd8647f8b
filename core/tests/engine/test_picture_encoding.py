"""A tower runs beside the replies, and once for each picture."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import tiny
from PIL import Image
from served import wait_for

import modelbay
from modelbay.testing import write_example


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_example("modelbay-qwen", tmp_path_factory.mktemp("model"), "qwen3-vl")
    sizes = {"shortest_edge": 256, "longest_edge": 1 << 20}
    tiny.edit_json(folder / "preprocessor_config.json", size=sizes)
    with modelbay.Engine(folder, quantization="q0f32") as opened:
        yield opened


def ask(engine, text, colour, size=(40, 24), detail="auto", **fields):
    picture = {"type": "image", "image": Image.new("RGB", size, colour), "detail": detail}
    content = [{"type": "text", "text": text}, picture]
    messages = [{"role": "user", "content": content}]
    return engine.chat.completions.create(messages=messages, max_tokens=3, logprobs=True, **fields)


def test_a_picture_is_encoded_once_for_each_user(engine):
    before = engine.metrics()["pictures_total"]
    ask(engine, "One", "red")
    again = ask(engine, "Another start", "red")
    assert engine.metrics()["pictures_total"] == before + 1
    afresh = ask(engine, "Another start", "red", user="other")
    assert engine.metrics()["pictures_total"] == before + 2
    assert again.choices[0].logprobs == afresh.choices[0].logprobs
    assert ask(engine, "Another start", "blue").choices[0].logprobs != again.choices[0].logprobs


def test_replies_go_on_while_a_picture_is_encoded_and_an_abort_stops_it(engine, monkeypatch):
    future, begun = Future(), threading.Event()
    monkeypatch.setattr(engine._model.runner, "embed_picture", lambda *_: begun.set() or future)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ask, engine, "Slow", "green", request_id="slow")
        assert begun.wait(60)
        reply = engine.completions.create(prompt="Hi", max_tokens=20, ignore_eos=True)
        assert reply.usage.completion_tokens == 20 and not slow.done()
        engine.abort("slow")
    wait_for(future.cancelled)


def test_low_detail_takes_fewer_tokens(engine):
    low, usual = (ask(engine, "", "red", (160, 160), detail).usage for detail in ("low", "auto"))
    assert low.prompt_tokens <= usual.prompt_tokens - 140
    with pytest.raises(modelbay.RequestError, match="detail"):
        ask(engine, "", "red", detail="medium")
