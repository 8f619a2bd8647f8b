"""Applies a plugin's rules to a checkpoint's tensors, and matches the result to the model."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import attrs
import numpy as np

from modelbay.checkpoint.reordering import with_columns, with_rows
from modelbay.checkpoint.rows import form_of, from_runs
from modelbay.checkpoint.tensors import FLOAT_DTYPES, Coding, MixedCoding, StoredTensor
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.plugin import (
    Fuse,
    Ignore,
    Logarithm,
    Regroup,
    Rename,
    Reorder,
    Reshape,
    Rule,
    Shift,
    Split,
    Stack,
    Transpose,
)
from modelbay.plugin.mapping import find
from modelbay.quantization.formats import Quantized

Tensors = Mapping[str, StoredTensor]
_ADVICE = "Check that config.json belongs to these weights, and that the download is complete."


def match_parameters(
    tensors: Tensors,
    rules: Sequence[Rule],
    parameters: Sequence[ParameterInfo],
    optional: Collection[str] = (),
) -> dict[str, StoredTensor]:
    """The tensor of each parameter, by the parameter's first name. Nothing is read yet."""
    _refuse_quantized(tensors, rules)
    tensors = apply_rules(tensors, rules)
    matched, missing = {}, []
    for parameter in parameters:
        if (tensor := next((tensors[n] for n in parameter.names if n in tensors), None)) is None:
            missing += [] if parameter.names[0] in optional else parameter.names[:1]
        elif list((tensor := _unpadded(tensor, parameter.shape)).shape) != parameter.shape:
            raise CheckpointError(
                f"The tensor {tensor.name} has the shape {list(tensor.shape)}, but config.json "
                f"implies {parameter.shape}. {_ADVICE}"
            )
        else:
            matched[parameter.names[0]] = tensor
    claimed = {name for parameter in parameters for name in parameter.names}
    surplus = [t.name for name, t in tensors.items() if name not in claimed and not t.spare]
    problems = [f"lacks {_abridged(missing)}"] if missing else []
    problems += [f"holds {_abridged(surplus)}, which the model has no place for"] if surplus else []
    if problems:
        raise CheckpointError(f"The checkpoint {', and '.join(problems)}. {_ADVICE}")
    return matched


def apply_rules(tensors: Tensors, rules: Sequence[Rule]) -> Tensors:
    for rule in rules:
        tensors = _apply(rule, tensors)
    return tensors


def renamed(name: str, rules: Sequence[Rule]) -> str:
    """A tensor's name after only the `Rename` rules."""
    for rule in rules:
        name = _renamed(name, rule) if isinstance(rule, Rename) else name
    return name


def is_transposed(name: str, rules: Sequence[Rule]) -> bool:
    """Whether a `Transpose` rule applies to the tensor that the checkpoint calls `name`."""
    return any(
        isinstance(rule, Transpose) and find(rule.pattern, renamed(name, rules[:index]))
        for index, rule in enumerate(rules)
    )


def _unpadded(tensor: StoredTensor, shape: Sequence[int]) -> StoredTensor:
    """Drop the columns that a quantizer added to fill the last group."""
    if not len(tensor.shape) == len(shape) == 2:
        return tensor
    columns, coding = shape[1], tensor.coding if isinstance(tensor.coding, Coding) else None
    if not 0 < tensor.shape[1] - columns <= tensor.padding:
        return tensor

    def read_codes(start: int, stop: int) -> Quantized:
        assert coding is not None
        rows = coding.read(start, stop)
        return attrs.evolve(rows, codes=rows.codes[:, :columns])

    return attrs.evolve(
        tensor,
        shape=(tensor.shape[0], columns),
        read=lambda start, stop: tensor.read(start, stop)[:, :columns],
        coding=coding and attrs.evolve(coding, read=read_codes),
    )


def _abridged(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _refuse_quantized(tensors: Tensors, rules: Sequence[Rule]) -> None:
    for name, tensor in tensors.items():
        ignored = any(isinstance(rule, Ignore) and find(rule.pattern, name) for rule in rules)
        if tensor.dtype not in FLOAT_DTYPES and not tensor.coding and not ignored:
            form = tensor.dtype + (" without scales" if tensor.dtype.startswith("F8") else "")
            raise CheckpointError(
                f"The checkpoint is already quantized ({form}, as {name} shows). Use the original "
                "float16 or bfloat16 checkpoint; modelbay quantizes it itself."
            )


def _apply(rule: Rule, tensors: Tensors) -> Tensors:
    match rule:
        case Ignore():
            return {name: t for name, t in tensors.items() if not find(rule.pattern, name)}
        case Rename():
            return _unique((_renamed(name, rule), t) for name, t in tensors.items())
        case Fuse():
            return _fuse(rule, tensors)
        case Stack():
            return _stack(rule, tensors)
        case Regroup():
            return _each(rule, tensors, lambda tensor: _regrouped(tensor, rule.rows))
        case Transpose():
            return _each(rule, tensors, lambda tensor: _transposed(tensor, rule.matrices))
        case Reshape():
            return _each(rule, tensors, lambda tensor: _reshaped(tensor, rule.shape))
        case Split():
            return _unique(pair for name, t in tensors.items() for pair in _split(rule, name, t))
        case Reorder():
            return _each(rule, tensors, lambda tensor: _reordered(tensor, rule))
        case Shift():
            return _each(rule, tensors, lambda t: _computed(t, lambda x: x + np.float32(rule.by)))
        case Logarithm():
            return _each(rule, tensors, lambda tensor: _computed(tensor, _log_abs))


def _each(rule: Rule, tensors: Tensors, change: Callable[[StoredTensor], StoredTensor]) -> Tensors:
    return {name: change(t) if find(rule.pattern, name) else t for name, t in tensors.items()}


def _unique(pairs: Iterable[tuple[str, StoredTensor]]) -> Tensors:
    """Collect named tensors, and refuse two with the same name."""
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in pairs:
        if tensors.setdefault(name, tensor) is not tensor:
            raise CheckpointError(
                f"The checkpoint holds both {tensors[name].name} and {tensor.name}, which are "
                f"the same parameter. {_ADVICE}"
            )
    return tensors


def _renamed(name: str, rule: Rename) -> str:
    if not (found := find(rule.pattern, name)):
        return name
    parts = name[: found.start()].rstrip("."), rule.to, name[found.end() :].lstrip(".")
    return ".".join(filter(None, parts))


def _fuse(rule: Fuse, tensors: Tensors) -> Tensors:
    """Concatenate the rows of sibling tensors, such as Q, K and V."""
    parent, dot, target = rule.pattern.rpartition(".")
    groups: dict[str, dict[str, StoredTensor]] = {}
    others = []
    for name, tensor in tensors.items():
        for part in rule.parts:
            if found := find(parent + dot + part, name):
                fused = name[: found.end() - len(part)] + target + name[found.end() :]
                groups.setdefault(fused, {})[part] = tensor
                break
        else:
            others.append((name, tensor))
    for name, group in groups.items():
        part, tensor = next(iter(group.items()))
        if absent := [each for each in rule.parts if each not in group]:
            names = [each.join(tensor.name.rsplit(part, 1)) for each in absent]
            raise CheckpointError(f"The checkpoint lacks {_abridged(names)}. {_ADVICE}")
        others.append((name, _joined([group[each] for each in rule.parts])))
    return _unique(others)


def _stack(rule: Stack, tensors: Tensors) -> Tensors:
    """Concatenate the rows of numbered tensors, such as a layer's experts."""
    groups: dict[str, dict[int, StoredTensor]] = {}
    others = []
    for name, tensor in tensors.items():
        found = find(f"{rule.pattern}.*", name)
        parent, _, number = name[: found.end()].rpartition(".") if found else ("", "", "")
        if found and number.isdecimal():
            groups.setdefault(parent + name[found.end() :], {})[int(number)] = tensor
        else:
            others.append((name, tensor))
    for name, group in groups.items():
        if absent := set(range(len(group))) - group.keys():
            raise CheckpointError(f"The checkpoint lacks part {min(absent)} of {name}. {_ADVICE}")
        stacked = _joined([group[number] for number in sorted(group)])
        ordered = stacked.coding is not None and stacked.coding.order is not None
        # One kernel reads every matrix of a stack, so they must all be stored alike.
        alike = all(form_of(each) == form_of(group[0]) for each in group.values())
        if ordered or (isinstance(stacked.coding, MixedCoding) and not alike):
            stacked = attrs.evolve(stacked, coding=None)
        others.append((name, stacked))
    return _unique(others)


def _joined(parts: Sequence[StoredTensor]) -> StoredTensor:
    name = " + ".join(part.name for part in parts[:3]) + (" + ..." if len(parts) > 3 else "")
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.shape for part in parts):
        raise CheckpointError(f"The shapes of {name} do not fit together. {_ADVICE}")
    dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else "F32"
    like = attrs.evolve(parts[0], name=name, dtype=dtype, spare=all(p.spare for p in parts))
    return from_runs(like, [(p, 0, p.shape[0]) for p in parts])


def _regrouped(tensor: StoredTensor, rows: Sequence[int]) -> StoredTensor:
    """Turn interleaved groups of rows (Q0 K0 V0 Q1 K1 V1) into whole parts (Q0 Q1 K0 K1 V0 V1)."""
    if not tensor.shape or tensor.shape[0] % sum(rows):
        raise CheckpointError(f"{tensor.name} is not made of groups of {sum(rows)} rows. {_ADVICE}")
    groups = range(0, tensor.shape[0], sum(rows))
    parts = zip(itertools.accumulate(rows, initial=0), rows, strict=False)
    return from_runs(tensor, [(tensor, g + at, count) for at, count in parts for g in groups])


def _split(rule: Split, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    if not (found := find(rule.pattern, name)):
        yield name, tensor
        return
    _check_size(tensor, 0, sum(rule.rows))
    before = name[: found.end()].removesuffix(found[0].rpartition(".")[2])
    starts = itertools.accumulate(rule.rows, initial=0)
    for part, count, start in zip(rule.parts, rule.rows, starts, strict=False):
        yield before + part + name[found.end() :], from_runs(tensor, [(tensor, start, count)])


def _reordered(tensor: StoredTensor, rule: Reorder) -> StoredTensor:
    _check_size(tensor, int(rule.columns), len(rule.order) * rule.repeats)
    order = np.add.outer(np.arange(rule.repeats) * len(rule.order), rule.order).ravel()
    if np.array_equal(order, np.arange(len(order))):
        return tensor
    return (with_columns if rule.columns else with_rows)(tensor, order)


def _check_size(tensor: StoredTensor, axis: int, size: int) -> None:
    if tensor.shape[axis : axis + 1] != (size,):
        raise CheckpointError(
            f"The tensor {tensor.name} has the shape {list(tensor.shape)}, but the config implies "
            f"{size} {'columns' if axis else 'rows'}. {_ADVICE}"
        )


def _computed(tensor: StoredTensor, function: Callable[[np.ndarray], np.ndarray]) -> StoredTensor:
    return StoredTensor(tensor.name, tensor.shape, "F32", lambda *s: function(tensor.read(*s)))


def _log_abs(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(np.abs(values), np.finfo(np.float32).tiny))


def _transposed(tensor: StoredTensor, matrices: int) -> StoredTensor:
    """Transpose each of the `matrices` that are stacked along the tensor's rows."""
    if len(tensor.shape) == 3:
        return _transposed(_reshaped(tensor, (-1, tensor.shape[2])), tensor.shape[0])
    if len(tensor.shape) != 2 or (tensor.outputs_first and matrices == 1):
        return tensor
    if matrices > 1:
        _check_size(tensor, 0, (size := tensor.shape[0] // matrices) * matrices)
        parts = (from_runs(tensor, [(tensor, n * size, size)]) for n in range(matrices))
        transposed = [_transposed(attrs.evolve(part, outputs_first=False), 1) for part in parts]
        return from_runs(transposed[0], [(part, 0, part.shape[0]) for part in transposed])
    rows, step = tensor.shape[0], max(1, (1 << 22) // max(1, tensor.shape[1]))

    def read(start: int, stop: int) -> np.ndarray:
        chunks = (tensor.read(at, min(at + step, rows)) for at in range(0, rows, step))
        return np.concatenate([chunk[:, start:stop].T.copy() for chunk in chunks], axis=1)

    return attrs.evolve(tensor, shape=tensor.shape[::-1], read=read, coding=None)


def _reshaped(tensor: StoredTensor, shape: Sequence[int]) -> StoredTensor:
    size, known = math.prod(tensor.shape), abs(math.prod(shape))
    new = tuple(size // known if each == -1 else each for each in shape)
    if math.prod(new) != size:
        raise CheckpointError(
            f"The tensor {tensor.name} has the shape {list(tensor.shape)}, which cannot be read "
            f"as {list(shape)}. {_ADVICE}"
        )
    if new == tensor.shape:
        return tensor
    old_row, new_row = (max(1, math.prod(each[1:])) for each in (tensor.shape, new))

    def read(start: int, stop: int) -> np.ndarray:
        """Read only the source rows that are needed: stacked experts can be gigabytes."""
        first, last = start * new_row // old_row, -(-stop * new_row // old_row)
        values = tensor.read(first, last).ravel()[start * new_row - first * old_row :]
        return values[: (stop - start) * new_row].reshape(-1, *new[1:])

    return StoredTensor(tensor.name, new, tensor.dtype, read)
