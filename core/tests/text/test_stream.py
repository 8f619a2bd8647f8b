import random

import pytest

import modelbay
from modelbay.text.stream import TextStream


@pytest.fixture(scope="module")
def vocabulary(tiny_llama):
    return modelbay.load_tokenizer(tiny_llama)._vocabulary


def test_an_emoji_is_sent_only_when_whole(vocabulary):
    stream = TextStream(vocabulary)
    assert [stream.add(byte) for byte in "a😀".encode()] == ["a", "", "", "", "😀"]
    assert stream.add("😀".encode()[0]) + stream.finish() == ""


def test_the_formats_opening_is_left_out(vocabulary):
    for text, expected in (("\n\nHi", "\nHi"), ("Hi\n", "Hi\n")):
        stream = TextStream(vocabulary, reply_prefix="\n")
        assert "".join(map(stream.add, text.encode())) + stream.finish() == expected


def test_a_stream_is_the_text_up_to_the_first_stop_string(vocabulary):
    chance = random.Random(0)
    for _ in range(2000):
        text, *stops = (
            "".join(chance.choices("abé😀", k=chance.randint(1, n))) for n in (14, 4, 4)
        )
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        stream, sent = TextStream(vocabulary, stops), ""
        for byte in text.encode():
            sent += "" if stream.stop else stream.add(byte)
        assert sent + stream.finish() == (text[: min(ends)[1]] if ends else text)
