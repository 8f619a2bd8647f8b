"""A library as one file, which `compile` writes and `--model-lib` reads.

A `.tar` holds the library's files and `library.json`. A shared library is followed by that same
archive and its length, so that it can be compared with the weights before any of it is loaded.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs

from modelbay import cache
from modelbay.errors import ModelbayError, RequestError, describe
from modelbay.json_types import Json
from modelbay.manifest import Manifest
from modelbay.paths import user_path
from modelbay.pipeline.library.compile import Library
from modelbay.pipeline.output import writing
from modelbay.plugin import Settings
from modelbay.target import ISAS, Target, cannot_run, machine
from modelbay.target import describe as describe_target
from modelbay.target.host import system

_ABOUT, _SHARED, _MARK = "library.json", "model.so", b"modelbay library"
_FOR_TRIAL = "trial-"
_LINKERS = ("cc", "gcc", "clang", "ld.lld", "ld")
_MOST_BYTES = 1 << 30


def check_output(path: Path, target: Mapping[str, Json]) -> None:
    """Refuse what `write_package` could not write, before anything is compiled."""
    instead = f"Write -o {path.with_suffix('.tar') if path.name else 'model.tar'} instead"
    if path.suffix not in (".tar", ".so", ".dylib"):
        kind = f"a {path.suffix} file" if path.suffix else f"{path}, which names no file type"
        raise RequestError(f"compile writes .so, .dylib or .tar, not {kind}. {instead}.")
    _refuse_to_replace(path)
    if path.suffix == ".tar":
        return
    foreign = (target["machine"], target["system"]) != (machine(), system())
    if foreign or system() == "windows" or target["kind"] not in ("cpu", "cuda"):
        raise RequestError(f"A library for {target['name']} cannot be linked here. {instead}.")
    if not any(map(shutil.which, _LINKERS)):
        raise RequestError(
            f"A shared library needs a linker, and there is none ({', '.join(_LINKERS)}). "
            f"{instead}, which --model-lib loads too."
        )


def write_package(
    library: Library, about: Mapping[str, Json], path: Path, for_trial: Library | None = None
) -> None:
    """Write a library as one file. `for_trial` is a CPU library to compare a GPU with."""
    files = _files_of(library)
    if for_trial:
        files |= {_FOR_TRIAL + name: data for name, data in _files_of(for_trial).items()}
    if path.suffix != ".tar":
        objects = sorted(library.folder.glob("model-*.o"))
        files = {n: data for n, data in files.items() if library.folder / n not in objects}
        files[_SHARED] = link(objects, "Write a .tar instead, which needs no linker.")
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    files[_ABOUT] = json.dumps({**about, "files": sums}, indent=2).encode()
    shared, archive = files.pop(_SHARED, b""), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    ending = len(shared).to_bytes(8, "little") + _MARK if shared else b""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(shared + archive.getvalue() + ending)
            _refuse_to_replace(path)  # It may have appeared while the compiler ran.
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _files_of(library: Library) -> dict[str, bytes]:
    own = (cache.ABOUT, cache.SEAL)
    files = {f.name: f.read_bytes() for f in sorted(library.folder.iterdir()) if f.name not in own}
    return files | {"manifest.json": library.manifest.to_json().encode()}


@attrs.frozen
class Package:
    """A library file, read into memory and checked against its checksums."""

    path: Path
    about: Settings
    files: Mapping[str, bytes]

    @classmethod
    def read(cls, name: str | os.PathLike[str]) -> Self:
        path = user_path(name)
        try:
            with path.open("rb") as file:
                files = _unpack(file.read(_MOST_BYTES))
            about = json.loads(files.pop(_ABOUT))
            sums = {n: hashlib.sha256(data).hexdigest() for n, data in files.items()}
            if sums != about["files"]:
                raise ValueError("its checksums differ")
            for key, kind in (("features", str), ("architectures", int)):
                if any(type(each) is not kind for each in dict(about["target"]).get(key, ())):
                    raise ValueError(f"its {key} are malformed")
        except OSError as error:
            raise RequestError(f"Cannot read the library {path}: {error.strerror}.") from error
        except (tarfile.TarError, KeyError, ValueError, TypeError, RecursionError) as error:
            raise RequestError(
                f"{path} is damaged, stripped, or not from `modelbay compile`; MLC-LLM's libraries "
                "do not run here. Leave out --model-lib, or make it again:\n"
                f"  modelbay compile MODEL -o {path.with_stem(path.stem + '-new')}"
            ) from error
        return cls(path, Settings(about, str(path)), files)

    @property
    def manifest(self) -> Manifest:
        return Manifest.from_json(self.files["manifest.json"])

    def library(self) -> Library:
        """The library, unpacked into the cache."""
        own = {name: data for name, data in self.files.items() if not name.startswith(_FOR_TRIAL)}
        return self._in_cache(own, "")

    def library_for_trial(self, cpu: Target) -> Library | None:
        """The CPU library for a GPU's trial, if the package has one that runs on this CPU."""
        names = [name for name in self.files if name.startswith(_FOR_TRIAL)]
        files = {name.removeprefix(_FOR_TRIAL): self.files[name] for name in names}
        if not files:
            return None
        built = ISAS.get(Manifest.from_json(files["manifest.json"]).target)
        runs = built is not None and cannot_run(describe_target(built), cpu) is None
        return self._in_cache(files, _FOR_TRIAL) if runs else None

    def _in_cache(self, files: Mapping[str, bytes], part: str) -> Library:
        def unpack(folder: Path) -> None:
            for name, data in files.items():
                (folder / name).write_bytes(data)

        key, about = cache.key_of(self.about.values["files"], part), {"model": str(self.path)}
        manifest = Manifest.from_json(files["manifest.json"])
        return Library(cache.entry("libraries", key, unpack, about), manifest)


def _unpack(data: bytes) -> dict[str, bytes]:
    files = {}
    if data.endswith(_MARK):
        size = int.from_bytes(data[-len(_MARK) - 8 : -len(_MARK)], "little")
        files[_SHARED], data = data[:size], data[size:]
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            plain = member.type == tarfile.REGTYPE and member.name == Path(member.name).name
            if not plain or member.name in files:
                raise ValueError(f"it holds {member.name}")
            files[member.name] = data[member.offset_data : member.offset_data + member.size]
    return files


def _refuse_to_replace(path: Path) -> None:
    if os.path.lexists(path) and not _is_package(path):
        raise RequestError(
            f"{path} exists, and is not a library as modelbay wrote it. Choose another name."
        )


def _is_package(path: Path) -> bool:
    """Whether the file is just as `compile` wrote it, so that replacing it loses nothing."""
    try:
        return path.is_file() and Package.read(path).about.text("runtime").startswith("modelbay ")
    except ModelbayError:
        return False


def find_linker(target: Mapping[str, Json]) -> str | None:
    """A linker that makes shared libraries for the target. Only LLVM's can cross-link."""
    if (target["machine"], target["system"]) == (machine(), system()) and system() != "windows":
        return next(filter(None, map(shutil.which, _LINKERS)), None)
    return shutil.which("ld.lld") if target["system"] in ("linux", "android") else None


def link(
    objects: Sequence[Path], advice: str, linker: str | None = None, flags: Sequence[str] = ()
) -> bytes:
    """Link a shared library, by default for this machine. `advice` ends any error message."""
    linker = linker or next(filter(None, map(shutil.which, _LINKERS)))
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, _SHARED)
        try:
            # TVM's functions are found when it is loaded, which Apple's linker must be told.
            apple = system() == "darwin" and Path(linker).name != "ld.lld"
            flags = ["-undefined", "dynamic_lookup"] if apple else flags
            command = [linker, "-shared", *flags, "-o", str(out), *map(str, objects)]
            subprocess.run(command, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = (getattr(error, "stderr", "") or describe(error)).strip().splitlines()[0]
            raise ModelbayError(
                f"{linker} could not link the library ({cause:.200}). {advice}"
            ) from error
        return out.read_bytes()
