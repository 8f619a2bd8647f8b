"""Parses hub ids."""

import os
import re
from typing import Self

import attrs

from modelbay import cache
from modelbay.errors import RequestError
from modelbay.paths import user_path

_WORD = r"\w[\w.-]{0,95}"
_NAME = re.compile(
    rf"((?:{_WORD}/)?{_WORD})(?:@({_WORD}(?:/{_WORD})*))?(?::([\w.+/-]{{1,255}}))?", re.ASCII
)


@attrs.frozen
class HubName:
    """`org/name@revision:variant`, of which only the name is needed."""

    repository: str
    revision: str | None = None
    variant: str | None = None
    """A GGUF file's quantization type or file name."""

    @classmethod
    def parse(cls, model: str) -> Self | None:
        found = _NAME.fullmatch(cache.without_hub_prefix(model))
        if found is None or found[1].lower().endswith((".gguf", ".json")):  # A mistyped path.
            return None
        return cls(*found.groups())

    def __str__(self) -> str:
        marked = (("", self.repository), ("@", self.revision), (":", self.variant))
        return "".join(mark + part for mark, part in marked if part)


def hub_id(model: str) -> str | None:
    return str(name) if (name := HubName.parse(model)) else None


def at_revision(model: str, revision: str | None) -> str:
    """The hub id `model` with `@revision` added."""
    if revision is None:
        return model
    if os.path.exists(user_path(model)) or not (name := HubName.parse(model)):
        raise RequestError(f"{model} is not on the hub, so it has no revision. Leave that out.")
    if name.revision not in (None, revision):
        raise RequestError(f"{model} names another revision than {revision:.100}. Give only one.")
    if (named := attrs.evolve(name, revision=revision)) != HubName.parse(str(named)):
        raise RequestError(f"{revision!r:.100} is not the name of a branch, a tag or a commit.")
    return str(named)
