"""The tutorial is followed as it is written, and the generated pages are current."""

import os
import runpy
import shlex
import subprocess
import sys
import sysconfig

import pytest
from tutorial import DOCS, FIRST_PLUGIN, LAYER_WITH_STATE, follow


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs commands in a new environment, which borrows this one's packages but installs apart."""
    home = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (site,) = home.glob("lib/*/site-packages")
    borrowed = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (site / "borrowed.pth").write_text(borrowed)
    for name in ("modelbay", "pip", "pytest"):
        (home / "bin" / name).write_text(f'#!/bin/sh\nexec python -m {name} "$@"\n')
        (home / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(home / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)

    def run(command):
        done = subprocess.run(shlex.split(command), capture_output=True, text=True, timeout=600)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.install
def test_the_tutorial_ends_in_an_installed_wheel(shell):
    assert "Successfully installed modelbay-cohere-0.1.0" in follow(FIRST_PLUGIN, shell)


@pytest.mark.install
def test_the_tutorials_layer_with_state_passes(shell):
    assert "14 passed" in follow(LAYER_WITH_STATE, shell)


@pytest.mark.install
def test_a_generated_plugin_installs_and_passes(shell):
    for command, expected in {
        "modelbay plugin new acme": "Wrote modelbay-acme",
        "pip install ./modelbay-acme": "Successfully installed modelbay-acme-0.1.0",
        "modelbay plugin check acme -q q8": "14 passed",
        "pytest modelbay-acme": "1 passed",
    }.items():
        status, output = shell(command)
        assert status == 0 and expected in output, output


@pytest.mark.parametrize("page", ["reference.md", "families.md"])
def test_a_generated_page_is_current(page):
    make = runpy.run_path(str(DOCS / "generate.py"))["PAGES"][page]
    assert (DOCS / page).read_text(encoding="utf-8") == make(), "Run: python docs/generate.py"
