"""The checks of an example that takes pictures."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from modelbay.engine.api.prompt import picture_tokens
from modelbay.engine.batching.sequence import Picture, Sequence
from modelbay.errors import PluginError, describe
from modelbay.pipeline.prepare import Prepared
from modelbay.plugin import PictureInput, PictureSlot
from modelbay.testing.oracle import Oracle
from modelbay.testing.results import NotApplicableError, within
from modelbay.testing.running import error_of, row_errors, running
from modelbay.text.messages import read_messages
from modelbay.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

_SIZES = ((90, 60), (37, 150), (1, 1))


class PictureChecks:
    def __init__(self, model: Prepared, oracle: Oracle, tokenizer: Callable[[], Tokenizer]) -> None:
        self._model, self._source = model, model.source
        self._oracle, self._tokenizer = oracle, tokenizer

    @property
    def apply(self) -> bool:
        """Whether these checks apply: the model has a vision tower or a `preprocess_image` hook."""
        has_tower = self._model.library.manifest.picture is not None
        return has_tower or self._source.family.implements("preprocess_image")

    def counts(self) -> str:
        """Check that the tower gives as many rows as `preprocess_image` counts tokens."""
        counts = []
        for size in _SIZES:
            rows = self._embedded(made := self._prepared(_image(size)))
            if len(rows) != made.tokens or not np.isfinite(rows).all():
                raise PluginError(
                    f"For a picture of {size[0]}×{size[1]}, preprocess_image counts {made.tokens} "
                    f"tokens, and embed_picture gives {np.isfinite(rows).all(1).sum()} finite "
                    f"rows of {len(rows)}. Make the two agree."
                )
            counts.append(len(rows))
        with contextlib.suppress(NotApplicableError):
            self._parts()
        return f"{', '.join(map(str, counts))} tokens, as counted"

    def embeddings(self) -> str:
        rows = self._embedded(self._prepared(image := _image(_SIZES[0])))
        expected, name = self._oracle.picture_embeddings(image)
        # Where the reference gives only the hidden state, `prompt` covers the other features.
        if expected.shape[-1] == self._source.config.hidden_size:
            rows = rows[:, : expected.shape[-1]]
        return within(
            error_of(rows, expected),
            f"A picture's embeddings differ from those of {name}. Check the resizing, crop "
            "and normalization in preprocess_image, then which layer of the tower is used.",
        )

    def prompt(self) -> str:
        """Check a prompt with two pictures: positions, attention spans and per-layer features."""
        images, tokens, firsts = [_image(size) for size in _SIZES[:2]], list[int](), {}
        pictures = [Picture(made, self._embedded(made)) for made in map(self._prepared, images)]
        for part in self._parts():
            if isinstance(part, int):
                tokens.append(part)
                continue
            tokens += picture_tokens(picture := pictures[part.index], self._tokenizer())
            firsts[tokens.index(picture.tokens()[0])] = picture.given
        placed = self._source.family.place_tokens(self._source.config, len(tokens), firsts)
        sequence = Sequence(tokens, pictures, positions=placed.positions, spans=placed.spans)
        expected = self._oracle.logits_with_pictures(tokens, images)
        with running(self._model, len(tokens)) as run:
            errors = row_errors(run.prompt(sequence), expected)
        return within(
            float(errors.max()),
            f"From token {int(np.argmax(errors > errors.max() / 10))} of {len(tokens)} on, "
            "the logits differ from those of transformers. Check place_tokens, which layers "
            "attend both ways, and where the decoder adds a picture's features.",
        )

    def _prepared(self, image: "Image") -> PictureInput:
        source, has_tower = self._source, self._model.library.manifest.picture is not None
        made = source.family.preprocess_image(source.config, source.folder, image)
        if made is None and not has_tower:
            raise NotApplicableError("This example takes no pictures.")
        if made is None or not has_tower:
            raise PluginError(
                "A model that takes pictures needs all three of the preprocess_image hook, "
                "`picture_inputs` and `embed_picture`. Add what is missing."
            )
        return made

    def _embedded(self, made: PictureInput) -> np.ndarray:
        with running(self._model, 1) as run:
            try:
                return run.runner.embed_picture(made.arrays, made.tiles).result()
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                shapes = {name: list(array.shape) for name, array in made.arrays.items()}
                raise PluginError(
                    f"preprocess_image gives {shapes}, which embed_picture does not take "
                    f"({describe(error)}). Give the names and shapes of `picture_inputs`."
                ) from error

    def _parts(self) -> list[int | PictureSlot]:
        picture, tokenizer = {"type": "image", "image": None}, self._tokenizer()
        content = [picture, {"type": "text", "text": "or"}, picture, {"type": "text", "text": "?"}]
        messages, _ = read_messages([{"role": "user", "content": content}])
        parts = tokenizer._encode_parts(tokenizer._render(messages, None))
        if (slots := [part.index for part in parts if isinstance(part, PictureSlot)]) != [0, 1]:
            raise PluginError(
                f"A message with two pictures gives a prompt with the slots {slots}. Give the "
                "Conversation a picture_tag, or let its `render` put PictureSlot(0) and "
                "PictureSlot(1) in it."
            )
        return parts


def _image(size: tuple[int, int]) -> "Image":
    from PIL.Image import fromarray

    return fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
