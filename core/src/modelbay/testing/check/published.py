"""Compiles an example at a real model's size, since tiny sizes hide costs that grow with them."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from modelbay.checkpoint.folder import Folder
from modelbay.json_types import Json, JsonObject
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.schemes import accepted_schemes
from modelbay.pipeline.source import Source
from modelbay.progress import in_bytes
from modelbay.target import choose_isa
from modelbay.testing.examples import PUBLISHED, Example

_TOKENS = 32_000


def compile_published(example: Example, plugin: str) -> str:
    folder = Folder(example.folder)
    config = _merged(folder.settings("config.json").values, folder.settings(PUBLISHED).values)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config), encoding="utf-8")
        source = Source.open(scratch, plugin)
        schemes = accepted_schemes(source)
        scheme = schemes.get("q4") or next(iter(schemes.values()))
        began = time.time()
        library = compile_library(source, scheme, choose_isa())
    took = f"{time.time() - began:.0f} s"
    if (library.folder / "manifest.json").stat().st_mtime < began:
        took = "an earlier run"
    manifest, tokens = library.manifest, min(_TOKENS, source.config.context_length)
    count = sum(parameter.size for parameter in manifest.parameters)
    return (
        f"{config.get('_name_or_path', example.name)}, {count / 1e9:.2f}B parameters: compiled "
        f"for {scheme.name} in {took}; weights {in_bytes(manifest.weight_bytes)}, state "
        f"{in_bytes(manifest.state_bytes(tokens))} for a sequence of {tokens:,} tokens"
    )


def _merged(tiny: Mapping[str, Json], real: Mapping[str, Json]) -> JsonObject:
    merged = {**tiny, **real}
    for key, value in real.items():
        if isinstance(value, dict) and isinstance(tiny.get(key), dict):
            merged[key] = _merged(tiny[key], value)
    return merged
