"""A chat with pictures, as the publisher's processor encodes it."""

import itertools
import re
from collections.abc import Sequence

from modelbay.plugin import ChatTemplate, Message, PictureSlot, Prompt, Tool, Vocabulary

_TAG = re.compile(r"<\|image_([0-9]{1,4})\|>")


def render(
    vocabulary: Vocabulary,
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Tool] | None,
) -> Prompt:
    numbers = itertools.count(1)

    def tagged(message: Message) -> Message:
        if isinstance(message["content"], str):
            return message
        texts = (
            part["text"] if part["type"] == "text" else f"<|image_{next(numbers)}|>\n"
            for part in message["content"]
        )
        return {**message, "content": "".join(texts)}

    prompt: list[int | PictureSlot] = []
    for index, piece in enumerate(_TAG.split(template([*map(tagged, messages)], tools))):
        if index % 2:
            prompt.append(PictureSlot(int(piece) - 1))
        else:  # Each piece is encoded as a whole text, so a BOS token follows each picture.
            prompt += vocabulary.encode(piece, add_special_tokens=True)
    return prompt
