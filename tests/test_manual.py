"""The manual's examples run, its links lead somewhere, and the messages that it quotes exist."""

import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from served import Served

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# test_install.py installs, and core/tests/kit follows the tutorial. The reference has signatures.
INSTALLS = re.compile(r"^(make|pip|uv) .*\n", re.M)
NOT_RUN_HERE = ("plugins.md", "reference.md")


def examples(page):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(kind, text) for kind, text in blocks if kind in ("sh", "python")]


@pytest.mark.docs
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in NOT_RUN_HERE], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    """In order, in one folder. A server stays up for the rest of its page, on a free port."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    where, url = {"cwd": tmp_path, "env": os.environ | {"PATH": path}}, "no server"
    with contextlib.ExitStack() as stack:
        for kind, text in examples(page):
            text = INSTALLS.sub("", text).replace("http://127.0.0.1:8000", url)
            for number, part in enumerate(re.split(r"(?m)^modelbay serve (.*)\n", text)):
                if number % 2:
                    url = stack.enter_context(Served(*shlex.split(part, True), **where)).url
                else:
                    run(["bash", "-e"] if kind == "sh" else [sys.executable], part, where)


def run(program, text, where):
    typed = "/set max_tokens=8\nHi\n"
    done = subprocess.run(
        [*program, "-c", text], input=typed, capture_output=True, text=True, **where
    )
    assert done.returncode == 0 and "Error" not in done.stderr, f"{text}\n{done.stderr}"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    dead = []
    for page in [*PAGES, *ROOT.glob("plugins/*/README.md")]:
        prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {file}#{anchor}")
    assert not dead


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text(encoding="utf-8")))
    assert listed == {page.name for page in PAGES[1:]}


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(file.read_bytes()) for file in ROOT.glob("core/src/**/*.py"))
    texts = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    )
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = re.findall(r"`(.*?)`", " ".join(cells))
    assert quoted
    assert [message for message in quoted if message not in texts] == []
