import json

import numpy as np
import pytest
import tiny
from click.testing import CliRunner

from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.mapping import apply_rules
from modelbay.cli import main
from modelbay.pipeline.source import Source
from modelbay.plugin import Fuse, Ignore, Rename, Transpose
from modelbay.testing.check.suite import check_plugins
from modelbay.testing.scaffold.layout import Layout
from modelbay.testing.subject import opened


def new(*arguments):
    return CliRunner().invoke(main, ["plugin", "new", *map(str, arguments)])


def test_a_generated_plugin_passes_as_it_is(tmp_path):
    assert new("my-acme", "-o", tmp_path).exit_code == 0
    (report,) = check_plugins([tmp_path])
    assert report.plugin == "modelbay-my-acme 0.1.0"
    assert [result.status for result in report.results] == ["passed"] * 10


def test_it_fills_in_what_it_recognises_and_lists_the_rest(tmp_path):
    config = tiny.LLAMA | {"attention_bias": True}
    renames = {"model.layers": "net.h", "model.": "net.", "self_attn": "attn", "o_proj": "dense"}
    tensors = {}
    for name, values in tiny.llama_tensors(config).items():
        for old, to in renames.items():
            name = name.replace(old, to)
        tensors[name] = values
    tensors |= {f"net.h.{n}.attn.sinks": np.zeros(6, np.float32) for n in range(2)}
    changes = {"model_type": "acme", "attention_bias": True, "logit_scale": 0.5, "norm_eps": 0.01}
    checkpoint = tiny.write_llama(tmp_path / "checkpoint", tensors, **changes)

    made = json.loads(new("acme", "--from", checkpoint, "-o", tmp_path / "new", "--json").stdout)
    assert made["unclaimed_keys"] == {"logit_scale": 0.5}
    assert made["unclaimed_tensors"] == ["net.h.*.attn.sinks"]
    listed = json.loads((tmp_path / "new/src/modelbay_acme/examples/acme/tensors.json").read_text())
    assert listed["net.h.{n}.mlp.gate_proj.weight"] == [96, 64]
    assert listed["net.h.{n}.attn.k_proj.bias"] == [32]
    with opened(tmp_path / "new"):
        source = Source.open(checkpoint)
        rules = source.family.parameter_map(source.config)
    read = source.config
    assert (read.kv_heads, read.qkv_bias, read.mlp_bias, read.tied) == (2, True, False, False)
    assert read.norm_eps == 0.01
    mapped = apply_rules(Folder(checkpoint).tensors(), rules)
    assert mapped["layers.1.self_attn.qkv_proj.weight"].shape == (160, 96)
    assert mapped["layers.1.self_attn.o_proj.bias"].name == "net.h.1.attn.dense.bias"


def test_transposed_matrices_and_learned_positions_are_recognised():
    block = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32)}
    shapes = {f"h.0.{name}.weight": s for name, s in (block | {"mlp.c_proj": (32, 8)}).items()}
    layout = Layout(shapes | {"wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 16, 16)}, 8)
    assert not layout.gated and layout.unclaimed() == []
    assert {Transpose("mlp.*.weight"), Rename("^wpe", "embed_positions")} <= set(layout.rules)
    assert [rule.pattern for rule in layout.rules if isinstance(rule, Ignore | Fuse)] == [
        "self_attn.bias"
    ]


def test_a_folder_with_files_is_never_written_to(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    done = new("acme", "-o", tmp_path)
    assert done.exit_code == 1 and "exists already" in done.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("README.md", "mine")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["../up"], "cannot name a plugin"),
        (["3d"], "Start with a letter"),
        (["acme", "--from", "."], "has no config.json"),
    ],
)
def test_bad_input_writes_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = new(*arguments)
    assert done.exit_code == 1 and message in done.stderr
    assert list(tmp_path.iterdir()) == []
