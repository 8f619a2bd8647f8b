"""`doctor`'s trial of a plugin, in a child process: import it, read a config, build the model."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.registry.family import Family
from modelbay.registry.probe import answer

_USUAL_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 256,
}


def try_hooks(family: Family, model_type: str, begin: Callable[[str], object]) -> None:
    """With the plugin's first example; without one, with the keys that most configs have."""
    examples = [
        file for place in family.plugin.places() for file in place.glob("examples/*/config.json")
    ]
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CheckpointError):
        Path(scratch, "config.json").write_text(
            json.dumps(_USUAL_CONFIG | {"model_type": model_type})
        )
        folder = Folder(min(examples).parent if examples else Path(scratch))
        settings = folder.settings("config.json")
        begin("parse_config")
        config = family.parse_config(settings, folder)
        begin("parameter_map")
        family.parameter_map(config)
        begin("quantization_map")
        family.quantization_map(config, "q8")
        begin("build_model")
        list_parameters(
            Source("example", folder, None, settings.text("model_type"), family, config)
        )


if __name__ == "__main__":
    answer(*sys.argv[1:], then=try_hooks)
