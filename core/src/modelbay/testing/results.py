"""The results of checks, and the exceptions with which a check says that it cannot run."""

import textwrap
from collections.abc import Sequence
from typing import Literal

import attrs

from modelbay.errors import ModelbayError, PluginError

EXACT = 1e-4
"""The relative error up to which two float32 results are equal. Rounding alone gives about 1e-6."""


class NotApplicableError(ModelbayError):
    """The model has nothing for this check to look at."""


class UnavailableError(ModelbayError):
    """The check applies, but there is nothing to compare with."""


@attrs.frozen
class Result:
    check: str
    status: Literal["passed", "failed", "skipped", "unavailable"]
    """`skipped`: the check does not apply. `unavailable`: it applies but could not be run, which
    does not count as a pass."""
    message: str
    """What the check saw if it passed, and otherwise why not and what to change."""
    example: str | None = None
    traceback: str | None = None
    """The traceback of the exception behind a failure, if there was one."""

    @property
    def is_failure(self) -> bool:
        """Whether this result keeps the whole run from passing."""
        return self.status in ("failed", "unavailable")

    def __str__(self) -> str:
        title = f"{self.example}: {self.check}" if self.example else self.check
        width = len(self.example) + 26 if self.example else 10
        if not self.is_failure:
            return f"  {self.status:<8} {title:<{width}} {self.message}".rstrip()
        return f"  {self.status.upper():<8} {title}\n{textwrap.indent(self.message, ' ' * 11)}"


@attrs.frozen
class Report:
    plugin: str
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.is_failure]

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
    """Describe an error that is within `limit`. Otherwise raise a `PluginError` with `advice`."""
    if not error <= limit:
        raise PluginError(f"{advice} (The relative error is {error:.2g}; the limit is {limit:g}.)")
    return f"relative error {error:.1e}"
