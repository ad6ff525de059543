"""Procrastinate feeds the work loop. A job drives no run: it has the loop ask what is due."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from procrastinate import App

from salvor_core.specs import WorkLoop
from salvor_core.toolkit import describe_exception, printable

from .commits import queue_key
from .jobs import Connector, install
from .lookout import Lookout
from .store import PostgresStore

_RETRY_SECONDS = 2.0

logger = logging.getLogger("salvor")


class PostgresDispatcher:
    poll_seconds = 30.0  # The lookout wakes the worker whenever a poll could find something.

    def __init__(self, store: PostgresStore) -> None:
        self._store = store

    def check(self, loop: WorkLoop) -> None:
        """It can serve any worker."""

    async def feed(self, loop: WorkLoop) -> None:
        lookout = Lookout(self._store)
        await _run_together(lookout.poll_when_needed(loop), self._keep_serving(loop, lookout))

    async def _keep_serving(self, loop: WorkLoop, lookout: Lookout) -> None:
        """A failure stays in here, since the lookout must go on polling meanwhile."""
        while True:
            try:
                await self._serve(loop, lookout)
            except Exception as error:
                cause = printable(describe_exception(error))
                logger.warning("Dispatch failed, so this worker is only polling: %s", cause)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, loop: WorkLoop, lookout: Lookout) -> None:
        await install(self._store)
        connector = Connector(self._store)
        served = None if loop.queues is None else [queue_key(q) or "default" for q in loop.queues]
        wake_queues = [f"salvor_{key}" for key in served or ["any"]]
        await _run_together(
            lookout.watch(connector, wake_queues, served),
            _wake(loop, connector, wake_queues),
            before_stopping=connector.stop_waiting,
        )


async def _run_together(
    *parts: Coroutine[Any, Any, None], before_stopping: Callable[[], None] = lambda: None
) -> None:
    """Run the parts until one of them ends."""
    tasks = list(map(asyncio.create_task, parts))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        before_stopping()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _wake(loop: WorkLoop, connector: Connector, queues: list[str]) -> Coroutine[Any, Any, None]:
    app = App(connector=connector)

    @app.task(name="wake")
    async def wake() -> None:
        with suppress(asyncio.CancelledError):  # The worker is stopping, which is no failure.
            await loop.wake()

    return app.run_worker_async(
        queues=queues,
        fetch_job_polling_interval=60,  # The lookout says when a job is due.
        update_heartbeat_interval=20,
        stalled_worker_timeout=60,  # As in jobs.sql.
        delete_jobs="always",
        install_signal_handlers=False,
        shutdown_graceful_timeout=0,
    )
