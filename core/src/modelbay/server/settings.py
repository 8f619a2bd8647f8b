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
    replicas: int = 1
    uses_local_ray: bool = False


@attrs.frozen(kw_only=True)
class Settings:
    models: Sequence[ServedModel]
    host: str
    port: int
    api_key: str | None
    allow_hosts: Sequence[str]
    allow_origins: Sequence[str]
    allow_methods: Sequence[str]
    allow_headers: Sequence[str]
    allow_credentials: bool
    max_queue: int
    hang_timeout: float
    debug: bool
