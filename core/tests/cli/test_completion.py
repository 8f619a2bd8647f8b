"""Completion in a real bash, set up as the manual says."""

import os
import shutil
import subprocess
import sysconfig

import pytest

from modelbay import cache

SCRIPT = """
eval "$(_MODELBAY_COMPLETE=bash_source modelbay)"
compopt() { echo "$2"; }
for line in "$@"; do
  read -ra COMP_WORDS <<<"$line"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
  echo $(_modelbay_completion modelbay; echo "${COMPREPLY[@]}")
done
"""
EXPECTED = {
    "conv": "convert convert_weight",
    "cache cl": "clear",
    "run o": "org/name own",
    "chat own --conv-t": "--conv-template",
    "run own -q q4f16": "q4f16_1 q4f16_0 q4f16_2",
    "run own --image o": "default",
    "compile own --device me": "metal",
    "plugin check modelbay-llam": "modelbay-llama",
}


@pytest.mark.skipif(not shutil.which("bash"), reason="There is no bash.")
def test_commands_flags_and_values(tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "other.txt").touch()
    monkeypatch.setenv("MODELBAY_HOME", str(tmp_path / "home"))
    cache.entry("listings", "0" * 24, lambda folder: None, {"model": "org/name"})
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-c", SCRIPT, "bash", *(f"modelbay {line}" for line in EXPECTED)],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "MODELBAY_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert (done.stdout.splitlines(), done.stderr) == (list(EXPECTED.values()), "")
