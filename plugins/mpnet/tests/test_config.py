import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_mpnet import parse_config


def read(example="mpnet", **changes):
    file = resources.files("modelbay_mpnet") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_the_buckets_are_transformers_own():
    torch = pytest.importorskip("torch")
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    from modelbay_mpnet.model import REACH, buckets

    ahead = torch.arange(-500, 501)
    expected = MPNetEncoder.relative_position_bucket(ahead).tolist()
    assert buckets()[ahead.numpy().clip(-REACH, REACH) + REACH].tolist() == expected


@pytest.mark.parametrize(
    ("key", "value"), [("relative_attention_num_buckets", 16), ("max_position_embeddings", 2)]
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
