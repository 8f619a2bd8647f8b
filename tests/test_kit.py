"""The run-only kit, on the emulated card, in an environment that has nothing else."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import cuda_emulator
import pytest
import tiny
from served import Served

pytestmark = pytest.mark.targets
ROOT = Path(__file__).parents[1]
SOME = os.environ.get(
    "MODELBAY_KIT_TESTS",
    "(every_format and (e4m3 or int4_zeros or normal4)) or (attention and halves) or fp8 "
    "or int5-96 or "
    "experts_on or speculation or one_launch or distribution or full",
)
"""For time. With the variable set to `not mixtral`, all run that need no torch."""


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    """How to run it there, how to run modelbay here, and the variables of the other machine."""
    folder = tmp_path_factory.mktemp("kit")
    here = cuda_emulator.environment(folder) | {"CUDA_VISIBLE_DEVICES": "0"}
    flags = ["--device=cuda:sm_90", "--no-benchmarks", "--preset=0", f"--tests={SOME}"]
    flags.append("--python={}.{}".format(*sys.version_info))
    prepare = [sys.executable, ROOT / "deploy/kit/prepare.py", folder / "kit", *flags]
    subprocess.run(prepare, env=here, check=True)
    venv.create(folder / "bare")
    there = {name: here[name] for name in ("LD_PRELOAD", "PATH")}
    there["MODELBAY_HOME"] = str(folder / "its home")
    return [folder / "bare/bin/python", folder / "kit/run.py"], here, there


def test_the_tests_for_a_card_pass_without_the_compiler(kit, tmp_path):
    run, _, there = kit
    done = subprocess.run([*run, "tests"], cwd=tmp_path, env=there, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0 and "tests: passed" in report and "skipped" not in report, report


@pytest.mark.parametrize(("device", "library"), [("cpu", "model.tar"), ("cuda", "model.so")])
def test_a_converted_folder_is_served_with_its_library(kit, tiny_llama, tmp_path, device, library):
    (run, here, there), folder, library = kit, tmp_path / "converted", tmp_path / library
    tiny.cli("convert", tiny_llama, "-q", "q4_mixed", "-o", folder, env=here, check=True)
    tiny.cli("compile", folder, "--device", device, "-o", library, env=here, check=True)
    flags = ["--device", device, "--model-lib", library]
    asked = ["run", folder, "Hi", "--max-tokens=8", "--temperature=0"]
    expected = tiny.cli(*asked, *flags, env=here, check=True).stdout

    refused = subprocess.run([*run, "modelbay", *asked], env=there, capture_output=True, text=True)
    assert refused.returncode == 1 and "needs the compiler" in refused.stderr
    site = {"PYTHONPATH": str(run[1].with_name("unpacked") / "site")}
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    with (
        Served(folder, *flags, python=run[0], env=there | site) as server,
        server.connection("/v1/chat/completions", **request) as sent,
    ):
        reply = json.load(sent.getresponse())["choices"][0]["message"]["content"]
    assert reply.strip() == expected.strip() != ""
