import pytest

import modelbay
from modelbay.testing import write_example


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_example("modelbay-phi3v", tmp_path_factory.mktemp("model"))
    return modelbay.load_tokenizer(folder)


def test_a_chat_starts_with_one_bos_and_another_follows_each_picture(tokenizer):
    picture = {"type": "image_url", "image_url": "unread.png"}
    messages = [{"role": "user", "content": [picture, picture, {"type": "text", "text": "Hi"}]}]
    assert (
        tokenizer.apply_chat_template(messages, tokenize=False)
        == "<s><|user|>\n<s>\n<s>\nHi<|end|>\n<|assistant|>\n"
    )


def test_the_end_of_a_turn_stops_though_no_file_says_so(tokenizer):
    assert tokenizer.encode("<|end|>", add_special_tokens=False)[0] in tokenizer.stop_token_ids
