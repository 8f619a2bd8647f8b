"""Where a model runs."""

import contextlib
from pathlib import Path

import attrs

from modelbay.errors import RequestError
from modelbay.target import Target, choose_isa


@attrs.frozen
class Device:
    name: str
    target: Target

    def free_memory(self) -> int:
        """What the system could give this process, within its container's limit."""
        import psutil

        free = psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError, KeyError):
            group = Path("/sys/fs/cgroup")
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
        return free


def open_device(name: str) -> Device:
    """The device that `--device` names."""
    if name not in ("auto", "cpu"):
        raise RequestError(f"The device {name!r} is not supported. Use cpu or auto.")
    return Device("cpu", choose_isa())
