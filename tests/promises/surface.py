"""Lists all that programs and plugins may rely on. To promise what is new:

python tests/promises/surface.py
"""

import dis
import enum
import importlib
import inspect
import json
import re
from pathlib import Path

import attrs
import click

SNAPSHOT = Path(__file__).with_name("surface.txt")
PACKAGES = ("modelbay", "modelbay.plugin", "modelbay.layers", "modelbay.testing")
MADE_BY_THE_CORE = ("modelbay.Tokenizer", "modelbay.layers.Batch", "modelbay.layers.Channel")


def promised():
    lines = SNAPSHOT.read_text(encoding="utf-8").splitlines()
    return {name: terms.split() for name, _, terms in (line.partition("\t") for line in lines)}


def present():
    sections = (_python(), _hooks(), _replies(), _commands(), _routes(), _values(), _parameters())
    return {name: list(terms) for section in sections for name, terms in section}


def broken(old, new):
    """What `old` promises and `new` does not keep."""
    for name, terms in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        yield from (f"{name} has lost {term}" for term in terms if term not in new[name])
        added = (term for term in new[name] if term not in terms)
        if name.endswith("()"):
            yield from (f"{name} now needs {t}" for t in added if not re.search(r"=|^\*", t))


def _arguments(function):
    """Such as `0:width` for the first positional one, and `bias=False` for a keyword."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield "*" if p.kind is p.VAR_POSITIONAL else "**"
            continue
        plain = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        yield (f"{place}:" * (p.kind is not p.KEYWORD_ONLY) + p.name + default).replace(" ", "")


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("modelbay")]
    names = {n for base in ours for n in (*vars(base), *inspect.get_annotations(base))}
    if not name.startswith("modelbay.layers"):  # What a layer keeps on `self` is its own affair.
        setup = [vars(base).get("__init__") for base in ours]
        steps = (step for code in filter(None, setup) for step in dis.get_instructions(code))
        names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    public = sorted(n for n in names if not n.startswith("_"))
    yield name, [*public, *(f"is:{b.__name__}" for b in ours[1:] if b.__name__[0] != "_")]
    protocol = getattr(kind, "_is_protocol", False) or issubclass(kind, enum.Enum)
    if not protocol and name not in MADE_BY_THE_CORE and any("__init__" in vars(b) for b in ours):
        yield f"{name}()", _arguments(kind.__init__)
    for member in public:
        if inspect.isroutine(method := getattr(kind, member, None)):
            awaited = "async " * inspect.iscoroutinefunction(method)
            yield f"{awaited}{name}.{member}()", _arguments(method)


def _python():
    for package in map(importlib.import_module, PACKAGES):
        yield package.__name__, sorted(package.__all__)
        for short in sorted(package.__all__):
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            if getattr(value, "__module__", "").startswith("modelbay"):
                if inspect.isclass(value):
                    yield from _members(name, value)
                elif inspect.isfunction(value):
                    yield f"{name}()", _arguments(value)


def _hooks():
    from modelbay.plugin import hookspecs

    for name, hook in vars(hookspecs).items():
        if inspect.isfunction(hook) and hasattr(hook, "modelbay_spec"):
            yield f"hook {name}", inspect.signature(hook).parameters


def _replies():
    from modelbay.engine.api import replies

    for name, kind in vars(replies).items():
        if inspect.isclass(kind) and attrs.has(kind):
            yield f"reply {name}", attrs.fields_dict(kind)


def _commands(command=None, name="command modelbay"):
    from modelbay.cli import main

    command, terms = command or main, []
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for param in command.params:
        if param in arguments:
            terms.append(f"{arguments.index(param)}:argument")
        else:
            terms += [flag + "=" * (not param.is_flag) for flag in param.opts]
        terms += [f"{param.opts[-1]}={choice}" for choice in getattr(param.type, "choices", ())]
    yield name, terms
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{name} {word}")


def _routes():
    from unittest.mock import MagicMock

    from modelbay.server.app import create_app

    for route in create_app(MagicMock(allow_origins=[]), [], None).routes:
        yield f"route {route.path}", sorted(route.methods)


def _values():
    from unittest.mock import patch

    from modelbay.engine.fields import Fields
    from modelbay.engine.options import Options
    from modelbay.quantization.schemes import SCHEMES

    with patch.object(Fields, "finish", autospec=True) as finish:
        Options.read({})
    yield "engine options", sorted(finish.call_args.args[0]._read)
    yield "quantizations", SCHEMES


def _parameters():
    """Converted folders hold these names and shapes, so a plugin must keep them."""
    from modelbay.pipeline.library.compile import list_parameters
    from modelbay.pipeline.source import Source

    for config in sorted(Path(__file__).parents[2].glob("plugins/*/src/*/examples/*/config.json")):
        terms = (
            re.sub(r"\.\d+\.", ".N.", p.names[0]) + json.dumps(p.shape).replace(" ", "")
            for p in list_parameters(Source.open(config))
        )
        yield f"parameters {config.parents[2].name}/{config.parent.name}", dict.fromkeys(terms)


if __name__ == "__main__":
    now = present()
    if faults := list(broken(promised(), now)):
        raise SystemExit("\n".join(["These would break a promise:", *faults]))
    SNAPSHOT.write_text("".join(f"{n}\t{' '.join(t)}".rstrip() + "\n" for n, t in now.items()))
