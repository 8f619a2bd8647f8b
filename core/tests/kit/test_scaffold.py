import json
import re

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
from modelbay.testing.scaffold.kinds import LayerKinds
from modelbay.testing.scaffold.layout import TensorLayout
from modelbay.testing.subject import opened


def new(*arguments):
    return CliRunner().invoke(main, ["plugin", "new", *map(str, arguments)])


def test_a_generated_plugin_passes_as_it_is(tmp_path):
    assert new("my-acme", "-o", tmp_path).exit_code == 0
    (report,) = check_plugins([tmp_path])
    assert report.plugin == "modelbay-my-acme 0.1.0"
    assert [result.status for result in report.results] == ["passed"] * 13
    workflow = (tmp_path / ".github/workflows/check.yml").read_text()
    assert "- run: modelbay plugin check modelbay-my-acme\n" in workflow
    assert "MODELBAY_GIT_URL: ${{ vars.MODELBAY_GIT_URL }}\n" in workflow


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


def made_from(tmp_path, tensors, **changes):
    checkpoint = tiny.write_llama(tmp_path / "checkpoint", tensors, model_type="acme", **changes)
    made = json.loads(new("acme", "--from", checkpoint, "-o", tmp_path / "new", "--json").stdout)
    return made, tmp_path / "new/src/modelbay_acme"


def test_it_writes_only_the_norms_that_the_checkpoint_has_and_marks_its_guesses(tmp_path):
    """OLMo 2's block: norms after each part, and one over all of the queries."""
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors = {n.replace("input_", "post_feedforward_"): v for n, v in tensors.items()}
    tensors |= {f"model.layers.{n}.self_attn.q_norm.weight": np.ones(96, "f4") for n in range(2)}
    del tensors["model.norm.weight"]
    made, package = made_from(tmp_path, tensors, hidden_act="silu", rms_norm_eps=1e-6)

    assert (made["unfilled_parameters"], made["wrong_shapes"]) == ([], [])
    assert made["unclaimed_tensors"] == ["model.layers.*.self_attn.q_norm.weight"]
    assert "input_layernorm" not in (package / "model.py").read_text()
    topics = ["rope in every layer", "RMSNorm.", "each part's result is normed", "there is no fin"]
    for guess, topic in zip(made["guesses"], topics, strict=True):
        file, line = re.match(r"(\S+), line (\d+)", guess).groups()
        assert f"# GUESS: {topic}" in (package / file).read_text().splitlines()[int(line) - 1]


def test_the_example_of_a_hybrid_keeps_its_only_attention_layer(tmp_path):
    changes = {"num_hidden_layers": 6, "layer_types": ["conv"] * 4 + ["full_attention", "conv"]}
    tensors = {
        name if ".4." in name else name.replace("self_attn", "conv"): values
        for name, values in tiny.llama_tensors(tiny.LLAMA | changes).items()
    }
    made, package = made_from(tmp_path, tensors, **changes)
    assert "model.layers.*.conv.o_proj.weight" in made["unclaimed_tensors"]
    assert "layers.*.self_attn.o_proj.weight" in made["unfilled_parameters"]
    config, listed, published = (
        json.loads((package / f"examples/acme/{name}.json").read_text())
        for name in ("config", "tensors", "published")
    )
    assert config["layer_types"] == ["conv", "full_attention"]
    assert [name for name in listed if "o_proj" in name or "up_proj" in name] == [
        "model.layers.0.conv.o_proj.weight",
        "model.layers.{n}.mlp.up_proj.weight",
        "model.layers.1.self_attn.o_proj.weight",
    ]
    assert published.items() >= changes.items()


@pytest.mark.parametrize(
    ("values", "seen", "kept", "shrunk"),
    [
        ({"eos_token_ids": [3]}, "", [0, 1], {}),
        ({"full_attn_idxs": [9]}, "", [0, 9], {"full_attn_idxs": [1]}),
        ({"a_pattern": "MM-MMMMMM*M-"}, "", [0, 2, 9], {"a_pattern": "M-*"}),
        ({"sliding_window_pattern": 4}, "", [0, 1, 2, 3], {}),
        ({"attn_layer_period": 4, "attn_layer_offset": 2}, "", [0, 1, 2], {}),
        ({"first_k_dense_replace": 3}, "ddd" + "e" * 9, [0, 3], {"first_k_dense_replace": 1}),
        ({"num_kv_shared_layers": 5}, "", [0, 7], {"num_kv_shared_layers": 1}),
        (
            {"moe_layer_freq": 2, "max_window_layers": 7},
            "",
            [0, 1, 6, 7, 8],
            {"max_window_layers": 3},
        ),
        ({}, "aaaaabaaaaab", [0, 1, 2, 3, 4, 5], {}),
    ],
)
def test_an_example_keeps_one_layer_of_each_kind(values, seen, kept, shrunk):
    kinds = LayerKinds(values, 12, seen)
    assert (kinds.kept, kinds.shrunk()) == (kept, shrunk)


def test_transposed_matrices_and_learned_positions_are_recognised():
    block = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32)}
    shapes = {f"h.0.{name}.weight": s for name, s in (block | {"mlp.c_proj": (32, 8)}).items()}
    layout = TensorLayout(shapes | {"wpe.weight": (16, 8), "h.0.attn.bias": (1, 1, 16, 16)}, 8)
    assert not layout.gated and layout.in_every_block("self_attn")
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
