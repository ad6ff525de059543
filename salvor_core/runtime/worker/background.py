"""A worker that runs beside an application, with no caller to raise to once it has started."""

from __future__ import annotations

import asyncio
import logging
from contextvars import Context

from ..plugins.manager import Plugins
from ..supervisor import Supervisor
from .loop import Worker
from .queues import QueueFilter


def start_in_background(
    supervisor: Supervisor, plugins: Plugins, concurrency: int
) -> tuple[asyncio.Task[None], asyncio.Future[None]]:
    """The worker's task, and the outcome of its check. It works on even if that check fails."""
    worker = Worker(supervisor, plugins, concurrency, QueueFilter(None, {}))
    ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def work() -> None:
        try:
            await worker.check()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
                ready.exception()  # Nobody need await it, as the schedule's own loop logs this.
        if not ready.done():
            ready.set_result(None)
        await worker.run()

    def ended(task: asyncio.Task[None]) -> None:
        ready.cancel()
        if not task.cancelled() and (error := task.exception()):
            logging.getLogger("salvor").error("The background worker has stopped", exc_info=error)

    # The runs must not inherit the context of whichever caller came first.
    task = asyncio.create_task(work(), context=Context())
    task.add_done_callback(ended)
    return task, ready
