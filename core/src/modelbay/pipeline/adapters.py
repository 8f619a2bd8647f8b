"""Unmerged LoRA adapters: the terms that a library must compute for them, and their weights.

The model's own packed weights are the same with any adapters as with none.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

import attrs
import numpy as np

from modelbay import cache
from modelbay.checkpoint.factors import LiveAdapter, LoraTerm, needs_merging
from modelbay.checkpoint.kinds import open_adapter
from modelbay.errors import CheckpointError
from modelbay.manifest import Manifest
from modelbay.manifest.inputs import Factor
from modelbay.manifest.low_rank import RANK_TILE, Band, LowRank
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.quantization.layout import Layout
from modelbay.quantization.low_rank import pack_down, pack_up, rows_of_cut
from modelbay.text.tokenizer import Tokenizer


def open_adapters(places: Mapping[str, str]) -> dict[str, LiveAdapter]:
    """Open the adapters in a map from names to folders or hub ids."""
    opened = {}
    for name, place in places.items():
        with _naming(name):
            opened[name] = LiveAdapter(open_adapter(place))
    return opened


def settings_of(
    opened: Mapping[str, LiveAdapter], base: Source, tokenizer: Tokenizer, conv_template: str | None
) -> dict[str, tuple[Source, Tokenizer]]:
    """Each adapter's source and tokenizer.

    An adapter's own tokenizer, template and settings apply, as they do when it is merged. Trainers
    save a copy with each adapter, so equal ones are loaded only once.
    """
    found, read = {}, {cache.key_of({}): (base, tokenizer)}
    for name, adapter in opened.items():
        with _naming(name):
            folder = adapter.beside(base.folder)
            if (key := cache.key_of(folder.own_settings())) not in read:
                source = attrs.evolve(base, folder=folder)
                read[key] = source, tokenizer_of(source, conv_template)
            found[name] = read[key]
    return found


@attrs.frozen
class Adapters:
    """The adapters of one model. An adapter's number is its position in `opened`."""

    opened: Mapping[str, LiveAdapter]
    _terms: Mapping[str, Mapping[str, Sequence[LoraTerm]]]
    """The terms by the adapter's name, and then by the parameter's."""
    _shapes: Mapping[str, Sequence[int]]

    @classmethod
    def fit(cls, opened: Mapping[str, LiveAdapter], source: Source, base: Manifest) -> Self:
        """Match the adapters to the model's parameters, and refuse one that does not fit."""
        rules, terms = source.family.parameter_map(source.config), {}
        for name, adapter in opened.items():
            with _naming(name):
                terms[name] = adapter.terms(source.folder, rules, base.parameters)
                _check_matrices(terms[name], base)
        return cls(opened, terms, {each.names[0]: each.shape for each in base.parameters})

    def added_to(self, layout: Layout) -> Layout:
        """The layout with the adapters' low-rank terms.

        Beside quantized weights the factors are bfloat16, to save memory bandwidth.
        """
        low_rank = {
            parameter: LowRank(
                adapters=len(self.opened),
                bands=tuple(self._bands(parameter).values()),
                dtype="bfloat16" if layout.body.has_codes else "float32",
            )
            for parameter in sorted({name for own in self._terms.values() for name in own})
        }
        return attrs.evolve(layout, low_rank=low_rank)

    def weights(self, manifest: Manifest) -> Iterator[tuple[Factor, np.ndarray]]:
        """The packed factors for a library, or for a worker's part of one."""
        cuts = {each.names[0]: each.cut for each in manifest.parameters if each.cut}
        for factor in manifest.factors:
            values, cut = self._dense(factor), cuts.get(factor.parameter)
            if factor.is_up:
                rows = rows_of_cut(cut, values.shape[2])
                yield factor, pack_up(factor.sizes, values[:, :, rows], factor.width)
            else:
                columns = slice(*cut.columns) if cut and cut.columns else slice(None)
                yield factor, pack_down(factor.sizes, values[:, :, columns])
        for name, adapter in self.opened.items():  # A restarted worker reads the files again.
            with _naming(name):
                if adapter.folder.weights_stamp() != adapter.stamp:
                    raise CheckpointError("Its files have changed. Load the model again.")

    def _bands(self, parameter: str) -> dict[tuple[int, int], Band]:
        """A parameter's bands by row span. Terms with one span share a band of the largest rank."""
        ranks: dict[tuple[int, int], int] = {}
        for own in self._terms.values():
            for term in own.get(parameter, ()):
                rank = term.pair.rank + -term.pair.rank % RANK_TILE
                ranks[_span(term)] = max(ranks.get(_span(term), 0), rank)
        bands, first = {}, 0
        for span, rank in sorted(ranks.items()):
            bands[span], first = Band(*span, first, rank), first + rank
        return bands

    def _dense(self, factor: Factor) -> np.ndarray:
        """One factor of all adapters, unsharded, as [adapters, ranks, rows or inputs]."""
        bands, (rows, inputs) = self._bands(factor.parameter), self._shapes[factor.parameter]
        rank = sum(band.ranks for band in bands.values())
        dense = np.zeros((len(self.opened), rank, rows if factor.is_up else inputs), np.float32)
        for values, (name, own) in zip(dense, self._terms.items(), strict=True):
            with _naming(name), np.errstate(all="ignore"):
                for term in own.get(factor.parameter, ()):
                    ranks = values[bands[_span(term)].first_rank :][: term.pair.rank]
                    if factor.is_up:
                        ranks[:, term.rows] = term.pair.up.whole().T * term.pair.scale
                    else:
                        ranks[...] = term.pair.down.whole()
                if not np.isfinite(values).all():
                    raise CheckpointError(
                        f"It holds NaN or infinity for {factor.parameter}. Train it again."
                    )
        return dense


def _check_matrices(changed: Collection[str], base: Manifest) -> None:
    """Refuse terms on anything but an ordinary linear layer of the language model."""
    in_tower = set(base.picture.weights if base.picture else ())
    for number, weight in enumerate(base.weights):
        if weight.parameter not in changed:
            continue
        if number in in_tower:
            raise needs_merging(f"it changes {weight.parameter}, which works on pictures")
        if weight.layout == "plain" or weight.stack > 1:
            raise needs_merging(
                f"it changes {weight.parameter}, which is no plain linear layer here"
            )


def _span(term: LoraTerm) -> tuple[int, int]:
    return int(term.rows.min()), int(term.rows.max()) + 1


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Put the adapter's name before the message of a `CheckpointError`."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"The adapter {name}: {error}") from error
