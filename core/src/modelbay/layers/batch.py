"""What a block may know about the tokens that it is given."""

from typing import Any

import attrs
from tvm import tirx
from tvm.relax.frontend.nn import Tensor

from modelbay.plugin import Rope


class Batch:
    """The positions and the cached past of the rows in one step. Pass it on to `Attention`.

    Each thing that a layer asks for becomes an argument of the compiled function.
    """

    def __init__(self, tokens: tirx.Var) -> None:
        self._tokens = tokens
        self._shared: dict[Any, Tensor] = {}
        self._inputs: list[tuple[dict[str, Any], Tensor]] = []

    @property
    def positions(self) -> Tensor:
        """int32 [tokens]: each row's position in its own sequence."""
        return self._once("positions", {"kind": "positions"}, [self._tokens], "int32")

    def _rows(self) -> Tensor:
        """Each row's position, and its sequence's row in the page table."""
        return self._once("rows", {"kind": "rows"}, [self._tokens, 2], "int32")

    def _table(self) -> Tensor:
        return self._once("table", {"kind": "table"}, ["sequences", "table_width"], "int32")

    def _angles(self, rope: Rope) -> Tensor:
        needs = {"kind": "angles", "rope": attrs.asdict(rope)}
        return self._once(rope, needs, [self._tokens, rope.dims], "float32")

    def _pages(self) -> Tensor:
        """A cache of its own for one layer. The target decides its shape."""
        return self._add({"kind": "pages"}, [1], "float32")

    def _once(self, key: Any, needs: dict[str, Any], shape: list[Any], dtype: str) -> Tensor:
        if key not in self._shared:
            self._shared[key] = self._add(needs, shape, dtype)
        return self._shared[key]

    def _add(self, needs: dict[str, Any], shape: list[Any], dtype: str) -> Tensor:
        tensor = Tensor.placeholder(shape, dtype, needs["kind"])
        self._inputs.append((needs, tensor))
        return tensor
