"""A reply on a terminal, and in a pipe."""

import io
import itertools
import re
import sys

import pytest

from modelbay.cli import live_markdown
from modelbay.cli.transcript import Transcript

HEIGHT = 8
CODE = [f"print({number})" for number in range(2 * HEIGHT)]
REPLY = "\n".join(
    [
        "# Title\n\nA **bold** List<T>,\nand [a link](http://localhost/a).\n",
        "1. one\n\n2. two\n",
        "```python",
        *CODE,
        "```\nThe end.",
    ]
)


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """The screen and its scrollback, after the sequences with which rich redraws."""
        lines, row = [""], 0
        for piece in re.split(r"(\x1b\[[?\d;]*\w|[\r\n])", self.getvalue()):
            if piece == "\n":
                row += 1
                lines += [""] * (row == len(lines))
            elif piece == "\x1b[1A":
                row = max(row - 1, len(lines) - HEIGHT, 0)
            elif piece == "\x1b[2K":
                lines[row] = ""
            elif not piece.startswith(("\x1b[", "\r")):
                lines[row] += piece
        return "\n".join(lines).rstrip("\n").split("\n")


@pytest.fixture
def on_terminal(monkeypatch):
    def show(pieces, thinking=None, markdown=True):
        terminal = Terminal()
        with monkeypatch.context() as patch:
            for name, value in {"TERM": "xterm", "COLUMNS": 60, "LINES": HEIGHT}.items():
                patch.setenv(name, str(value))
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            # Each reading of this clock is far later than the last, so every piece is drawn.
            patch.setattr(live_markdown, "monotonic", (20**n for n in itertools.count()).__next__)
            transcript = Transcript(markdown=markdown)
            transcript.add(None, thinking)
            for piece in pieces:
                transcript.add(piece)
            transcript.end()
        return terminal

    return show


@pytest.mark.parametrize("size", [3, len(REPLY)])
def test_markdown_is_rendered_once_however_it_arrives(on_terminal, size):
    pieces = [REPLY[start : start + size] for start in range(0, len(REPLY), size)]
    terminal = on_terminal(pieces, thinking="Hm.")
    assert terminal.lines() == [
        *("Thinking...", "Hm.", "...done thinking.", ""),
        *("Title", "", "A bold List<T>,", "and a link (http://localhost/a).", ""),
        *(" 1 one", " 2 two", "", *CODE, "", "The end."),
    ]
    assert "\x1b[1mbold\x1b[0m" in terminal.getvalue()


@pytest.mark.parametrize("markdown", [True, False])
def test_a_reply_cannot_act_on_the_terminal(on_terminal, markdown):
    text = "\x1b]0;title\x07 \x9b2J \x1b[2J &#27;[2J <http://localhost/%1B%5B2J> `\x1b[2J`"
    terminal = on_terminal([text], thinking=text, markdown=markdown)
    assert not re.search("\x1b]|\x07|\x9b|\x1b\\[2J", terminal.getvalue())
    assert "".join(terminal.lines()).count("␛]0;title␇") == 2


def test_a_pipe_gets_the_answer_as_it_is(capsys):
    transcript = Transcript(markdown=True)
    transcript.add(REPLY, "Hm.")
    transcript.end()
    assert capsys.readouterr().out == f"{REPLY}\n"
