"""The memory and the cores that this process may use, and what to say when a limit is reached."""

import errno
import math
import re

from modelbay.progress import in_bytes
from modelbay.system import cgroups, posix

_OUT_OF_MEMORY = re.compile(
    "bad_alloc|Cannot allocate memory|failed to map segment|Unable to allocate", re.IGNORECASE
)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return min(posix.allowed_cores(), math.ceil(cgroups.cores() or 1 << 30))


def free_memory() -> int:
    """The bytes that the system could give this process, within all of its limits."""
    import psutil

    return min([psutil.virtual_memory().available, *(free for free, _ in _memory_limits())])


def memory_limit() -> str | None:
    """The limit that leaves this process less memory than the machine has free, in words."""
    import psutil

    free, limit = min(_memory_limits(), default=(math.inf, None))
    return limit if free < psutil.virtual_memory().available else None


def memory_limit_hint() -> str:
    """`memory_limit`, to be put at the end of a sentence about a lack of memory."""
    return f" ({limit})" if (limit := memory_limit()) else ""


def explain(error: BaseException) -> str | None:
    """The cause and the way out, if a limit of the system is behind `error`."""
    number = error.errno if isinstance(error, OSError) else None
    if number == errno.EMFILE or "Too many open files" in str(error):
        return (
            f"This process may have only {posix.open_files_limit()} open files, which is too few. "
            "Raise the limit with `ulimit -n`, or with LimitNOFILE under systemd."
        )
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "There is no space left on the device. Free some, or write somewhere else."
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        limit = memory_limit()
        advice = "Raise that limit" if limit else "Close other programs"
        return f"Out of memory{memory_limit_hint()}. {advice}, or use a smaller model."
    if "can't start new thread" in str(error):
        return (
            f"The system refuses another thread{memory_limit_hint()}. Raise the limit on memory or "
            "on processes (`ulimit -u`), or lower --threads."
        )
    return None


def _memory_limits() -> list[tuple[int, str]]:
    """Each limit's free bytes, and its description."""
    limits = []
    if (size := posix.address_space_limit()) is not None:
        free = max(size - posix.address_space(), 0)
        limits.append((free, f"`ulimit -v` limits this process to {in_bytes(size)}"))
    if group := cgroups.memory():
        limits.append(
            (group.free, f"its container or cgroup is limited to {in_bytes(group.limit)}")
        )
    return limits
