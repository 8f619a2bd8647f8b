"""The process that holds one model: its engine, its tokenizer and its plugin."""

import contextlib
import json
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from modelbay import progress
from modelbay.server.failure import HttpError
from modelbay.server.model_memory import MemoryUse
from modelbay.server.wire import WorkerFrame, as_json
from modelbay.system import parent, resources
from modelbay.system.channel import frame

if TYPE_CHECKING:
    from modelbay.runtime.device import Device


class _Front:
    """The worker's connection to the front process. Any thread may write whole frames to it."""

    def __init__(self) -> None:
        self.channel, self._lock = parent.connect(), threading.Lock()
        self._stage: object = None

    def write(self, frames: bytes) -> None:
        with self._lock:
            self.channel.socket.sendall(frames)

    def notice(self, text: str) -> None:
        self.write(frame(WorkerFrame.NOTICE, 0, as_json(text)))

    def stage(self, title: str, done: float | None) -> None:
        """Report the progress of loading, unless it rounds to what was last reported."""
        if (stage := (title, done and round(min(done, 1), 2))) != self._stage:
            self._stage = stage
            self.write(frame(WorkerFrame.STAGE, 0, as_json(stage)))

    def make_room(self, device: "Device", needed: int) -> None:
        """Ask the front process to unload other models until the weights fit or it stops. It
        unloads one for each question, because only this process can measure a GPU's free memory."""
        again = True
        while again:
            free = device.free_memory() if device.is_gpu else None
            self.write(frame(WorkerFrame.MAKE_ROOM, 0, as_json([device.name, needed, free])))
            again = json.loads(self.channel.receive().payload)


def _main(source: str, options: str) -> None:
    front = _Front()
    progress.on_notice, progress.on_stage = front.notice, front.stage
    try:
        _serve(front, source, json.loads(options))
    except Exception as error:
        failure = HttpError.of(error)
        failure = failure.reworded(resources.explain(error) or str(failure))
        with contextlib.suppress(OSError):
            front.write(frame(WorkerFrame.FAILURE, 0, failure.pack()))
    os._exit(0)  # The engine's threads would keep it alive.


def _serve(front: _Front, source: str, options: dict[str, Any]) -> None:
    # Imported here, so that a missing TVM is reported like any other failure to load.
    from modelbay.checkpoint.hub import model as hub
    from modelbay.engine.model import RunningModel
    from modelbay.loading.model import load_model
    from modelbay.server.dispatcher import Dispatcher

    hub.may_download = options.pop("may_download")
    loaded = load_model(source, options, front.make_room)
    device, manifest = loaded.backend.prepared.device, loaded.manifest
    place = "ray" if loaded.options.uses_ray else device.name
    memory_use = MemoryUse(
        place, manifest.quantization, manifest.weight_bytes, loaded.backend.budget.bytes
    )
    front.write(frame(WorkerFrame.MEMORY_USE, 0, as_json(memory_use)))
    Dispatcher(RunningModel(loaded), front.write).serve(front.channel)


if __name__ == "__main__":
    _main(*sys.argv[1:])
