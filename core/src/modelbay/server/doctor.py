"""The plugins' status. A child finds it, so that this process imports none of them."""

import asyncio
from typing import Any

from modelbay.registry import status
from modelbay.registry.discovery import installed_plugins
from modelbay.server.failure import HttpError, without_folders
from modelbay.system import parent
from modelbay.system.child import Child, ChildError


class Doctor:
    """Asks once, when the status is first wanted."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._task: asyncio.Task[list[Any]] | None = None

    async def plugins(self) -> list[Any]:
        if self._task is None:
            self._child = Child(__name__)
            self._task = asyncio.create_task(asyncio.to_thread(_ask, self._child))
        return await asyncio.shield(self._task)

    def forget(self) -> None:
        """Plugins may have been installed since."""
        if self._task is not None and self._task.done():
            self._task = None

    async def stop(self) -> None:
        if self._child is not None and self._task is not None:
            self._child.kill()
            await asyncio.gather(self._task, return_exceptions=True)


def _ask(child: Child) -> list[Any]:
    with child:
        try:
            plugins: list[dict[str, Any]] = child.call()
        except ChildError:
            raise HttpError(500, "The plugins' status is unknown. Run: modelbay doctor") from None
    return [row | {"error": row["error"] and without_folders(row["error"])} for row in plugins]


if __name__ == "__main__":
    parent.serve(lambda: status.examine(installed_plugins(), quick=True))
