"""Maps the factors of an unmerged LoRA adapter to the rows of the model's parameters."""

from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from modelbay.checkpoint.adapted import AdaptedFolder
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.lora import CONFIG, Adapter, LoraPair, missing_tensor, shape_mismatch
from modelbay.checkpoint.mapping import apply_rules, is_transposed, renamed
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.checkpoint.tied import EMBEDDING, HEAD, are_equal
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Reshape, Rule, Stack, Transpose
from modelbay.plugin.mapping import find

MAX_RANK = 512
_ADVICE = "Merge it instead:\n  modelbay convert CHECKPOINT --lora-adapter ADAPTER -o FOLDER"


@attrs.frozen(eq=False)
class LoraTerm:
    """A pair of LoRA factors, and the rows of the parameter that it is added to."""

    pair: LoraPair
    rows: np.ndarray
    """The parameter's row for each of the pair's outputs."""


def needs_merging(reason: str) -> CheckpointError:
    """The error for an adapter that works only when it is merged."""
    return CheckpointError(f"It cannot run beside the base model: {reason}. {_ADVICE}")


class LiveAdapter:
    """A LoRA adapter that is applied at run time, without merging.

    The constructor makes every check that does not need the base model.
    """

    def __init__(self, folder: Adapter) -> None:
        self.folder, self.stamp = folder, folder.weights_stamp()
        self._pairs: dict[str, LoraPair] = {}
        self._copies: dict[str, StoredTensor] = {}
        """PEFT saves the base's own embedding and head beside an adapter that touches either."""
        for module, parts in folder.modules().items():
            if "lora_magnitude_vector" in parts or folder.settings(CONFIG).flag("use_dora", False):
                raise needs_merging("DoRA rescales whole matrices")
            if "lora_embedding_A" in parts:
                raise needs_merging(f"it changes the embedding {module}")
            if copy := parts.pop("base_layer.weight", None) or parts.pop("weight", None):
                self._copies[f"{module}.weight"] = copy
            if any(part.startswith("lora_") for part in parts):
                self._pairs[f"{module}.weight"] = pair = folder.take_pair(module, parts)
                if pair.rank > MAX_RANK:
                    raise needs_merging(f"its rank is {pair.rank:,}, and the limit is {MAX_RANK}")
            if parts:
                raise needs_merging(f"it holds {next(iter(parts.values())).name}")

    def beside(self, base: Folder) -> AdaptedFolder:
        """The base with this adapter's tokenizer and settings. It is not meant for tensors."""
        return AdaptedFolder(base, self.folder, (), untie=False)

    def terms(
        self, base: Folder, rules: Sequence[Rule], parameters: Sequence[ParameterInfo]
    ) -> dict[str, list[LoraTerm]]:
        """The adapter's terms, by the first name of each parameter. `rules` are the family's."""
        shapes = {name: shape for name, shape in base.original_shapes().items() if len(shape) == 2}
        if not shapes:
            raise CheckpointError(
                "It names the tensors of the original checkpoint, which the model's folder does "
                "not list. Give that checkpoint as the model."
            )
        names = {renamed(name, rules): name for name in shapes}
        self._check_copies(base, rules)
        if EMBEDDING in names and HEAD not in names:
            shapes[names.setdefault(HEAD, HEAD)] = shapes[names[EMBEDDING]]
        pairs = {}
        for name, pair in self._pairs.items():
            if (own := name if name in shapes else names.get(renamed(name, rules))) is None:
                raise missing_tensor(name)
            if pair.up.whole().any():  # A module that training never reached has no effect.
                pairs[own] = pair
        by_name = {name: parameter for parameter in parameters for name in parameter.names}
        terms: dict[str, list[LoraTerm]] = {}
        for name, rows, term in _place_pairs(pairs, shapes, rules):
            if (parameter := by_name.get(name)) is None or len(parameter.shape) != 2:
                raise needs_merging(f"it changes {name}, which is no matrix of this model")
            if rows != parameter.shape[0]:
                raise shape_mismatch(
                    term.pair.up, (len(term.rows) + parameter.shape[0] - rows, term.pair.rank)
                )
            if term.pair.down.shape[1] != parameter.shape[1]:
                raise shape_mismatch(term.pair.down, (term.pair.rank, parameter.shape[1]))
            terms.setdefault(parameter.names[0], []).append(term)
        return terms

    def _check_copies(self, base: Folder, rules: Sequence[Rule]) -> None:
        """Refuse whole matrices in the adapter that differ from the base model's."""
        if not self._copies:
            return
        own = {renamed(name, rules): tensor for name, tensor in base.tensors().items()}
        for name, copy in self._copies.items():
            found = own.get(key := renamed(name, rules)) or (key == HEAD and own.get(EMBEDDING))
            if not (found and are_equal(found, copy)):
                raise needs_merging(f"it replaces the whole of {name}")


def _place_pairs(
    pairs: Mapping[str, LoraPair], shapes: Mapping[str, tuple[int, ...]], rules: Sequence[Rule]
) -> Iterator[tuple[str, int, LoraTerm]]:
    """Yield each pair as a term, after its parameter's name and number of rows.

    The family's rules are applied to two-column stand-ins for the matrices. Each row holds the
    index of its pair (or -1) and its own index, so the result shows where each row ends up.
    """
    numbers, listed = {name: number for number, name in enumerate(pairs)}, list(pairs.values())

    def stand_in(name: str) -> StoredTensor:
        stored = shapes[name][is_transposed(name, rules)]
        rows = pairs[name].up.shape[0] if name in pairs else stored
        return StoredTensor(
            name,
            (rows, 2),
            "F32",
            lambda start, stop: np.c_[[numbers.get(name, -1)] * (stop - start), start:stop],
        )

    tensors: Mapping[str, StoredTensor] = {name: stand_in(name) for name in shapes}
    untouched = {id(tensor): tensor for tensor in tensors.values()}
    for rule in rules:
        if not isinstance(rule, Stack | Reshape | Transpose):
            tensors = apply_rules(tensors, [rule])
            continue
        # A stand-in has its outputs as rows already, unless other rules have come first.
        kept = untouched if isinstance(rule, Transpose) else {}
        lost = {n: t for n, t in tensors.items() if find(rule.pattern, n) and id(t) not in kept}
        for name, tensor in lost.items():
            if tensor.whole()[:, 0].max() >= 0:
                what = "the experts" if isinstance(rule, Stack) else "the rearranged matrix"
                raise needs_merging(f"it changes {what} in {name}")
        tensors = {name: tensor for name, tensor in tensors.items() if name not in lost}
    for name, tensor in tensors.items():
        owners, sources = tensor.whole().T
        for number in np.unique(owners[owners >= 0]):
            rows = np.flatnonzero(owners == number)
            yield name, len(owners), LoraTerm(listed[number], rows[sources[rows].argsort()])
