"""What to write and remove in a destination, so that nobody's work there is lost."""

from collections.abc import Mapping

import attrs

from modelbay.checkpoint.checksums import VOCABULARIES
from modelbay.checkpoint.converted import MANIFEST
from modelbay.errors import RequestError
from modelbay.shipping.delivery.destination import Changes, Destination
from modelbay.shipping.delivery.record import (
    RECORD,
    DeliveryRecord,
    File,
    is_model_file,
    is_weights,
)


def check_claim(destination: Destination, model_id: str) -> None:
    """Refuse a destination that holds another model, or weights that someone has changed."""
    record, names = destination.record, sorted(filter(is_model_file, destination.names))
    if record is None and RECORD in destination.names:
        holds = f"a {RECORD} that is damaged or from a later modelbay"
    elif record is None and names:
        holds = f"a model's files that no delivery put there, such as {names[0]}"
    elif record is not None and record.model_id != model_id:
        holds = f"a delivery of {record.model_id!r:.100}"
    else:
        for name in names:
            if _must_be_ours(name) and not destination.delivered_as(name):
                raise _conflict(destination, name)
        return
    raise RequestError(
        f"{destination} holds {holds}. Choose another destination, or add --overwrite."
    )


def changes_for(
    destination: Destination, files: Mapping[str, File], record: DeliveryRecord, *, overwrite: bool
) -> Changes:
    """Plan how to deliver `files`. `record` lists earlier files that stay, and gains `files`."""
    before = destination.record.files if destination.record else {}
    listed, written, removed, kept = dict(record.files), {}, [], []
    for name, file in sorted(files.items()):
        listed[name] = file.checksum
        if destination.holds(name, file.checksum):
            continue
        if name not in destination.names or _may_replace(destination, name, overwrite):
            written[name] = file
        elif not is_model_file(name) or before.get(name) == file.checksum:
            kept.append(name)
        else:
            raise _conflict(destination, name)
    for name in sorted(destination.names):
        if name not in listed and _may_replace(destination, name, overwrite):
            removed.append(name)
        elif name not in files and is_model_file(name) and not destination.delivered_as(name):
            kept.append(name)
    record = attrs.evolve(record, files=dict(sorted(listed.items())))
    return Changes(written=written, removed=removed, kept=sorted(kept), record=record)


def _may_replace(destination: Destination, name: str, overwrite: bool) -> bool:
    """Someone's card or licence outlasts even `overwrite`, which is meant for the model."""
    return (overwrite and is_model_file(name)) or destination.delivered_as(name) is not None


def _must_be_ours(name: str) -> bool:
    """Whether a model fails to load if this file differs from what its manifest says."""
    return is_weights(name) or name in (MANIFEST, *VOCABULARIES)


def _conflict(destination: Destination, name: str) -> RequestError:
    return RequestError(
        f"{name} in {destination} is not as it was delivered, and would be replaced. Move it "
        "away first, or add --overwrite."
    )
