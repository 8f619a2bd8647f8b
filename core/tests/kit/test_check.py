"""What `plugin check` says before anything is compiled, and the helpers around it."""

import json
import shutil

import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main
from modelbay.registry.discovery import installed_plugins
from modelbay.testing import example_names, write_example
from modelbay.testing.check.imports import import_problems
from modelbay.testing.scaffold.write import new_plugin
from modelbay.testing.subject import opened


@pytest.fixture
def plugin(tmp_path):
    """A generated plugin without examples, so that nothing compiles."""
    new_plugin("acme", output=tmp_path)
    shutil.rmtree(tmp_path / "src/modelbay_acme/examples")
    return tmp_path


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def check(*arguments):
    return CliRunner().invoke(main, ["plugin", "check", *map(str, arguments)])


def failures(folder):
    done = check(folder, "--json")
    assert done.exit_code == 1
    (report,) = json.loads(done.stdout)["plugins"]
    return {r["check"]: r["message"] for r in report["results"] if r["status"] == "failed"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("from modelbay.plugin.rope import Rope", "Write: from modelbay.plugin import Rope"),
        ("from modelbay.plugin import hookspecs", "modelbay.plugin.hookspecs is private"),
        ("import modelbay.runtime.ffi", "modelbay.runtime.ffi is private"),
        ("importlib.import_module('modelbay.cache')", "modelbay.cache is private"),
        ("from modelbay_llama.config import LlamaConfig", "from another plugin"),
        ("rows = batch._rows()", "batch._rows is private"),
        ("import tvm", "this imports TVM"),
        ("from . import model", "then modelbay_acme/model.py, line 3: this imports TVM"),
    ],
)
def test_an_import_is_refused_with_its_line(plugin, line, expected):
    edit(plugin / "src/modelbay_acme/config.py", "from typing import Self", line)
    with opened(plugin) as subject:
        (problem,) = import_problems(subject)
    assert "modelbay_acme/config.py, line 3" in problem and expected in problem


def test_a_plugin_without_examples_is_told_where_to_put_one(plugin):
    assert list(found := failures(plugin)) == ["examples"]
    assert "modelbay_acme/examples/acme/config.json" in found["examples"]
    assert "modelbay-acme" not in [each.name for each in installed_plugins()]


def test_a_misspelt_hook_is_named(plugin):
    edit(plugin / "src/modelbay_acme/__init__.py", "def parameter_map", "def parameters_map")
    assert "did you mean parameter_map?" in failures(plugin)["hooks"]


def test_an_exception_has_its_line_and_under_debug_its_traceback(plugin):
    edit(plugin / "src/modelbay_acme/config.py", "from typing import Self", "1 / 0")
    plain, debugged = check(plugin).stdout, check(plugin, "--debug").stdout
    assert "ZeroDivisionError: division by zero (config.py, line 3)" in plain
    assert "Traceback" in debugged and "Traceback" not in plain


def test_a_plugin_must_say_which_cores_it_accepts(plugin):
    edit(plugin / "pyproject.toml", "dependencies = [", "keywords = [")
    assert "which cores it accepts" in failures(plugin)["hooks"]


def test_a_broken_example_fails_without_a_traceback(plugin):
    example = plugin / "src/modelbay_acme/examples/cut"
    example.mkdir(parents=True)
    tiny.write_json(example / "config.json", {"model_type": "acme"})
    assert failures(plugin) == {
        "config": 'config.json has no "hidden_size". Add it, or restore the publisher\'s file.'
    }


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Give a plugin's name"),
        (["nothing-such"], 1, "nor an installed plugin (installed: "),
        (["llama", "--example", "huge"], 1, "its examples: llama, mistral"),
        (["llama", "-q", "q9"], 1, "There is no quantization 'q9'"),
    ],
)
def test_wrong_arguments(arguments, status, message):
    done = check(*arguments)
    assert done.exit_code == status and message in done.stderr


def test_a_project_that_is_no_plugin(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "other"\n')
    assert "declares no plugin" in check(tmp_path).stderr


def test_a_written_example_runs_and_is_never_overwritten(tmp_path):
    assert example_names("llama") == ["llama", "mistral"]
    folder = write_example("llama", tmp_path)
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        ids = engine.tokenizer.apply_chat_template([{"role": "user", "content": "a"}])
        assert ids == [256, 257, *b"user\na", 258, 10, 257, *b"assistant\n"]
        reply = engine.completions.create(prompt=ids, max_tokens=3, ignore_eos=True)
        assert reply.usage.completion_tokens == 3
    with pytest.raises(modelbay.RequestError, match="exists already"):
        write_example("llama", tmp_path)
