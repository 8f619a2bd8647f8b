"""The failure that only a cluster has."""

from modelbay.errors import ModelbayError


class WorkerLostError(ModelbayError):
    """A worker has died or failed, and its share of every sequence with it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} The engine has stopped; start it again.")
        self.cause = cause
