from types import SimpleNamespace

import pytest

from modelbay.plugin import PictureSlot
from modelbay_llava.prompt import Renderer

CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "image"}]},
    {"role": "assistant", "content": "B"},
    {"role": "user", "content": [{"type": "image"}]},
]


def rendered(template, tag):
    """Over a vocabulary of characters, in which `^` is the BOS token."""

    def encode(text, add_special_tokens):
        return [*map(ord, "^" * add_special_tokens + text.replace("<image>", "@"))]

    def show(part):
        if isinstance(part, PictureSlot):
            return f"[{part.index}]"
        return part if isinstance(part, str) else chr(part)

    vocabulary = SimpleNamespace(encode=encode, token_id=lambda name: tag)
    return "".join(map(show, Renderer(vocabulary, template)(CHAT, None)))


@pytest.mark.parametrize("tag", [ord("@"), None])
def test_without_a_template(tag):
    assert rendered(None, tag) == "^USER: [0]\nA ASSISTANT: B USER: [1]\nASSISTANT:"


def test_a_template_of_parts_gets_strings_as_parts():
    def template(messages, tools):
        return "|".join(part.get("text", "<image>") for m in messages for part in m["content"])

    assert rendered(template, ord("@")) == "^A|[0]|B|[1]"


def test_a_template_of_strings_gets_parts_as_strings():
    def template(messages, tools):
        return "|".join(str(message["content"]) for message in messages)

    assert rendered(template, ord("@")) == "^A[0]\n|B|[1]\n"
