"""What a check found."""

import textwrap
from typing import Literal

import attrs


@attrs.frozen
class Result:
    check: str
    status: Literal["passed", "failed", "skipped", "unavailable"]
    """`skipped`: it does not apply. `unavailable`: it applies, but needs a missing package."""
    message: str
    """For a failure, what to change."""
    example: str | None = None
    traceback: str | None = None
    """Of the exception behind a failure, if there was one."""

    def __str__(self) -> str:
        title = f"{self.example}: {self.check}" if self.example else self.check
        width = len(self.example) + 26 if self.example else 10
        if self.status != "failed":
            return f"  {self.status:<8} {title:<{width}} {self.message}".rstrip()
        return f"  FAILED   {title}\n{textwrap.indent(self.message, ' ' * 11)}"


@attrs.frozen
class Report:
    plugin: str
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def passed(self) -> bool:
        return not self.failures
