"""What the compiler tells `verify` about the values that it exposes inside a block."""

from collections.abc import Sequence

import attrs


@attrs.frozen(kw_only=True)
class Tap:
    """The first argument or the result of a module. Taps are numbered within their block."""

    path: Sequence[Sequence[str]]
    """The name and the kind of each enclosing module below the block, outermost first."""
    is_input: bool
    given: int | None
    """For a result, the tap of its module's first argument."""
    after: list[int]
    """This tap, and all the taps that it depends on."""
    operations: list[str]
    """The kinds of operation between this tap and the taps just before it."""
    streams: list[str]
    """The streams that are read between this tap and the taps just before it."""
