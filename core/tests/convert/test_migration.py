"""Folders that an earlier version of a plugin converted."""

import json

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.plugin import CheckpointError, Rename, Reorder, hookimpl

IDS = tiny.random_ids(40)
ROWS = 2 * tiny.LLAMA["intermediate_size"]
SWAPPED = np.roll(np.arange(ROWS), ROWS // 2)


def scores(folder):
    with modelbay.Engine(folder) as engine:
        return tiny.prompt_logprobs(engine, IDS)


def as_version_0_0_9_wrote_it(folder):
    """Its MLP was called `ffn`, and had the values' rows before the gate's."""
    for file in folder.glob("weights-*.safetensors"):
        tensors = load_file(file)
        moved = {name: x[SWAPPED] if "gate_up" in name else x for name, x in tensors.items()}
        save_file({name.replace(".mlp.", ".ffn."): x for name, x in moved.items()}, file)
    manifest = json.loads((folder / "modelbay.json").read_text().replace(".mlp.", ".ffn."))
    manifest["plugin"]["version"] = "0.0.9"
    tiny.write_json(folder / "modelbay.json", manifest | {"checksums": {}})


def test_a_plugin_migrates_the_folders_of_its_earlier_versions(
    command, tiny_llama, tmp_path, monkeypatch
):
    import modelbay_llama

    def migrate_parameters(version):
        changes = [Rename("ffn", "mlp"), Reorder("gate_up_proj", SWAPPED.tolist())]
        return changes if version < (0, 1) else None

    old, new = tmp_path / "old", tmp_path / "new"
    for folder in (old, new):
        command("convert", tiny_llama, "-q", "q4", "-o", folder)
    as_version_0_0_9_wrote_it(old)
    with pytest.raises(CheckpointError, match=r"converted with the plugin modelbay-llama 0\.0\.9"):
        scores(old)
    hook = hookimpl(migrate_parameters)
    monkeypatch.setattr(modelbay_llama, "migrate_parameters", hook, raising=False)
    np.testing.assert_array_equal(scores(old), scores(new))
