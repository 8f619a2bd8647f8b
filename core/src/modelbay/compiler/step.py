"""The function that runs a whole step, as `StepSignature` describes it.

It is written in the virtual machine's bytecode. Relax would check every weight's shape, and could
not skip the calls that belong to another stage of a pipeline.
"""

import itertools
from collections.abc import Sequence

from tvm import relax

from modelbay.manifest import Call, Manifest, StepSignature
from modelbay.manifest.inputs import StepInput, Stream

_ITEM = "vm.builtin.tuple_getitem"


def step_signature(calls: Sequence[Call]) -> StepSignature:
    streams = dict.fromkeys((name for call in calls for name in call.outputs), -1)
    for call in calls:
        streams |= {each.name: call.number for each in call.inputs if isinstance(each, Stream)}
    streams |= {name: len(calls) for name in streams if not name.isidentifier()}
    inputs = (each for call in calls for each in call.inputs if isinstance(each, StepInput))
    return StepSignature(calls=len(calls), inputs=list(dict.fromkeys(inputs)), streams=streams)


def emit_step(code: relax.ExecBuilder, manifest: Manifest) -> None:
    named = [*manifest.step.inputs, *map(Stream, manifest.step.streams)]
    registers = map(code.r, itertools.count())
    runs, bound = next(registers), next(registers)
    places: dict[object, int] = dict(zip(named, registers, strict=False))
    wanted, own, results = next(registers), next(registers), next(registers)
    widest = max(len(call.inputs) + len(call.weights) for call in manifest.calls)
    spare = list(itertools.islice(registers, widest))
    with code.function("step", num_inputs=2 + len(named)):
        for call in manifest.calls:
            body, arguments = [(_ITEM, [bound, code.imm(call.number)], own)], []
            for each in [*call.inputs, *call.weights]:
                if each not in places:
                    body.append((_ITEM, [own, code.imm(len(body) - 1)], spare[len(body) - 1]))
                arguments.append(places.get(each, body[-1][2]))
            body.append((call.function, arguments, results))
            for number, name in enumerate(call.outputs):
                body.append((_ITEM, [results, code.imm(number)], places[Stream(name)]))
            code.emit_call(_ITEM, [runs, code.imm(call.number)], wanted)
            code.emit_if(wanted, len(body) + 1)
            for instruction in body:
                code.emit_call(*instruction)
        streams = [places[Stream(name)] for name in manifest.step.streams]
        code.emit_call("vm.builtin.make_tuple", streams, results)
        code.emit_ret(results)
