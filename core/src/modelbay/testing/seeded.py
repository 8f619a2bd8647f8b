"""Reproducible random weights that expose any fault in a model's maths, and a byte tokenizer."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from modelbay.checkpoint.folder import Folder
from modelbay.plugin import ModelConfig, Settings
from modelbay.plugin.mapping import find
from modelbay.text.settings import TokenizerSettings

Shapes = Mapping[str, tuple[int, ...]]
SPREADS = "spreads.json"
"""An example's optional file of [mean, standard deviation] by patterns of tensor names."""

_SPECIAL = ("<s>", "<|im_start|>", "<|im_end|>")
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# A norm's epsilon shows only beside a small variance, so whatever is added to the hidden state is
# kept small. A name that is missed here makes that one fault harder to see, and does no other harm.
_SMALL = 0.03
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|embeddings?|embed_positions|wte|wpe)\.weight$")
_ADDS_TO_STATE = re.compile(
    r"\.(o_proj|out_proj|c_proj|down_proj|dense|dense_4h_to_h|fc2|fc_out|w2|wo)\.(weight|bias)$"
)


def write_weights(folder: Path, shapes: Shapes, config: ModelConfig) -> None:
    from safetensors.numpy import save_file

    spreads = Folder(folder).settings(SPREADS)
    tensors = {name: _values(name, shape, config, spreads) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def _values(
    name: str, shape: tuple[int, ...], config: ModelConfig, spreads: Settings
) -> np.ndarray:
    sizes = [size for size in shape if size > 1]
    if pattern := next((each for each in spreads.values if find(each, name)), None):
        if len(own := spreads.numbers(pattern)) != 2 or own[1] < 0:
            raise spreads.error(pattern, "it must be a mean and a standard deviation")
        mean, std = own
    elif _EMBEDDING.search(name):
        mean, std = 0.0, _SMALL
    elif len(sizes) > 1:
        # Some families store a matrix transposed; its inputs are mostly the hidden state.
        inputs = config.hidden_size if config.hidden_size in sizes else math.prod(shape[1:])
        mean, std = 0.0, 1.2 * inputs**-0.5
    elif name.endswith(".weight"):  # A norm's gain.
        mean, std = 1.0, 0.2
    else:
        mean, std = 0.0, 0.3
    values = np.random.default_rng(zlib.crc32(name.encode())).normal(mean, std, shape)
    return np.asarray(values * (_SMALL if _ADDS_TO_STATE.search(name) else 1), np.float32)


def write_tokenizer(folder: Path, example: Folder) -> None:
    """One token for each byte, then the control tokens, with any that the example names."""
    import tokenizers

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    names = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(names, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    given = TokenizerSettings(example)
    listed = given.config.values.get("additional_special_tokens", [])
    tokenizer.add_special_tokens([*_SPECIAL, *listed, *given.named_tokens().values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # Else transformers takes the family's.
    text = json.dumps({**settings, **given.config.values})
    (folder / "tokenizer_config.json").write_text(text, encoding="utf-8")
