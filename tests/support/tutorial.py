"""Follows docs/plugins.md as it is written."""

import json
import os
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
FIRST_PLUGIN, LAYER_WITH_STATE = (
    (DOCS / "plugins.md").read_text(encoding="utf-8").split("\n## A layer with state\n")
)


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
        elif kind == "python" and text.startswith("# src/"):
            name, code = text.removeprefix("# ").split("\n", 1)
            Path(name).write_text(code)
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
            printed = iter(output.splitlines())  # The lines that are shown come in this order.
            for line in text.splitlines():
                pattern = ".*".join(re.escape(part.strip()) for part in line.split("..."))
                assert any(re.search(pattern, each) for each in printed), f"{line}\n{output}"
            assert failed == ("FAILED" in text), output
    return output
