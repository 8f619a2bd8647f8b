"""A streamed reply on the terminal."""

import click


class Transcript:
    """Thinking goes to standard error, dimmed, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self.thinking: list[str] = []
        self.answer: list[str] = []
        self._in_thinking = False

    def add(self, text: str | None, thinking: str | None = None) -> None:
        if thinking:
            heading = "" if self._in_thinking else "Thinking...\n"
            click.secho(heading + thinking, nl=False, err=True, dim=True)
            self.thinking.append(thinking)
            self._in_thinking = True
        if text:
            self._end_thinking("\n...done thinking.\n")
            click.echo(text, nl=False)
            self.answer.append(text)

    def end(self) -> None:
        self._end_thinking("")
        click.echo()

    def _end_thinking(self, line: str) -> None:
        if self._in_thinking:
            click.secho(line, err=True, dim=True)
            self._in_thinking = False
