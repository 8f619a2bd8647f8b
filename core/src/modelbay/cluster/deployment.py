"""Deploys a model: checks the workers' versions, has them compile, and sends the weights."""

import collections
import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path

import numpy as np

from modelbay import cache, progress
from modelbay.cluster import cutting, versions
from modelbay.cluster.connection import connect
from modelbay.cluster.parts import ParallelLayout
from modelbay.cluster.placement import WorkerPlacement
from modelbay.cluster.runner import RayRunner
from modelbay.cluster.worker import CompiledPart, WorkerConfig
from modelbay.cluster.worker_group import RemoteCall, WorkerGroup, WorkerHandle
from modelbay.errors import ModelbayError, WorkerLostError, describe
from modelbay.json_types import JsonObject
from modelbay.manifest import Manifest
from modelbay.pipeline.prepare import Prepared
from modelbay.quantization.schemes import Scheme
from modelbay.runtime.step import Capacity

_SENT_AT_ONCE = 2


class Deployment:
    """A model on its workers. The constructor has each compile its part, and `start` gives them
    their weights."""

    def __init__(
        self,
        prepared: Prepared,
        split: ParallelLayout,
        placement: WorkerPlacement,
        address: str | None,
    ) -> None:
        self._prepared, self._placement, self._address = prepared, placement, address
        self.threads = placement.threads
        self._parts = split.parts(prepared.library.manifest)
        self._on_loss: Callable[[WorkerLostError], None] | None = None
        self.workers = WorkerGroup(self._parts, placement)
        self._compile_all()

    @property
    def uses_gpu(self) -> bool:
        return any(compiled.device.is_gpu for compiled in self._compiled.values())

    def state_memory(self) -> list[tuple[Manifest, int]]:
        """What each worker runs, and how many bytes it has for pages and slots."""
        return [
            (each.manifest, self._bytes_for_state(worker))
            for worker, each in self._compiled.items()
        ]

    def start(self, capacity: Capacity) -> RayRunner:
        self._capacity = capacity
        self._load_all()
        self._runner = RayRunner(self._prepared, self.workers, capacity)
        return self._runner

    def watch(self, on_loss: Callable[[WorkerLostError], None]) -> None:
        """Call `on_loss` when a worker is lost, even while there is no work."""
        self._on_loss = on_loss
        self.workers.watch(on_loss)

    def restart(self) -> None:
        """After a loss, give the runner new workers. Their pages and slots are empty."""
        progress.notice("Starting the workers again...")
        self.workers.close()
        connect(self._address)
        self.workers = WorkerGroup(self._parts, self._placement)
        try:
            self._runner.use(self.workers)
            self._compile_all()
            self.state_memory()  # Checks the memory again, since the nodes may differ.
            self._load_all()
        except BaseException:
            self.workers.close()
            raise
        if self._on_loss:
            self.workers.watch(self._on_loss)

    def report(self) -> list[JsonObject]:
        """What each worker holds, and has used so far."""
        handles = self.workers.handles
        used = self.workers.results([self.workers.send(worker, "report") for worker in handles])
        return [
            {
                "part": str(worker.part),
                "node": worker.node,
                "host": worker.host,
                "pid": worker.pid,
                "target": self._compiled[worker].manifest.target,
                "threads": self.threads,
                "blocks": len(worker.part.blocks),
                "weight_bytes": self._compiled[worker].manifest.weight_bytes,
                **figures,
            }
            for worker, figures in zip(handles, used, strict=True)
        ]

    def _compile_all(self) -> None:
        self._compiled: dict[WorkerHandle, CompiledPart] = {}
        with progress.bar("Starting the workers", len(self._parts)) as bar:
            self._with_each(self._compile, bar.update)
        for worker, compiled in self._compiled.items():
            if compiled.device.fallback:
                progress.notice(f"{worker}: {compiled.device.fallback}")
        targets = sorted({compiled.manifest.target for compiled in self._compiled.values()})
        nodes = len({worker.node for worker in self.workers.handles})
        progress.notice(
            f"Workers: {len(self._parts)} ({', '.join(targets)}); nodes: {nodes}; "
            f"threads each: {self.threads}."
        )

    def _load_all(self) -> None:
        with progress.bar("Loading the workers", len(self._compiled)) as bar:
            self._with_each(self._send_weights, bar.update)
        rendezvous = f"modelbay/{os.urandom(12).hex()}"

        def start(worker: WorkerHandle) -> None:
            factors = list(self._prepared.factors(self._compiled[worker].manifest))
            self.workers.ask(worker, "start", self._capacity, rendezvous, factors)

        self._with_each(start)

    def _with_each(
        self, work: Callable[[WorkerHandle], object], on_done: Callable[[], object] = lambda: None
    ) -> None:
        """Run `work` for all workers concurrently, since one may have to wait for another engine's
        worker that fills the same cache. An error closes them all."""

        def explained(worker: WorkerHandle) -> None:
            with _naming(worker):
                work(worker)

        with futures.ThreadPoolExecutor(len(self.workers.handles)) as pool:
            try:
                for done in futures.as_completed(
                    pool.submit(explained, worker) for worker in self.workers.handles
                ):
                    done.result()
                    on_done()
            except BaseException:
                self.workers.close()
                raise

    def _compile(self, worker: WorkerHandle) -> None:
        source, scheme = self._prepared.source, self._prepared.scheme
        plugin = source.family.plugin.name
        worker.node, worker.host, worker.pid, theirs = self.workers.ask(worker, "introduce", plugin)
        versions.check_same(str(worker), theirs, versions.installed(plugin))
        settings = WorkerConfig(
            name=source.name,
            model_type=source.model_type,
            plugin=plugin,
            config=pickle.dumps(source.config),
            scheme=Scheme(scheme.name, scheme.layout),  # The rounding may be a plugin's closure.
            device=self._placement.device,
            threads=self._placement.threads,
        )
        self._compiled[worker] = self.workers.ask(worker, "compile", settings, worker.part)

    def _bytes_for_state(self, worker: WorkerHandle) -> int:
        """The worker's share of the memory that the weights leave free."""
        compiled = self._compiled[worker]
        on_cpu = [other for other, each in self._compiled.items() if not each.device.is_gpu]
        sharing = [m for m in on_cpu if m.node == worker.node] if worker in on_cpu else [worker]
        needed = sum(self._compiled[other].manifest.loaded_bytes for other in sharing)
        if needed > compiled.free:
            raise ModelbayError(
                f"The weights on {worker.host} take {progress.in_bytes(needed)}, but only "
                f"{progress.in_bytes(compiled.free)} is free on {compiled.device.name} there. "
                "Split the model over more machines, or choose a smaller quantization."
            )
        share = (compiled.free - needed) // max(len(sharing), self._placement.workers_per_node)
        return min(share, compiled.device.largest_cache(compiled.manifest))

    def _send_weights(self, worker: WorkerHandle) -> None:
        whole, file = self._prepared.library.manifest, self._prepared.weights
        part = self._compiled[worker].manifest
        cuts = [parameter for parameter in part.parameters if parameter.cut]
        code = cache.code_digest(Path(cutting.__file__))
        # The file's folder is named for all that its content depends on.
        key = cache.key_of("part", file.parent.name, part.weights, cuts, code)
        if self.workers.ask(worker, "wants_weights", key):
            sent: collections.deque[RemoteCall] = collections.deque()
            for pieces in _bundles(cutting.cut_weights(whole, file, part)):
                sent.append(self.workers.send(worker, "write_weights", pieces))
                if len(sent) > _SENT_AT_ONCE:
                    self.workers.results([sent.popleft()])
            self.workers.results(sent)
        self.workers.ask(worker, "seal_weights")


def _bundles(pieces: Iterable[tuple[int, np.ndarray]]) -> Iterator[list[tuple[int, np.ndarray]]]:
    """Group small pieces into messages of about `PIECE_BYTES`."""
    bundle, size = [], 0
    for offset, piece in pieces:
        bundle.append((offset, piece))
        if (size := size + piece.nbytes) >= cutting.PIECE_BYTES:
            yield bundle
            bundle, size = [], 0
    yield bundle


@contextlib.contextmanager
def _naming(worker: WorkerHandle) -> Iterator[None]:
    """Name the worker in any error."""
    try:
        yield
    except WorkerLostError as error:
        raise ModelbayError(error.cause) from error
    except ModelbayError as error:
        if not str(error).startswith("The worker"):
            error.args = (f"{worker}: {error}",)
        raise
    except Exception as error:
        raise ModelbayError(f"{worker} failed to load ({describe(error)}).") from error
