"""Prepares a model to run: chooses its quantization, compiles its library and packs its weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs
import numpy as np

from modelbay.checkpoint.factors import LiveAdapter
from modelbay.errors import ModelbayError
from modelbay.manifest import Manifest
from modelbay.manifest.inputs import Factor
from modelbay.pipeline.adapters import Adapters
from modelbay.pipeline.gpu_trial.verdict import verified_library
from modelbay.pipeline.library.compatibility import (
    check_compatible,
    check_formats,
    implied_quantization,
)
from modelbay.pipeline.library.compile import Library
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.schemes import best_that_fits, choose_scheme, weight_sizes
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.calibrate import Calibrator, calibration_text
from modelbay.pipeline.weights.pack import has_head, pack_weights
from modelbay.pipeline.weights.random import random_weights
from modelbay.pipeline.weights.tensors import as_found, as_stored
from modelbay.progress import in_bytes, notice
from modelbay.quantization.schemes import Scheme
from modelbay.runtime.device import Device, open_device
from modelbay.runtime.ffi import Tensor
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Capacity

MakeRoom = Callable[[Device, int], None]
"""Called with the bytes that weights need, so that memory can be freed before it is checked."""


@attrs.frozen
class Prepared:
    """A model's compiled library and packed weights, ready to start on `device`."""

    source: Source
    scheme: Scheme
    device: Device
    library: Library
    weights: Path
    has_head: bool = True
    """False for an embedding model, which has no weights to make logits with."""
    adapters: Adapters | None = None

    def factors(self, manifest: Manifest) -> Iterable[tuple[Factor, np.ndarray]]:
        """The adapters' packed factors for the library, or for a worker's part of it."""
        return self.adapters.weights(manifest) if self.adapters else ()

    def start(
        self, capacity: Capacity, borrowed: Mapping[int, Tensor] | None = None
    ) -> LocalRunner:
        library, vocab_size = self.library, self.source.config.vocab_size
        return LocalRunner(
            library.manifest,
            library.folder,
            self.weights,
            vocab_size,
            capacity,
            self.device,
            self.factors(library.manifest),
            borrowed,
        )


def prepare(
    source: Source,
    quantization: str | None,
    device_name: str,
    threads: int,
    *,
    dataset: str | os.PathLike[str] | None = None,
    kv_cache_dtype: str = "auto",
    random: bool = False,
    package: Package | None = None,
    check_memory: bool = True,
    make_room: MakeRoom = lambda device, needed: None,
) -> Prepared:
    """Compile the library, check the memory, and then fetch and pack the weights.

    `package` is a library that was compiled beforehand. Without `check_memory`, the weights may be
    larger than the device's memory, because workers will hold them.
    """
    if source.remote:
        notice(f"Using {source.remote.name.repository} at revision {source.remote.commit[:12]}.")
    device = open_device(device_name)
    if check_memory:
        _refuse_enormous(source, device, make_room)
    source = source if random else source.with_tying_from_weights()
    if package:
        source = attrs.evolve(source, parameters=package.manifest.parameters)
        quantization = quantization or implied_quantization(package, source)
    scheme = choose_scheme(source, quantization)
    text = calibration_text(source, scheme, dataset)

    def library_for(each: Source, form: Scheme) -> Library:
        nonlocal device
        if package is not None:
            check_compatible(package, each, form, device.target)
        device, library = verified_library(
            each, form.with_cache(kv_cache_dtype), device, package=package
        )
        return library

    # The library needs no weights, so a model that cannot run is refused before they are fetched.
    first = scheme if package or random else as_found(source, scheme)
    library = library_for(source, first)
    if check_memory:
        make_room(device, library.manifest.weight_bytes)
        _check_memory(source, scheme, device, library.manifest.weight_bytes)
    if random:
        return Prepared(
            source,
            scheme.with_cache(kv_cache_dtype),
            device,
            library,
            random_weights(library.manifest),
        )
    fetched = source.fetched(weights=True)
    if fetched.config != source.config:
        library = library_for(fetched, first)
    if (exact := as_stored(fetched, scheme, library.manifest.parameters)) != first:
        library = library_for(fetched, exact)
    if package:
        check_formats(package, fetched, exact)
    calibrator = None if text is None else Calibrator.for_text(fetched, exact, text, threads)
    weights = pack_weights(fetched, exact, library.manifest, threads, calibrator)
    return Prepared(
        fetched, exact.with_cache(kv_cache_dtype), device, library, weights, has_head(weights)
    )


def with_adapters(
    base: Prepared, opened: Mapping[str, LiveAdapter], *, check_memory: bool = True
) -> Prepared:
    """The model with a library that also computes the adapters, over the same weights file."""
    if not opened:
        return base
    adapters = Adapters.fit(opened, base.source, base.library.manifest)
    scheme = attrs.evolve(base.scheme, layout=adapters.added_to(base.scheme.layout))
    device, library = verified_library(base.source, scheme, base.device)
    assert _order(library) == _order(base.library)
    if check_memory and (needed := library.manifest.loaded_bytes) > (free := device.free_memory()):
        raise ModelbayError(
            f"With its adapters, {base.source.name} needs {in_bytes(needed)} of memory, but only "
            f"{in_bytes(free)} is free on {device.name}{device.memory_limit_hint()}. Give fewer."
        )
    return attrs.evolve(base, scheme=scheme, device=device, library=library, adapters=adapters)


def with_features(base: Prepared, blocks: tuple[int, ...]) -> Prepared:
    """The model with a library that also gives a draft head the inputs of `blocks`."""
    if not blocks:
        return base
    layout = attrs.evolve(base.scheme.layout, feature_blocks=blocks)
    scheme = attrs.evolve(base.scheme, layout=layout)
    device, library = verified_library(base.source, scheme, base.device)
    assert _order(library) == _order(base.library)
    return attrs.evolve(base, scheme=scheme, device=device, library=library)


def _order(library: Library) -> list[tuple[str, str]]:
    return [(weight.parameter, weight.layout) for weight in library.manifest.weights]


def _refuse_enormous(source: Source, device: Device, make_room: MakeRoom) -> None:
    """Refuse a model that is far too large from its config alone, since it is slow to build."""
    config = source.config
    least = (config.vocab_size + config.layers * config.hidden_size) * config.hidden_size // 2
    if least > device.free_memory():
        make_room(device, least)
    if least > (free := device.free_memory()):
        raise ModelbayError(
            f"{source.name} needs over {in_bytes(least)} of memory even at 4 bits, but only "
            f"{in_bytes(free)} is free{device.memory_limit_hint()}. Choose a smaller model, or "
            "check the sizes in config.json."
        )


def _check_memory(source: Source, scheme: Scheme, device: Device, needed: int) -> None:
    if needed <= (free := device.free_memory()):
        return
    sizes = weight_sizes(source)
    advice = "Choose a smaller model"
    if name := best_that_fits(sizes, free):
        advice = f"Use the quantization {name} ({in_bytes(sizes[name])})"
    raise ModelbayError(
        f"{source.name} needs {in_bytes(needed)} of memory in {scheme.name}, but only "
        f"{in_bytes(free)} is free on {device.name}{device.memory_limit_hint()}. {advice}, or "
        "close other programs."
    )
