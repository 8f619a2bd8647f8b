"""Published shapes, which the benchmarks run with random weights."""

import contextlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelbay.pipeline.library.compile import compile_library, list_parameters
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.target import usable_cores

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}


@contextlib.contextmanager
def folder_of(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def compile_ahead(config, quantizations, targets):
    """Into the cache, which can then go to a machine without the compiler."""
    with folder_of(config) as folder, ThreadPoolExecutor(usable_cores()) as pool:
        list_parameters(source := Source.open(folder))
        jobs = [(choose_scheme(source, name), each) for name in quantizations for each in targets]
        list(pool.map(lambda job: compile_library(source, *job), jobs))
