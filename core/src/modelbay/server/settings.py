"""How a server is set up."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

Purpose = Literal["generation", "embeddings", "rerank"]


def purpose_of(call: str) -> Purpose:
    """Of one of the engine's calls."""
    return "embeddings" if call == "embeddings" else "rerank" if call == "rerank" else "generation"


@attrs.frozen
class ServedModel:
    source: str
    """The folder or hub id, as it was typed. Clients are never shown a folder's path."""
    options: Mapping[str, Any]
    """The engine's."""
    purpose: Purpose = "generation"
    """Requests of this kind that name no model go to it."""
    replicas: int = 1
    uses_local_ray: bool = False
    on_demand: bool = False
    """Whether it is loaded for a request. Nothing is downloaded for such a model."""
    name: str = ""
    """The id that clients see."""
    aliases: frozenset[str] = frozenset()
    """The other names by which a request may ask for it."""

    @property
    def adapters(self) -> Mapping[str, str]:
        """Each one's name, and its folder or hub id."""
        return self.options.get("lora_modules") or {}

    @property
    def names(self) -> frozenset[str]:
        return self.aliases | {self.name, *self.adapters}

    def id_for(self, name: str | None) -> str:
        """The id of the adapter that a request names, or else the model's own."""
        asked = name if name in self.names else (name or "").removesuffix(":latest")
        return asked if asked in self.adapters else self.name

    def answers_to(self, name: str) -> bool:
        """Ollama's clients add a tag to a name that has none."""
        return not self.names.isdisjoint({name, name.removesuffix(":latest")})

    def runs_like(self, other: "ServedModel") -> bool:
        """Whether the same workers would do for both."""
        return attrs.evolve(self, name=other.name, aliases=other.aliases) == other


@attrs.frozen(kw_only=True)
class ServerSettings:
    models: Sequence[ServedModel]
    """Those that are always loaded."""
    on_demand: ServedModel | None
    """If the cache's models are offered too, how they run. Its source is empty."""
    keep_alive: float
    max_loaded_models: int
    host: str
    port: int
    api_keys: Sequence[str] = attrs.field(repr=False)
    exact_names: bool
    """Whether a request must name a served model, even where only one could be meant."""
    allow_hosts: Sequence[str]
    allow_origins: Sequence[str]
    allow_methods: Sequence[str]
    allow_headers: Sequence[str]
    allow_credentials: bool
    allow_embedding_ids: bool
    max_queue: int
    max_queue_mib: int
    max_connections: int
    hang_timeout: float
    grace_period: float
    log_format: str
    debug: bool
