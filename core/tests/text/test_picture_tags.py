"""Each kind of template that publishers ship puts a picture's slot where its part was."""

import pytest

from modelbay.plugin import Conversation, PictureSlot, PictureTag
from modelbay.text.picture_tags import placing_pictures


def of_parts(content):
    return "".join(part.get("text", "<pic>") for part in content if isinstance(part, dict))


def of_strings(content):
    return content if isinstance(content, str) else ""


@pytest.mark.parametrize("write", [of_parts, of_strings, lambda c: of_parts(c) + of_strings(c)])
def test_no_text_and_no_picture_is_lost(write):
    def render(messages, tools):
        return "|".join(write(message["content"]) for message in messages)

    tag = PictureTag(text="<pic>", before="[", after="]")
    conversation = placing_pictures(Conversation(render=render, picture_tag=tag))
    parts = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
    messages = [{"role": "system", "content": "Look"}, {"role": "user", "content": parts}]
    expected = ["Look|[", PictureSlot(0), "]and[", PictureSlot(1), "]"]
    assert conversation.render(messages, None) == expected
