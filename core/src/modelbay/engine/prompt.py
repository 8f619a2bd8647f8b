"""A chat to the tokens that the model sees."""

from collections.abc import Sequence
from typing import Any

from modelbay.engine.model import LoadedModel
from modelbay.engine.sequence import Picture
from modelbay.errors import RequestError
from modelbay.plugin import Tool
from modelbay.text.messages import read_messages


def chat_prompt(
    model: LoadedModel, given: Any, tools: Sequence[Tool] | None
) -> tuple[list[int], list[Picture]]:
    messages, sources = read_messages(given)
    if sources:
        raise RequestError(f"{model.name} takes no pictures.", param="messages")
    parts = model.tokenizer._encode_parts(model.tokenizer._render(messages, tools))
    tokens = [part for part in parts if isinstance(part, int)]
    model.check_ids(tokens, "messages")
    model.check_length(len(tokens), True, "messages")
    return tokens, []
