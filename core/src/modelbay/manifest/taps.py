"""What the compiler tells `verify` about the values that it exposes inside a block."""

from collections.abc import Sequence

import attrs


@attrs.frozen(kw_only=True)
class Tap:
    """The first argument or the result of a module. Taps are numbered within their block."""

    path: Sequence[Sequence[str]]
    """The name and the kind of each module, from the block's part inwards."""
    is_input: bool
    given: int | None
    """For a result, the tap of its module's first argument."""
    after: list[int]
    """Itself, and all the taps that it depends on."""
    operations: list[str]
    """The kinds of operation between it and the taps just before it."""
    streams: list[str]
    """Those that are read there."""
