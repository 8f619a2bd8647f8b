"""Sampling: from a row of logits to a token."""

import collections
import functools
import math
from collections.abc import Collection, Iterable, Mapping

import attrs
import numpy as np

from modelbay.engine.decoding.bans import Bans, BanTracker
from modelbay.errors import ModelbayError
from modelbay.runtime.step import Draw
from modelbay.target import STRETCH

_GREEDY_BELOW = 1e-5


@attrs.frozen(kw_only=True)
class Sampling:
    """A request's sampling settings. The defaults leave the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = attrs.field(factory=dict)
    bans: Bans = attrs.field(factory=Bans)
    seed: int | None = None

    @property
    def truncates(self) -> bool:
        """Whether unlikely tokens are cut off."""
        cutoffs = self.top_k or self.min_p or self.epsilon_cutoff or self.eta_cutoff
        return bool(cutoffs) or self.top_p < 1 or self.typical_p < 1

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty) or self.repetition_penalty != 1

    @functools.cached_property
    def bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        bias = self.logit_bias
        return np.fromiter(bias, np.intp), np.fromiter(bias.values(), np.float32)


class Sampler:
    """Samples one sequence's tokens. With a seed, they depend only on the logits and on `stream`,
    which tells a prompt's `n` copies apart."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Collection[int],
        stream: int = 0,
        stop_tokens: Iterable[int] = (),
    ) -> None:
        self._sampling = sampling
        self._history = BanTracker(sampling.bans, prompt, stop_tokens) if sampling.bans else None
        self._counts: collections.Counter[int] = collections.Counter()
        self._seen = {t for t in prompt if t >= 0} if sampling.repetition_penalty != 1 else set()
        self._upcoming: collections.deque[tuple[float, float]] = collections.deque()
        if sampling.temperature:
            seed = None if sampling.seed is None else [sampling.seed % 2**64, stream]
            self._random = np.random.default_rng(seed)

    def record(self, token: int) -> None:
        """Note a generated token, for the penalties and bans."""
        self._counts[token] += 1
        self._seen.add(token)
        if self._history:
            self._history.append(token)

    def plan(self, ahead: int) -> Draw | None:
        """The settings with which a device samples the token `ahead` positions after the next one;
        `None` if only the host can sample with these settings."""
        sampling = self._sampling
        rare = sampling.typical_p < 1 or sampling.epsilon_cutoff or sampling.eta_cutoff
        if self._history or rare:
            return None
        if sampling.temperature < _GREEDY_BELOW:
            return Draw(adjustments=self._adjustments())
        return Draw(
            sharpness=1 / sampling.temperature,
            shares=self._random_pair(ahead),
            top_k=max(sampling.top_k, 0),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            adjustments=self._adjustments(),
        )

    @property
    def depends_on_reply(self) -> bool:
        return self._sampling.has_penalties

    def accept(self, token: int) -> int:
        """Take the token that a device sampled by `plan`, and use up its random numbers. A plan
        that is never accepted uses up none."""
        if token < 0:
            raise not_a_number()
        if self._upcoming:
            self._upcoming.popleft()
        return token

    def choose(self, logits: np.ndarray) -> int:
        """Sample a token on the host. This changes `logits` in place."""
        self._adjust(logits)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise not_a_number()
        if self._sampling.temperature < _GREEDY_BELOW:
            return best
        logits -= logits[best]
        logits *= np.float32(1 / self._sampling.temperature)
        weights = np.exp(np.maximum(logits, -80), out=np.empty_like(logits))  # No slow denormals.
        weights[logits <= -80] = 0
        if not self._sampling.truncates:
            return self._draw(weights)
        candidates = np.flatnonzero(weights >= max(self._least_weight(weights), 1e-37))
        candidates = candidates[self._typical_and_cutoffs(weights[candidates])]
        return self._draw(weights[candidates], candidates)

    def _adjustments(self) -> np.ndarray | None:
        """The penalties and biases, in the layout of `Draw.adjustments`."""
        sampling = self._sampling
        if not (sampling.has_penalties or sampling.logit_bias):
            return None
        seen = np.fromiter(self._seen if sampling.has_penalties else (), np.intp)
        biased, bias = sampling.bias_arrays
        tokens = np.union1d(seen, biased)
        table = np.stack([tokens, np.ones(len(tokens)), np.zeros(len(tokens))], 1, dtype="f4")
        table[tokens.searchsorted(seen), 1] = sampling.repetition_penalty
        if sampling.frequency_penalty or sampling.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            cost = counts * sampling.frequency_penalty + sampling.presence_penalty
            table[tokens.searchsorted(np.fromiter(self._counts, np.intp)), 2] -= cost
        table[tokens.searchsorted(biased), 2] += bias
        return table

    def _adjust(self, logits: np.ndarray) -> None:
        if self._history:
            self._history.add_bias(logits)
        if (table := self._adjustments()) is not None:
            tokens, penalties, biases = table[:, 0].astype(np.intp), table[:, 1], table[:, 2]
            own = logits[tokens]
            logits[tokens] = own * np.where(own > 0, 1 / penalties, penalties) + biases
        if self._history:
            self._history.ban(logits)

    def _least_weight(self, weights: np.ndarray) -> float:
        """The smallest weight that top-k, then top-p, then min-p leave. The largest is 1."""
        sampling, least = self._sampling, 0.0
        if 0 < sampling.top_k < len(weights):
            least = _largest(weights, sampling.top_k).min()
            weights = weights[weights >= least]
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

    def _typical_and_cutoffs(self, weights: np.ndarray) -> np.ndarray | slice:
        """Which weights typical-p, then the epsilon and eta cutoffs leave, as in transformers."""
        sampling = self._sampling
        if sampling.typical_p == 1 and not (sampling.epsilon_cutoff or sampling.eta_cutoff):
            return slice(None)
        kept = np.arange(len(weights))
        if sampling.typical_p < 1:
            chances, entropy = _distribution(weights)
            distance = np.abs(-np.log(chances) - entropy)
            order = np.argsort(distance)
            last = min(np.searchsorted(np.cumsum(chances[order]), sampling.typical_p), kept[-1])
            kept = kept[distance <= distance[order[last]]]
        if epsilon := sampling.epsilon_cutoff:
            chances, _ = _distribution(weights[kept])
            kept = kept[chances >= min(epsilon, chances.max())]
        if eta := sampling.eta_cutoff:
            chances, entropy = _distribution(weights[kept])
            kept = kept[chances >= min(eta, math.sqrt(eta) * math.exp(-entropy), chances.max())]
        return kept

    def _draw(self, weights: np.ndarray, tokens: np.ndarray | None = None) -> int:
        """Sample in two levels: a block of `STRETCH` ids, then a token in it. A running sum over
        all weights would be slow.

        `weights` are for the ascending ids in `tokens`, or else for the whole vocabulary.
        """
        coarse, fine = self._random_pair(0)
        self._upcoming.popleft()
        if tokens is None:
            starts = np.arange(0, len(weights), STRETCH)
        else:
            starts = np.flatnonzero(np.diff(tokens // STRETCH, prepend=-1))
        stretch = _pick(np.add.reduceat(weights, starts), coarse)
        first, end = np.append(starts, len(weights))[stretch : stretch + 2]
        place = first + _pick(weights[first:end], fine)
        return int(place if tokens is None else tokens[place])

    def _random_pair(self, ahead: int) -> tuple[float, float]:
        """The two random numbers for the token `ahead` positions after the next one."""
        while len(self._upcoming) <= ahead:
            self._upcoming.append((1 - self._random.random(), 1 - self._random.random()))
        return self._upcoming[ahead]


def _distribution(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The probabilities, and their entropy."""
    chances = weights.astype(np.float64) / weights.sum(dtype=np.float64)
    return chances, float(-(chances * np.log(chances)).sum())


def _pick(weights: np.ndarray, share: float) -> int:
    sums = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(sums, share * sums[-1]))


def not_a_number() -> ModelbayError:
    return ModelbayError(
        "The model's output is not a number. Its weights may be damaged, or too large "
        "for this quantization: try q0f32."
    )


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    return np.partition(values, -count)[-count:]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    if not math.isfinite(largest := logits.max()):
        raise not_a_number()
    shifted = logits - largest
    total = np.exp(np.maximum(shifted, -80)).sum(dtype=np.float64)
    return shifted - np.log(total).astype("float32")


def most_likely(logprobs: np.ndarray, count: int) -> list[tuple[int, float]]:
    if count <= 1:
        tokens = [int(logprobs.argmax())][:count]
    else:
        least = _largest(logprobs, min(count, len(logprobs))).min()
        tokens = sorted(np.flatnonzero(logprobs >= least).tolist(), key=lambda t: -logprobs[t])
    return [(token, float(logprobs[token])) for token in tokens[:count]]
