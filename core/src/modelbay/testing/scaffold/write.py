"""Fills the templates from a survey, and writes them into a new folder."""

import json
import re
import tempfile
import textwrap
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import attrs
import jinja2

from modelbay.errors import ModelbayError, RequestError
from modelbay.json_types import Json, JsonObject
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.plugin import Fuse, Ignore, Rule
from modelbay.registry.discovery import installed_plugins
from modelbay.testing.check.tensors import TensorMismatch, compare_tensors
from modelbay.testing.scaffold.guesses import NORMS, GuessedDesign, guess
from modelbay.testing.scaffold.layout import without_values
from modelbay.testing.scaffold.survey import CheckpointSurvey
from modelbay.testing.subject import opened

_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "check.yml": ".github/workflows/check.yml",
    "hooks.py": "src/{package}/__init__.py",
    "config.py": "src/{package}/config.py",
    "model.py": "src/{package}/model.py",
    "test_conformance.py": "tests/test_conformance.py",
}


@attrs.frozen
class NewPlugin:
    """What `modelbay plugin new` wrote, and what it leaves for the author to do."""

    folder: str
    distribution: str
    model_type: str
    files: list[str]
    unclaimed_keys: JsonObject
    unclaimed_tensors: list[str]
    """The checkpoint's tensors that nothing in the model reads."""
    unfilled_parameters: list[str]
    wrong_shapes: list[str]
    guesses: list[str]
    """The `GUESS` comments in the generated code, each with its file and line."""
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
    survey = CheckpointSurvey.plain(family) if model is None else CheckpointSurvey.of(model)
    guesses = guess(survey.keys, survey.layout)
    keys = survey.keys.unclaimed(guesses.positions == "rope")
    names = {"distribution": distribution, "package": package, "family": family}
    texts = _render(survey, guesses, unclaimed_keys=keys, **names)
    files = {path.format(package=package): texts[name] for name, path in _FILES.items()}
    for file, values in survey.example.items():
        files[f"src/{package}/examples/{family}/{file}"] = _json(values)
    _write(folder, files)
    notes, mismatch = list(survey.notes), TensorMismatch()
    if survey.shapes:
        try:
            mismatch = _compare_with_checkpoint(folder, survey)
        except ModelbayError as error:
            notes.append(f"The model could not be held against the checkpoint's tensors: {error}")
    if unread := [f"- `{name}`\n" for name in mismatch.unread]:
        title = "\n## Tensors that nothing reads\n\nGive each a parameter, or a rule.\n\n"
        _write(folder, {"README.md": "".join([files["README.md"], title, *unread])})
    rivals = [
        f"{plugin} claims this model type too. With both installed, --plugin must choose."
        for plugin in installed_plugins()
        if survey.model_type in plugin.modules
    ]
    return NewPlugin(
        folder=str(folder),
        distribution=distribution,
        model_type=survey.model_type,
        files=[*files],
        unclaimed_keys=keys,
        unclaimed_tensors=list(mismatch.unread),
        unfilled_parameters=mismatch.unfilled,
        wrong_shapes=mismatch.wrong_shapes,
        guesses=_guess_comments(files),
        notes=notes + rivals,
    )


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise RequestError(f"Cannot write to {folder}: {error.strerror}.") from error


def _compare_with_checkpoint(folder: Path, survey: CheckpointSurvey) -> TensorMismatch:
    """Build the generated model at the checkpoint's size, and compare it with the tensors."""
    with opened(folder) as subject, tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(_json(survey.config), encoding="utf-8")
        source = Source.open(scratch, subject.info.name)
        rules = source.family.parameter_map(source.config)
        return compare_tensors(without_values(survey.shapes), rules, list_parameters(source))


def _guess_comments(files: dict[str, str]) -> list[str]:
    """The `GUESS` comments in these files, each with its file and line."""
    found = []
    for path, text in files.items():
        for mark in re.finditer(r"# GUESS: (.*(?:\n *# .*)*)", text):
            line, remark = text.count("\n", 0, mark.start()) + 1, re.sub(r"\n *#", "", mark[1])
            found.append(f"{Path(path).name}, line {line}: {remark}")
    return found


def _render(
    survey: CheckpointSurvey, guesses: GuessedDesign, family: str, **names: object
) -> dict[str, str]:
    def marked(topic: str, indent: int) -> str:
        """The lines of a comment, if there was a guess to make."""
        if topic not in guesses.remarks:
            return ""
        lines = textwrap.wrap(f"GUESS: {guesses.remarks[topic]}", 98 - indent)
        return "".join(f"{' ' * indent}# {line}\n" for line in lines)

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
        "layout": survey.layout,
        "guesses": guesses,
        "norms": NORMS[guesses.block],
        "marked": marked,
        "rope": guesses.positions == "rope",
        "gated": survey.layout.gated,
        "rules": list(map(_source_of, rules)),
        "rule_kinds": [type(rule).__name__ for rule in rules],
    }
    return {name: environment.get_template(f"{name}.jinja").render(variables) for name in _FILES}


def _source_of(rule: Rule) -> str:
    """A rule as Python source."""
    arguments = [json.dumps(value) for value in attrs.astuple(rule)]
    if isinstance(rule, Fuse):
        arguments[1] = f"parts=({', '.join(map(json.dumps, rule.parts))})"
    elif isinstance(rule, Ignore):
        arguments[1] = f"because={arguments[1]}"
    return f"{type(rule).__name__}({', '.join(arguments)})"


def _json(values: Mapping[str, Json]) -> str:
    """Format an object as JSON, with one line for each key."""
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"
