"""Chooses what each worker reserves in a Ray cluster: a GPU, or a number of cores."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from modelbay.cluster.local import PLACE
from modelbay.errors import ModelbayError, RequestError


@attrs.frozen
class WorkerPlacement:
    """The Ray resources, threads and device that each worker gets."""

    resources: dict[str, float]
    threads: int
    device: str
    workers_per_node: int
    """How many workers, including other engines', are expected to share a node's memory."""

    @classmethod
    def plan(
        cls, nodes: Sequence[Mapping[str, float]], workers: int, device: str, threads: int | None
    ) -> Self:
        """`nodes` has each node's resources. `workers` includes those of the other engines."""
        if device not in ("auto", "cpu", "cuda"):
            raise RequestError(
                f"The device {device!r} cannot be used with several workers. Use auto, cpu or "
                "cuda; Ray gives each worker a card, out of those in CUDA_VISIBLE_DEVICES."
            )
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        if device == "cuda" and gpus < workers:
            raise ModelbayError(
                f"{workers} workers need a GPU each, but Ray has {gpus}. Choose fewer workers, "
                "add machines, or use the device cpu."
            )
        if device != "cpu" and gpus >= workers:
            return cls({"GPU": 1}, threads or 1, device, 1)
        cores, workers_per_node = (
            [int(node.get("CPU", 0)) for node in nodes],
            math.ceil(workers / len(nodes)),
        )
        if any(PLACE in node for node in nodes):
            return cls(
                {PLACE: 1}, threads or max(1, sum(cores) // workers), "cpu", workers_per_node
            )

        def has_room(each: int) -> bool:
            return sum(count // each for count in cores) >= workers

        threads = threads or next(filter(has_room, range(min(max(cores), 256), 0, -1)), 1)
        if not has_room(threads):
            raise ModelbayError(
                f"{workers} workers with {threads} threads each do not fit the Ray cluster, whose "
                f"nodes have {', '.join(map(str, cores))} cores. Choose fewer workers or threads, "
                "or add machines."
            )
        return cls({"CPU": threads}, threads, "cpu", workers_per_node)
