"""A program that keeps a Ray node on loopback for as long as its standard input is open.

It prints the cluster's address. Its argument is JSON: parameters of the node, which joins another
if they have a `gcs_address`. `local.LocalRay` gives it the environment that it needs.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import sys
import tempfile

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

from modelbay.json_types import JsonObject

_OBJECT_STORE_BYTES = 1 << 30  # It holds a few steps' rows; untouched, it takes no memory.


class _Node(Node):
    def start_api_server(self, **_: object) -> None:
        """Do not start it. Even with the dashboard and usage statistics off, that process queries
        the metadata addresses of three clouds to learn where it runs. No public setting prevents
        that."""


def _start(folder: str, given: JsonObject) -> Node:
    usual = {
        "node_ip_address": "127.0.0.1",
        "temp_dir": folder,
        "include_dashboard": False,
        "include_log_monitor": False,
        "no_monitor": True,
        "object_store_memory": min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 4),
        "min_worker_port": 0,
        "max_worker_port": 0,
    }
    # On a machine with a TPU, Ray would ask the cloud's metadata address about it.
    given["resources"] = {"TPU": 0} | given.get("resources", {})
    head = "gcs_address" not in given
    return _Node(RayParams(**usual | given), head, shutdown_at_exit=False, spawn_reaper=True)


def _main(parameters: str) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # A service manager signals every process, but this one must stay to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    folder = tempfile.mkdtemp(prefix="ray")  # Short, since it holds Unix sockets.
    try:
        node = _start(folder, json.loads(parameters))
        print(node.gcs_address, file=answer, flush=True)
        while not select.select([sys.stdin], [], [], 1)[0] and not node.dead_processes():
            pass
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _kill_descendants() -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for process in psutil.Process().children():
        process.wait()


if __name__ == "__main__":
    _main(sys.argv[1])
    os._exit(0)
