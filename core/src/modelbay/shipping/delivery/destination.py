"""What a folder and a repository both answer."""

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
    """Files that are not as a delivery would write them, and stay since someone else did that."""
    record: DeliveryRecord


class Destination(abc.ABC):
    """As it was at the last `refresh`."""

    names: Collection[str] = ()
    record: DeliveryRecord | None = None
    is_public: bool | None = None
    """Known only of a repository that exists."""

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
        """The names of its files. None are there if it does not exist."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes: ...

    @abc.abstractmethod
    def holds(self, name: str, checksum: Checksum) -> bool: ...

    @abc.abstractmethod
    def publish(self, changes: Changes, message: str) -> None:
        """However this ends, the destination holds one model's weights or none."""
