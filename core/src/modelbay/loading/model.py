"""A model's name and the options, to its tokenizer, manifest, budget and runner."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from modelbay import cache
from modelbay.checkpoint.factors import LiveAdapter
from modelbay.checkpoint.hub.names import at_revision
from modelbay.errors import RequestError, WorkerLostError
from modelbay.loading.budget import Budget
from modelbay.loading.distributed import deploy
from modelbay.loading.options import Options
from modelbay.loading.saved import with_saved_options
from modelbay.manifest import Manifest
from modelbay.pipeline.adapters import open_adapters, settings_of
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.prepare import MakeRoom, Prepared, prepare, with_adapters
from modelbay.pipeline.source import ModelName as ModelName
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.random import number_tokenizer
from modelbay.runtime.step import Runner
from modelbay.system import resources
from modelbay.target import usable_cores
from modelbay.text.tokenizer import Tokenizer


@attrs.frozen(kw_only=True)
class Draft:
    """A smaller model with the same tokenizer. It always runs in this process."""

    runner: Runner
    budget: Budget
    vocab_size: int
    """The ids that both models have."""


@attrs.frozen(kw_only=True)
class Backend:
    """Where a model's steps are computed: in this process, or on workers."""

    prepared: Prepared
    budget: Budget
    runner: Runner
    draft: Draft | None
    threads: int
    """Of each process that computes the model."""
    local_threads: int
    """How many threads the kernels in this process need."""
    watch: Callable[[Callable[[WorkerLostError], None]], None] = lambda on_loss: None
    """Takes a function to call when a worker is lost."""
    restart: Callable[[], None] = lambda: None
    """After that, gives the runner new workers, whose state is empty."""
    report_workers: Callable[[], list[dict[str, Any]]] | None = None
    """What each worker holds and has used, if there are workers."""


@attrs.frozen(kw_only=True)
class LoadedModel:
    options: Options
    tokenizer: Tokenizer
    adapters: Mapping[str, tuple[Source, Tokenizer]]
    """In the order of their numbers: where each one's settings are, and its tokenizer."""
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
    name: ModelName, given: Mapping[str, Any], make_room: MakeRoom = lambda device, needed: None
) -> LoadedModel:
    """Whatever is missing is downloaded, compiled and converted. `given` are `EngineOptions`."""
    asked, holds = Options.read(given), cache.Holds()
    with contextlib.ExitStack() as on_failure, holds.collecting():
        on_failure.callback(holds.release)
        source = Source.open(
            at_revision(os.fspath(name), asked.revision), asked.plugin, asked.original_config
        )
        package = _read_library(asked.model_lib)
        options = Options.read(with_saved_options(source, package, given))
        # The quick steps come first, so that a fault in them costs no conversion.
        if options.random_weights:
            tokenizer = number_tokenizer(source.config.vocab_size)
        else:
            source = source.fetched(weights=False)
            tokenizer = tokenizer_of(source, options.conv_template)
        draft = _open_draft(options, source, tokenizer)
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


def _read_library(path: str | None) -> Package | None:
    return None if path is None else Package.read(path)


def _open_draft(options: Options, source: Source, tokenizer: Tokenizer) -> Source | None:
    if options.draft_model is None:
        return None
    draft = Source.open(options.draft_model).fetched(weights=False)
    ours, theirs = tokenizer._vocabulary, tokenizer_of(draft, None)._vocabulary
    sample = range(0, min(ours.size, theirs.size), 7)
    ordinary = [token for token in sample if token not in ours.special_ids]
    if any(ours.token_bytes(token) != theirs.token_bytes(token) for token in ordinary):
        raise RequestError(
            f"The draft model {draft.name} has another tokenizer than {source.name}. "
            "Choose a smaller model of the same family."
        )
    return draft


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
    prepared = with_adapters(prepared, adapters)
    free = prepared.device.free_memory() - prepared.library.manifest.loaded_bytes
    budget = _plan(options, prepared, free)
    return Backend(
        prepared=prepared,
        budget=budget,
        runner=prepared.start(budget.capacity),
        draft=_start_draft(draft, prepared, options, threads, free - budget.bytes),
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
    prepared, deployment = deploy(source, package, adapters, options)
    try:
        budget = Budget.plan(options, prepared.source.config, deployment.rooms())
        threads, free = min(deployment.threads, usable_cores()), prepared.device.free_memory()
        return Backend(
            prepared=prepared,
            budget=budget,
            draft=_start_draft(draft, prepared, options, threads, free),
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


def _start_draft(
    source: Source | None, target: Prepared, options: Options, threads: int, free: int
) -> Draft | None:
    if source is None:
        return None
    package = _read_library(options.draft_model_lib)
    draft = prepare(source, options.quantization, target.device.name, threads, package=package)
    alike = attrs.evolve(options, context_window_size=None, attention_sink_size=None)
    budget = _plan(alike, draft, free - draft.library.manifest.weight_bytes)
    vocab_size = min(target.source.config.vocab_size, source.config.vocab_size)
    return Draft(runner=draft.start(budget.capacity), budget=budget, vocab_size=vocab_size)


def _plan(options: Options, prepared: Prepared, free: int) -> Budget:
    manifest = prepared.library.manifest
    room = min(free, prepared.device.largest_cache(manifest))
    return Budget.plan(options, prepared.source.config, [(manifest, room)])
