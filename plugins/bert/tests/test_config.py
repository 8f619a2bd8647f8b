import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_bert import parse_config


def read(example="bert", **changes):
    file = resources.files("modelbay_bert") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_robertas_positions_start_after_its_padding():
    assert (read().first_position, read().context_length) == (0, 160)
    assert (read("roberta").first_position, read("roberta").context_length) == (2, 158)


def test_only_a_classifier_with_one_label_reranks():
    assert read().reranks
    assert not read(id2label={"0": "no", "1": "yes"}).reranks
    assert not read(architectures=["BertModel"]).reranks


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_decoder", True),
        ("position_embedding_type", "alibi"),
        ("auto_map", {"AutoModel": "a.B"}),
        ("num_attention_heads", 5),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
