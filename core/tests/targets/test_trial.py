"""A GPU's trial against the CPU, on the emulated card, with faults planted in its kernels."""

import json
import subprocess
import sys

import cuda_emulator
import pytest

pytestmark = pytest.mark.targets

PROGRAM = """
import json, sys, modelbay
from modelbay.cluster.local import LocalRay
engines = json.loads(sys.argv[2])
node = LocalRay({"num_cpus": 2, "num_gpus": 2}) if "ray_address" in engines[0] else None
for options in engines:
    options |= {"ray_address": node.address} if node else {}
    try:
        with modelbay.Engine(sys.argv[1], quantization="q4", threads=1, **options) as engine:
            reply = engine.completions.create(prompt=[1, 2, 3], max_tokens=4, temperature=0)
            print("Replied:", repr(reply.choices[0].text), file=sys.stderr)
    except modelbay.ModelbayError as error:
        print("Refused:", error, file=sys.stderr)
    print("\\f", file=sys.stderr)
if node:
    node.close()
"""
FAULTS = {
    "wrong": r"(exp2?f)\( => \1(0.8f * ",
    "crash": r"(exp2?f)\( => \1(*(volatile float*)0 + ",
}
AUTO, CUDA, CPU = {}, {"device": "cuda"}, {"device": "cpu"}


@pytest.fixture
def start(tmp_path, tiny_llama):
    """What each of several engines says, in one process beside the card."""
    environment = cuda_emulator.environment(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0"}

    def run(*engines, **variables):
        command = [sys.executable, "-c", PROGRAM, tiny_llama, json.dumps(engines)]
        done = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr
        return done.stderr.split("\f")[:-1]

    return run


def reply(said):
    return said.partition("Replied:")[2].strip()


def test_a_sound_card_is_tried_once_for_each_driver(start):
    first, second = start(AUTO, CUDA)
    assert "Using cuda:0" in first and "Comparing cuda:0" in first and "instead" not in first
    assert "Comparing" not in second and reply(second) == reply(first) != ""
    (updated,) = start(AUTO, EMULATED_CUDA_DRIVER="13010")
    assert "Comparing cuda:0" in updated and "Compiling" not in updated


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong", "its logits differ from the CPU's"),
        ("crash", "its kernels crashed (its process was killed by SIG"),
    ],
)
def test_with_a_faulty_kernel_auto_takes_the_cpu_and_cuda_is_refused(start, fault, cause):
    auto, cuda, cpu = start(AUTO, CUDA, CPU, EMULATED_CUDA_FAULT=FAULTS[fault])
    assert "instead of cuda:0" in auto and cause in auto
    assert reply(auto) == reply(cpu) != ""
    assert "Refused: cuda:0 failed its trial" in cuda and cause in cuda
    assert "Comparing" not in cuda


def test_a_card_that_was_full_is_tried_again(start):
    (full,) = start(AUTO, EMULATED_CUDA_MEMORY="100000")
    assert "instead of cuda:0" in full and "out of memory" in full
    (free,) = start(AUTO)
    assert "Comparing cuda:0" in free and "instead" not in free


def test_workers_try_their_cards_with_their_own_shards(start):
    shards = {"tensor_parallel_shards": 2, "ray_address": "the test's own"}
    cards = {"CUDA_VISIBLE_DEVICES": "0,1", "EMULATED_CUDA_FAULT": FAULTS["wrong"]}
    auto, cuda = start(shards, shards | CUDA, **cards)
    assert auto.count("instead of cuda:0") == 2 and "logits differ" in auto and reply(auto), auto
    assert "Refused:" in cuda and "failed its trial" in cuda
