"""One engine's Ray actors: reserving their resources, calling them, and noticing their loss."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from modelbay.cluster import connection
from modelbay.cluster.parts import Part
from modelbay.cluster.placement import WorkerPlacement
from modelbay.cluster.worker import Worker
from modelbay.errors import ModelbayError, WorkerLostError, describe

_PLACING_SECONDS = 60
_WATCH_SECONDS = 0.5
_HEAD_LOST = "The head of the Ray cluster has died or cannot be reached."


@attrs.define(eq=False)
class WorkerHandle:
    """The driver's handle on one worker."""

    part: Part
    actor: "ray.actor.ActorHandle[Worker]"
    node: str = ""
    host: str = "its node"
    pid: int = 0

    def __str__(self) -> str:
        return f"The worker for {self.part} on {self.host}"


@attrs.frozen(eq=False)
class RemoteCall:
    """A call to a worker, whose result may not be there yet."""

    worker: WorkerHandle
    reference: "ray.ObjectRef[Any]"


def live_nodes() -> list[dict[str, float]]:
    """The resources of each live node."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class WorkerGroup:
    """The workers of one model. None can go on without the others, so losing one ends all."""

    def __init__(self, parts: Sequence[Part], placement: WorkerPlacement) -> None:
        self.handles: list[WorkerHandle] = []
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._loss: WorkerLostError | None = None
        self._watcher: threading.Thread | None = None
        # GPUs have their own memory, and are best close together. CPU workers share a node's.
        strategy = "PACK" if "GPU" in placement.resources else "SPREAD"
        self._group = ray.util.placement_group([placement.resources] * len(parts), strategy)
        atexit.register(self.close)
        try:
            self._place(parts, placement)
        except BaseException:
            self.close()
            raise

    def send(self, worker: WorkerHandle, method: str, *arguments: object) -> RemoteCall:
        """Start a call without waiting. An argument that is a `RemoteCall` is replaced by its
        result, which goes directly from worker to worker."""
        self._check()
        passed = (each.reference if isinstance(each, RemoteCall) else each for each in arguments)
        return RemoteCall(worker, getattr(worker.actor, method).remote(*passed))

    def ask(self, worker: WorkerHandle, method: str, *arguments: object) -> Any:
        """Make a call that involves no other worker, and return its result or raise its error."""
        call = self.send(worker, method, *arguments)
        try:
            self._first_ready([call.reference])
            return self._get(call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from RuntimeError(f"in the worker:\n{error}")

    def results(self, calls: Sequence[RemoteCall]) -> list[Any]:
        """Wait for calls that depend on each other. If one fails, the whole group ends, because the
        workers' KV caches no longer agree."""
        references = {call.reference: call for call in calls}
        waiting, values = list(references), {}
        while waiting:  # In order of completion: a shard may wait for ever for one that failed.
            waiting.remove(done := self._first_ready(waiting))
            try:
                values[done] = self._get(references[done])
            except ray.exceptions.RayTaskError as error:
                raise self._failed(references[done].worker, error) from error
        return [values[call.reference] for call in calls]

    def watch(self, on_loss: Callable[[WorkerLostError], None]) -> None:
        """Ping the workers from a thread, to notice a loss even while there is no work."""

        def keep_watching() -> None:
            try:
                while not self._ended.wait(_WATCH_SECONDS):
                    self.results([self.send(worker, "ping") for worker in self.handles])
            except Exception as error:  # `_end` keeps only the first reason.
                self._end(WorkerLostError(f"Ray failed ({describe(error)})."))
            if self._loss:
                on_loss(self._loss)

        self._watcher = threading.Thread(target=keep_watching, name="modelbay-watch", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._end()
        atexit.unregister(self.close)
        if self._watcher and self._watcher is not threading.current_thread():
            # The watcher may be garbage-collecting the engine, and so be waiting for this thread.
            self._watcher.join(5)

    def _place(self, parts: Sequence[Part], placement: WorkerPlacement) -> None:
        """Wait for the placement group, and start an actor for each part."""
        nodes, deadline = len(live_nodes()), time.monotonic() + _PLACING_SECONDS
        while not self._group.wait(1):
            if len(live_nodes()) < nodes:
                raise ModelbayError("A node left the Ray cluster as the workers began. Try again.")
            if time.monotonic() < deadline:
                continue
            each = " and ".join(f"{count:g} {name}" for name, count in placement.resources.items())
            raise ModelbayError(
                f"Ray found no room in {_PLACING_SECONDS} seconds for {len(parts)} workers with "
                f"{each} each. Stop other jobs on the cluster, or choose fewer threads."
            )
        custom = dict(placement.resources)
        needs = {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0)}
        kind = ray.remote(resources=custom, enable_task_events=False, **needs)(Worker)
        for index, part in enumerate(parts):
            place = PlacementGroupSchedulingStrategy(self._group, index)
            self.handles.append(
                WorkerHandle(part, kind.options(scheduling_strategy=place).remote())
            )

    def _first_ready(self, references: list[Any]) -> Any:
        self._check()
        while not (ready := ray.wait(references, timeout=_WATCH_SECONDS)[0]):
            self._check()
            if not connection.is_answering():
                raise self._lose(_HEAD_LOST)
        return ready[0]

    def _get(self, call: RemoteCall) -> Any:
        """The result of a call that has completed. A dead worker ends the group."""
        try:
            return ray.get(call.reference)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            dead = getattr(error, "actor_id", None)  # It may be a worker whose result was needed.
            named = (worker for worker in self.handles if worker.actor._actor_id.hex() == dead)
            raise self._lose(_describe_loss(next(named, call.worker), error)) from error

    def _failed(self, worker: WorkerHandle, error: ray.exceptions.RayTaskError) -> ModelbayError:
        """End the group after an error in a worker. The others are pinged first, because a worker
        also fails when the stage before it, or another shard, has died."""
        pings = {self.send(other, "ping").reference: other for other in self.handles}
        for done in ray.wait(list(pings), num_returns=len(pings), timeout=2)[0]:
            self._get(RemoteCall(pings[done], done))
        if isinstance(error.cause, MemoryError) or "bad_alloc" in str(error.cause):
            return self._lose(f"{worker} ran out of memory. Lower prefill_chunk_size.")
        return self._lose(f"{worker} failed ({describe(error.cause)}).")

    def _lose(self, cause: str) -> ModelbayError:
        """End the group, and return the error to raise. That is the first loss, since it ends the
        other workers too."""
        self._end(WorkerLostError(cause))
        return self._reason_for_ending()

    def _check(self) -> None:
        if not self._ended.is_set() and not ray.is_initialized():
            self._end(WorkerLostError("This process has left Ray, and the workers have ended."))
        if self._ended.is_set():
            raise self._reason_for_ending()

    def _reason_for_ending(self) -> ModelbayError:
        if self._loss:
            return WorkerLostError(self._loss.cause)
        return ModelbayError("The engine was closed before the reply was complete.")

    def _end(self, loss: WorkerLostError | None = None) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            answering = connection.is_answering()
            self._loss = loss if answering or not loss else WorkerLostError(_HEAD_LOST)
            self._ended.set()
            with contextlib.suppress(Exception):  # The cluster may go at any moment.
                if not answering:
                    connection.leave()
                elif ray.is_initialized():
                    for worker in self.handles:
                        ray.kill(worker.actor)
                    ray.util.remove_placement_group(self._group)


def _describe_loss(worker: WorkerHandle, error: Exception) -> str:
    if getattr(error, "actor_init_failed", False) or "failed to import" in str(error):
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        return (
            f"{worker} could not start ({lines[-1][:300]}). Every node needs the same modelbay "
            "and plugin as this machine."
        )
    if "node" in str(error).lower() and "worker process has died" not in str(error):
        return f"{worker} was lost: its node has died or cannot be reached."
    return f"{worker} was lost: its process has died, perhaps for lack of memory."
