"""From a row of logits to a token."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Self

import attrs
import numpy as np

from modelbay.engine.fields import Fields
from modelbay.errors import CheckpointError, ModelbayError, RequestError
from modelbay.plugin import Settings
from modelbay.runtime.step import Draw
from modelbay.target import STRETCH

_GREEDY_BELOW = 1e-5


@attrs.frozen(kw_only=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = attrs.field(factory=dict)
    seed: int | None = None

    @classmethod
    def from_checkpoint(cls, settings: Settings) -> Self:
        """The defaults in `generation_config.json`."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        values = {name: settings.number(name) for name in names if name in settings}
        values["top_k"] = int(values.get("top_k", 0))
        if not settings.flag("do_sample", True):
            values["temperature"] = 0
        try:
            own = cls().updated(Fields(values), 0)
        except RequestError as error:
            raise CheckpointError(f"In {settings.source}, {error}") from error
        return own

    def updated(self, fields: Fields, vocab_size: int) -> Self:
        """These defaults under a request's own values."""
        temperature = fields.number("temperature", self.temperature, 0, 100)
        # Whoever asks for temperature 0 means plain argmax, whatever the checkpoint suggests.
        plain = temperature == 0 and "temperature" in fields
        repetition = 1.0 if plain else self.repetition_penalty
        return type(self)(
            temperature=temperature,
            top_p=fields.number("top_p", self.top_p, 0, 1),
            top_k=max(0, fields.integer("top_k", self.top_k, -1)),
            min_p=fields.number("min_p", self.min_p, 0, 1),
            repetition_penalty=fields.number("repetition_penalty", repetition, 0.01, 100),
            frequency_penalty=fields.number("frequency_penalty", 0.0, -2, 2),
            presence_penalty=fields.number("presence_penalty", 0.0, -2, 2),
            logit_bias=_read_bias(fields, vocab_size),
            seed=fields.integer("seed", None, -(2**63), 2**64 - 1),
        )


def _read_bias(fields: Fields, vocab_size: int) -> dict[int, float]:
    section, bias = fields.section("logit_bias"), {}
    for key in fields.get("logit_bias", ()):
        if not str(key).isdecimal() or len(str(key)) > 9 or int(key) >= vocab_size:
            raise RequestError(
                f"logit_bias has the key {key!r:.20}, but ids run from 0 to {vocab_size - 1}.",
                param="logit_bias",
            )
        bias[int(key)] = section.number(key, 0.0, -100, 100)
    return bias


class Sampler:
    """One sequence's choices. With a seed they depend on nothing but its logits and `stream`."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int], stream: int = 0) -> None:
        self._sampling = sampling
        self._counts: collections.Counter[int] = collections.Counter()
        self._seen = {t for t in prompt if t >= 0} if sampling.repetition_penalty != 1 else set()
        self._upcoming: collections.deque[tuple[float, float]] = collections.deque()
        if sampling.temperature:
            seed = None if sampling.seed is None else [sampling.seed % 2**64, stream]
            self._random = np.random.default_rng(seed)

    def record(self, token: int) -> None:
        self._counts[token] += 1
        self._seen.add(token)

    def plan(self, ahead: int) -> Draw | None:
        """How a device can choose the token after so many others; `None` if it cannot."""
        sampling = self._sampling
        penalties = sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias
        if penalties or sampling.repetition_penalty != 1:
            return None
        if sampling.temperature < _GREEDY_BELOW:
            return 0, 1, 1
        if sampling.top_k or sampling.top_p < 1 or sampling.min_p:
            return None
        return 1 / sampling.temperature, *self._shares(ahead)

    def accept(self, token: int) -> int:
        """What a device chose by `plan`. A plan that was not accepted uses up no random number."""
        if token < 0:
            raise _not_a_number()
        if self._upcoming:
            self._upcoming.popleft()
        return token

    def choose(self, logits: np.ndarray) -> int:
        """Changes `logits` in place."""
        self._adjust(logits)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise _not_a_number()
        if self._sampling.temperature < _GREEDY_BELOW:
            return best
        logits -= logits[best]
        logits *= np.float32(1 / self._sampling.temperature)
        weights = np.exp(np.maximum(logits, -80), out=np.empty_like(logits))  # No slow denormals.
        weights[logits <= -80] = 0
        if (least := self._least_weight(weights)) == 0:
            return self._draw(weights)
        candidates = np.flatnonzero(weights >= least)
        return int(candidates[self._draw(weights[candidates])])

    def _adjust(self, logits: np.ndarray) -> None:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1 and self._seen:
            seen = np.fromiter(self._seen, np.intp)
            logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
        if (sampling.frequency_penalty or sampling.presence_penalty) and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            cost = counts * sampling.frequency_penalty + sampling.presence_penalty
            logits[np.fromiter(self._counts, np.intp)] -= cost
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())

    def _least_weight(self, weights: np.ndarray) -> float:
        """The smallest weight that top-k, then top-p, then min-p leave. The largest is 1."""
        sampling, least = self._sampling, 0.0
        if 0 < sampling.top_k < len(weights):
            weights = _largest(weights, sampling.top_k)
            least = weights.min()
        if sampling.top_p < 1:
            wanted = sampling.top_p * float(weights.sum())
            # Sorting a whole vocabulary is slow, and the few largest weights usually suffice.
            for floor in (1e-3, 1e-5, 0):
                ordered = np.sort(weights[weights > floor])[::-1]
                sums = np.cumsum(ordered, dtype=np.float64)
                if sums[-1] >= wanted:
                    break
            least = ordered[min(int(np.searchsorted(sums, wanted)), len(ordered) - 1)]
        return max(float(least), sampling.min_p)

    def _draw(self, weights: np.ndarray) -> int:
        """First a stretch, then a place in it: a running sum over all weights would be slow."""
        coarse, fine = self._shares(0)
        self._upcoming.popleft()
        masses = np.add.reduceat(weights, np.arange(0, len(weights), STRETCH))
        first = _pick(masses, coarse) * STRETCH
        return first + _pick(weights[first : first + STRETCH], fine)

    def _shares(self, ahead: int) -> tuple[float, float]:
        while len(self._upcoming) <= ahead:
            self._upcoming.append((1 - self._random.random(), 1 - self._random.random()))
        return self._upcoming[ahead]


def _pick(weights: np.ndarray, share: float) -> int:
    sums = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(sums, share * sums[-1]))


def _not_a_number() -> ModelbayError:
    return ModelbayError(
        "The model's output is not a number. Its weights may be damaged, or too large "
        "for this quantization: try q0f32."
    )


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, -count)[-count:]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64)).astype(
        "float32"
    )


def most_likely(logprobs: np.ndarray, count: int) -> list[tuple[int, float]]:
    if count <= 1:
        tokens = [int(logprobs.argmax())][:count]
    else:
        least = _largest(logprobs, min(count, len(logprobs))).min()
        tokens = sorted(np.flatnonzero(logprobs >= least).tolist(), key=lambda t: -logprobs[t])
    return [(token, float(logprobs[token])) for token in tokens[:count]]
