"""Which layers of a model differ, and the few of them that an example must keep."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence

from modelbay.json_types import Json, JsonObject

_ABOUT_LAYERS = re.compile(r"layer|attn|attention|window|moe|expert|sparse|dense|rope")
_PERIOD = re.compile(r"(_pattern|_interval|_period|_step|_freq|_every_n_layers)$")
_FIRST_FEW = re.compile(r"^first_k_|^num_dense_layers$|^max_window_layers$")
_LAST_FEW = re.compile(r"_shared_layers$")
_INDICES = re.compile(r"(_layers|_idxs?|_ids|_indices)$")


class LayerKinds:
    """Groups a model's layers into kinds, and chooses the layers that an example keeps.

    A config tells its layers apart by a list or a string with an entry for each, by a list of their
    indices, by a period, or by how many come first or last.
    """

    def __init__(
        self, values: Mapping[str, Json], layers: int, seen: Sequence[Hashable] = ()
    ) -> None:
        """`seen` is what else is known of each layer, such as the names of its tensors."""
        self._values, self._layers = values, layers
        self._forms = {key: form for key in values if (form := self._form(key))}
        stated = [tuple(self._says(key, n) for key in self._forms) for n in range(layers)]
        kinds = list(zip(stated, seen or stated, strict=False))
        period = math.lcm(*(values[key] for key, form in self._forms.items() if form == "period"))
        # If layers differ by a rule that the config does not state, each must keep its index.
        if len(set(kinds)) > len(set(stated)):
            period = layers
        self.kept: list[int] = []
        """The first layer of each kind, and the layers needed to keep its place in a period."""
        for first in sorted(kinds.index(kind) for kind in set(kinds)):
            self.kept += range(first - (first - len(self.kept)) % period, first + 1)
        if len(self.kept) == 1 and layers > 1:
            self.kept.append(1)

    def shrunk(self) -> JsonObject:
        """The keys that describe layers, for a model of only the kept ones."""
        values: JsonObject = {}
        for key, form in self._forms.items():
            says = [self._says(key, n) for n in self.kept]
            if form == "each":
                entries = [self._values[key][n] for n in self.kept]
                values[key] = "".join(entries) if isinstance(self._values[key], str) else entries
            elif form == "indices":
                values[key] = [n for n, listed in enumerate(says) if listed]
            elif form in ("first", "last"):
                values[key] = says.count(True)
        return values

    def _form(self, key: str) -> str | None:
        """How a key describes layers, if it does: `each`, `indices`, `period`, `first`, `last`."""
        value = self._values[key]
        is_pattern = isinstance(value, str) and key.endswith("pattern")
        if (is_pattern or isinstance(value, list)) and len(value) == self._layers:
            is_all_layers = value == list(range(self._layers))
            return "indices" if is_all_layers and _INDICES.search(key) else "each"
        if not _ABOUT_LAYERS.search(key):
            return None
        if isinstance(value, list) and _INDICES.search(key):
            return "indices" if all(n in range(self._layers) for n in value) else None
        if type(value) is not int or not 0 < value <= self._layers:
            return None
        forms = {"period": _PERIOD, "first": _FIRST_FEW, "last": _LAST_FEW}
        return next((form for form, pattern in forms.items() if pattern.search(key)), None)

    def _says(self, key: str, n: int) -> Hashable:
        """What a key says about layer `n`."""
        value, form = self._values[key], self._forms[key]
        if form == "each":
            return repr(value[n])
        if form == "indices":
            return n in value
        if form != "period":
            return bool(n < value if form == "first" else n >= self._layers - value)
        if type(offset := self._values.get(_PERIOD.sub("_offset", key))) is int:
            return bool(n % value == offset)
        return n % value == 0, (n + 1) % value == 0  # Families count from 0 or from 1.
