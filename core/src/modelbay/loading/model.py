"""`load_model`: from a model's name and options to its tokenizer, manifest, budget and runner."""

import contextlib
import os
from collections.abc import Callable, Mapping

import attrs

from modelbay import cache
from modelbay.checkpoint.factors import LiveAdapter
from modelbay.checkpoint.hub.names import at_revision
from modelbay.errors import WorkerLostError
from modelbay.json_types import JsonObject
from modelbay.loading.budget import Budget
from modelbay.loading.distributed import deploy
from modelbay.loading.drafts import Draft, feature_blocks, open_draft, start_draft
from modelbay.loading.options import Options
from modelbay.loading.saved import with_saved_options
from modelbay.manifest import Manifest
from modelbay.pipeline.adapters import open_adapters, settings_of
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.prepare import MakeRoom, Prepared, prepare, with_adapters, with_features
from modelbay.pipeline.source import ModelName as ModelName
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.random import number_tokenizer
from modelbay.runtime.step import Runner
from modelbay.system import resources
from modelbay.target import usable_cores
from modelbay.text.tokenizer import Tokenizer


@attrs.frozen(kw_only=True)
class Backend:
    """Where a model's steps are computed: in this process, or on workers."""

    prepared: Prepared
    budget: Budget
    runner: Runner
    draft: Draft | None
    threads: int
    """The thread count of each process that computes the model."""
    local_threads: int
    """How many threads the kernels in this process need."""
    watch: Callable[[Callable[[WorkerLostError], None]], None] = lambda on_loss: None
    """Registers a function to call when a worker is lost."""
    restart: Callable[[], None] = lambda: None
    """Gives the runner new workers after a loss. Their KV cache is empty."""
    report_workers: Callable[[], list[JsonObject]] | None = None
    """What each worker holds and has used, if there are workers."""


@attrs.frozen(kw_only=True)
class LoadedModel:
    options: Options
    tokenizer: Tokenizer
    adapters: Mapping[str, tuple[Source, Tokenizer]]
    """For each LoRA adapter, in the order of their numbers: its settings' source and tokenizer."""
    backend: Backend
    holds: cache.Holds
    """Keeps `modelbay cache` from removing the model's files, until it is released."""

    @property
    def source(self) -> Source:
        return self.backend.prepared.source

    @property
    def manifest(self) -> Manifest:
        return self.backend.prepared.library.manifest


@resources.limits_explained()
def load_model(
    name: ModelName, given: Mapping[str, object], make_room: MakeRoom = lambda device, needed: None
) -> LoadedModel:
    """Load a model, after downloading, compiling and converting whatever is missing.

    `given` holds `EngineOptions`.
    """
    asked, holds = Options.read(given), cache.Holds()
    with contextlib.ExitStack() as on_failure, holds.collecting():
        on_failure.callback(holds.release)
        source = Source.open(
            at_revision(os.fspath(name), asked.revision), asked.plugin, asked.original_config
        )
        package = None if asked.model_lib is None else Package.read(asked.model_lib)
        options = Options.read(with_saved_options(source, package, given))
        # The quick steps come first, so that a fault in them costs no conversion.
        if options.random_weights:
            tokenizer = number_tokenizer(source.config.vocab_size)
        else:
            source = source.fetched(weights=False)
            tokenizer = tokenizer_of(source, options.conv_template)
        draft = open_draft(options, source, tokenizer)
        opened = open_adapters(options.lora_modules)
        adapters = settings_of(opened, source, tokenizer, options.conv_template)
        if options.uses_ray:
            backend = _start_on_workers(source, package, opened, draft, options)
        else:
            backend = _start_here(source, package, opened, draft, options, make_room)
        on_failure.pop_all()
    return LoadedModel(
        options=options, tokenizer=tokenizer, adapters=adapters, backend=backend, holds=holds
    )


def _start_here(
    source: Source,
    package: Package | None,
    adapters: Mapping[str, LiveAdapter],
    draft: Source | None,
    options: Options,
    make_room: MakeRoom,
) -> Backend:
    threads = options.threads or usable_cores()
    prepared = prepare(
        source,
        options.quantization,
        options.device,
        threads,
        dataset=options.dataset,
        kv_cache_dtype=options.kv_cache_dtype,
        random=options.random_weights,
        package=package,
        make_room=make_room,
    )
    prepared = with_features(with_adapters(prepared, adapters), feature_blocks(draft))
    free = prepared.device.free_memory() - prepared.library.manifest.loaded_bytes
    budget = Budget.of(options, prepared, free)
    runner = prepared.start(budget.capacity)
    return Backend(
        prepared=prepared,
        budget=budget,
        runner=runner,
        draft=start_draft(draft, prepared, runner, options, threads, free - budget.bytes),
        threads=threads,
        local_threads=threads,
    )


def _start_on_workers(
    source: Source,
    package: Package | None,
    adapters: Mapping[str, LiveAdapter],
    draft: Source | None,
    options: Options,
) -> Backend:
    prepared, deployment = deploy(source, package, adapters, feature_blocks(draft), options)
    try:
        budget = Budget.plan(options, prepared.source.config, deployment.state_memory())
        threads, free = min(deployment.threads, usable_cores()), prepared.device.free_memory()
        return Backend(
            prepared=prepared,
            budget=budget,
            draft=start_draft(draft, prepared, None, options, threads, free),
            runner=deployment.start(budget.capacity),
            threads=deployment.threads,
            local_threads=threads if draft else 1,
            watch=deployment.watch,
            restart=deployment.restart,
            report_workers=deployment.report,
        )
    except BaseException:
        deployment.workers.close()
        raise
