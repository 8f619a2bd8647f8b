"""Prints a streamed reply to the terminal, and collects its text."""

import os
import sys
from typing import TYPE_CHECKING, TextIO

import click

from modelbay.cli.terminal import printable

if TYPE_CHECKING:
    from modelbay.cli.live_markdown import LiveMarkdown


class Transcript:
    """One reply. Thinking goes to standard error, dimmed, so that a pipe gets only the answer.

    With `markdown`, the answer is rendered if it goes to a terminal that can redraw it.
    """

    def __init__(self, *, markdown: bool = False) -> None:
        self.thinking: list[str] = []
        self.answer: list[str] = []
        self._in_thinking = False
        self._renders = markdown and _is_terminal(sys.stdout) and os.getenv("TERM") != "dumb"
        self._live: LiveMarkdown | None = None

    def add(self, text: str | None, thinking: str | None = None) -> None:
        if thinking:
            self.thinking.append(thinking)
            self._end_markdown()
            heading = "" if self._in_thinking else "Thinking...\n"
            click.secho(heading + _for(sys.stderr, thinking), nl=False, err=True, dim=True)
            self._in_thinking = True
        if text:
            self.answer.append(text)
            self._end_thinking("\n...done thinking.\n")
            if self._renders:
                self._markdown().add(text)
            else:
                click.echo(_for(sys.stdout, text), nl=False)

    def end(self) -> None:
        self._end_thinking("")
        self._end_markdown()
        click.echo()

    def _markdown(self) -> "LiveMarkdown":
        from modelbay.cli.live_markdown import LiveMarkdown

        self._live = self._live or LiveMarkdown()
        return self._live

    def _end_markdown(self) -> None:
        if self._live:
            self._live.end()
            self._live = None

    def _end_thinking(self, line: str) -> None:
        if self._in_thinking:
            click.secho(line, err=True, dim=True)
            self._in_thinking = False


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _for(stream: TextIO | None, text: str) -> str:
    return printable(text) if _is_terminal(stream) else text
