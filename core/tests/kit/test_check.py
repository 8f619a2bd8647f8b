"""What `plugin check` says before anything is compiled, and the helpers around it."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner

import modelbay
from modelbay.cli import main
from modelbay.registry.discovery import installed_plugins
from modelbay.testing import assert_conforms, example_names, write_example
from modelbay.testing.check.imports import import_problems
from modelbay.testing.check.suite import check_plugins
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
        ("from modelbay.manifest.rope import Rope", "Write: from modelbay.plugin import Rope"),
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


@pytest.mark.parametrize("lacking", ["torch", "the type"])
def test_without_a_reference_there_is_no_pass(tmp_path, monkeypatch, lacking):
    new_plugin("acme", output=tmp_path)
    if lacking == "torch":
        monkeypatch.setitem(sys.modules, "torch", None)
    else:
        (tmp_path / "src/modelbay_acme/examples/acme/transformers.json").unlink()
    done = check(tmp_path, "-q", "q0f32")
    assert done.exit_code == 1 and "2 unavailable. This is no pass" in done.stdout
    way_out = "pip install" if lacking == "torch" else "in examples/reference.py"
    with pytest.raises(AssertionError, match=way_out):
        assert_conforms(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "failed", "message"),
    [
        ("+ 1e-6", "+ 1e-5", "reference.py", "The logits differ from those of reference.py"),
        ('["hidden_size"]', '["width"]', "reference.py", "reference.py failed: KeyError"),
        ("import numpy", "import modelbay_internlm2, numpy", "imports", "shares its faults"),
    ],
)
def test_a_plugins_own_reference_is_held_against_it(tmp_path, old, new, failed, message):
    folder = shutil.copytree(Path(__file__).parents[3] / "plugins/internlm2", tmp_path / "plugin")
    edit(folder / "src/modelbay_internlm2/examples/reference.py", old, new)
    (report,) = check_plugins([folder])
    ((name, text),) = [(result.check, result.message) for result in report.failures]
    assert name == failed and message in text


def test_the_published_size_is_compiled_and_its_state_counted():
    done = check("llama", "--example", "llama", "-q", "q0f32")
    assert done.exit_code == 0
    # 16 layers of 8 keys and values of 64, in 168 bytes a pair.
    seen = r"Llama-3.2-1B, 1.24B parameters: compiled for q4 in .*state 688.1 MB .* 32,000 tokens"
    assert re.search(seen, done.stdout), done.stdout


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
