"""The interface of a delivery's destination, which is a folder or a repository on the hub."""

import abc
from collections.abc import Collection, Mapping

import attrs

from modelbay.shipping.delivery.record import RECORD, Checksum, DeliveryRecord, File


@attrs.frozen(kw_only=True)
class Changes:
    """What brings a destination up to date."""

    written: Mapping[str, File]
    removed: list[str]
    kept: list[str]
    """Files that someone else wrote or edited, and that therefore stay as they are."""
    record: DeliveryRecord


class Destination(abc.ABC):
    """A place to publish to. Its attributes describe it as of the last `refresh`."""

    names: Collection[str] = ()
    record: DeliveryRecord | None = None
    is_public: bool | None = None
    """`None` for a folder, and for a repository that does not exist yet."""

    def refresh(self) -> None:
        self.names = self._list()
        self.record = DeliveryRecord.parse(self.read(RECORD)) if RECORD in self.names else None

    def delivered_as(self, name: str) -> Checksum | None:
        """A file's checksum, if a delivery put it there and nobody has changed it since."""
        known = (self.record.files.get(name), self.record.replaced.get(name)) if self.record else ()
        return next((each for each in known if each and self.holds(name, each)), None)

    def needs(self, changes: Changes) -> bool:
        return bool(changes.written or changes.removed or changes.record != self.record)

    @abc.abstractmethod
    def _list(self) -> Collection[str]:
        """The names of its files; empty if it does not exist."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes: ...

    @abc.abstractmethod
    def holds(self, name: str, checksum: Checksum) -> bool: ...

    @abc.abstractmethod
    def publish(self, changes: Changes, message: str) -> None:
        """Apply the changes. Even after a kill, two models' weights are never mixed."""
