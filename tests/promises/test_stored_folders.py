"""A folder that a release has converted must go on opening.

The fixtures beside this file are what was released. They are never changed to make a test pass.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.testing import write_example

HERE = Path(__file__).parent
PARAMETERS = json.loads((HERE / "parameters.json").read_bytes())


def test_a_folder_in_format_version_1_runs(tmp_path):
    """It has a matrix in each format. The scores are transformers', from the decoded weights."""
    folder = shutil.copytree(HERE / "folder-v1", tmp_path / "model")
    expected = json.loads((HERE / "folder-v1.json").read_bytes())
    with modelbay.Engine(folder) as engine:
        ids = engine.tokenizer.apply_chat_template(expected["messages"])
        assert ids == expected["ids"]
        # Integer formats round their inputs to 8 bits.
        np.testing.assert_allclose(
            tiny.prompt_logprobs(engine, ids), expected["logprobs"], atol=0.05
        )
        with pytest.raises(modelbay.RequestError, match="holds 96"):
            engine.completions.create(prompt=[1] * 96)
    for file in (HERE / "folder-v1").iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()


def converted_without_a_tower(folder, example):
    plain = write_example("modelbay-gemma", folder / "plain", example)
    tensors = load_file(plain / "model.safetensors")
    kept = {name: t for name, t in tensors.items() if not re.search("vision|multi_modal", name)}
    save_file(kept, plain / "model.safetensors")
    assert tiny.cli("convert", plain, "-o", folder / "stored", "-q", "q8").returncode == 0
    return folder / "stored"


@pytest.mark.parametrize("example", PARAMETERS)
def test_a_released_plugin_keeps_its_parameters(example, tmp_path):
    """Converted folders store weights under these names and shapes. N is a block's number."""
    plugin, name = example.split("/")
    config = HERE.parents[1] / f"plugins/{plugin}/src/modelbay_{plugin}/examples/{name}/config.json"
    if example == "gemma/gemma3":  # The release left its tower out, and kept the whole config.
        config = converted_without_a_tower(tmp_path, name)
    present = {
        (re.sub(r"\.\d+\.", ".N.", parameter.names[0]), tuple(parameter.shape))
        for parameter in list_parameters(Source.open(config))
    }
    assert present == {(key, tuple(shape)) for key, shape in PARAMETERS[example].items()}
