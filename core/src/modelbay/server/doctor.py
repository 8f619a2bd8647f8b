"""The plugins' status for `/plugins`. A child process finds it, so the front imports no plugin."""

import asyncio

from modelbay.json_types import JsonObject
from modelbay.registry import status
from modelbay.registry.discovery import installed_plugins
from modelbay.server.failure import HttpError, without_folders
from modelbay.system import parent
from modelbay.system.child import Child, ChildError


class Doctor:
    """Examines the plugins at the first request, and caches the result."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._task: asyncio.Task[list[JsonObject]] | None = None

    async def plugins(self) -> list[JsonObject]:
        if self._task is None:
            self._child = Child(__name__)
            self._task = asyncio.create_task(asyncio.to_thread(_ask, self._child))
        return await asyncio.shield(self._task)

    def forget(self) -> None:
        """Drop the cached result, since plugins may have been installed in the meantime."""
        if self._task is not None and self._task.done():
            self._task = None

    async def stop(self) -> None:
        if self._child is not None and self._task is not None:
            self._child.kill()
            await asyncio.gather(self._task, return_exceptions=True)


def _ask(child: Child) -> list[JsonObject]:
    with child:
        try:
            plugins: list[JsonObject] = child.call()
        except ChildError:
            raise HttpError(500, "The plugins' status is unknown. Run: modelbay doctor") from None
    return [row | {"error": row["error"] and without_folders(row["error"])} for row in plugins]


if __name__ == "__main__":
    parent.serve(lambda: status.examine(installed_plugins(), quick=True))
