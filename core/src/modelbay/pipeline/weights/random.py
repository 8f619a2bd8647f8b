"""Weights of the right shapes and no meaning, for measuring speed from a config alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from modelbay import cache, progress
from modelbay.manifest import Manifest, Weight
from modelbay.plugin import Conversation
from modelbay.quantization import records
from modelbay.quantization.exponents import as_floats
from modelbay.quantization.formats import Format, Quantized
from modelbay.quantization.panels import Packing
from modelbay.quantization.rounding import round_float8, round_nearest
from modelbay.text.tokenizer import Tokenizer

_DISTINCT_PANELS = 7


def random_weights(manifest: Manifest) -> Path:
    def make(out: Path) -> None:
        write_random_weights(manifest, out / "weights.bin")

    code = cache.code_digest(Path(__file__), Path(records.__file__).parent)
    key = cache.key_of("random", manifest.weights, code)
    return cache.entry("weights", key, make, {"model": "random weights"}) / "weights.bin"


def write_random_weights(manifest: Manifest, path: Path) -> None:
    random = np.random.default_rng(0)
    with (
        path.open("wb") as file,
        progress.bar("Making random weights", len(manifest.weights)) as bar,
    ):
        for weight, offset in zip(manifest.weights, manifest.weight_offsets, strict=True):
            for start, size, values in _patterns(weight, random):
                file.seek(offset + start)
                pattern = values.data.cast("B")
                for done in range(0, size, len(pattern)):
                    file.write(pattern[: size - done])
            bar.update()


def _patterns(weight: Weight, random: np.random.Generator) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield (start, size, pattern) for each range of a weight's bytes. The pattern repeats."""
    if weight.layout == "order":
        yield 0, weight.nbytes, random.permutation(weight.shape[0]).astype(np.int32)
    elif weight.layout != "panels":
        values = random.normal(1 if weight.layout == "plain" else 0, 0.02, 4099)
        yield 0, weight.nbytes, values.astype(np.float32)
    else:
        packing, count = Packing.of(weight), _DISTINCT_PANELS * records.PANEL
        for section in packing.sections:
            rows = random.standard_normal((count, packing.inputs), np.float32)
            rounded = _rounded(rows * packing.inputs**-0.5, section.format)
            size = 4 * packing.stack * section.panels * section.panel_words
            yield 4 * section.start, size, records.pack(rounded, np.arange(count), _DISTINCT_PANELS)
        yield 4 * packing.exponents_start, 4 * packing.padded_rows, np.zeros(4096, np.int32)


def _rounded(rows: np.ndarray, format: Format) -> Quantized:
    if format.is_float8:
        return round_float8(rows, format, 0.01)
    return round_nearest(rows, format) if format.has_codes else as_floats(rows, format)


class _NumberVocabulary:
    """A stand-in vocabulary for random weights, in which each token decodes to its id."""

    special_ids = ()

    def __init__(self, size: int) -> None:
        self.size = size

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        return [byte % self.size for byte in text.encode()]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode()

    def token_bytes(self, token: int) -> bytes:
        return b" %d" % token

    def token_id(self, name: str) -> int | None:
        return None


def number_tokenizer(vocab_size: int) -> Tokenizer:
    return Tokenizer(_NumberVocabulary(vocab_size), Conversation(render=None), ())
