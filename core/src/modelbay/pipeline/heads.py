"""Draft heads for speculative decoding: opens one, and prepares it beside its target model.

A head may borrow the target's embedding and LM head in place of having its own.
"""

from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np

from modelbay.checkpoint import limits
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.kinds import locate, open_folder
from modelbay.errors import CheckpointError, RequestError
from modelbay.manifest import LOGITS, STATES, ParameterInfo
from modelbay.pipeline.library.compile import Library, compile_library
from modelbay.pipeline.prepare import Prepared
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pack import pack_weights
from modelbay.pipeline.weights.random import random_weights
from modelbay.pipeline.weights.tensors import as_stored
from modelbay.plugin import HeadConfig, ModelConfig, Role
from modelbay.quantization.formats import FLOAT32
from modelbay.quantization.schemes import Scheme
from modelbay.registry.discovery import HEAD, head_names
from modelbay.registry.family import Family
from modelbay.registry.guard import fault
from modelbay.registry.probe import load_family


@attrs.frozen
class HeadSource(Source):
    """A draft head's source, with the config of the model that it drafts for."""

    config: HeadConfig = attrs.field(kw_only=True)
    target: ModelConfig = attrs.field(kw_only=True)

    def with_tying_from_weights(self) -> Self:
        return self

    def _with_folder(self, folder: Folder) -> Self:
        return attrs.evolve(self, folder=folder, config=_parse(folder, self.family, self.target))


@attrs.frozen
class PreparedHead:
    prepared: Prepared
    borrowed: Mapping[int, int]
    """The index of each borrowed weight in the target, by its index in the head."""
    token_ids: np.ndarray | None
    """The token id of each logit, if the head has a reduced vocabulary."""


def open_head(mode: str, name: str | None, target: Source, *, weights: bool) -> HeadSource:
    """Open the head in the checkpoint `name`, or without a name, in the target's own."""
    names = head_names()
    claim = next((each for each in (f"{mode}.{target.model_type}", mode) if each in names), None)
    if claim is None:
        raise RequestError(
            f"No plugin has a head for the speculative mode {mode} of the model type "
            f"{target.model_type}. Choose another mode, such as prompt_lookup."
        )
    family, folder, remote = load_family(HEAD + claim), target.folder, None
    if name is not None:
        path, remote = locate(name)
        folder = open_folder(path)
    if not folder.takes_adapter:  # Its tensors have lost their names, and the head with them.
        raise CheckpointError(
            f"{name or target.name} is converted, and holds no draft head. Give the checkpoint "
            "that has the head, in transformers' format, as draft_model."
        )
    config = _parse(folder, family, target.config)
    head = HeadSource(
        name or target.name,
        folder,
        remote,
        HEAD + claim,
        family,
        config=config,
        target=target.config,
    )
    head = head.fetched(weights=weights)  # Its tensors may decide what it borrows.
    _check_fits(head, target)
    return head


def prepare_head(head: HeadSource, target: Prepared, threads: int, random: bool) -> PreparedHead:
    head = head._with_folder(head.folder)  # The model's own head has only now been downloaded.
    lenders = {name: _lender(target, role) for name, role in head.config.borrowed.items()}
    scheme = _scheme_for(head, target)
    library = compile_library(head, _borrowing(scheme, target, lenders), target.device.target)
    if not random:
        own = [each for each in library.manifest.parameters if each.names[0] not in lenders]
        scheme = _borrowing(as_stored(head, scheme, own), target, lenders)
        library = compile_library(head, scheme, target.device.target)
    if not {LOGITS, STATES} <= library.manifest.entry_points.keys():
        raise fault(head.family.plugin, "build_model", "a draft head gives logits and states")
    borrowed = _borrowed(library, target, lenders)
    file = library.manifest.without_weights(borrowed)
    weights = random_weights(file) if random else pack_weights(head, scheme, file, threads)
    prepared = Prepared(head, scheme, target.device, library, weights)
    return PreparedHead(prepared, borrowed, None if random else _token_ids(head))


def _parse(folder: Folder, family: Family, target: ModelConfig) -> HeadConfig:
    config = family.parse_config(folder.settings("config.json"), folder, target)
    limits.check_sizes(config)
    assert isinstance(config, HeadConfig)
    return config


def _check_fits(head: HeadSource, target: Source) -> None:
    config, model = head.config, target.config
    offered = model.hidden_size * max(len(config.feature_blocks), 1)
    if config.vocab_size != model.vocab_size:
        mismatch = f"{config.vocab_size} tokens, and the model has {model.vocab_size}"
    elif config.feature_size != offered:
        mismatch = f"features of {config.feature_size} numbers, and the model's have {offered}"
    elif absent := [block for block in config.feature_blocks if not 0 <= block <= model.layers]:
        mismatch = f"the input of block {absent[0]}, and the model has {model.layers} blocks"
    else:
        return
    raise CheckpointError(
        f"The draft head {head.name} was not trained for {target.name}: it reads {mismatch}. "
        "Choose the head that belongs to this model."
    )


def _scheme_for(head: HeadSource, target: Prepared) -> Scheme:
    """A simple scheme suffices, since quantizing a head affects only its acceptance rate."""
    body = target.scheme.layout.body
    name = "q0f32" if body == FLOAT32 else "q4" if body.bits <= 4 else "q8"
    return choose_scheme(head, None if head.folder.stored_scheme() else name)


def _lender(target: Prepared, role: Role) -> ParameterInfo:
    """The target's parameter that a head borrows for `role`."""
    config, parameters = target.source.config, target.library.manifest.parameters
    fitting = [p for p in parameters if p.shape == [config.vocab_size, config.hidden_size]]
    for wanted in (role, Role.EMBEDDING):  # A tied head has the embedding's role.
        if found := [each for each in fitting if each.role == wanted.value]:
            return found[0]
    raise RequestError(f"{target.source.name} has no {role.value} that a draft head can share.")


def _borrowing(scheme: Scheme, target: Prepared, lenders: Mapping[str, ParameterInfo]) -> Scheme:
    """The scheme with each borrowed matrix in the format that it has in the target."""
    ours, theirs = scheme.layout, target.scheme.layout
    exceptions, mixed, reordered = dict(ours.exceptions), dict(ours.mixed), list(ours.reordered)
    for name, lender in lenders.items():
        exceptions[name] = theirs.format_of(lender)
        if ranges := theirs.mixed.get(lender.names[0]):
            mixed[name] = ranges
        if lender.names[0] in theirs.reordered:
            reordered.append(name)
    layout = attrs.evolve(ours, exceptions=exceptions, mixed=mixed, reordered=tuple(reordered))
    return attrs.evolve(scheme, layout=layout)


def _borrowed(
    library: Library, target: Prepared, lenders: Mapping[str, ParameterInfo]
) -> dict[int, int]:
    found, theirs = {}, target.library.manifest.weights
    for number, weight in enumerate(library.manifest.weights):
        if lender := lenders.get(weight.parameter):
            if (wanted := attrs.evolve(weight, parameter=lender.names[0])) not in theirs:
                raise CheckpointError(
                    f"The draft head cannot use {lender.names[0]} of {target.source.name} as its "
                    f"{weight.parameter}: their sizes differ. Choose this model's own head."
                )
            found[number] = theirs.index(wanted)
    return found


def _token_ids(head: HeadSource) -> np.ndarray | None:
    config = head.config
    if config.token_offsets is None:
        return None
    tensor, ids = head.tensors().get(config.token_offsets), np.arange(config.draft_vocab_size)
    if tensor is not None and tensor.shape == ids.shape:
        ids += tensor.array().astype(np.int64)
        if 0 <= ids.min() <= ids.max() < config.vocab_size:
            return ids
    raise CheckpointError(
        f"The draft head {head.name} needs a tensor {config.token_offsets} that maps its "
        f"{len(ids)} logits to the model's tokens. Download it again."
    )
