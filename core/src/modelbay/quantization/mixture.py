"""Quantizations that give some matrices more bits than others, within a fixed size."""

import collections
import re
from collections.abc import Sequence

import attrs

from modelbay.manifest import ParameterInfo
from modelbay.plugin import Role
from modelbay.quantization.formats import Format
from modelbay.quantization.layout import Layout


@attrs.frozen
class Mixture:
    """Up to `share` of the weights get the format `better` in place of the body's.

    Per weight, rounding costs by far the most quality in the last block. It also costs more in a
    small matrix than in a large one, and more in the outer blocks. Matrices are upgraded in that
    order.
    """

    better: Format
    share: float

    def applied(self, layout: Layout, parameters: Sequence[ParameterInfo]) -> Layout:
        formats = {each.names[0]: layout.format_of(each) for each in parameters}
        for each in parameters:  # An untied embedding needs no more bits than the body.
            looked_up = each.role == Role.EMBEDDING.value and len(each.names) == 1
            if looked_up and formats[each.names[0]] == layout.embeddings:
                formats[each.names[0]] = layout.body
        body = [each for each in parameters if formats[each.names[0]] == layout.body]
        room = self.share * sum(each.size for each in body)
        for each in _in_order_of_need(body):
            if (room := room - each.size) < 0:
                break
            formats[each.names[0]] = self.better
        exceptions = {}
        for each in parameters:
            format = formats[each.names[0]]
            if format.block and each.shape[1] % format.block:
                format = _without_blocks(format)
            if format != layout.format_of(each):
                exceptions[each.names[0]] = format
        return attrs.evolve(layout, exceptions=exceptions)


def _in_order_of_need(parameters: Sequence[ParameterInfo]) -> list[ParameterInfo]:
    """The last block's matrices first. Then the others by size, each kind from the outside in."""
    kinds = collections.defaultdict(list)
    for each in parameters:
        kinds[each.size, re.sub(r"\d+\.", "", each.names[0])].append(each)
    by_size = [alike for _, alike in sorted(kinds.items())]
    last = [alike.pop() for alike in by_size if len(alike) > 1]
    return last + [
        alike[turn // 2 if turn % 2 == 0 else -1 - turn // 2]
        for alike in by_size
        for turn in range(len(alike))
    ]


def _without_blocks(format: Format) -> Format:
    """The format with one float16 scale per group, which is smaller than padding to whole
    blocks."""
    name = format.name.removesuffix("_blocks")
    return attrs.evolve(format, name=name, block=0, scale_bits=0, signed_scales=False)
