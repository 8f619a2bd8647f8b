"""Everything that must exist before a model can run."""

import contextlib
import os
from pathlib import Path

import attrs

from modelbay.errors import CheckpointError, ModelbayError, RequestError
from modelbay.pipeline.calibrate import Calibrator, read_dataset
from modelbay.pipeline.compile import Library, compile_library, list_parameters
from modelbay.pipeline.convert import convert_weights, has_head
from modelbay.pipeline.random_weights import random_weights
from modelbay.pipeline.source import Source
from modelbay.progress import in_bytes, notice
from modelbay.quantization.schemes import SCHEMES, Scheme, default_scheme, scheme_named
from modelbay.target import choose_isa


@attrs.frozen
class Prepared:
    source: Source
    library: Library
    weights: Path
    has_head: bool = True
    """False for an embedding model, which has no weights to make logits with."""


def prepare(
    source: Source,
    quantization: str | None,
    device: str,
    threads: int,
    *,
    dataset: str | os.PathLike[str] | None = None,
    random: bool = False,
) -> Prepared:
    if device not in ("auto", "cpu"):
        raise RequestError(f"The device {device!r} is not supported. Use cpu or auto.")
    if not random:
        source.refuse_quantized()
    _refuse_enormous(source)
    isa, scheme = choose_isa(), _choose_scheme(source, quantization)
    if dataset is not None and not scheme.calibrates:
        raise RequestError(f"{scheme.name} uses no dataset. Choose the quantization q4_calibrated.")
    text = read_dataset(dataset) if scheme.calibrates else None

    def library_for(each: Source) -> Library:
        library = compile_library(each, SCHEMES[scheme.calibrates or scheme.name], isa)
        return Library(library.folder, attrs.evolve(library.manifest, quantization=scheme.name))

    # The library needs no weights, so a model that cannot run is refused before they are fetched.
    library = library_for(source)
    _check_memory(source, scheme, library.manifest.weight_bytes)
    if random:
        return Prepared(source, library, random_weights(library.manifest))
    fetched = source.fetched(weights=True)
    if fetched.config != source.config:
        library = library_for(fetched)
    calibrator = None if text is None else Calibrator.for_text(fetched, library, text, threads)
    weights = convert_weights(fetched, library.manifest, threads, calibrator)
    return Prepared(fetched, library, weights, has_head(weights))


def _choose_scheme(source: Source, name: str | None) -> Scheme:
    if name is not None:
        return scheme_named(name)
    scheme = default_scheme(sum(parameter.size for parameter in list_parameters(source)))
    notice(f"Quantization: {scheme.name}, the default for this size; -q chooses another.")
    return scheme


def weight_sizes(source: Source) -> dict[str, int]:
    """About how many bytes the weights take in each quantization that the plugin accepts."""
    parameters, sizes = list_parameters(source), {}
    for name, scheme in SCHEMES.items():
        with contextlib.suppress(CheckpointError):
            least = source.family.quantization_map(source.config, name)
            sizes[name] = sum(scheme.bytes_of(parameter, least) for parameter in parameters)
    return sizes


def free_memory() -> int:
    """What the system could give this process, within its container's limit."""
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def _refuse_enormous(source: Source) -> None:
    """From the config alone, since a model that is far too large is also slow to build."""
    config, free = source.config, free_memory()
    least = (config.vocab_size + config.layers * config.hidden_size) * config.hidden_size // 2
    if least > free:
        raise ModelbayError(
            f"{source.name} needs over {in_bytes(least)} of memory even at 4 bits, but only "
            f"{in_bytes(free)} is free. Choose a smaller model, or check the sizes in config.json."
        )


def _check_memory(source: Source, scheme: Scheme, needed: int) -> None:
    if needed <= (free := free_memory()):
        return
    sizes = weight_sizes(source)
    fitting = [f"{name} ({in_bytes(size)})" for name, size in sizes.items() if size < free]
    advice = f"Use the quantization {' or '.join(fitting)}" if fitting else "Choose a smaller model"
    raise ModelbayError(
        f"{source.name} needs {in_bytes(needed)} of memory in {scheme.name}, but only "
        f"{in_bytes(free)} is free. {advice}, or close other programs."
    )
