"""The Ray actor that holds one part of a model. Its calls run one at a time, in the order sent."""

import pickle
import time
from collections.abc import Mapping
from concurrent.futures import Future

import attrs
import numpy as np
import psutil
import ray

from modelbay.cluster import versions
from modelbay.cluster.local import require
from modelbay.cluster.parts import Part
from modelbay.cluster.receiving import Receiver
from modelbay.manifest import Manifest
from modelbay.manifest.inputs import Factor
from modelbay.pipeline.gpu_trial.verdict import verified_library
from modelbay.plugin import ModelConfig
from modelbay.quantization.schemes import Scheme
from modelbay.registry.family import Family
from modelbay.registry.probe import load_family
from modelbay.runtime.device import Device, open_device
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Capacity, Step, StepResult
from modelbay.runtime.threads import ThreadPool


@attrs.frozen(kw_only=True)
class WorkerConfig:
    """All that a worker is told of the model. It reads none of the driver's files."""

    name: str
    model_type: str
    plugin: str
    config: bytes
    """The pickled model config. Unpickling imports the plugin, so the worker does it itself."""
    scheme: Scheme
    device: str
    threads: int


@attrs.frozen
class CompiledPart:
    """What a worker has compiled, its device, and the bytes that are free there."""

    manifest: Manifest
    device: Device
    free: int


@attrs.frozen
class _Architecture:
    name: str
    model_type: str
    family: Family
    config: ModelConfig


class Worker:
    """Runs one `Part`. The driver sets it up with the methods from `introduce` to `start`."""

    def introduce(self, plugin: str) -> tuple[str, str, int, versions.Versions]:
        """Returns the node's id and address, the pid, and the installed versions."""
        node = ray.get_runtime_context().get_node_id()
        pid = psutil.Process().pid
        return node, ray.util.get_node_ip_address(), pid, versions.installed(plugin)

    def compile(self, settings: WorkerConfig, part: Part) -> CompiledPart:
        if part.shard:
            require("torch")
        family = load_family(settings.model_type, settings.plugin)
        model = _Architecture(
            settings.name, settings.model_type, family, pickle.loads(settings.config)
        )
        device = open_device(settings.device)
        self._device, library = verified_library(model, settings.scheme, device, shard=part.shard)
        self._folder, self._manifest = library.folder, part.of(library.manifest)
        self._settings, self._part, self._vocab_size = settings, part, model.config.vocab_size
        return CompiledPart(self._manifest, self._device, self._device.free_memory())

    def wants_weights(self, key: str) -> bool:
        """Whether the driver must send the weights, because this node's cache lacks them."""
        about = {
            "model": self._settings.name,
            "form": f"{self._settings.scheme.name}, {self._part}",
        }
        self._receiver = Receiver(key, self._manifest, about)
        return self._receiver.is_needed

    def write_weights(self, pieces: list[tuple[int, np.ndarray]]) -> None:
        self._receiver.write(pieces)

    def seal_weights(self) -> None:
        self._weights = self._receiver.finish()

    def start(
        self, capacity: Capacity, rendezvous: str, factors: list[tuple[Factor, np.ndarray]]
    ) -> None:
        """Create the runner. `rendezvous` is the name under which the shards find each other."""
        self._group = None
        if shard := self._part.shard:
            from modelbay.cluster.collective import ProcessGroup

            host = ray.util.get_node_ip_address()
            self._group = ProcessGroup(f"{rendezvous}/{self._part.stage}", *shard, host)
        self._runner = LocalRunner(
            self._manifest,
            self._folder,
            self._weights,
            self._vocab_size,
            capacity,
            self._device,
            factors,
        )
        self._pool = ThreadPool(self._settings.threads)
        self._pictures: dict[str, Future[np.ndarray]] = {}

    def run(self, step: Step, before: StepResult) -> StepResult:
        """Run this stage of a step, given the previous stage's result. Every shard computes, but
        only rank 0 returns rows."""
        with self._pool.attached():
            result = self._runner.run(attrs.evolve(step, streams=before.streams))
        if self._part.rank:
            return StepResult(errors=result.errors)
        return attrs.evolve(result, errors={**result.errors, **before.errors})

    def begin_picture(self, key: str, arrays: Mapping[str, np.ndarray], tiles: int) -> None:
        with self._pool.attached():
            self._pictures[key] = self._runner.embed_picture(arrays, tiles)

    def poll_picture(self, key: str, wanted: bool) -> np.ndarray | None:
        """The picture's embeddings, or `None` if they are not ready: waiting here would hold up the
        steps. If it is no longer `wanted`, the work is cancelled."""
        if wanted and not self._pictures[key].done():
            return None
        future = self._pictures.pop(key)
        return None if future.cancel() else future.result()

    def report(self) -> dict[str, float]:
        return {
            "memory_bytes": psutil.Process().memory_info().rss,
            "cpu_seconds": time.process_time(),
            "library_seconds": self._runner.library_seconds,
            "collective_seconds": self._group.seconds if self._group else 0,
        }

    def ping(self) -> None:
        pass
