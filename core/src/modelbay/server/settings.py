"""How a server is set up."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs


@attrs.frozen
class ServedModel:
    name: str
    options: Mapping[str, Any]
    """The engine's."""
    for_embeddings: bool = False


@attrs.frozen(kw_only=True)
class Settings:
    models: Sequence[ServedModel]
    host: str
    port: int
    api_key: str | None
    allow_origins: Sequence[str]
    allow_methods: Sequence[str]
    allow_headers: Sequence[str]
    allow_credentials: bool
    max_queue: int
    hang_timeout: float
    debug: bool
