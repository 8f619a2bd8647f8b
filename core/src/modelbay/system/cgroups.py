"""The limits of Linux's control groups, which is how containers and systemd limit a process.

Versions 1 and 2 are read. A limit may stand on the process's own group or on any group above it.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")
_UNLIMITED = 1 << 62  # Version 1 writes a number just under 2⁶³ for no limit.


class Memory(NamedTuple):
    free: int
    limit: int


def memory() -> Memory | None:
    """The free bytes and the limit of the cgroup with the least free, or `None` if none has a
    limit.

    The page cache counts as free, since the kernel can drop it.
    """
    found = []
    for group, unified in _groups("memory"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int(
                (group / ("memory.max" if unified else "memory.limit_in_bytes")).read_text()
            )
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            anonymous, shared = ("anon", "shmem") if unified else ("total_rss", "total_shmem")
            used = int(usage[anonymous]) + int(usage.get(shared, 0))
            if limit < _UNLIMITED:
                found.append(Memory(max(limit - used, 0), limit))
    return min(found, default=None)


def cores() -> float | None:
    """The smallest quota of CPU time, in cores."""
    found = []
    for group, unified in _groups("cpu"):
        names = ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(n) for name in names for n in (group / name).read_text().split())
            if quota > 0:
                found.append(quota / period)
    return min(found, default=None)


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and those above it, and whether each is of version 2."""
    try:
        memberships = (PROCESS / "cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (PROCESS / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        unified = not controllers
        if not unified and controller not in controllers.split(","):
            continue
        for mount in mounts:
            places, _, details = mount.partition(" - ")
            kind, *_, options = details.split()
            if kind != ("cgroup2" if unified else "cgroup"):
                continue
            if not unified and controller not in options.split(","):
                continue
            # A container often mounts only its own group, so the mount's root is part of the path.
            root, point = (Path(_unescape(each)) for each in places.split()[3:5])
            inner = Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path()
            for each in (inner, *inner.parents):
                yield point / each, unified


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
