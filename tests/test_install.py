"""Each way of installing, in a new virtual environment without torch or a compiler."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import tiny
from served import wait_for

pytestmark = pytest.mark.install
ROOT = Path(__file__).parent.parent
UNTRACKED = (".*", "__pycache__", "node_modules", "debug")  # The last is Cargo's.
# pip would install hatchling anew for each of 33 projects. It reads "0" as --no-build-isolation.
ONE_BUILDER = {"PIP_NO_BUILD_ISOLATION": "0"}


class User:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self._pip("install", "hatchling")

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


def build_image(root, environment):
    """Follow the Containerfile with `root` for its working directory. Returns its other lines."""
    text = (ROOT / "deploy/Containerfile").read_text()
    text = text.replace(re.search(r"(?m)^WORKDIR (.*)", text)[1], str(root))
    others = {}
    for instruction, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if instruction == "COPY":
            source, target = rest.split()
            (root / target).mkdir(parents=True, exist_ok=True)
            if (ROOT / source).is_dir():
                ignore = shutil.ignore_patterns(*UNTRACKED)
                shutil.copytree(ROOT / source, root / target, ignore=ignore, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, root / target)
        elif instruction == "RUN":
            subprocess.run(rest, shell=True, check=True, cwd=root, env=environment)
        elif instruction == "ENV":
            environment.update(pair.split("=", 1) for pair in shlex.split(rest))
        else:
            others[instruction] = rest
    return others


def test_the_containerfile_installs_everything_and_serves(user, tmp_path):
    """It comes first, so that it finds the environment empty."""
    environment = {name: v for name, v in os.environ.items() if not name.startswith("MODELBAY_")}
    # pip reads a false value of this variable as --no-compile.
    environment |= {"PATH": f"{user.bin}:{os.defpath}", "PIP_COMPILE": "0", **ONE_BUILDER}
    image = build_image(tmp_path, environment)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # As `-e` and a volume would. The later tests find the model in that cache.
    environment |= {"MODELBAY_HOST": "127.0.0.1", "MODELBAY_PORT": str(port)}
    (user.folder / "home").mkdir(exist_ok=True)
    Path(environment["MODELBAY_HOME"]).symlink_to(user.folder / "home")
    where, url = {"cwd": tmp_path, "env": environment}, f"http://127.0.0.1:{port}"

    def ready():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/ready").status_code == 200

    with subprocess.Popen(json.loads(image["CMD"]), **where) as server:
        try:
            wait_for(ready, 1800)
            subprocess.run(
                image["HEALTHCHECK"].removeprefix("CMD "), shell=True, check=True, **where
            )
            question = {"role": "user", "content": "What is the capital of France?"}
            request = {"messages": [question], "max_tokens": 12}
            assert (
                "Paris" in httpx.post(f"{url}/v1/chat/completions", json=request, timeout=120).text
            )
        finally:
            server.terminate()
    assert server.returncode == 0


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
    assert list(user.folder.glob("venv/lib/*/site-packages/modelbay/shipping/js/src/chat.ts"))


def test_a_git_url(user, tmp_path):
    shutil.copytree(ROOT, tmp_path / "repo", ignore=shutil.ignore_patterns(*UNTRACKED))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
        subprocess.run(["git", *command], cwd=tmp_path / "repo", check=True, capture_output=True)
    user.install("--no-build-isolation", f"git+{(tmp_path / 'repo').as_uri()}")
    assert "Paris" in user.ask().stdout
