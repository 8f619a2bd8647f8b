"""What was written against a release, or stored by one, must go on working.

Nothing in this folder is ever changed to make a test pass, but for additions to surface.txt.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import modelbay
from modelbay.testing import assert_conforms, write_example

HERE = Path(__file__).parent
surface = runpy.run_path(str(HERE / "surface.py"))


def test_the_public_surface_is_kept_and_grows_only_on_purpose():
    promised, present = surface["promised"](), surface["present"]()
    assert not list(surface["broken"](promised, present))
    assert present == promised, "If this is meant to be public: python tests/promises/surface.py"


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        ({}, "is gone"),
        ({"f()": ["0:y", "1:x"]}, "has lost 0:x"),
        ({"f()": ["0:x", "y"]}, "now needs y"),
        ({"f()": ["0:x", "y=1"]}, None),
    ],
)
def test_a_break_is_told_from_an_addition(now, fault):
    assert next(surface["broken"]({"f()": ["0:x"]}, now), None) == (fault and f"f() {fault}")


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


def test_a_plugin_for_the_first_release_conforms(tmp_path):
    assert_conforms(HERE / "modelbay-frozen", quantizations=["even"])
    assert (write_example(HERE / "modelbay-frozen", tmp_path) / "model.safetensors").exists()
