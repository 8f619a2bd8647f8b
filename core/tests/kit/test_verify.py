import json
import sys

import pytest
import tiny
from click.testing import CliRunner

from modelbay.cli import main
from modelbay.testing import write_example


@pytest.fixture
def checkpoint(tmp_path):
    return write_example("llama", tmp_path / "checkpoint")


def verify(*arguments):
    return CliRunner().invoke(main, ["verify", *map(str, arguments)])


def test_a_sound_model_passes_and_its_quantization_is_measured(tiny_llama):
    done = verify(tiny_llama, "-q", "q8", "--tokens", 100, "--json")
    report = json.loads(done.stdout)
    assert done.exit_code == 0 and report["passed"] and report["divergence"] is None
    assert {result["check"]: result["status"] for result in report["results"]} == dict.fromkeys(
        ["token ids", "prompt", "logits", "kernels", "q8"], "passed"
    )
    figures = report["figures"]
    assert figures["tokens"] == 100 and figures["logits_error"] < 1e-5
    assert 1e-6 < figures["kl_divergence"] < 1e-2
    assert figures["perplexity"] == pytest.approx(figures["reference_perplexity"], rel=0.02)


def test_the_matrix_that_suffers_most_is_named(tmp_path):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    for layer in range(2):  # Large weights, for inputs that are 0, take the others' precision.
        tensors[f"model.layers.{layer}.mlp.up_proj.weight"][::32] = 0
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"][:, ::32] = 30
    done = verify(tiny.write_llama(tmp_path, tensors), "-q", "q8", "--tokens", 40, "--json")
    report = json.loads(done.stdout)
    (worst, cost), (_, second) = list(report["rounding_costs"].items())[:2]
    assert worst == "layers.*.mlp.down_proj.weight" and cost > 5 * second
    assert "rounding costs most in layers.*.mlp.down_proj (" in report["results"][-1]["message"]


def test_a_prompt_that_differs_is_shown_from_its_first_token(checkpoint, monkeypatch):
    monkeypatch.setattr("modelbay.Tokenizer.apply_chat_template", lambda *_: [256, 256, 257])
    done = verify(checkpoint, "--tokens", 8)
    assert done.exit_code == 1
    assert "From token 1 on, modelbay has [256, 257] ('<s><|im_start|>')" in done.stdout


def test_the_stages_are_dumped_even_where_there_is_no_reference(checkpoint, tmp_path):
    (checkpoint / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"model_type": "unheard-of", "auto_map": {"AutoConfig": "evil.Config"}}
    tiny.write_json(checkpoint / "transformers.json", remote)
    done = verify(checkpoint, "--debug-dump", tmp_path / "ir")
    assert done.exit_code == 1 and "does not know the model type 'unheard-of'" in done.stderr
    assert not (tmp_path / "ran").exists()
    stages = {f.name[3:]: f.read_text() for f in sorted((tmp_path / "ir").glob("[0-9]*"))}
    assert list(stages)[:2] == ["traced.py", "lowered.py"]
    assert "modelbay.Attend" in stages["traced.py"]
    assert "modelbay.Attend" not in stages["lowered.py"]
    assert "target triple" in stages["kernels.ll"]
    assert "exists already" in verify(checkpoint, "--debug-dump", tmp_path / "ir").stderr


def test_without_torch_it_names_the_extra(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install './core[torch]'" in verify(checkpoint).stderr


def test_token_ids_that_could_not_be_compared_are_no_pass(checkpoint, monkeypatch):
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", None)
    done = verify(checkpoint, "--tokens", 8)
    assert done.exit_code == 1 and "1 passed, 2 unavailable. This is no pass" in done.stdout


def test_an_empty_text_is_refused(checkpoint, tmp_path):
    (tmp_path / "empty.txt").touch()
    assert "too short" in verify(checkpoint, "--text", tmp_path / "empty.txt").stderr
