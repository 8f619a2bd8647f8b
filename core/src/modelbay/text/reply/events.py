"""What the parser reports."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

Kind = Literal["thinking", "text", "call", "arguments"]


class Event(NamedTuple):
    """A piece of thinking or of text, a call's name, or a piece of the last call's JSON."""

    kind: Kind
    text: str


def merged(events: Iterable[Event]) -> list[Event]:
    """With each run of pieces as one."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in events:
        if runs and runs[-1][0] == kind != "call":
            runs[-1][1].append(text)
        else:
            runs.append((kind, [text]))
    return [Event(kind, "".join(texts)) for kind, texts in runs]
