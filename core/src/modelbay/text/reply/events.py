"""The events that the reply parser emits."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

EventKind = Literal["thinking", "text", "call", "arguments"]


class Event(NamedTuple):
    """A piece of thinking or of text, a call's name, or a piece of the last call's JSON."""

    kind: EventKind
    text: str


def merged(events: Iterable[Event]) -> list[Event]:
    """Join consecutive events of the same kind. Each call's name stays an event of its own."""
    runs: list[tuple[EventKind, list[str]]] = []
    for kind, text in events:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Event(kind, "".join(texts)) for kind, texts in runs]
