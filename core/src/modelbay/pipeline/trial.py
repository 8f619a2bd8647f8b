"""`doctor`'s trial of a plugin, in a child process: import it, read a config, build the model."""

import contextlib
import json
import tempfile
from pathlib import Path

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.registry.discovery import find_plugin
from modelbay.registry.family import Family
from modelbay.registry.guard import plugin_timeout
from modelbay.system import parent

_USUAL_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 256,
}


def try_hooks(name: str, model_type: str) -> None:
    """Call the plugin's hooks on its first example, or without one, on a generic config."""
    family = Family(find_plugin(model_type, name), model_type)
    examples = [
        file for place in family.plugin.places() for file in place.glob("examples/*/config.json")
    ]
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(CheckpointError):
        Path(scratch, "config.json").write_text(
            json.dumps(_USUAL_CONFIG | {"model_type": model_type})
        )
        folder = Folder(min(examples).parent if examples else Path(scratch))
        settings = folder.settings("config.json")
        parent.begin("parse_config", plugin_timeout())
        config = family.parse_config(settings, folder)
        parent.begin("parameter_map", plugin_timeout())
        family.parameter_map(config)
        parent.begin("quantization_map", plugin_timeout())
        family.quantization_map(config, "q8")
        parent.begin("build_model")  # The compiler's process has the timeout for this.
        list_parameters(
            Source("example", folder, None, settings.text("model_type"), family, config)
        )


if __name__ == "__main__":
    parent.serve(try_hooks)
