"""Rotary position embedding as a value. The host computes the angles; kernels only rotate."""

import functools
import math
from typing import Literal

import attrs
import numpy as np

from modelbay.manifest.converters import as_tuple

Scaling = Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"]


@attrs.frozen(kw_only=True)
class Rope:
    """Rotary position embedding: which values of a head rotate, in which pairs, and how fast."""

    dims: int
    """How many leading values of each head are rotated."""
    theta: float = 10000.0
    interleaved: bool = False
    """Whether the pairs are neighbours, (0, 1), (2, 3) and so on, and not (i, i + dims / 2)."""
    scaling: Scaling = "default"
    factor: float = 1.0
    original_context: int = 0
    """The length that the model was trained for, before any scaling."""
    magnitude: float = 1.0
    """Multiplies every cosine and sine (yarn and longrope)."""
    slow_turns: float = 1.0
    """llama3 and yarn: a pair that makes fewer turns over the original context has its frequency
    divided by the whole `factor`."""
    fast_turns: float = 32.0
    """llama3 and yarn: a pair that makes more turns over the original context is not scaled."""
    truncate: bool = True
    """yarn: whether the ends of the ramp between those two are rounded to whole pairs."""
    short_factors: tuple[float, ...] = attrs.field(default=(), converter=as_tuple)
    long_factors: tuple[float, ...] = attrs.field(default=(), converter=as_tuple)
    frequencies: tuple[float, ...] = attrs.field(default=(), converter=as_tuple)
    """For each pair, its angle at position 1, in place of the power of `theta`."""
    axes: tuple[int, ...] = attrs.field(default=(), converter=as_tuple)
    """For each pair, the position axis (0, 1 or 2) that rotates it; by default 0. The axes differ
    only where the hook `place_tokens` says so, and in a vision tower."""

    @frequencies.validator
    def _has_one_for_each_pair(self, _: object, frequencies: tuple[float, ...]) -> None:
        if len(frequencies) not in (0, self.dims // 2):
            raise ValueError(f"a rope has a frequency for each of its {self.dims // 2} pairs")

    @axes.validator
    def _has_an_axis_for_each_pair(self, _: object, axes: tuple[int, ...]) -> None:
        if axes and (len(axes) != self.dims // 2 or not set(axes) <= {0, 1, 2}):
            raise ValueError(f"a rope's axes are 0, 1 or 2 for each of {self.dims // 2} pairs")

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length takes longrope's long factors, at every position."""
        return self.scaling == "longrope" and length > self.original_context

    def angles(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """float32 [rows, dims]: each row's cosines, then its sines.

        `positions` is [rows] or [rows, 3]. `lengths` holds the whole length of each row's
        sequence, on which longrope depends.
        """
        places = positions[:, None] if positions.ndim == 1 else positions[:, list(self.axes or [0])]
        varies = self.scaling in ("dynamic", "longrope")
        turn = places * (self._frequencies(places, lengths[:, None]) if varies else self._fixed)
        return (np.concatenate([np.cos(turn), np.sin(turn)], 1) * self.magnitude).astype(np.float32)

    def turns(self, length: int) -> list[float]:
        """Each pair's angle at position 1, in a sequence of this length."""
        return self._frequencies(np.zeros(1), np.array([length])).tolist()

    @functools.cached_property
    def _fixed(self) -> np.ndarray:
        return self._frequencies(np.zeros(1), np.zeros(1))

    def _frequencies(self, positions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        exponents = np.arange(0, -self.dims, -2) / self.dims
        plain = np.array(self.frequencies) if self.frequencies else self.theta**exponents
        match self.scaling:
            case "default":
                return plain
            case "linear":
                return plain / self.factor
            case "dynamic":
                # Position p takes the base for length p + 1, so that chunking changes nothing.
                excess = np.maximum((positions + 1) / self.original_context, 1) - 1
                stretch = (self.factor * excess + 1) ** (self.dims / (self.dims - 2))
                return (self.theta * stretch) ** exponents
            case "longrope":
                long = lengths > self.original_context
                return plain / np.where(long, self.long_factors, self.short_factors)
            case "llama3":
                turns = plain * self.original_context / (2 * math.pi)
                slowed = (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
            case "yarn":
                first, last = self._yarn_ramp()
                slowed = (np.arange(self.dims // 2) - first) / ((last - first) or 0.001)
        slowed = slowed.clip(0, 1)
        return plain * (1 - slowed + slowed / self.factor)

    def _yarn_ramp(self) -> tuple[float, float]:
        def pair_with(turns: float) -> float:
            wavelengths = self.original_context / (2 * math.pi * turns)
            return self.dims * math.log(wavelengths) / (2 * math.log(self.theta))

        first, last = pair_with(self.fast_turns), pair_with(self.slow_turns)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, self.dims - 1)
