"""The settings of a server, and of each model that it serves."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

Purpose = Literal["generation", "embeddings", "rerank"]


def purpose_of(call: str) -> Purpose:
    """The purpose that a model must have to serve the engine call named `call`."""
    return "embeddings" if call == "embeddings" else "rerank" if call == "rerank" else "generation"


@attrs.frozen
class ServedModel:
    """One model's source, engine options and names."""

    source: str
    """The folder or hub id, as it was typed. Clients are never shown a folder's path."""
    options: Mapping[str, Any]
    """The options of the engine in each worker."""
    purpose: Purpose = "generation"
    """A request of this kind that names no model goes to this one."""
    replicas: int = 1
    uses_local_ray: bool = False
    on_demand: bool = False
    """Whether it is loaded only when a request needs it. Nothing is downloaded for such a model."""
    name: str = ""
    """The id that clients see."""
    aliases: frozenset[str] = frozenset()
    """The other names by which a request may ask for it."""

    @property
    def adapters(self) -> Mapping[str, str]:
        """Maps each LoRA adapter's name to its folder or hub id."""
        return self.options.get("lora_modules") or {}

    @property
    def names(self) -> frozenset[str]:
        return self.aliases | {self.name, *self.adapters}

    def id_for(self, name: str | None) -> str:
        """The id of the adapter that a request names, or else the model's own."""
        asked = name if name in self.names else (name or "").removesuffix(":latest")
        return asked if asked in self.adapters else self.name

    def answers_to(self, name: str) -> bool:
        """Whether `name` means this model. Ollama's clients add `:latest` to an untagged name."""
        return not self.names.isdisjoint({name, name.removesuffix(":latest")})

    def runs_like(self, other: "ServedModel") -> bool:
        """Whether the two differ only in their names, so that the same workers can serve both."""
        return attrs.evolve(self, name=other.name, aliases=other.aliases) == other


@attrs.frozen(kw_only=True)
class ServerSettings:
    """The flags of `modelbay serve`, parsed. A reload makes a new instance."""

    models: Sequence[ServedModel]
    """The pinned models, which are always loaded."""
    on_demand: ServedModel | None
    """The template for models that are loaded on demand, with an empty `source`. `None` if the
    cache's models are not offered."""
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
