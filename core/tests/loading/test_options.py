"""`EngineOptions` is what editors see, so the reader and the manual are held to it."""

import typing
from pathlib import Path

import pytest

import modelbay
from modelbay.fields import Fields
from modelbay.loading.options import Options

DECLARED = typing.get_type_hints(modelbay.EngineOptions)
NEEDED_BY = {"draft_model": {"speculative_mode": "small_draft"}}
NEEDED_BY["draft_model_lib"] = NEEDED_BY["draft_model"] | {"draft_model": "small"}


def test_the_reader_takes_the_declared_names_and_no_others(monkeypatch):
    asked, get = set(), Fields.get
    monkeypatch.setattr(
        Fields, "get", lambda self, name, *a: asked.add(name) or get(self, name, *a)
    )
    Options.read({})
    assert asked == DECLARED.keys()


def values_of(kind):
    """Some of a type's values, and all of a literal's."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return list(arguments)
    if origin is None:
        return [{int: 2, float: 0.5, bool: True, str: "auto", type(None): None}[kind]]
    if origin.__name__ == "PathLike":
        return [Path("auto")]
    if origin.__name__ == "Mapping":
        return [{"name": value} for value in values_of(arguments[1])]
    values = [value for each in arguments for value in values_of(each)]
    return [values] if origin.__name__ == "Collection" else values


@pytest.mark.parametrize("name", DECLARED)
def test_the_reader_takes_the_declared_types_and_no_others(name):
    for value in ["prompt_lookup"] if name == "speculative_mode" else values_of(DECLARED[name]):
        needed = NEEDED_BY.get(name, {})
        Options.read({name: value} | (needed if value is not None else {}))
    with pytest.raises(modelbay.RequestError, match=name):
        Options.read(NEEDED_BY.get(name, {}) | {name: 1j})


@pytest.mark.parametrize("engine", [modelbay.Engine, modelbay.AsyncEngine])
def test_the_engines_declare_them(engine):
    options = typing.get_type_hints(engine.__init__)["options"]
    assert options == typing.Unpack[modelbay.EngineOptions]


def test_the_manual_lists_them():
    manual = (Path(__file__).parents[3] / "docs/python.md").read_text(encoding="utf-8")
    table = manual.partition("## Engine options")[2].partition("\n## ")[0]
    assert [name for name in DECLARED if f"`{name}`" not in table] == []
