"""Fills the templates from a survey, and writes them into a new folder."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs
import jinja2

from modelbay.errors import RequestError
from modelbay.plugin import Fuse, Ignore, Rule
from modelbay.registry.discovery import installed_plugins
from modelbay.testing.scaffold.survey import Survey

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "hooks.py": "src/{package}/__init__.py",
    "config.py": "src/{package}/config.py",
    "model.py": "src/{package}/model.py",
    "test_conformance.py": "tests/test_conformance.py",
}


@attrs.frozen
class NewPlugin:
    folder: str
    distribution: str
    model_type: str
    files: list[str]
    unclaimed_keys: dict[str, Any]
    unclaimed_tensors: list[str]
    notes: list[str]


def new_plugin(name: str, model: str | None = None, output: Path | None = None) -> NewPlugin:
    family = re.sub(r"^modelbay[-_]", "", name.lower())
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", family):
        raise RequestError(
            f"{name!r} cannot name a plugin. Start with a letter, and use letters, digits, - and _."
        )
    distribution = f"modelbay-{family.replace('_', '-')}"
    package, folder = distribution.replace("-", "_"), output or Path(distribution)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(f"{folder} exists already. Choose another name, or a folder with -o.")
    survey = Survey.plain(family) if model is None else Survey.of(model)
    rope = not survey.layout.has("^embed_positions")
    keys, tensors = survey.keys.unclaimed(rope), survey.layout.unclaimed()
    names = {"distribution": distribution, "package": package, "family": family}
    texts = _render(survey, rope=rope, unclaimed_keys=keys, unclaimed_tensors=tensors, **names)
    files = {path.format(package=package): texts[name] for name, path in _FILES.items()}
    for file, values in survey.example.items():
        files[f"src/{package}/examples/{family}/{file}"] = _json(values)
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write to {folder}: {error.strerror}.") from error
    rivals = [
        f"{plugin} claims this model type too. With both installed, --plugin must choose."
        for plugin in installed_plugins()
        if survey.model_type in plugin.modules
    ]
    notes = survey.notes + rivals
    return NewPlugin(str(folder), distribution, survey.model_type, [*files], keys, tensors, notes)


def _render(survey: Survey, family: str, **names: Any) -> dict[str, str]:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["json"] = json.dumps
    major, minor = map(int, metadata.version("modelbay").split(".")[:2])
    rules = survey.layout.rules
    variables = names | {
        "title": re.sub("[-_]", "", family.title()),
        "model_type": survey.model_type,
        "core": f"modelbay>={major}.{minor},<{major + 1}",
        "keys": survey.keys,
        "has": survey.layout.has,
        "gated": survey.layout.gated,
        "rules": list(map(_source_of, rules)),
        "rule_kinds": [type(rule).__name__ for rule in rules],
    }
    return {name: environment.get_template(f"{name}.jinja").render(variables) for name in _FILES}


def _source_of(rule: Rule) -> str:
    arguments = [json.dumps(value) for value in attrs.astuple(rule)]
    if isinstance(rule, Fuse):
        arguments[1] = f"parts=({', '.join(map(json.dumps, rule.parts))})"
    elif isinstance(rule, Ignore):
        arguments[1] = f"because={arguments[1]}"
    return f"{type(rule).__name__}({', '.join(arguments)})"


def _json(values: Any) -> str:
    """One line for each key."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
