"""The plugins' status. `modelbay doctor` finds it, so that this process imports none of them."""

import asyncio
import contextlib
import json
import os
import signal
from typing import Any

from modelbay import child
from modelbay.server.failure import HttpError


class Doctor:
    """Asks once, when the status is first wanted."""

    def __init__(self) -> None:
        self._task: asyncio.Task[list[Any]] | None = None

    async def plugins(self) -> list[Any]:
        self._task = self._task or asyncio.create_task(_examine())
        return await asyncio.shield(self._task)

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)


async def _examine() -> list[Any]:
    process = await asyncio.create_subprocess_exec(
        *child.command("modelbay", "doctor", "--quick", "--json"),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        env=child.environment(),
        start_new_session=True,
    )
    try:
        report, _ = await process.communicate()
        return json.loads(report)["plugins"]
    except ValueError:
        raise HttpError(500, "The plugins' status is unknown. Run: modelbay doctor") from None
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
        raise HttpError(503, "The server is stopping.") from None
