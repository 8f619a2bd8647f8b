"""Parses the names of GGUF files: which are parts of one model, and in which quantization."""

import functools
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from modelbay.errors import CheckpointError
from modelbay.progress import notice

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TYPE = re.compile(r"(?<![a-z\d])(?:ud-)?(?:[it]?q\d(?:_[a-z\d]+)*|b?f16|f32|mxfp4\w*)(?![a-z\d])")
_DEFAULT = "Q4_K_M"
"""The type to choose among several, as in llama.cpp and Ollama."""


def is_gguf(path: Path) -> bool:
    """Whether a file has GGUF's suffix or its magic bytes. Ollama's files have no suffix."""
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF" or _has_suffix(path.name)
    except OSError:
        return _has_suffix(path.name)


def parts_of(name: str) -> list[str]:
    """The names of all parts of the model that `name` belongs to."""
    if not (found := _PART.fullmatch(name)):
        return [name]
    stem, _, count, suffix = found.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(int(count), 1) + 1)]


def models_among(names: Collection[str]) -> list[str]:
    """The first part of each model. Vision towers, draft heads and imatrix files are skipped."""
    firsts = {parts_of(name)[0] for name in names if _has_suffix(name)}
    return sorted(n for n in firsts if not re.search(r"mmproj|^mtp-|^imatrix|imatrix\.", _base(n)))


def towers_among(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if _has_suffix(name) and "mmproj" in _base(name))


@functools.cache
def mention_unused(tower: str) -> None:
    notice(f"The picture tower {tower} is not used: from GGUF, models take only text.")


def choose(place: object, names: Collection[str], wanted: str | None) -> str:
    """The model in a repository that has the type or the name `wanted`."""
    if not (models := models_among(names)):
        raise CheckpointError(f"{place} has no GGUF files. Leave out ':{wanted}'.")
    if wanted is None and len(models) == 1:
        return models[0]
    asked = (wanted or _DEFAULT).lower()
    found = [name for name in models if asked in (name.lower(), _base(name), _type_of(name))]
    found = found or [name for name in models if _type_of(name) == f"ud-{asked}"]
    if len(found) == 1:
        return found[0]
    types = [_type_of(name) for name in models]
    distinct = all(types) and len(set(types)) == len(types)
    choices = [each.upper() for each in types] if distinct else found or models
    raise CheckpointError(
        f"{place} has {'several GGUF files' if found else 'no GGUF file'} in "
        f"{wanted or _DEFAULT:.100}. Choose one, as in {place}:{choices[0]}, from "
        f"{', '.join(choices):.2000}."
    )


def _has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _base(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _type_of(name: str) -> str:
    return ["", *_TYPE.findall(_base(name))][-1]
