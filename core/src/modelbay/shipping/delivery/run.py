"""One delivery, from the checkpoint to its destination."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import attrs

from modelbay.checkpoint.converted import MANIFEST
from modelbay.errors import CheckpointError, RequestError
from modelbay.loading.saved import to_save
from modelbay.pipeline import shareable
from modelbay.pipeline.convert import ChatConfig, config_files
from modelbay.pipeline.schemes import choose_scheme
from modelbay.progress import in_bytes, notice
from modelbay.shipping.delivery.card import documents_for
from modelbay.shipping.delivery.changes import changes_for, check_claim
from modelbay.shipping.delivery.checkpoint import SourceCheckpoint
from modelbay.shipping.delivery.destination import Destination
from modelbay.shipping.delivery.folder import FolderDestination
from modelbay.shipping.delivery.hub import HubDestination
from modelbay.shipping.delivery.record import DeliveryRecord, File
from modelbay.shipping.delivery.spec import Delivery
from modelbay.shipping.delivery.weights import Conversion, Converted, weights_in

Status = Literal["converted", "renewed", "up_to_date", "failed"]


@attrs.frozen(kw_only=True)
class Flags:
    dry_run: bool
    config_only: bool
    reconvert: bool
    overwrite: bool
    threads: int


@attrs.frozen(kw_only=True)
class Outcome:
    """What a delivery did, or would do. A dry run cannot list the files of a conversion."""

    status: Status
    private: bool | None = None
    """Whether the repository is private; `None` for a folder."""
    written: list[str] = attrs.field(factory=list)
    removed: list[str] = attrs.field(factory=list)
    kept: list[str] = attrs.field(factory=list)
    bytes: int = 0
    error: str | None = None


def deliver(delivery: Delivery, checkpoint: SourceCheckpoint, flags: Flags) -> Outcome:
    """Convert if needed, and publish. Checks that need no weights come before the conversion."""
    source = checkpoint.source
    scheme = choose_scheme(source, delivery.quantization)
    unset = {name: None for name, value in delivery.overrides.items() if value == -1}
    options = {**unset, **to_save(source, delivery.overrides)}
    chat = ChatConfig(conv_template=delivery.conv_template, options=options)
    config = config_files(source, scheme, chat)
    files = {n: File.of(d) for n, d in (config | documents_for(delivery, checkpoint)).items()}
    _refuse_tokens(files, delivery)
    conversion = Conversion(source, scheme, delivery.dataset)

    destination = _destination_of(delivery, checkpoint, flags)
    private = _inspect(destination, delivery, checkpoint, flags)
    weights = _reusable_weights(destination, conversion, delivery, checkpoint, flags)
    if weights is None:
        empty = DeliveryRecord(model_id=delivery.model_id, files={})
        foreseen = changes_for(destination, files, empty, overwrite=flags.overwrite)
        if flags.dry_run:
            return Outcome(status="converted", private=private, kept=foreseen.kept)
        weights = conversion.run(checkpoint.weights_digest, flags.threads)
        _refuse_tokens(weights.new, delivery)
        private = _inspect(destination, delivery, checkpoint, flags)  # Hours may have passed.

    files |= {**weights.new, MANIFEST: File.of(weights.manifest_beside(config, source))}
    digest = weights.origin.text("checkpoint")
    checkpoints = {checkpoint.revision: digest} if checkpoint.revision else {}
    if destination.record and (delivery.config_only or flags.config_only):
        checkpoints = destination.record.checkpoints  # This commit's weights were not looked at.
    record = DeliveryRecord(
        model_id=delivery.model_id, files={**weights.present}, checkpoints=checkpoints
    )
    changes = changes_for(destination, files, record, overwrite=flags.overwrite)
    size = sum(file.checksum.size for file in changes.written.values())
    if not flags.dry_run:
        if changes.written:
            notice(f"Publishing {in_bytes(size)} to {destination}...")
        destination.publish(changes, f"Deliver {delivery}")
        conversion.discard(digest)
    changed: Status = "converted" if weights.new else "renewed"
    return Outcome(
        status=changed if changes.written or changes.removed else "up_to_date",
        private=private,
        written=list(changes.written),
        removed=changes.removed,
        kept=changes.kept,
        bytes=size,
    )


def _refuse_tokens(files: Mapping[str, File], delivery: Delivery) -> None:
    """Refuse a file with an access token inside a text. Conversion drops only whole settings."""
    for name, file in files.items():
        if isinstance(file.content, Path) or b"hf_" not in file.content:
            continue
        if shareable.ACCESS_TOKEN.search(file.content.decode(errors="replace")):
            raise CheckpointError(
                f"The {name} of {delivery.model_id} holds an access token to the hub. Remove it "
                "from the file that this is made from."
            )


def _destination_of(delivery: Delivery, checkpoint: SourceCheckpoint, flags: Flags) -> Destination:
    if isinstance(delivery.destination, Path):
        source = checkpoint.source.folder.path
        return FolderDestination(delivery.destination, source, checkpoint.mode_mask)
    repository = HubDestination(delivery.destination, private=delivery.private is not False)
    if not flags.dry_run:
        repository.check_login()
    return repository


def _inspect(
    destination: Destination, delivery: Delivery, checkpoint: SourceCheckpoint, flags: Flags
) -> bool | None:
    """Refuse a destination that is not for this model. Says whether a repository is private."""
    destination.refresh()
    if not flags.overwrite:
        check_claim(destination, delivery.model_id)
    if isinstance(delivery.destination, Path):
        return None
    if destination.is_public is None:
        return delivery.private is not False
    must_be_private = checkpoint.is_restricted if delivery.private is None else delivery.private
    if destination.is_public and must_be_private:
        cause = "the spec says private" if delivery.private else "its source is private or gated"
        raise RequestError(
            f"{destination} is public, but {cause}. Make it private on the hub, or write "
            '"private": false in the task.'
        )
    return not destination.is_public


def _reusable_weights(
    destination: Destination,
    conversion: Conversion,
    delivery: Delivery,
    checkpoint: SourceCheckpoint,
    flags: Flags,
) -> Converted | None:
    """The destination's weights, unless they must be converted again."""
    weights = weights_in(destination, overwrite=flags.overwrite)
    if weights is not None and not conversion.fits(weights):
        weights = None
    if delivery.config_only or flags.config_only:
        if weights is None:
            raise RequestError(
                f"{destination} has no weights of {delivery} that fit this config. Deliver it "
                "once without --config-only and gen_config_only."
            )
        return weights
    known = destination.record.checkpoints if destination.record else {}
    digest = known.get(checkpoint.revision or "")
    if digest is None and not (flags.dry_run and checkpoint.revision):
        digest = checkpoint.weights_digest
    if weights and digest and not flags.reconvert and conversion.produced(weights, digest):
        return weights
    return None
