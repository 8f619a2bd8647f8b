import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_mamba import parse_config


def read(example="mamba", **changes):
    file = resources.files("modelbay_mamba") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_the_sizes_that_follow_from_the_width():
    mixer = read(hidden_size=770, time_step_rank="auto").mixer
    assert (mixer.channels, mixer.step_rank) == (1540, 49)


def test_only_the_first_mamba_ties_its_head():
    assert (read().tied, read("mamba2").tied) == (True, False)


@pytest.mark.parametrize(("key", "value"), [("rms_norm", False), ("time_step_rank", "some")])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
