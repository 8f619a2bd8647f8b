"""What a check found."""

import textwrap
from collections.abc import Sequence
from typing import Literal

import attrs

from modelbay.errors import ModelbayError, PluginError

EXACT = 1e-4
"""The error up to which two float32 results are the same. Rounding alone gives about 1e-6."""


class NotApplicableError(ModelbayError):
    """The model has nothing for this check to look at."""


class UnavailableError(ModelbayError):
    """The check applies, but there is nothing to compare with."""


@attrs.frozen
class Result:
    check: str
    status: Literal["passed", "failed", "skipped", "unavailable"]
    """`skipped`: it does not apply. `unavailable`: it applies but could not be made, which is no
    pass."""
    message: str
    """Unless it passed, what to change."""
    example: str | None = None
    traceback: str | None = None
    """Of the exception behind a failure, if there was one."""

    @property
    def is_open(self) -> bool:
        """Whether it stands in the way of a pass."""
        return self.status in ("failed", "unavailable")

    def __str__(self) -> str:
        title = f"{self.example}: {self.check}" if self.example else self.check
        width = len(self.example) + 26 if self.example else 10
        if not self.is_open:
            return f"  {self.status:<8} {title:<{width}} {self.message}".rstrip()
        return f"  {self.status.upper():<8} {title}\n{textwrap.indent(self.message, ' ' * 11)}"


@attrs.frozen
class Report:
    plugin: str
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.is_open]

    @property
    def passed(self) -> bool:
        return not self.failures


def verdict(results: Sequence[Result]) -> str:
    """The last line of a report."""
    statuses = [result.status for result in results]
    kinds = ("passed", "skipped", "unavailable", "failed")
    counts = ", ".join(f"{statuses.count(kind)} {kind}" for kind in kinds if kind in statuses)
    if "unavailable" in statuses and "failed" not in statuses:
        return f"{counts}. This is no pass: what could not be compared may be wrong."
    return counts


def within(error: float, advice: str, limit: float = EXACT) -> str:
    """What a check that passed has seen; otherwise raises with the `advice`."""
    if not error <= limit:
        raise PluginError(f"{advice} (The relative error is {error:.2g}; the limit is {limit:g}.)")
    return f"relative error {error:.1e}"
