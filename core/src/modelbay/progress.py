"""What a user is told while waiting. All of it goes to stderr."""

import sys
from typing import Any


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def bar(title: str, total: int | None, **options: Any) -> Any:
    """A tqdm bar on a terminal; elsewhere one line."""
    from tqdm import tqdm

    if not on_terminal():
        notice(f"{title}...")
    return tqdm(desc=title, total=total, disable=not on_terminal(), leave=False, **options)


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def in_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
