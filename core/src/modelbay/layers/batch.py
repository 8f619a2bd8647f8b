"""What a block may know about the tokens that it is given."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import attrs
from tvm import tirx
from tvm.relax.frontend.nn import Tensor, op

from modelbay.layers.operations import fixed_shape, has_rows_of
from modelbay.manifest.inputs import HIDDEN, Angles, Input, Positions, Stream, TokenTypes
from modelbay.plugin import Rope


class Batch:
    """The tokens of one step, which may belong to any number of sequences.

    Pass it on to the layers that look at the past. Only the core makes one.
    """

    def __init__(
        self, tokens: tirx.Var, streams: Mapping[str, tuple[int, ...]], pick: Tensor | None = None
    ) -> None:
        self._step_tokens, self._pick = tokens, pick
        self._inputs: dict[Input, Tensor] = {}
        self._streams = _Streams(self, streams)
        self._pictures: tuple[Tensor, Tensor] | None = None

    @property
    def tokens(self) -> tirx.Var:
        """The number of rows, for use in shapes."""
        return self._step_tokens if self._pick is None else self._pick.shape[0]

    @property
    def positions(self) -> Tensor:
        """int32 [tokens]: each row's index in its own sequence."""
        return self._input(Positions(), (), "int32")

    def positions_without(self, padding: int) -> Tensor:
        """In an encoder: as `positions`, but tokens with this id are not counted, and have -1."""
        return self._input(Positions(padding), (), "int32")

    @property
    def token_types(self) -> Tensor:
        """int32 [tokens]: 1 where the tokenizer marks the second text of a pair, and else 0."""
        return self._input(TokenTypes(), (), "int32")

    @property
    def streams(self) -> MutableMapping[str, Tensor]:
        """Tensors of float32 [tokens, ...] that travel beside the hidden state, by name.

        What `embed` or a block puts here, every later block and entry point can read.
        """
        return self._streams

    def angles(self, rope: Rope) -> Tensor:
        """float32 [tokens, rope.dims]: the cosines of each row's position, then the sines."""
        return self._input(Angles(rope), (rope.dims,), "float32")

    def with_pictures(self, words: Tensor) -> Tensor:
        """In `embed`: [tokens, hidden_size], with a picture's features in the rows of its tokens.

        The core does this to the result of `embed`. Call it for what must see them before that.
        """
        if self._pictures is None:
            return words
        is_picture, features = self._pictures
        return op.where(is_picture > 0.0, features, words)

    def _input(self, source: Input, shape: tuple[int, ...], dtype: str) -> Tensor:
        """Each thing that a layer asks for becomes an argument of the compiled function."""
        if source not in self._inputs:
            name = type(source).__name__.lower()
            self._inputs[source] = Tensor.placeholder([self._step_tokens, *shape], dtype, name)
        given = self._inputs[source]
        return given if self._pick is None else op.take(given, self._pick, axis=0)


@attrs.frozen
class Patches:
    """In `picture_inputs`: an argument that the tower gets as a `Batch` of so many patches.

    Its array is int [patches, 3]: each one's row and column, which are a rope's axes 0 and 1, and
    the number of its window. A window's patches lie together, and are a sequence of the batch.
    """

    count: str
    """The name of the size that counts the patches in the other arrays."""


class _Streams(MutableMapping[str, Tensor]):
    def __init__(self, batch: Batch, earlier: Mapping[str, tuple[int, ...]]) -> None:
        self._batch, self._earlier = batch, earlier
        self.written: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name in self.written:
            return self.written[name]
        if name not in self._earlier:
            raise KeyError(f"no earlier block has written the stream {name!r}")
        return self._batch._input(Stream(name), self._earlier[name], "float32")

    def __setitem__(self, name: str, value: Any) -> None:
        if not (isinstance(name, str) and name.isidentifier()) or name == HIDDEN:
            raise ValueError(f"a stream's name is an identifier other than {HIDDEN!r}: {name!r}")
        fits = isinstance(value, Tensor) and value.dtype == "float32"
        if not (fits and has_rows_of(value, self._batch.tokens)):
            raise TypeError(f"the stream {name!r} must be float32 [tokens, ...], not {value}")
        fixed_shape(value, skip=True)
        self.written[name] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError("a stream cannot be removed; it ends after the last block that reads it")

    def __contains__(self, name: object) -> bool:
        return name in self.written or name in self._earlier

    def __iter__(self) -> Iterator[str]:
        return iter({**self._earlier, **self.written})

    def __len__(self) -> int:
        return len({*self._earlier, *self.written})
