"""A private Ray for this process: on loopback, behind a token, and ended with the process."""

import atexit
import contextlib
import importlib.util
import json
import os
import secrets
import subprocess
import tempfile
import threading
import urllib.parse
from collections.abc import Mapping

from modelbay.errors import ModelbayError, RequestError
from modelbay.progress import notice
from modelbay.system import child, native
from modelbay.target import usable_cores

PLACE = "modelbay_place"
"""A Ray resource that only the local Ray has. Workers reserve it instead of cores, so that they can
share the cores."""

_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}
_lock = threading.Lock()
_shared: "LocalRay | None" = None


def require(module: str) -> None:
    """Raise unless `module` (`ray` or `torch`) can be used. Each has an extra of its name."""
    if not native.CAN_FORK:
        raise ModelbayError(
            "Running on several workers needs Linux or macOS. Use WSL, or leave out the options "
            "for stages, shards and Ray."
        )
    if importlib.util.find_spec(module) is None:
        raise ModelbayError(
            f"Running on several workers needs {module}, which is not installed. Install the "
            f"extra modelbay[{module}]; in a clone of the repository: "
            f"pip install './core[{module}]'"
        )


def split_address(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parsed = urllib.parse.urlsplit(f"//{address}")
        if parsed.hostname and parsed.port and parsed.netloc == address:
            return parsed.hostname, parsed.port
    raise RequestError(
        f"ray_address is {address!r}. Give the HOST:PORT that `ray start --head` printed, or auto.",
        param="ray_address",
    )


def local_address() -> str:
    """The local Ray's address. Starts one, unless the one from an earlier call still runs."""
    global _shared
    with _lock:
        if _shared is None or not _shared.running:
            if _shared is not None:
                _shared.close()
            notice("Starting Ray on this machine...")
            _shared = LocalRay({"num_cpus": usable_cores(), "resources": {PLACE: 4096}})
        return _shared.address


class LocalRay:
    """A Ray node, which `node.py` keeps running in a child process."""

    def __init__(
        self, parameters: Mapping[str, object], environment: Mapping[str, str] | None = None
    ) -> None:
        require("ray")
        # Ray runs any code that it is sent, and other users can reach loopback. It takes the
        # token from the environment, in this process and in a server's workers.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        if "RAY_AUTH_TOKEN_PATH" not in os.environ:
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                child.command("modelbay.cluster.node", json.dumps(parameters)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=child.environment() | _QUIET | dict(environment or {}),
                start_new_session=True,  # It must outlive a Ctrl-C, to clean up.
            )
            atexit.register(self.close)
            native.after_fork(lambda: atexit.unregister(self.close))  # Only the parent ends it.
            assert self._process.stdout is not None
            with self._process.stdout as answer:
                self.address = answer.readline().decode().strip()
            if not self.address:
                ending = child.describe_exit(self._process.wait())
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                raise ModelbayError(
                    f"Ray could not start on this machine: {lines[-1] if lines else ending}\n"
                    "Start one with `ray start --head`, and give --ray-address."
                )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        assert self._process.stdin is not None
        # Closing the pipe is not enough, since a forked child of this process may hold it open.
        with contextlib.suppress(OSError, ValueError), self._process.stdin as pipe:
            pipe.write(b"\n")
        if self._process.wait():  # It was killed, and Ray's agents would linger for a minute.
            native.kill_group(self._process.pid)
        atexit.unregister(self.close)
