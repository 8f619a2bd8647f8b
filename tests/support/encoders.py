"""Small BERT checkpoints with random weights, and sentence-transformers' files for them."""

import string

import numpy as np
import tiny
import tokenizers
from safetensors.numpy import save_file

from modelbay.testing import write_example

WIDTH, LONGEST = 64, 160


def write_bert(folder, reranker=False):
    """Each lowercase letter is a token."""
    write_example("modelbay-bert", folder, "bert")
    if not reranker:
        tiny.edit_json(folder / "config.json", architectures=["BertModel"])
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    names += [mark + letter for mark in ("", "##") for letter in string.ascii_lowercase]
    model = tokenizers.models.WordPiece({n: i for i, n in enumerate(names)}, unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(names[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    tiny.write_json(folder / "tokenizer_config.json", settings)
    return folder


def add_modules(folder, dense=None, **pooling):
    """`dense` is the width of a layer after the pooling. Returns its weight and its bias."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if dense else {})
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    tiny.write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling/config.json", pooling)
    if not dense:
        return None
    (folder / "2_Dense").mkdir()
    tiny.write_json(folder / "2_Dense/config.json", {"in_features": WIDTH, "out_features": dense})
    numbers = np.random.default_rng(0).normal(size=(WIDTH + 1, dense)).astype("f4") / 8
    weight, bias = numbers[1:].T.copy(), numbers[0]
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    return weight, bias
