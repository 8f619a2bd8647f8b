"""Puts a model on Ray's workers. Importing this does not import Ray."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import attrs

from modelbay.checkpoint.factors import LiveAdapter
from modelbay.cluster.connection import connect
from modelbay.cluster.local import require
from modelbay.cluster.parts import ParallelLayout
from modelbay.cluster.placement import WorkerPlacement
from modelbay.loading.options import Options
from modelbay.pipeline.library.compatibility import implied_quantization
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.prepare import Prepared, prepare, with_adapters, with_features
from modelbay.pipeline.source import Source
from modelbay.progress import notice
from modelbay.target import usable_cores

if TYPE_CHECKING:
    from modelbay.cluster.deployment import Deployment


def deploy(
    source: Source,
    package: Package | None,
    adapters: Mapping[str, LiveAdapter],
    feature_blocks: tuple[int, ...],
    options: Options,
) -> tuple[Prepared, Deployment]:
    """Start the workers and have them compile. Cheap checks come before fetching weights."""
    split = ParallelLayout(options.pipeline_parallel_stages, options.tensor_parallel_shards)
    split.check(source.name, source.config)
    if split.shards > 1:
        require("torch")
    connect(options.ray_address)
    from modelbay.cluster.deployment import Deployment
    from modelbay.cluster.worker_group import live_nodes

    workers = split.workers * options.ray_engines
    placement = WorkerPlacement.plan(live_nodes(), workers, options.device, options.threads)
    quantization = options.quantization
    if package is not None:
        notice("Of model_lib only the settings are used: each worker compiles for its own device.")
        quantization = quantization or implied_quantization(package, source)
    prepared = prepare(
        attrs.evolve(source, in_order=split.shards > 1),
        quantization,
        "cpu",
        usable_cores(),
        dataset=options.dataset,
        kv_cache_dtype=options.kv_cache_dtype,
        random=options.random_weights,
        check_memory=False,
    )
    prepared = with_features(with_adapters(prepared, adapters, check_memory=False), feature_blocks)
    deployment = Deployment(prepared, split, placement, options.ray_address)
    if placement.device == "auto" and not deployment.uses_gpu:  # They reserved no cores.
        deployment.workers.close()
        placement = WorkerPlacement.plan(live_nodes(), workers, "cpu", options.threads)
        deployment = Deployment(prepared, split, placement, options.ray_address)
    return prepared, deployment
