"""Measures what a quantization costs, by comparing its predictions with the float model's."""

import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from modelbay import cache, progress
from modelbay.errors import RequestError
from modelbay.manifest import LOGITS
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.testing.running import running

WINDOW = 512
UNSCORED = 16
"""How many tokens at the start of a window are not scored. Models keep huge activations on the very
first, so any rounding makes its prediction erratic, which would outweigh all the others."""


def quality_figures(ours: np.ndarray, theirs: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    """Compare two models' logits. Each token but the first gets a row of four figures.

    They are our loss, their loss, the KL divergence, and whether the top tokens agree.
    """
    ours, theirs = _log_softmax(ours[:-1]), _log_softmax(theirs[:-1])
    places = np.arange(len(ids) - 1), np.array(ids[1:])
    divergence = (np.exp(theirs) * (theirs - ours)).sum(1)
    same = ours.argmax(1) == theirs.argmax(1)
    return np.stack([-ours[places], -theirs[places], divergence, same], axis=1)


def summary(figures: np.ndarray) -> dict[str, float]:
    ours, theirs, divergence, same = figures.mean(0, dtype=np.float64)
    return {
        "perplexity": float(np.exp(ours)),
        "reference_perplexity": float(np.exp(theirs)),
        "kl_divergence": float(divergence),
        "same_top_token": float(same),
    }


class FloatReference:
    """The float model's logits on a text. They are kept in a file, as they can take gigabytes."""

    def __init__(self, source: Source, text: str, tokens: int, threads: int) -> None:
        stored = source.folder.stored_scheme()
        if stored is not None and stored.layout.body.has_codes:
            raise RequestError(
                f"{source.name} is in {stored.name}, so it has no float weights to compare with. "
                "Give --reference the checkpoint that it was made from."
            )
        model = prepare(source, stored.name if stored else "q0f16", "cpu", threads)
        self._threads, self._tokenizer = threads, tokenizer_of(model.source, None)
        self._text, self._ids = text, self._tokenizer.encode(text, add_special_tokens=False)
        if len(ids := self._ids[:tokens]) < 2 * UNSCORED:
            raise RequestError(
                f"That is {len(ids)} tokens of text, but it takes {2 * UNSCORED}. Give more."
            )
        opening = self._tokenizer.encode("")[:2]
        size = min(WINDOW, model.source.config.context_length) - len(opening)
        self.windows = [
            opening + ids[at : at + size] for at in range(0, len(ids) - UNSCORED - 1, size)
        ]
        with cache.writing():
            self._file = tempfile.TemporaryFile(dir=cache.home())  # noqa: SIM115
            for logits in self._logits(model, "Reading in floats"):
                np.save(self._file, logits)

    def close(self) -> None:
        self._file.close()

    def compare(self, model: Prepared) -> dict[str, float]:
        self._file.seek(0)
        own = tokenizer_of(model.source, None).encode(self._text, add_special_tokens=False)
        parts = []
        logits = self._logits(model, f"Reading in {model.scheme.name}")
        for ids, ours in zip(self.windows, logits if own == self._ids else (), strict=False):
            if (theirs := np.load(self._file)).shape == ours.shape:
                parts.append(quality_figures(ours, theirs, ids)[UNSCORED:])
        if not parts:
            raise RequestError(
                f"{model.source.name} has another vocabulary than the reference. Give --reference "
                "the checkpoint that it was made from."
            )
        figures = summary(rows := np.concatenate(parts))
        return figures | {
            "perplexity_ratio": figures["perplexity"] / figures["reference_perplexity"],
            "tokens": len(rows),
            "weight_bytes": model.library.manifest.weight_bytes,
        }

    def _logits(self, model: Prepared, title: str) -> Iterator[np.ndarray]:
        if not model.has_head or LOGITS not in model.library.manifest.entry_points:
            raise RequestError(f"{model.source.name} predicts no tokens, so it has no perplexity.")
        with (
            running(model, WINDOW, self._threads) as run,
            progress.bar(title, len(self.windows)) as bar,
        ):
            for ids in self.windows:
                yield run.logits(ids)
                bar.update()


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
