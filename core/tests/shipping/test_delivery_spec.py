"""Reading the spec of a delivery."""

import json

import pytest

from modelbay.errors import ModelbayError
from modelbay.shipping.delivery.spec import read_spec

TASK = {"model": "org/small", "quantization": "q8"}


def read(folder, spec, encoding="utf-8"):
    text = spec if isinstance(spec, str) else json.dumps(spec)
    (folder / "spec.json").write_text(text, encoding=encoding)
    return read_spec(folder / "spec.json", lambda: "alice")


def test_overrides_may_have_comments(tmp_path):
    overrides = {"//": "For phones", "q8": {"_why": "Memory", "context_window_size": 512}}
    (delivery,) = read(tmp_path, {"tasks": [TASK | {"overrides": overrides}]})
    assert delivery.overrides == {"context_window_size": 512}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_for_mlc_llm_means_the_same(tmp_path, encoding):
    task = {
        "model_id": "Small",
        "model": "HF://org/small",
        "conv_template": "chatml",
        "quantization": ["q3f16_1", "q4f16_1"],
        "overrides": {"q3f16_1": {"context_window_size": "512", "sliding_window_size": None}},
        "destination": None,
        "gen_config_only": False,
    }
    spec = {
        "_comment": "Ours",
        "default_destination": "{username}/{model_id}-{quantization}-MLC",
        "default_quantization": ["q4f16_1"],
        "default_overrides": {
            q: {"prefill_chunk_size": 64.0} for q in ("q3f16_1", "q4f16_1", "q8")
        },
        "tasks": [task],
    }
    deliveries = read(tmp_path, spec, encoding)
    assert [(each.destination, each.overrides, each.conv_template) for each in deliveries] == [
        ("alice/Small-q4f16_1-MLC", {"prefill_chunk_size": 64}, "chatml"),
        ("alice/Small-q3f16_1-MLC", {"context_window_size": 512}, "chatml"),
    ]


def test_paths_start_at_the_spec_and_not_in_the_working_folder(tmp_path):
    (tmp_path / "models/mine").mkdir(parents=True)
    (tmp_path / "chat.jinja").touch()
    task = {"model": "models/mine/", "conv_template": "chat.jinja", "dataset": "text.txt"}
    task["destination"] = ".\\out\\{model_id}"
    mine, theirs = read(tmp_path, {"tasks": [TASK | task, TASK]})
    assert (mine.model.name, mine.conv_template, mine.dataset) == tuple(
        str(tmp_path / name) for name in ("models/mine", "chat.jinja", "text.txt")
    )
    assert mine.destination == tmp_path / "out/mine"
    assert (theirs.model.name, theirs.destination) == ("HF://org/small", "alice/small-q8-modelbay")


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "tasks must list the models"),
        ([{"model": None}], r"tasks\[0\].model must be given"),
        ([{"quantization": []}], "quantization must be given"),
        ([{"quantization": "q4, q8"}], "must be a name or a list of names"),
        ([{"privat": True}], "Did you mean private"),
        ([{"private": "false"}], "must be true or false"),
        ([{"model_id": "../up"}], "without slashes"),
        ([{"base_model": "/home/me/model"}], "must be a hub id"),
        ([{"overrides": {"q8": {"context_window": 8}}}], "Did you mean context_window_size"),
        ([{"overrides": {"q8": {"context_window_size": "4.000"}}}], "must be a whole number"),
        ([{"model_id": n, "destination": "./{model_id}"} for n in ("\xe9", "e\u0301")], "both go"),
        ([{"overrides": {"Q8": {}}}], "names 'Q8', which is no quantization"),
        ([{"overrides": {"context_window_size": 8}}], "must stand under a quantization"),
        ([{"destination": "me/{model}"}], "unknown placeholder"),
        ([{"destination": "a/b/c"}], "For a folder, start it with ./"),
        ([{"destination": "out/{model_id}"}], "could be a folder or a repository"),
        ([{"destination": "HF://Org/Small"}], "which is the checkpoint of small"),
        ([{"model": "out", "destination": "./out/"}], "which is the checkpoint of out"),
        ([{"destination": "me/a", "quantization": ["q4", "q8"]}], "q4 and small in q8 both go"),
        ([{"destination": "me/a"}, {"destination": "hf://Me/A"}], "both go to"),
        ([{"destination": "./a"}, {"destination": "./out/../a/"}], "both go to"),
    ],
)
def test_a_fault_is_named(tmp_path, tasks, message):
    (tmp_path / "out").mkdir()
    with pytest.raises(ModelbayError, match=message):
        read(tmp_path, {"tasks": [TASK | each for each in tasks]})


def test_json_that_is_broken_or_ambiguous(tmp_path):
    with pytest.raises(ModelbayError, match=r"line 2 .* no comma before"):
        read(tmp_path, '{"tasks": [],\n}')
    with pytest.raises(ModelbayError, match="'default_private' twice"):
        read(tmp_path, '{"default_private": true, "tasks": [], "default_private": false}')
