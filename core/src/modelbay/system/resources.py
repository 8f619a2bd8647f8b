"""The memory and the cores that this process may use, and what to say when a limit is reached."""

import contextlib
import errno
import math
import os
import re
from collections.abc import Iterator

from modelbay.errors import ModelbayError, RequestError, causes
from modelbay.progress import in_bytes
from modelbay.system import cgroups, native

# Native libraries report a lack of memory only in words.
_OUT_OF_MEMORY = re.compile(
    "bad_alloc|Cannot allocate memory|failed to map segment|cannot map zero-fill|MemoryError"
)
# Under `ulimit -v` each thread costs address space for its stack and for malloc's arena.
_SPARE_ADDRESS_SPACE, _THREAD_ADDRESS_SPACE = 256 << 20, 72 << 20
_LEAST_ADDRESS_SPACE = 320 << 20


def prepare_libraries() -> None:
    """Fit OpenBLAS's thread count to this process's limits. Call it before NumPy is imported.

    NumPy's OpenBLAS starts a thread for each of the machine's cores, whatever the limits, and ends
    the process if it is refused the memory for them.
    """
    threads = usable_cores()
    if (size := native.address_space_limit()) is not None:
        if size < _LEAST_ADDRESS_SPACE:
            raise ModelbayError(
                f"`ulimit -v` limits this process to {in_bytes(size)}, but modelbay's own code "
                f"needs {in_bytes(_LEAST_ADDRESS_SPACE)}, and a model more. Raise that limit."
            )
        threads = min(threads, size // (4 * _THREAD_ADDRESS_SPACE))
    if threads < native.allowed_cores() and "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    return min(native.allowed_cores(), math.ceil(cgroups.cores() or 1 << 30))


def free_memory() -> int:
    """The bytes that the system could give this process, within all of its limits."""
    import psutil

    return min([psutil.virtual_memory().available, *(free for free, _ in _memory_limits())])


def free_shared_memory() -> int:
    """The bytes that this process and its children could get together."""
    import psutil

    group = cgroups.memory()
    return min([psutil.virtual_memory().available, *([group.free] if group else [])])


def memory_limit() -> str | None:
    """The limit that leaves this process less memory than the machine has free, in words."""
    import psutil

    free, limit = min(_memory_limits(), default=(math.inf, None))
    return limit if free < psutil.virtual_memory().available else None


def memory_limit_hint() -> str:
    """`memory_limit`, to be put at the end of a sentence about a lack of memory."""
    return f" ({limit})" if (limit := memory_limit()) else ""


def explain(error: BaseException) -> str | None:
    """A message with the cause and the fix, if a system limit or a full disk caused `error`."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "There is no space left on the device. Free some, or write somewhere else."
    return explain_limit(error)


def explain_limit(error: BaseException) -> str | None:
    """A message with the cause and the fix, if a system limit caused `error`.

    A limit can be hit anywhere, and the code that fails tends to blame something else, so the whole
    chain of causes is searched.
    """
    if isinstance(error, RequestError):  # It may quote a user's text, which could match by chance.
        return None
    text = "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes(error))
    if "Too many open files" in text:
        return (
            f"This process may have only {native.open_files_limit()} open files, which is too few. "
            "Raise the limit with `ulimit -n`, or with LimitNOFILE under systemd."
        )
    if "can't start new thread" in text:
        return (
            f"The system refuses another thread{memory_limit_hint()}. Raise the limit on memory or "
            "on processes (`ulimit -u`), or lower --threads."
        )
    if _OUT_OF_MEMORY.search(text):
        if limit := memory_limit():
            return f"Out of memory: {limit}. Raise that limit, or choose a smaller model."
        if not isinstance(error, ModelbayError):
            return "Out of memory. Close other programs, or choose a smaller model."
    return None


@contextlib.contextmanager
def limits_explained() -> Iterator[None]:
    """Turn a failure that a limit of the system caused into a `ModelbayError` that says so."""
    try:
        yield
    except Exception as error:
        if explanation := explain_limit(error):
            raise ModelbayError(explanation) from error
        raise


def _memory_limits() -> list[tuple[int, str]]:
    """Each limit's free bytes, and its description."""
    limits = []
    if (size := native.address_space_limit()) is not None:
        left = max(size - native.address_space(), 0)
        free = left - min(_SPARE_ADDRESS_SPACE + usable_cores() * _THREAD_ADDRESS_SPACE, left // 2)
        limits.append((free, f"`ulimit -v` limits this process to {in_bytes(size)}"))
    if group := cgroups.memory():
        limits.append(
            (group.free, f"its container or cgroup is limited to {in_bytes(group.limit)}")
        )
    return limits
