"""The tutorial is followed as it is written, and the generated pages are current."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"
TUTORIAL = (DOCS / "plugins.md").read_text(encoding="utf-8")


def apply_diff(text):
    header, body = text.split("\n", 1)
    file = Path(header.removeprefix("--- "))
    for hunk in body.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert file.read_text().count(old) == 1, old
        file.write_text(file.read_text().replace(old, new))


def follow(tutorial, run):
    """`run` gives a command's status and output. Only the failures that are shown may happen."""
    output, failed = "", False
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", tutorial, re.M | re.S):
        if kind == "json":
            Path(name := json.loads(text)["model_type"]).mkdir()
            Path(name, "config.json").write_text(text)
        elif kind == "diff":
            apply_diff(text)
        elif kind == "sh":
            output, failed = "", False
            for command in text.splitlines():
                if command.startswith("cd "):
                    os.chdir(command.removeprefix("cd "))
                else:
                    status, printed = run(command)
                    output, failed = output + printed, failed or status != 0
        elif kind == "text":
            pattern = ".*".join(re.escape(part.strip()) for part in text.split("..."))
            assert re.search(pattern, output), output
            assert failed == ("FAILED" in text), output
    return output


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
    assert "Successfully installed modelbay-cohere-0.1.0" in follow(TUTORIAL, shell)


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
