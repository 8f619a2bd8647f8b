"""The record in each destination of what was delivered there.

It tells our files from other people's, and from ours that were edited. It lies beside them, so
any machine can go on with a delivery. It holds no time and no path.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Self

import attrs
import cattrs
from huggingface_hub.utils.sha import git_hash

from modelbay.checkpoint.converted import MANIFEST, SHAPES, TEMPLATE, WEIGHT_FILE
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES
from modelbay.pipeline.shareable import as_json

RECORD = "modelbay-delivery.json"
CARD = "README.md"
LICENCE_FILE = re.compile(
    r"(?i)((model[_-])?licen[cs]e([_-](model|code|weights|mit|apache[\d.-]*))?"
    r"|copying|notice|use_policy)(\.(txt|md|rst|pdf))?"
)
_VERSION = 1


def is_model_file(name: str) -> bool:
    """Whether modelbay would read a file of this name as a part of a converted model."""
    return name in (*SMALL_FILES, MANIFEST, CHAT_CONFIG, SHAPES, TEMPLATE) or is_weights(name)


def is_weights(name: str) -> bool:
    return bool(WEIGHT_FILE.fullmatch(name))


def is_converted_with_weights(name: str) -> bool:
    """Whether only a conversion makes this file. The config and shapes can depend on weights."""
    return name in ("config.json", SHAPES) or is_weights(name)


@attrs.frozen(kw_only=True)
class Checksum:
    size: int
    sha256: str
    git: str | None = None
    """The hub lists a small file by its Git object id, and a large one by its SHA-256."""


@attrs.frozen
class File:
    checksum: Checksum
    content: bytes | Path

    @classmethod
    def of(cls, data: bytes) -> Self:
        sha256 = hashlib.sha256(data).hexdigest()
        return cls(Checksum(size=len(data), sha256=sha256, git=git_hash(data)), data)


@attrs.frozen(kw_only=True)
class DeliveryRecord:
    model_id: str
    files: dict[str, Checksum]
    checkpoints: dict[str, str] = attrs.field(factory=dict)
    """The digest of the source's weights by its commit on the hub, which saves their download."""
    replaced: dict[str, Checksum] = attrs.field(factory=dict)
    """While a folder is being changed: the earlier files, which may still be there."""

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """The record, or `None` if it is damaged or in a later format."""
        try:
            values = json.loads(data)
            record = cattrs.structure(values, cls)
        except (ValueError, RecursionError, cattrs.BaseValidationError):
            return None
        names = [*record.files, *record.replaced]
        known = all(is_model_file(n) or n == CARD or LICENCE_FILE.fullmatch(n) for n in names)
        return record if known and values.get("format_version") == _VERSION else None

    def as_file(self) -> File:
        values = attrs.asdict(self, filter=lambda _, value: value not in (None, {}))
        return File.of(as_json({"format_version": _VERSION} | values))
