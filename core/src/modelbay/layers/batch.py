"""What a block can ask about the tokens of a step: positions, rope angles and streams."""

from collections.abc import Iterator, Mapping, MutableMapping

import attrs
from tvm import tirx
from tvm.relax.frontend.nn import Tensor, op

from modelbay.layers.operations import fixed_shape, has_rows_of
from modelbay.manifest.inputs import HIDDEN, Angles, Input, Positions, Stream, TokenTypes
from modelbay.plugin import Rope


class Batch:
    """The tokens of one step, which may belong to any number of sequences.

    Pass it on to the layers that read earlier tokens, such as attention and scans. Only the core
    creates one.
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
        """Like `positions`, but tokens with the id `padding` are not counted and get -1. For
        encoders only."""
        return self._input(Positions(padding), (), "int32")

    @property
    def token_types(self) -> Tensor:
        """int32 [tokens]: 1 for the second text of a pair, as the tokenizer marks it, else 0."""
        return self._input(TokenTypes(), (), "int32")

    @property
    def streams(self) -> MutableMapping[str, Tensor]:
        """Named float32 [tokens, ...] tensors that pass between blocks beside the hidden state.

        Whatever `embed` or a block stores here, every later block and entry point can read.
        """
        return self._streams

    def angles(self, rope: Rope) -> Tensor:
        """float32 [tokens, rope.dims]: the cosines of each row's position, then the sines."""
        return self._input(Angles(rope), (rope.dims,), "float32")

    def with_pictures(self, words: Tensor) -> Tensor:
        """Replace the picture tokens' rows of `words`, [tokens, hidden_size], by their features.

        The core does this to the result of `embed`. Call it inside `embed` if a later operation
        there must see the features.
        """
        if self._pictures is None:
            return words
        is_picture, features = self._pictures
        return op.where(is_picture > 0.0, features, words)

    def _input(self, source: Input, shape: tuple[int, ...], dtype: str) -> Tensor:
        """The tensor for `source`. Its first use adds an argument to the compiled function."""
        if source not in self._inputs:
            name = type(source).__name__.lower()
            self._inputs[source] = Tensor.placeholder([self._step_tokens, *shape], dtype, name)
        given = self._inputs[source]
        return given if self._pick is None else op.take(given, self._pick, axis=0)


@attrs.frozen
class Patches:
    """Declares, in `picture_inputs`, an argument that the tower receives as a `Batch` of patches.

    Its array is int [patches, 3]: each patch's row and column, which are the rope's axes 0 and 1,
    and the number of its attention window. The patches of a window are consecutive, and form one
    sequence of the batch.
    """

    count: str
    """The name of the dimension that counts the patches in the other arrays."""


class _Streams(MutableMapping[str, Tensor]):
    """The mapping behind `Batch.streams`. An earlier block's stream becomes an input when read."""

    def __init__(self, batch: Batch, earlier: Mapping[str, tuple[int, ...]]) -> None:
        self._batch, self._earlier = batch, earlier
        self.written: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name in self.written:
            return self.written[name]
        if name not in self._earlier:
            raise KeyError(f"no earlier block has written the stream {name!r}")
        return self._batch._input(Stream(name), self._earlier[name], "float32")

    def __setitem__(self, name: str, value: Tensor) -> None:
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
