"""The chat format of the World models."""

from collections.abc import Sequence

from modelbay.plugin import Message, Tool

END_OF_TURN = "\n\n"
_SPEAKERS = {"system": "System", "assistant": "Assistant"}


def render(messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
    """Render a chat. A blank line ends a turn, so blank lines are removed from the messages."""
    turns = []
    for message in messages:
        lines = filter(str.strip, (message["content"] or "").splitlines())
        turns.append(f"{_SPEAKERS.get(message['role'], 'User')}: " + "\n".join(lines).strip())
    return END_OF_TURN.join([*turns, "Assistant:"])
