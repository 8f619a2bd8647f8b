"""Limits on a model's files, each far above any real model's. docs/limits.md lists them.

`Settings.size` bounds the numbers in a config, since plugins read those themselves.
"""

from modelbay.errors import CheckpointError
from modelbay.plugin import ModelConfig

FILE_BYTES = 128 << 20
"""The size of any file but the weights."""
JSON_BYTES = 32 << 20
"""The size of JSON that Python parses: settings, indexes, and a safetensors header."""
JSON_CONTAINERS = 1_000_000
JSON_DEPTH = 64
SHARDS = 10_000
TENSORS = 500_000
NAME_CHARACTERS = 1024
"""The length of a tensor's name or of an added token."""
AXES = 8
EXPERTS = 4096
GGUF_HEADER_BYTES = 64 << 20
GGUF_KEYS = 4096
GGUF_ITEMS = 1 << 22
"""The total number of items in a GGUF file's lists, such as its tokens."""
GGUF_TENSORS = 20_000
ADDED_TOKENS = 100_000
TOKEN_IDS = 1 << 24
TEXT_GROWTH = 1024
"""How many times longer the steps of a tokenizer.json could make a text."""
TEMPLATE_CHARACTERS = 1 << 20
TEMPLATE_SECONDS = 5
TEMPLATE_MEMORY = 1 << 30
PROMPT_GROWTH = 16
"""How many times longer a prompt may be than its messages and tools, apart from the template."""
PATTERN_SECONDS = 1
_SIZES = {
    "layers": 512,
    "hidden_size": 1 << 18,
    "heads": 4096,
    "head_dim": 4096,
    "vocab_size": TOKEN_IDS,
    "context_length": 1 << 30,
}


def exceeded(what: object, limit: int, unit: str) -> CheckpointError:
    return CheckpointError(
        f"{what} has over {limit:,} {unit}, which no real model needs. "
        "Restore the publisher's file."
    )


def check_sizes(config: ModelConfig) -> None:
    for name, limit in _SIZES.items():
        if (size := getattr(config, name)) > limit:
            raise CheckpointError(
                f"config.json gives {size:,} as the model's {name}, but the limit is {limit:,}. "
                "Restore the publisher's file."
            )


def check_tensor(name: object, shape: tuple[int, ...], source: object) -> None:
    if not isinstance(name, str) or len(name) > NAME_CHARACTERS or not name.isprintable():
        raise CheckpointError(f"{source} calls a tensor {name!r:.80}, which is no tensor's name.")
    if len(shape) > AXES:
        raise exceeded(f"The tensor {name}", AXES, "axes")
