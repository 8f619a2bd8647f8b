"""A checkpoint's tensors to the file that a library reads, a few megabytes at a time."""

import concurrent.futures
import functools
import itertools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from modelbay import cache, progress
from modelbay.checkpoint.mapping import match_parameters
from modelbay.checkpoint.pickled import close_pickled
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError, ModelbayError
from modelbay.manifest import Manifest, Weight
from modelbay.pipeline.source import Source
from modelbay.quantization import panels
from modelbay.quantization.calibrated import Calibration
from modelbay.quantization.formats import Format

_CORE = Path(__file__).parent.parent
_SHAPES_WEIGHTS = ("checkpoint", "quantization", "pipeline/convert.py", "manifest.py")
_READ_VALUES = 1 << 22
_PACK_VALUES = 1 << 17  # Quantizing makes several passes, which should stay in the CPU's cache.


class Calibrator(Protocol):
    @property
    def key(self) -> str: ...

    def measure(self, scratch: Path) -> Mapping[str, Calibration]: ...


def convert_weights(
    source: Source, manifest: Manifest, threads: int, calibrator: Calibrator | None = None
) -> Path:
    rules = source.family.parameter_map(source.config)
    optional = _head_only(manifest) if _is_bare_decoder(source) else []
    key = cache.key_of(
        str(source.folder.path.resolve()),
        source.folder.weights_stamp(),
        rules,
        optional,
        calibrator and calibrator.key,
        manifest.parameters,
        manifest.weights,
        cache.code_digest(*(_CORE / part for part in _SHAPES_WEIGHTS)),
    )

    def make(out: Path) -> None:
        tensors = match_parameters(source.folder.tensors(), rules, manifest.parameters, optional)
        if manifest.weight_bytes > (free := shutil.disk_usage(out).free):
            raise ModelbayError(
                f"The converted weights take {progress.in_bytes(manifest.weight_bytes)}, but "
                f"{cache.home()} has {progress.in_bytes(free)} free. Make room there, or set "
                "MODELBAY_HOME to a folder on another disk."
            )
        about = {"model": source.name, "quantization": manifest.quantization}
        has_head = len(tensors) == len(manifest.parameters)
        (out / "about.json").write_text(json.dumps(about | {"has_head": has_head}))
        # BLAS's own threads would only fight with ours.
        with tempfile.TemporaryDirectory(dir=out) as scratch, threadpool_limits(1):
            calibrations = calibrator.measure(Path(scratch)) if calibrator else {}
            _write(out / "weights.bin", manifest, tensors, calibrations, threads)

    return cache.entry("weights", key, make) / "weights.bin"


def has_head(weights: Path) -> bool:
    return bool(json.loads(weights.with_name("about.json").read_bytes())["has_head"])


def _is_bare_decoder(source: Source) -> bool:
    """Whether the checkpoint says that it was saved without a head, as embedding models are."""
    match source.folder.settings("config.json").values.get("architectures"):
        case [str(name)]:
            bare = name.endswith("Model") and not name.endswith("HeadModel")
        case _:
            bare = False
    return bare or source.folder.has_file("1_Pooling/config.json")


def _head_only(manifest: Manifest) -> list[str]:
    others = {n for call in (manifest.embed, manifest.finish) for n in call.weights}
    return [manifest.weights[n].parameter for n in manifest.head.weights if n not in others]


def _write(
    path: Path,
    manifest: Manifest,
    tensors: dict[str, StoredTensor],
    calibrations: Mapping[str, Calibration],
    threads: int,
) -> None:
    title = f"Converting to {manifest.quantization}"
    with (
        path.open("wb") as file,
        progress.bar(title, manifest.weight_bytes, unit="B", unit_scale=True) as bar,
    ):

        def write(job: tuple[int, Callable[[], np.ndarray]]) -> int:
            offset, make = job
            with np.errstate(all="ignore"):
                data = np.ascontiguousarray(make()).data.cast("B")
            written = 0
            while written < len(data):
                written += os.pwrite(file.fileno(), data[written:], offset + written)
            return written

        jobs = [
            (start + offset, make)
            for weight, start in zip(manifest.weights, manifest.weight_offsets, strict=True)
            if weight.parameter in tensors
            for offset, make in _pieces(
                weight, tensors[weight.parameter], calibrations.get(weight.parameter)
            )
        ]
        file.truncate(manifest.weight_offsets[-1] + manifest.weights[-1].nbytes)
        pool = concurrent.futures.ThreadPoolExecutor(min(threads, 8))
        try:
            for written in pool.map(write, jobs):
                bar.update(written)
        finally:
            pool.shutdown(cancel_futures=True)
            close_pickled()


def _pieces(
    weight: Weight, tensor: StoredTensor, calibration: Calibration | None
) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    """Each piece of a weight: its offset, and a function that makes it."""
    if weight.layout == "plain":
        yield 0, lambda: _checked(tensor, tensor.whole(), Format.FLOAT32).reshape(-1)
        return
    ranges = list(panels.panel_rows(tensor.shape[0], weight.gated, weight.stack))
    if weight.layout == "bias":
        yield 0, lambda: _checked(tensor, _gather(tensor, ranges), Format.FLOAT32)
        return
    format, panel_values = Format(weight.layout), panels.PANEL * tensor.shape[1]

    def make(some: Sequence[tuple[int, int]]) -> np.ndarray:
        rows = _checked(tensor, _gather(tensor, some), format)
        if calibration is not None:
            return panels.pack_codes(calibration.quantize(rows), format)
        step = math.ceil(_PACK_VALUES / panel_values) * panels.PANEL
        packed = [panels.pack(rows[at : at + step], format) for at in range(0, len(rows), step)]
        return np.concatenate(packed)

    count = math.ceil(_READ_VALUES / panel_values)
    for first in range(0, len(ranges), count):
        some = ranges[first : first + count]
        yield first * (weight.nbytes // len(ranges)), functools.partial(make, some)


def _gather(tensor: StoredTensor, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    """Ranges of rows, each padded to a panel. Neighbouring ranges are read together."""
    rows = np.zeros((len(ranges), panels.PANEL, *tensor.shape[1:]), np.float32)
    ordered = sorted(enumerate(ranges), key=lambda entry: entry[1])
    breaks = [i for i in range(1, len(ordered)) if ordered[i][1][0] != ordered[i - 1][1][1]]
    for begin, end in itertools.pairwise([0, *breaks, len(ordered)]):
        first = ordered[begin][1][0]
        run = tensor.read(first, ordered[end - 1][1][1])
        for place, (start, stop) in ordered[begin:end]:
            rows[place, : stop - start] = run[start - first : stop - first]
    return rows.reshape(-1, *tensor.shape[1:])


def _checked(tensor: StoredTensor, values: np.ndarray, format: Format) -> np.ndarray:
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise CheckpointError(
            f"The tensor {tensor.name} holds NaN or infinity. The checkpoint is damaged: "
            "download it again."
        )
    if format is not Format.FLOAT32 and largest > np.finfo(np.float16).max:
        raise CheckpointError(
            f"The tensor {tensor.name} holds {largest:g}, which is too large to quantize. "
            "Use the quantization q0f32."
        )
    return values
