"""The location of the cache and of the chat history."""

import os
from pathlib import Path

import platformdirs

from modelbay.paths import user_path

HISTORY = "chat-history"


def home() -> Path:
    chosen = os.environ.get("MODELBAY_HOME")
    return user_path(chosen or platformdirs.user_cache_dir("modelbay", appauthor=False)).absolute()


def history_file() -> Path:
    """The terminal chat's input history. Call this before each write: it may have been cleared."""
    home().mkdir(parents=True, exist_ok=True)
    (file := home() / HISTORY).touch(0o600)
    file.chmod(0o600)
    return file
