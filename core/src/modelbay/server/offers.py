"""The models and adapters that a client can ask for, loaded or not, with facts from their files."""

import contextlib
import hashlib
from collections.abc import Sequence

import attrs

from modelbay.checkpoint.cached import CachedModel, cached_models, local_folder
from modelbay.errors import ModelbayError
from modelbay.server.names import name_cached
from modelbay.server.replicas import Replicas
from modelbay.server.settings import ServedModel, ServerSettings


@attrs.frozen(kw_only=True)
class ListedModel:
    """An entry in the list of models. An adapter's is a copy of its base model's, with its own
    `name`, `parent` and `digest`."""

    name: str
    model: ServedModel
    parent: str | None = None
    """For an adapter, the id of the model that it adapts."""
    served: Replicas | None = None
    """The model's replicas, if it is loaded or loading."""
    modified: int = 0
    bytes: int = 0
    """The size of the weight files."""
    digest: str = ""
    """A hash that changes when the weight files do."""
    model_type: str | None = None
    quantization: str | None = None
    context_length: int | None = None

    @property
    def purpose(self) -> str:
        """The purpose that the model's flag gives it, or else the one that its worker reports."""
        if self.served and self.model.purpose == "generation":
            return self.served.capabilities.get("purpose", self.model.purpose)
        return self.model.purpose


def offers_of(model: ServedModel, served: Replicas | None) -> list[ListedModel]:
    """The entries for a model and then its adapters. This reads files, so call it in a thread."""
    offer = ListedModel(
        name=model.name,
        model=model,
        served=served,
        modified=served.created if served else 0,
        digest=hashlib.sha256(model.name.encode()).hexdigest(),
        quantization=model.options.get("quantization"),
    )
    with contextlib.suppress(ModelbayError, OSError):  # It may still be downloading.
        offer = _with_files(offer)
    if served and (memory_use := served.memory_use):
        context = served.capabilities.get("max_model_len", offer.context_length)
        offer = attrs.evolve(offer, quantization=memory_use.quantization, context_length=context)
    return [offer, *(_of_adapter(offer, name) for name in model.adapters)]


def _of_adapter(base: ListedModel, name: str) -> ListedModel:
    digest = hashlib.sha256(f"{base.digest} {name}".encode()).hexdigest()
    return attrs.evolve(base, name=name, parent=base.name, digest=digest)


def _with_files(offer: ListedModel) -> ListedModel:
    if (folder := local_folder(offer.model.source)) is None:
        return offer
    files = [folder.path_of(name).stat() for name in folder.weight_files()]
    stamp = repr([offer.name, [(file.st_size, file.st_mtime_ns) for file in files]])
    config, stored = folder.settings("config.json"), folder.stored_scheme()
    context = config.values.get("max_position_embeddings")
    return attrs.evolve(
        offer,
        modified=int(max((file.st_mtime for file in files), default=offer.modified)),
        bytes=sum(file.st_size for file in files),
        digest=hashlib.sha256(stamp.encode()).hexdigest(),
        model_type=folder.model_type(),
        quantization=offer.quantization or (stored.name if stored else None),
        context_length=context if type(context) is int else None,
    )


def models_on_demand(settings: ServerSettings) -> Sequence[ServedModel]:
    """The cached models that can be loaded on demand. This reads files, so call it in a thread."""
    if (template := settings.on_demand) is None:
        return []
    models = [_as_served(cached, template) for cached in cached_models()]
    return name_cached(models, settings.models)


def _as_served(cached: CachedModel, template: ServedModel) -> ServedModel:
    """The flags that `pull` recorded for this model override those that `serve` has for all."""
    usual = template.options.get("quantization") or cached.packed_as
    options = {**template.options, "quantization": None if cached.is_quantized else usual}
    if "quantization" in cached.pulled_with:
        options["dataset"] = None  # The server's dataset is only for the server's quantization.
    return attrs.evolve(template, source=cached.source, options=options | {**cached.pulled_with})
