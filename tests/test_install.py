"""Each way of installing, in a new virtual environment without torch or a compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.install
ROOT = Path(__file__).parent.parent


class User:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def install(self, *what):
        """In place of any earlier modelbay. The other dependencies stay, to save time."""
        listed = self._pip("list", "--format", "freeze").splitlines()
        if ours := [line.split("==")[0] for line in listed if line.startswith("modelbay")]:
            self._pip("uninstall", "-y", *ours)
        self._pip("install", "--no-compile", *what)

    def run(self, *arguments):
        bare = os.environ | {"PATH": str(self.bin), "MODELBAY_HOME": str(self.folder / "home")}
        command = [self.bin / "modelbay", *arguments]
        return subprocess.run(command, cwd=self.folder, env=bare, capture_output=True, text=True)

    def ask(self):
        question = ["What is the capital of France?", "--temperature", "0", "--max-tokens", "12"]
        return self.run("run", tiny.SMOLLM, *question)

    def _pip(self, *arguments):
        done = subprocess.run(
            [self.bin / "pip", *arguments], cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("user"))


def test_the_core_alone_names_the_plugin(user):
    user.install("./core")
    done = user.ask()
    assert done.returncode == 1
    assert "modelbay-llama" in done.stderr
    assert "pip install ./plugins/llama" in done.stderr


def test_the_core_and_one_plugin(user):
    user.install("./core", "./plugins/llama")
    assert "Paris" in user.ask().stdout
    assert not list(user.folder.glob("venv/lib/*/site-packages/torch"))


def test_everything(user):
    user.install(".")
    assert "Paris" in user.ask().stdout


def test_every_distribution_builds_and_runs_from_its_wheel(user, tmp_path):
    """`build` makes each wheel from its sdist, so a file that the sdist lacks is missed."""
    projects = [ROOT / "core", *(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))]
    for project in projects:
        build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, project]
        subprocess.run(build, check=True, capture_output=True)
    built = list(tmp_path.iterdir())
    assert len(built) == 2 * len(projects)
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *built], check=True)
    user.install(*tmp_path.glob("*.whl"))
    assert "Paris" in user.ask().stdout
    report = json.loads(user.run("doctor", "--json").stdout)
    assert [plugin["status"] for plugin in report["plugins"]] == ["ok"] * (len(projects) - 1)
    assert user.run("plugin", "new", "acme").returncode == 0


def test_a_git_url(user, tmp_path):
    shutil.copytree(ROOT, tmp_path / "repo", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
        subprocess.run(["git", *command], cwd=tmp_path / "repo", check=True, capture_output=True)
    user.install(f"git+{(tmp_path / 'repo').as_uri()}")
    assert "Paris" in user.ask().stdout
