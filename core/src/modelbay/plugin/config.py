"""Reading a checkpoint's JSON settings, and the base of every family's config."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import attrs

from modelbay.errors import CheckpointError
from modelbay.json_types import Json
from modelbay.manifest.rope import Rope

_REQUIRED: Any = object()
_LARGEST = 1 << 40
_FLOAT32_MAX = 3.4e38
_MOST = {"layer": 512, "layers": 512, "experts": 4096}
"""Upper limits by the last word of a key. Plugins loop over these counts before the core sees the
config."""


@attrs.frozen(kw_only=True)
class ModelConfig:
    """What the core must know of any architecture. A family subclasses it to add its own fields."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    """The context length that the config states. With dynamic rope, a sequence may exceed it."""
    rope: Rope | None = None

    def __attrs_post_init__(self) -> None:
        if self.kv_heads and self.heads % self.kv_heads:
            raise CheckpointError(
                f"config.json has {self.heads} attention heads, which is not a multiple of its "
                f"{self.kv_heads} key/value heads. Restore the publisher's file."
            )


class Settings:
    """One JSON object, read key by key with errors that name the file and the key.

    A key that is absent or null takes the default; without a default it is required.
    """

    def __init__(self, values: Mapping[str, Json], source: str = "config.json") -> None:
        self.values = values
        self.source = source

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def size(self, key: str, default: int = _REQUIRED) -> int:
        """A whole number above zero. An implausibly large one is refused."""
        number = self._finite(key, self._get(key, default), "a whole number above 0")
        if number <= 0 or number != int(number):
            raise self.error(key, "it must be a whole number above 0")
        if number > (most := _MOST.get(key.rpartition("_")[2], _LARGEST)):
            raise self.error(key, f"the limit is {most:,}")
        return int(number)

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """Like `size`, but zero is allowed."""
        return self.size(key, default) if self.number(key, default) else 0

    def optional_size(self, key: str, default: int | None = None) -> int | None:
        """A size, or `None` if the value is null. Only an absent key takes the default."""
        if key not in self.values:
            return default
        return self.size(key) if key in self else None

    def number(self, key: str, default: float = _REQUIRED) -> float:
        """A finite number within float32's range."""
        return self._finite(key, self._get(key, default), "a number")

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        """Like `number`, but it must be above zero."""
        number = self.number(key, default)
        if number <= 0:
            raise self.error(key, "it must be a number above 0")
        return number

    def numbers(self, key: str, default: Collection[float] = _REQUIRED) -> tuple[float, ...]:
        values = self._get(key, default)
        if not isinstance(values, list | tuple):
            raise self.error(key, "it must be a list of numbers")
        return tuple(self._finite(key, value, "a list of numbers") for value in values)

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        value = self._get(key, default)
        if isinstance(value, str) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if value not in (True, False):
            raise self.error(key, "it must be true or false")
        return bool(value)

    def text(self, key: str, default: str = _REQUIRED) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.error(key, "it must be a string")
        return value

    def choice(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        value = self.text(key, default)
        if value not in choices:
            raise self.error(key, f"the supported values are {', '.join(choices)}")
        return value

    def choices(self, key: str, choices: Collection[str], count: int) -> tuple[str, ...]:
        """A required list of `count` names, such as the kind of each layer."""
        values = self._get(key, _REQUIRED)
        known = isinstance(values, list) and all(value in [*choices] for value in values)
        if not known or len(values) != count:
            raise self.error(key, f"it must list {count} of {', '.join(choices)}")
        return tuple(values)

    def activation(self, key: str, default: str = _REQUIRED) -> str:
        """Read transformers' name of an activation, and return its name in `modelbay.layers`."""
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def section(self, key: str) -> Settings:
        """A nested object, which is empty if the key is absent."""
        value = self._get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(key, "it must be an object")
        return Settings(value, f"{self.source} ({key})")

    def require(self, key: str, *supported: object) -> None:
        """Refuse the checkpoint if it sets `key` to anything but a `supported` value. With no
        `supported` values, the key must be absent or null."""
        if key in self and not any(_matches(self.values[key], value) for value in supported):
            only = " or ".join(json.dumps(value) for value in supported) or "null"
            raise self.error(key, f"only {only} is supported")

    def error(self, key: str, reason: str) -> CheckpointError:
        """The error to raise for a bad value of `key`."""
        value = json.dumps(self.values.get(key), ensure_ascii=False)
        return CheckpointError(f'{self.source} has "{key:.80}": {value[:80]}, but {reason}.')

    def _get(self, key: str, default: object) -> Json:
        if key in self:
            return self.values[key]
        if default is _REQUIRED:
            raise CheckpointError(
                f'{self.source} has no "{key}". Add it, or restore the publisher\'s file.'
            )
        return default

    def _finite(self, key: str, value: Json, expected: str) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number):
            raise self.error(key, f"it must be {expected}")
        if abs(number) > _FLOAT32_MAX:
            raise self.error(key, "that is too large for float32")
        return number


def _matches(given: object, value: object) -> bool:
    """Whether a JSON value equals `value`. Numbers and flags may be written as strings."""
    if isinstance(given, str) and isinstance(value, int | float):
        with contextlib.suppress(ValueError, RecursionError):
            return bool(json.loads(given.lower()) == value)
    return bool(given == value)


class Checkpoint(Protocol):
    """A plugin's read-only view of a model's folder."""

    def settings(self, name: str) -> Settings:
        """A JSON file such as `preprocessor_config.json`; empty if the file is absent."""

    def has_file(self, name: str) -> bool:
        """Whether the folder has a file of this name."""

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor's shape by its name in the checkpoint; empty if the weights are absent."""

    def lacks(self, pattern: str) -> bool:
        """Whether the weights are present and no tensor's name matches `pattern`.

        The pattern is written as in a `Rule`. Use this to detect that a vision tower was left out,
        and give the tower's parameters the same prefix as the checkpoint does.
        """


_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}
