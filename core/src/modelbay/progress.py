"""Notices and progress bars, all on stderr."""

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm

on_notice: Callable[[str], None] | None = None
"""If set, receives the notices in place of stderr. The server logs them."""
on_stage: Callable[[str, float | None], None] | None = None
"""If set, receives each long stage's title and the fraction that is done, if known."""


def notice(text: str) -> None:
    if on_notice is not None:
        on_notice(text)
    elif sys.stderr is not None:
        with contextlib.suppress(OSError):  # A full or closed stderr is no reason to stop the work.
            print(text, file=sys.stderr, flush=True)


def stage(title: str, done: float | None = None) -> None:
    if on_stage is not None:
        on_stage(title, done)


def bar(title: str, total: int | None, **options: object) -> "tqdm":
    """A tqdm progress bar. Without a terminal, only the title is printed."""
    from tqdm import tqdm

    class Bar(tqdm):
        def update(self, n: float = 1) -> None:
            if self.disable:  # tqdm does not count while it shows nothing.
                self.n: float = self.n + n
            super().update(n)
            stage(title, self.n / total if total else None)

    if not on_terminal():
        notice(f"{title}...")
    stage(title, 0 if total else None)
    return Bar(desc=title, total=total, disable=not on_terminal(), leave=False, **options)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def in_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
