"""Quantize, compile and run language models; one plugin for each model family."""

import importlib
from typing import TYPE_CHECKING, Any

from modelbay.errors import CheckpointError, ModelbayError, PluginError, RequestError

if TYPE_CHECKING:
    from modelbay.engine.api.asynchronous import AsyncEngine
    from modelbay.engine.api.mlc import AsyncMLCEngine, EngineConfig, MLCEngine
    from modelbay.engine.api.sync import Engine
    from modelbay.loading.options import EngineOptions
    from modelbay.pipeline.tokenizer import load_tokenizer
    from modelbay.text.tokenizer import Tokenizer

__all__ = [
    "AsyncEngine",
    "AsyncMLCEngine",
    "CheckpointError",
    "Engine",
    "EngineConfig",
    "EngineOptions",
    "MLCEngine",
    "ModelbayError",
    "PluginError",
    "RequestError",
    "Tokenizer",
    "load_tokenizer",
]

# Imported on first use, so that a command or a plugin loads only what it needs.
_LAZY_IMPORTS = {
    "AsyncEngine": "modelbay.engine.api.asynchronous",
    "AsyncMLCEngine": "modelbay.engine.api.mlc",
    "Engine": "modelbay.engine.api.sync",
    "EngineConfig": "modelbay.engine.api.mlc",
    "EngineOptions": "modelbay.loading.options",
    "MLCEngine": "modelbay.engine.api.mlc",
    "Tokenizer": "modelbay.text.tokenizer",
    "load_tokenizer": "modelbay.pipeline.tokenizer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'modelbay' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_IMPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
