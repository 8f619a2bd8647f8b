"""Weights of the right shapes and no meaning, for measuring speed from a config alone."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from modelbay import cache, progress
from modelbay.manifest import Manifest, Weight
from modelbay.plugin import Conversation
from modelbay.quantization import panels
from modelbay.quantization.formats import GROUP, Format
from modelbay.quantization.rounding import round_float8, round_nearest
from modelbay.text.tokenizer import Tokenizer

_DISTINCT_PANELS = 7


def random_weights(manifest: Manifest) -> Path:
    def make(out: Path) -> None:
        random = np.random.default_rng(0)
        with (
            (out / "weights.bin").open("wb") as file,
            progress.bar("Making random weights", len(manifest.weights)) as bar,
        ):
            for weight, offset in zip(manifest.weights, manifest.weight_offsets, strict=True):
                file.seek(offset)
                pattern = _pattern(weight, random).data.cast("B")
                for done in range(0, weight.nbytes, len(pattern)):
                    file.write(pattern[: weight.nbytes - done])
                bar.update()

    key = cache.key_of("random", manifest.weights, cache.code_digest(Path(panels.__file__)))
    return cache.entry("weights", key, make, {"model": "random weights"}) / "weights.bin"


def _pattern(weight: Weight, random: np.random.Generator) -> np.ndarray:
    if weight.layout in ("plain", "bias"):
        return random.normal(1 if weight.layout == "plain" else 0, 0.02, 4099).astype(np.float32)
    columns = weight.shape[1] * GROUP
    rows = random.standard_normal((_DISTINCT_PANELS * panels.PANEL, columns), np.float32)
    rows, format = rows * columns**-0.5, Format(weight.layout)
    if not format.has_codes:
        return panels.pack(rows, format)
    if format.is_float8:
        return panels.pack(round_float8(rows, format, 0.01), format)
    if format is Format.INT4_ZEROS:
        codes = round_nearest(rows, Format.INT4)
        return panels.pack(attrs.evolve(codes, zeros=np.zeros(codes.scales.shape, "i1")), format)
    return panels.pack(round_nearest(rows, format), format)


class _Numbers:
    """A vocabulary in which each token is its own number."""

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
    return Tokenizer(_Numbers(vocab_size), Conversation(render=None), ())
