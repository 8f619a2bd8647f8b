"""Faulty plugins, really installed beside the good ones. Each fault must stay its own."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tiny

from modelbay.testing import write_example

PLUGINS = Path(__file__).parent.parent / "plugins"
SOUND = """
import os, sys, time
from modelbay.plugin import ModelConfig, hookimpl

@hookimpl
def parse_config():
    return ModelConfig(
        layers=1, hidden_size=8, heads=1, kv_heads=1, head_dim=8, vocab_size=8, context_length=8
    )

@hookimpl
def build_model(config):
    return None
"""


def hook(name, body):
    return f"@hookimpl\ndef {name}(config=None):\n    {body}"


# name: (what is added to a sound plugin, the step that fails, the cause, doctor's status)
FAULTS = {
    "raises": ("raise OSError('no driver')", "import", "OSError: no driver", "broken"),
    "exits": ("sys.exit(3)", "import", "sys.exit(3)", "broken"),
    "aborts": ("os.abort()", "import", "SIGABRT", "broken"),
    "hangs": ("time.sleep(600)", "import", "did not finish", "broken"),
    "misspells": (hook("paramter_map", "pass"), "import", "did you mean parameter_map", "broken"),
    "forgets": ("def parameter_map(): pass", "import", "marked @hookimpl", "broken"),
    "mistypes": (
        hook("parse_config", "return {}"),
        "parse_config",
        "must give ModelConfig",
        "broken",
    ),
    "misreads": (
        hook("build_model", "config.rope_scaling"),
        "build_model",
        "'rope_scaling'",
        "broken",
    ),
    "crashes": (hook("build_model", "os.abort()"), "build_model", "SIGABRT", "broken"),
    "stalls": (hook("build_model", "time.sleep(600)"), "build_model", "did not finish", "broken"),
    "newer": ("", "modelbay>=99", "this is modelbay 0.", "incompatible"),
}


def write_wheel(folder, name, model_type, files, needs="modelbay", version="1.2.3"):
    package, info = f"modelbay_{name}", f"modelbay_{name}-{version}.dist-info"
    files = {f"{package}/{path}": text for path, text in files.items()} | {
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: modelbay-{name}\nVersion: {version}\n"
            f"Requires-Dist: {needs}\n"
        ),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[modelbay.architectures]\n{model_type} = {package}\n",
        f"{info}/RECORD": "",
    }
    wheel = folder / f"{package}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


def install(folder, wheels):
    """Returns the environment of a user who has these installed too."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--target", folder / "site", *wheels], check=True)
    return os.environ | {"PYTHONPATH": str(folder / "site")}


def source_of(family):
    package = PLUGINS / family / "src" / f"modelbay_{family}"
    files = [*package.glob("*.py"), *package.glob("examples/[!_]*/*")]
    return {str(file.relative_to(package)): file.read_text() for file in files}


def tokens(model, environment=None, *flags):
    fixed = ("-q", "q8", "--device", "cpu", "--temperature", 0, "--max-tokens", 8, "--json", *flags)
    done = tiny.cli("run", model, "Hello", *fixed, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["choices"], done.stderr


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder, wheels = tmp_path_factory.mktemp("crowded"), []
    config = json.dumps(tiny.LLAMA)
    for name, (code, needs, _, status) in FAULTS.items():
        files = {
            "__init__.py": SOUND + code,
            "examples/one/config.json": config.replace("llama", name),
        }
        needs = needs if status == "incompatible" else "modelbay"
        wheels.append(write_wheel(folder, name, name, files, needs))
    wheels.append(write_wheel(folder, "squatter", "mistral", {"__init__.py": SOUND}))
    return install(folder, wheels)


def impatient(environment, name):
    """Only a plugin that never ends gets a short timeout, so that a slow machine fails no test."""
    return environment | ({"MODELBAY_PLUGIN_TIMEOUT": "4"} if name in ("hangs", "stalls") else {})


@pytest.mark.parametrize("name", FAULTS)
def test_using_a_faulty_plugin_and_doctor_both_explain_the_fault(crowded, tmp_path, name):
    _, step, cause, status = FAULTS[name]
    model, environment = tiny.write_llama(tmp_path, model_type=name), impatient(crowded, name)
    used = tiny.cli("run", model, "Hi", "-q", "q8", env=environment)
    examined = tiny.cli("doctor", name, "--json", env=environment)
    [row] = json.loads(examined.stdout)["plugins"]
    assert (used.returncode, examined.returncode, row["status"]) == (1, 1, status)
    for part in (f"modelbay-{name} 1.2.3", step, cause):
        assert part in used.stderr
        assert part in row["error"]
    assert used.stderr.count("\n") <= 4


def test_everything_else_works_as_before(crowded, tiny_llama):
    assert tiny.cli("--help", env=crowded).stdout == tiny.cli("--help").stdout
    listed = {
        p["name"] for p in json.loads(tiny.cli("list", "--json", env=crowded).stdout)["plugins"]
    }
    assert {"modelbay-llama", *(f"modelbay-{name}" for name in FAULTS)} <= listed
    assert tokens(tiny_llama)[0] == tokens(tiny_llama, crowded)[0]


def test_two_claims_on_a_type_are_named_and_one_can_be_chosen(crowded, tmp_path):
    folder = tiny.write_llama(tmp_path, model_type="mistral")
    refused = tiny.cli("inspect", folder, env=crowded)
    assert "modelbay-llama 0.1.0 and modelbay-squatter 1.2.3" in refused.stderr
    assert "--plugin" in refused.stderr
    chosen = tiny.cli("inspect", folder, "--plugin", "modelbay-llama", "--json", env=crowded)
    assert json.loads(chosen.stdout)["plugin"] == "modelbay-llama"
    tiny.cli("gen_config", folder, "-q", "q8", "-o", folder / "converted")
    remembered = tiny.cli("inspect", folder / "converted", "--json", env=crowded)
    assert json.loads(remembered.stdout)["plugin"] == "modelbay-llama"


def test_doctor_passes_a_sound_plugin_and_reports_two_claims(crowded):
    assert tiny.cli("doctor", "llama").returncode == 0
    done = tiny.cli("doctor", "llama", "--json", env=crowded)
    report = json.loads(done.stdout)
    assert (done.returncode, [row["status"] for row in report["plugins"]]) == (1, ["ok"])
    assert "modelbay-squatter" in report["problems"][0]


def test_a_phi3v_that_has_lost_rope_scaling_breaks_nothing_else(tiny_llama, tmp_path):
    vision, text = (
        write_example(f"modelbay-{name}", tmp_path / name) for name in ("phi3v", "phi3")
    )
    before = [tokens(model)[0] for model in (text, tiny_llama)]

    files = source_of("phi3v")
    assert "rope=config.rope," in files["model.py"]
    files["model.py"] = files["model.py"].replace("rope=config.rope,", "rope=config.rope_scaling,")
    broken = install(tmp_path, [write_wheel(tmp_path, "phi3v", "phi3_v", files, version="0.1.1")])

    done = tiny.cli("run", vision, "Hello", "-q", "q8", env=broken)
    assert done.returncode == 1
    assert "modelbay-phi3v 0.1.1 failed in build_model" in done.stderr
    assert "'Phi3VConfig' object has no attribute 'rope_scaling' (model.py, line" in done.stderr
    # Nothing on stderr: neither was compiled or converted again.
    assert [tokens(model, broken) for model in (text, tiny_llama)] == [
        (each, "") for each in before
    ]
