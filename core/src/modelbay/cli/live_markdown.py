"""Markdown on a terminal, rendered while it arrives."""

from collections.abc import Iterable
from time import monotonic
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.theme import Theme

from modelbay.cli.terminal import printable

# rich's own parser would drop whatever looks like HTML, such as the <T> of a generic type. A link's
# definition stays text, since the block that uses it may have been printed already.
_PARSER = MarkdownIt("js-default", {"html": False}).disable("reference")
# These suit light and dark terminals alike. rich's own put code on black.
_THEME = Theme({"markdown.code": "bold cyan", "markdown.code_block": "none"})
_LEAST_PAUSE_SECONDS = 0.05

Line = list[Segment]


class _Code(CodeBlock):
    """A code block without a margin, so that it can be copied from the screen as it is."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_light", word_wrap=True)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text  # rich would centre it.


class _Reply(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows its address.
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            _prepare(block.children or ())


def _prepare(tokens: Iterable[Token]) -> None:
    for token in tokens:
        if token.type == "softbreak":  # The lines of a poem or an address stay lines.
            token.type = "hardbreak"
        elif token.type == "image":
            token.type, token.tag, token.children = "text", "", None
            token.content = f"{token.content} ({token.attrs['src']})".lstrip()
        token.content = printable(token.content)  # The parser decodes %1B in an autolink.


class LiveMarkdown:
    """Renders streaming Markdown. Finished blocks are printed once; only the last is redrawn.

    The cursor cannot reach what has scrolled off, so the top of a block that is taller than the
    screen is printed permanently too.
    """

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console()
        self._console.push_theme(_THEME)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._pending = ""
        """The text from the start of the last block."""
        self._printed = 0
        """How many rendered lines of `_pending` are printed permanently."""
        self._follows_block = False
        self._next_drawing = 0.0

    def add(self, text: str) -> None:
        self._pending += printable(text)
        if (began := monotonic()) >= self._next_drawing:
            self._draw()
            now = monotonic()  # The model needs the cores: take at most a tenth of the time.
            self._next_drawing = now + max(_LEAST_PAUSE_SECONDS, 10 * (now - began))

    def end(self) -> None:
        self._live.update("")
        self._live.stop()
        self._print(self._render(self._pending)[self._printed :])

    def _draw(self) -> None:
        final: list[Line] = []
        if start := _start_of_last_block(self._pending):
            final = self._render(self._pending[:start])[self._printed :]
            self._pending, self._printed, self._follows_block = self._pending[start:], 0, True
        lines = self._render(self._pending)[self._printed :]
        overflow = max(len(lines) - max(self._console.height - 2, 1), 0)
        self._printed += overflow
        self._live.start()
        self._live.update(SegmentLines(lines[overflow:], new_lines=True))
        self._print(final + lines[:overflow])
        self._live.refresh()

    def _print(self, lines: list[Line]) -> None:
        if lines:
            self._console.print(SegmentLines(lines, new_lines=True), end="")

    def _render(self, text: str) -> list[Line]:
        lines = [*map(_trimmed, self._console.render_lines(_Reply(text), pad=False))]
        filled = [index for index, line in enumerate(lines) if line]
        if not filled:
            return []
        gap: list[Line] = [[]] if self._follows_block else []
        return gap + lines[filled[0] : filled[-1] + 1]


def _start_of_last_block(text: str) -> int:
    """The offset at which the last top-level block starts. An unfinished line is ignored, since it
    may yet turn out to belong to the block before it."""
    lines = text.split("\n")[:-1]
    tokens = _PARSER.parse("\n".join(lines))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0


def _trimmed(line: Line) -> Line:
    """Strip rich's trailing padding, which would be copied with the text and wrap on a resize."""
    while line and not line[-1].text.strip(" "):
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []
