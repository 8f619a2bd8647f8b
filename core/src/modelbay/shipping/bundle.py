"""A bundle: all that a host without Python needs to chat. docs/shipping.md describes its files."""

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.errors import ModelbayError, RequestError
from modelbay.json_types import JsonObject
from modelbay.loading.budget import longest_context
from modelbay.loading.saved import with_saved_options
from modelbay.manifest import TOKENS, Manifest
from modelbay.manifest.inputs import Angles, Kept, RowTable
from modelbay.manifest.states import PagedState
from modelbay.pipeline import shareable
from modelbay.pipeline.library.compile import Library, compile_library
from modelbay.pipeline.library.package import find_linker, link
from modelbay.pipeline.output import writing
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.calibrate import Calibrator, calibration_text
from modelbay.pipeline.weights.pack import has_head, pack_weights
from modelbay.pipeline.weights.tensors import as_found, as_stored
from modelbay.quantization.schemes import Scheme
from modelbay.shipping import web
from modelbay.shipping.chat import chat_data
from modelbay.target import Gpu, Isa, Target, describe, usable_cores

VERSION, LISTING = 1, "bundle.json"
USUAL_CONTEXT = 8192
_SHARD_BYTES = 64 << 20
"""A larger weight is a shard by itself."""
_LARGEST_WEIGHT = (2 << 30) - 1
"""JavaScript engines have no larger ArrayBuffer."""
_PIECE_BYTES = 8 << 20
_HOSTED = ("cpu", "cuda", "metal", "opencl", "webgpu")


def write_bundle(
    source: Source,
    quantization: str | None,
    target: Target,
    folder: Path,
    *,
    context: int | None = None,
    conv_template: str | None = None,
    dataset: str | None = None,
) -> Scheme:
    """Compile, convert and write a bundle. Most refusals come before the weights are fetched."""
    _check_replaceable(folder)
    _check_target(target)
    shareable.check_links(source.folder)
    source = source.fetched(weights=False).with_tying_from_weights()
    scheme = choose_scheme(source, quantization)
    text = calibration_text(source, scheme, dataset)
    manifest = compile_library(source, as_found(source, scheme), target).manifest
    if TOKENS not in manifest.entry_points or manifest.whole_sequences:
        raise _no_text(source)
    _check_weight_sizes(manifest)
    context, chat = _context(source, manifest, context), chat_data(source, conv_template)

    source, threads = source.fetched(weights=True), usable_cores()
    shareable.check_links(source.folder)
    scheme = as_stored(source, scheme, compile_library(source, scheme, target).manifest.parameters)
    library = compile_library(source, scheme, target)
    whole = library.manifest
    # Hosts take no pictures, so the vision tower is left out.
    manifest = whole.keeping(range(len(whole.blocks)), embed=True, entry_points=True)
    files, linked = _library_files(library, target)
    calibrator = None if text is None else Calibrator.for_text(source, scheme, text, threads)
    weights = pack_weights(source, scheme, whole, threads, calibrator)
    if not has_head(weights):
        raise _no_text(source)
    shards, places = _plan_shards(whole, manifest)
    settings = {
        "name": _model_name(source),
        "quantization": scheme.name,
        "target": describe(target),
        **linked,
        "vocab_size": source.config.vocab_size,
        "context": context,
        # A browser resets a GPU whose work takes seconds.
        "prefill_chunk_size": 128 if _is_web(target) else 512,
        **_step_settings(manifest, target, context),
        **chat.settings,
        "weights": places,
    }
    files |= chat.files | {"manifest.json": manifest.to_json().encode()}
    files["settings.json"] = shareable.as_json(settings)
    contents: dict[str, Iterable[bytes]] = {name: [data] for name, data in files.items()}
    contents |= {name: _read_ranges(weights, ranges) for name, ranges in shards.items()}
    _write(folder, contents, shareable.permission_mask(source.folder))
    return scheme


def _model_name(source: Source) -> str:
    if source.remote:
        return source.remote.name.repository
    path = Path(os.path.abspath(source.name))
    return path.parent.name if path.suffix == ".json" and path.is_file() else path.name


def _check_weight_sizes(manifest: Manifest) -> None:
    largest = max(manifest.weights, key=lambda weight: weight.nbytes)
    if largest.nbytes > _LARGEST_WEIGHT:
        raise RequestError(
            f"{largest.parameter} takes 2 GiB or more, which no host can hold. Choose a smaller "
            "quantization with -q."
        )


def _no_text(source: Source) -> RequestError:
    return RequestError(f"{source.name} writes no text, and a bundle only chats.")


def _is_web(target: Target) -> bool:
    return describe(target)["machine"] == "wasm32"


def _is_linked_in(target: Target) -> bool:
    """Whether the application links the model's objects statically, as on a phone."""
    return isinstance(target, Gpu) and target.system_lib_prefix is not None


def _check_target(target: Target) -> None:
    about = describe(target)
    if _is_web(target):
        web.check_tools()
    elif about["kind"] not in _HOSTED[:-1] or about["system"] == "windows":
        raise RequestError(
            f"No host runs a bundle for {target.name} on {about['system']}. Choose a --device out "
            f"of {', '.join(_HOSTED)}, android or iphone, for Linux, Android or Apple's systems."
        )
    elif not _is_linked_in(target) and find_linker(about) is None:
        needed = "a Mac" if about["system"] in ("darwin", "ios") else "ld.lld, of the package lld"
        raise ModelbayError(
            f"Linking a library for {about['machine']} {about['system']} needs {needed}."
        )


def _context(source: Source, manifest: Manifest, asked: int | None) -> int:
    # Past its original context, dynamic rope has other frequencies at every position.
    dynamic = [rope.original_context for rope in manifest.ropes if rope.scaling == "dynamic"]
    longest = min([longest_context(source.config), *dynamic])
    if asked and asked > longest:
        raise RequestError(
            f"The window is {asked}, but a bundle of this model holds at most {longest} tokens."
        )
    saved = with_saved_options(source, None, {}).get("context_window_size")
    return asked or min(longest, saved or USUAL_CONTEXT)


def _library_files(
    library: Library, target: Target
) -> tuple[dict[str, bytes], dict[str, str | None]]:
    """The library's files, and the settings that name them."""
    objects, files = sorted(library.folder.glob("model-*.o")), {}
    names: dict[str, str | None] = dict.fromkeys(("library", "thread_pool", "system_lib_prefix"))

    def add(role: str, name: str, data: bytes) -> None:
        # The dynamic loader reuses a library by its path, so the name holds the code's hash.
        names[role] = name.replace("*", hashlib.sha256(data).hexdigest()[:12])
        files[str(names[role])] = data

    linker, advice = find_linker(describe(target)), "Install another linker, such as lld."
    if _is_web(target):
        files |= web.page_files()
        add("library", "model-*.wasm", web.link_wasm(objects))
    elif isinstance(target, Gpu) and _is_linked_in(target):
        files |= {file.name: file.read_bytes() for file in objects}
        names["system_lib_prefix"] = target.system_lib_prefix
    else:
        flags = ["-z", "max-page-size=16384", "-z", "noexecstack"]  # As Android wants them.
        add("library", "model-*.so", link(objects, advice, linker, flags))
        if isinstance(target, Isa):  # TVM keeps the pool's address, so it is never unloaded.
            pool = link([library.folder / "pool.o"], advice, linker, [*flags, "-z", "nodelete"])
            add("thread_pool", "pool-*.so", pool)
    return files, names


def _step_settings(manifest: Manifest, target: Target, context: int) -> JsonObject:
    """The rope frequencies and flags that a host needs to fill a step's inputs."""
    ropes = {}
    for number, each in enumerate(manifest.step.inputs):
        if isinstance(angles := each.of if isinstance(each, Kept) else each, Angles):
            turns = {"short": angles.rope.turns(0), "long": angles.rope.turns(context)}
            ropes[number] = turns | {"magnitude": angles.rope.magnitude}
    long = (rope.original_context for rope in manifest.ropes if rope.is_long(context))
    caches = {state.dtype for state in manifest.states if isinstance(state, PagedState)}
    may_overflow = bool(caches) if isinstance(target, Gpu) else "float16" in caches
    return {
        "ropes": ropes,
        "long_above": min(long, default=None),
        "checks_overflow": may_overflow and RowTable() in manifest.step.inputs,
    }


def _plan_shards(
    whole: Manifest, kept: Manifest
) -> tuple[dict[str, list[range]], list[JsonObject]]:
    """Each shard's byte ranges in the packed weights, and each kept weight's shard and offset."""
    starts = {
        repr(weight): at for weight, at in zip(whole.weights, whole.weight_offsets, strict=True)
    }
    shards: dict[str, list[range]] = {}
    places, name, filled = [], "", _SHARD_BYTES
    for weight in kept.weights:
        size, start = -(-weight.nbytes // 64) * 64, starts[repr(weight)]
        if filled + size > _SHARD_BYTES:
            name, filled = f"weights-{len(shards) + 1:05}.bin", 0
        shards.setdefault(name, []).append(range(start, start + size))
        places.append({"file": name, "offset": filled})
        filled += size
    return shards, places


def _read_ranges(path: Path, ranges: list[range]) -> Iterator[bytes]:
    with path.open("rb") as file:
        for each in ranges:
            file.seek(each.start)
            for at in each[::_PIECE_BYTES]:
                size = min(_PIECE_BYTES, each.stop - at)
                yield file.read(size).ljust(size, b"\0")  # The file's last weight has no padding.


@attrs.define
class _Checksums:
    """Browsers have SHA-256 built in, and every system has zlib's CRC."""

    size: int = 0
    crc: int = 0
    digest: "hashlib._Hash" = attrs.field(factory=hashlib.sha256)

    def add(self, data: bytes) -> None:
        self.size, self.crc = self.size + len(data), zlib.crc32(data, self.crc)
        self.digest.update(data)

    def as_json(self) -> JsonObject:
        return {"bytes": self.size, "sha256": self.digest.hexdigest(), "crc32": self.crc}


def _write(folder: Path, contents: dict[str, Iterable[bytes]], mode_mask: int) -> None:
    """Write beside `folder` and rename, so that a bundle appears whole or not at all."""
    folder = Path(os.path.realpath(folder))
    new, old, lock = (folder.with_name(f".{folder.name}.{end}") for end in ("new", "old", "lock"))
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with cache.file_lock(lock, f"writing {folder}"):
            try:
                for left_over in (new, old):
                    shutil.rmtree(left_over, ignore_errors=True)
                new.mkdir(mode_mask & (folder.stat().st_mode if folder.exists() else 0o777))
                listing = {}
                for name, pieces in sorted(contents.items()):
                    with (new / name).open("wb") as file:
                        checksums = _Checksums()
                        for piece in pieces:
                            file.write(piece)
                            checksums.add(piece)
                    listing[name] = checksums.as_json()
                (new / LISTING).write_bytes(
                    shareable.as_json({"version": VERSION, "files": listing})
                )
                _check_replaceable(folder)  # It may have changed meanwhile.
                if folder.exists():
                    folder.rename(old)
                new.rename(folder)
            finally:
                for left_over in (new, old) if folder.exists() else (new,):
                    shutil.rmtree(left_over, ignore_errors=True)
                with contextlib.suppress(PermissionError):  # Windows cannot remove an open file.
                    lock.unlink(missing_ok=True)


def _check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but an unmodified bundle, so nothing can be lost."""
    if Path(os.path.realpath(folder)) in (Path.cwd(), *Path.cwd().parents):
        raise RequestError(f"A bundle replaces its folder, and {folder} is in use. Give a new one.")
    with writing(folder):
        files = sorted(folder.iterdir()) if os.path.lexists(folder) else []
        try:
            listing = json.loads((folder / LISTING).read_bytes())["files"]
            sums = {name: each["sha256"] for name, each in listing.items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            sums = {}
        for file in files:
            if sums and file.name == LISTING:
                continue
            if file.name in sums and file.is_file():
                with file.open("rb") as opened:
                    if hashlib.file_digest(opened, "sha256").hexdigest() == sums[file.name]:
                        continue
            raise RequestError(
                f"{folder} holds {file.name}, which is not as `modelbay package` wrote it. Choose "
                "another folder, or move that away."
            )
