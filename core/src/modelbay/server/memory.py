"""A bound on the bytes that waiting requests and unread replies hold in one process."""

import threading

from modelbay.server.failure import HttpError

FREE_BYTES = 128 << 10
"""Each claim may hold this much outside the quota, so that large requests cannot shut out small
ones. The limits on requests and connections bound the sum."""


class Quota:
    """The limit in bytes, and the sum of the claims against it."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.lock = threading.Lock()


class Claim:
    """One request's part of a quota."""

    def __init__(self, quota: Quota) -> None:
        self.quota, self._counted = quota, 0

    def check(self, size: int) -> None:
        """Raise 429 if `size` does not fit now. Any size fits while no other claim uses the quota,
        so a refused request can always succeed later."""
        others, counted = self.quota.used - self._counted, size - FREE_BYTES
        if others and counted > max(self._counted, self.quota.limit - others):
            raise HttpError(
                429,
                f"Other requests hold the {self.quota.limit >> 20} MiB that the server gives to "
                "waiting work (--max-queue-mib). Try again soon.",
                "queue_full",
            )

    def resize(self, size: int, *, force: bool = False) -> None:
        """Set the claim to `size` bytes. With `force` it may exceed the quota."""
        if (
            size <= FREE_BYTES and not self._counted
        ):  # The fast path of nearly every streamed token.
            return
        with self.quota.lock:
            if not force:
                self.check(size)
            counted = max(size - FREE_BYTES, 0)
            self.quota.used += counted - self._counted
            self._counted = counted

    def release(self) -> None:
        self.resize(0)
