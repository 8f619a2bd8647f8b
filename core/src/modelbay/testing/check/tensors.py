"""Explains, in a plugin author's terms, why a checkpoint's tensors do not match a model."""

import difflib
import re
from collections.abc import Iterable, Sequence

import attrs

from modelbay.checkpoint.mapping import Tensors, apply_rules
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Rule

_SHOWN = 8


def in_any_layer(name: str) -> str:
    """The name with `*` for each index, as in `layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


@attrs.frozen
class TensorMismatch:
    """How tensors and parameters fail to match. Names have `*` in place of layer indices."""

    unread: dict[str, str] = attrs.field(factory=dict)
    """The tensors that no parameter takes, each with its name after the rules."""
    unfilled: list[str] = attrs.field(factory=list)
    wrong_shapes: list[str] = attrs.field(factory=list)


def compare_tensors(
    tensors: Tensors, rules: Sequence[Rule], parameters: Sequence[ParameterInfo]
) -> TensorMismatch:
    mapped = apply_rules(tensors, rules)
    shapes = {name: parameter.shape for parameter in parameters for name in parameter.names}
    unread, wrong = {}, []
    for name, tensor in mapped.items():
        stored, now = in_any_layer(tensor.name), in_any_layer(name)
        if name not in shapes:
            unread[stored] = now
        elif list(tensor.shape) != shapes[name]:
            turned = list(tensor.shape[::-1]) == shapes[name]
            fix = "Add a Transpose rule." if turned else "Check the sizes that the layer is given."
            wrong.append(
                f"The tensor {stored} has the shape {list(tensor.shape)}, but the parameter {now} "
                f"has {shapes[name]}. {fix}"
            )
    unfilled = _patterns(p.names[0] for p in parameters if not mapped.keys() & p.names)
    return TensorMismatch(unread, unfilled, list(dict.fromkeys(wrong)))


def tensor_problems(
    tensors: Tensors, rules: Sequence[Rule], parameters: Sequence[ParameterInfo]
) -> list[str]:
    found = compare_tensors(tensors, rules, parameters)
    problems = [_unclaimed(stored, now, found.unfilled) for stored, now in found.unread.items()]
    problems += found.wrong_shapes
    problems += (
        f"No tensor fills the parameter {name}. Add a Rename or a Fuse to parameter_map, or take "
        "it out of the model."
        for name in found.unfilled
    )
    if len(problems) > _SHOWN:
        return [*problems[:_SHOWN], f"And {len(problems) - _SHOWN} more."]
    return problems


def _unclaimed(stored: str, mapped: str, missing: list[str]) -> str:
    renamed = f" (after parameter_map: {mapped})" if mapped != stored else ""
    prefix, _, rest = mapped.partition(".")
    if rest in missing:
        fix = f'Add Rename("^{prefix}", "") to parameter_map.'
    elif close := difflib.get_close_matches(mapped, missing, 1, cutoff=0.7):
        fix = f"If it is the parameter {close[0]}, add a rule for it to parameter_map."
    elif mapped.endswith(".bias"):
        fix = "Give its layer a bias."
    else:
        fix = "Give the model a parameter of that name, or add an Ignore rule to parameter_map."
    return f"The tensor {stored}{renamed} is unclaimed. {fix}"


def _patterns(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(in_any_layer, names)))
