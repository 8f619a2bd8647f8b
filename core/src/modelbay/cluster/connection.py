"""This process's connection to Ray. There can be only one, so every engine shares it."""

import atexit
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from modelbay.cluster.local import local_address, require, split_address
from modelbay.errors import ModelbayError, RequestError, describe
from modelbay.system import native

_PATIENCE_SECONDS = 10
_lock = threading.Lock()
_joined: str | None = None
_head = ("", 0)
_inherited = False


def connect(address: str | None) -> None:
    """Join the Ray at `address`. Without one, use this process's current Ray, or a local one.

    Call this before importing Ray, which reads its settings from the environment only once.
    """
    global _head, _joined
    require("ray")
    if _inherited:
        raise ModelbayError(
            "This process was forked from one that uses Ray, whose connection does not survive a "
            "fork. Start it with multiprocessing's spawn method, or fork before the first engine."
        )
    with _lock:
        if not _is_connected():
            address = address or local_address()
            _join(address)
            _joined = address
        elif _joined and address not in (None, "auto", _joined):
            raise RequestError(
                f"This process already uses the Ray at {_joined}, and can use no other. Start "
                f"the engine for {address} in a process of its own."
            )
        _head = split_address(sys.modules["ray"].get_runtime_context().gcs_address)


def is_answering() -> bool:
    """Whether the cluster's head node is reachable. Without it, calls to Ray block, and after a
    minute Ray ends this process."""
    try:
        socket.create_connection(_head, _PATIENCE_SECONDS).close()
    except OSError:
        return False
    return True


def leave() -> None:
    """Drop the connection to a cluster that has gone, so that another can be made."""
    global _joined
    with _lock:
        if _is_connected():
            sys.modules["ray"].shutdown()
        _joined = None


def _leave_to_parent() -> None:
    global _inherited
    if _joined:
        _inherited = True
        atexit.unregister(sys.modules["ray"].shutdown)


native.after_fork(_leave_to_parent)


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _join(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    import ray
    from ray._private import auto_init_hook, ray_constants

    # Else a call after a shutdown would start a Ray with all of its defaults.
    auto_init_hook.enable_auto_connect = False
    # Else Ray finds this machine's address by a route to the internet. Its node already knows it.
    ray_constants.ENABLE_RAY_CLUSTER = False
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    job = ray.job_config.JobConfig()
    job._py_driver_sys_path = _StaysEmpty()
    try:
        with _keeping_sigterm():
            ray.init(address, job_config=job, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        ray.shutdown()
        raise ModelbayError(
            f"Cannot join the Ray cluster at {address} ({describe(error)}). This machine must be "
            "one of its nodes (`ray start --address`), with its versions of Ray and Python, and "
            "its token if it has one."
        ) from error
    atexit.register(ray.shutdown)  # Before a local Ray ends, whenever Ray was imported.


def _check_reachable(address: str) -> None:
    """Fail quickly if nothing listens there. Ray itself would retry for minutes."""
    try:
        socket.create_connection(split_address(address), _PATIENCE_SECONDS).close()
    except OSError as error:
        raise ModelbayError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Start one with "
            "`ray start --head`, or leave the address out to use this machine alone."
        ) from error


class _StaysEmpty(list[str]):
    """Replaces the `sys.path` that Ray passes to workers. They would otherwise import from the
    working directory, which may be a model's folder."""

    def extend(self, _: object) -> None:
        pass


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restore this process's SIGTERM handler, which `ray.init` replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
