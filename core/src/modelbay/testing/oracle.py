"""The reference for an example's outputs: transformers, or else the plugin's own forward pass.

The latter is the file `examples/reference.py`. It is read from the plugin, never from a checkpoint.
"""

import functools
import io
import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from modelbay import cache
from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError, PluginError, describe
from modelbay.manifest import LOGITS, SCORES, STATES
from modelbay.plugin import is_cross_encoder
from modelbay.testing import reference
from modelbay.testing.results import NotApplicableError, UnavailableError

if TYPE_CHECKING:
    from PIL.Image import Image

_T = TypeVar("_T")
OWN = "reference.py"


class Oracle:
    """Computes the expected outputs of one example, with whichever reference applies."""

    def __init__(self, example: Path, checkpoint: Path) -> None:
        """`checkpoint` is the example with its weights, in the cache."""
        self._file, self._folder = example.parent / OWN, Folder(checkpoint)
        self.transformers = reference.Reference(self._folder)

    @property
    def is_own(self) -> bool:
        """Whether the plugin's `reference.py` is used. It never overrules transformers for a model
        type that transformers knows."""
        return self._file.is_file() and not reference.knows(self._folder)

    @property
    def name(self) -> str:
        return OWN if self.is_own else "transformers"

    @property
    def reads_pairs(self) -> bool:
        """Whether transformers runs a cross-encoder, which scores a sequence's halves as a pair."""
        return not self.is_own and is_cross_encoder(self._folder.settings("config.json"))

    def name_for(self, entry_point: str) -> str:
        """The reference for an entry point. Only the plugin can say what a custom one gives."""
        known = (LOGITS, STATES, SCORES) if self.reads_pairs else (LOGITS, STATES)
        return self.name if entry_point in known else OWN

    @property
    def overrides(self) -> str:
        """For a report: the keys that transformers was given in place of the config's."""
        changed = self._folder.settings(reference.OVERRIDES).values
        return f", given {json.dumps(changed):.80}" if changed and not self.is_own else ""

    def outputs(self, entry_point: str, sequences: Sequence[Sequence[int]]) -> list[np.ndarray]:
        if self.name_for(entry_point) == OWN:
            return [self._ask_own(entry_point, list(ids)) for ids in sequences]
        self._require_transformers(f"{entry_point}(config, tensors, ids)")
        compute = getattr(self.transformers, entry_point)

        def make(out: Path) -> None:
            np.savez(out / "rows.npz", *map(compute, sequences))

        # Cached, since importing torch takes longer than all the other checks together.
        key = cache.key_of("rows", entry_point, self._folder.path.name, sequences)
        data = (cache.entry("examples", key, make) / "rows.npz").read_bytes()
        return list(np.load(io.BytesIO(data)).values())

    def picture_embeddings(self, image: "Image") -> tuple[np.ndarray, str]:
        """The expected embeddings of a picture, and the name of the reference that gave them."""
        if self._file.is_file() and "picture_embeddings" in self._functions:
            return self._ask_own("picture_embeddings", image), OWN
        wanted = "picture_embeddings(config, tensors, image)"
        self._require_transformers(wanted)
        try:
            return self.transformers.picture_embeddings(image), "transformers"
        except CheckpointError as error:
            raise UnavailableError(f"{error} Or write {wanted} in examples/{OWN}.") from error

    def logits_with_pictures(self, ids: Sequence[int], images: Sequence["Image"]) -> np.ndarray:
        if self.is_own:
            raise NotApplicableError("Only transformers can run a whole prompt with pictures.")
        self._require_transformers("picture_embeddings(config, tensors, image)")
        try:
            return self.transformers.logits_with_pictures(ids, images)
        except CheckpointError as error:
            raise UnavailableError(str(error)) from error

    def _require_transformers(self, function: str) -> None:
        if (obstacle := reference.obstacle(self._folder)) == reference.NEEDS_TORCH:
            raise UnavailableError(obstacle)
        if obstacle:
            raise UnavailableError(
                f"{obstacle} Write {function} in examples/{OWN}, from the publisher's code. If "
                f"transformers has this model under another name, say so in {reference.OVERRIDES}."
            )

    @functools.cached_property
    def _functions(self) -> dict[str, Any]:
        return dict(_explained(lambda: runpy.run_path(str(self._file))))

    def _ask_own(self, name: str, given: object) -> np.ndarray:
        if not self._file.is_file() or name not in self._functions:
            raise UnavailableError(f"examples/{OWN} has no function {name}. Write it.")
        config = dict(self._folder.settings("config.json").values)
        tensors = {key: tensor.whole().copy() for key, tensor in self._folder.tensors().items()}
        function = self._functions[name]
        return _explained(lambda: np.asarray(function(config, tensors, given), np.float64))


def _explained(work: Callable[[], _T]) -> _T:
    """Run code of the plugin's `reference.py`, and turn its failures into our errors."""
    try:
        return work()
    except ModuleNotFoundError as error:
        raise UnavailableError(f"examples/{OWN} needs {error.name}. Install it.") from error
    except Exception as error:
        raise PluginError(f"examples/{OWN} failed: {describe(error)}") from error
