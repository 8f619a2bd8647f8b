"""Faults planted in a copy of the llama plugin: the kit catches each, and says where it is."""

import json
import shutil
from pathlib import Path

import attrs
import pytest
from click.testing import CliRunner

from modelbay.cli import main
from modelbay.quantization import records
from modelbay.testing import assert_conforms, write_example
from modelbay.testing.check.suite import check_plugins
from modelbay.testing.subject import opened

LLAMA = Path(__file__).parents[3] / "plugins" / "llama"
IGNORE = '        Ignore("rotary_emb.inv_freq", because="the config determines it"),\n'
FAULTS_IN_THE_MATHS = {
    "rope pairing": (
        [("config.py", "context_length=context),", "context_length=context, interleaved=True),")],
        (0, "attention", "self_attn", "before o_proj"),
        "`interleaved` pairing",
    ),
    "gate and up swapped": (
        [("__init__.py", '("gate_proj", "up_proj")', '("up_proj", "gate_proj")')],
        (0, "MLP", "mlp", "at gate_up_proj"),
        "the gate's rows before up's",
    ),
    "dropped bias": (
        [
            ("model.py", "output_bias=config.attention_bias", "output_bias=False"),
            ("__init__.py", IGNORE, '        Ignore("o_proj.bias", because="it is small"),\n'),
        ],
        (0, "attention", "self_attn", "at o_proj"),
        "Check its bias",
    ),
    # The hardest place for it: the last norm of the last block, where the variance is largest.
    "norm epsilon": (
        [
            (
                "model.py",
                "        self.norm = ",
                "        self.layers[1].post_attention_layernorm = RMSNorm(64, 1e-6)\n"
                "        self.norm = ",
            )
        ],
        (1, "norm", "post_attention_layernorm", None),
        "Check its epsilon",
    ),
}


def plant(tmp_path, *edits):
    folder = shutil.copytree(LLAMA, tmp_path / "faulty", ignore=shutil.ignore_patterns("__py*"))
    for name, old, new in edits:
        file = folder / "src" / "modelbay_llama" / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
    return folder


def failures(folder):
    (report,) = check_plugins([folder], example="llama")
    return {result.check: result.message for result in report.failures}


@pytest.mark.parametrize("fault", FAULTS_IN_THE_MATHS)
def test_a_fault_in_the_maths_is_caught_and_located(fault, tmp_path):
    edits, place, advice = FAULTS_IN_THE_MATHS[fault]
    checkpoint = write_example(LLAMA, tmp_path / "checkpoint", "llama")
    folder = plant(tmp_path, *edits)

    found = failures(folder)
    assert list(found) == ["transformers"]
    assert f"block {place[0]}, in the {place[1]} ({place[2]})" in found["transformers"]

    with opened(folder):
        done = CliRunner().invoke(main, ["verify", str(checkpoint), "--json"])
    assert done.exit_code == 1
    divergence = json.loads(done.stdout)["divergence"]
    assert tuple(divergence[key] for key in ("block", "part", "module", "detail")) == place
    assert advice in divergence["advice"]


def test_an_unclaimed_tensor_and_a_private_import_are_named(tmp_path):
    private = "from modelbay.layers.operations import emit\nfrom modelbay_llama.config"
    folder = plant(
        tmp_path,
        ("model.py", "output_bias=config.attention_bias", "output_bias=False"),
        ("model.py", "from modelbay_llama.config", private),
    )
    with pytest.raises(AssertionError) as caught:
        assert_conforms(folder, "llama")
    message = str(caught.value)
    assert message.count("FAILED") == 2
    assert "model.py, line 15: modelbay.layers.operations.emit is private" in message
    assert "The tensor model.layers.*.self_attn.o_proj.bias (after parameter_map" in message
    assert "is unclaimed. Give its layer a bias." in message


def test_a_small_fault_in_a_quantized_run_is_not_taken_for_rounding(tmp_path, monkeypatch):
    """Scales that are 5% too large change the logits less than rounding to 4 bits does."""
    apart = f'"_name_or_path": "{tmp_path}", "vocab_size"'  # No other test gets these weights.
    folder = plant(tmp_path, ("examples/llama/config.json", '"vocab_size"', apart))
    sound = records.pack

    def pack(rows, *arguments):
        if rows.format.bits == 4:
            rows = attrs.evolve(rows, scales=rows.scales * 1.05)
        return sound(rows, *arguments)

    monkeypatch.setattr(records, "pack", pack)
    (report,) = check_plugins([folder], example="llama", quantizations=["q4", "q8"])
    ((name, message),) = [(result.check, result.message) for result in report.failures]
    assert name == "q4" and "a float32 run on the same rounded weights" in message


def test_a_rounding_that_loses_the_weights_is_caught(tmp_path):
    hook = (
        "@hookimpl\ndef quantizations():\n    from modelbay.plugin import Quantization\n"
        "    lost = lambda groups, bits: (groups * 0, groups[:, 0])\n"
        "    return [Quantization(name='own', body='int8', rounding=lost)]\n\n\n"
        "@hookimpl\ndef parameter_map("
    )
    folder = plant(tmp_path, ("__init__.py", "@hookimpl\ndef parameter_map(", hook))
    with pytest.raises(AssertionError, match="are far from the original ones"):
        assert_conforms(folder, "llama", quantizations=["own"])


def test_rows_that_depend_on_their_step_are_caught(tmp_path):
    block = "        x = x + self.self_attn("
    leak = "        x = x + op.sum(x, axis=0, keepdims=True) * 0.01\n"
    folder = plant(
        tmp_path, ("model.py", block, leak + block), ("model.py", "    Tensor,", "    Tensor, op,")
    )
    found = failures(folder)
    assert "when the same tokens come in several steps" in found["prefill equals decode"]
    assert "when a sequence shares a step with another" in found["batch equals its parts"]
    assert "when a sequence starts from the prefix cache" in found["after a snapshot"]
    assert "after a wrong guess is taken back" in found["after a wrong guess"]
