"""Procrastinate feeds the work loop with two kinds of job: `wake`, and a schedule's `tick`.

Neither drives a run. A wake has the loop ask the store what is due, and a tick creates a run whose
id is the same on every worker.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from croniter import CroniterError, croniter
from procrastinate import App, RetryStrategy

from salvor_core.specs import ConfigError, WorkLoop
from salvor_core.toolkit import brief_json, describe_exception, printable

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
        for name, cron in loop.schedules.items():
            try:
                croniter(cron).get_next()
            except CroniterError:
                raise ConfigError(
                    f"Schedule {brief_json(name)} has the cron expression {brief_json(cron)}, which"
                    " names no time. Write minute, hour, day, month and weekday, as in `0 3 * * *`."
                ) from None

    async def feed(self, loop: WorkLoop) -> None:
        lookout = Lookout(self._store)
        await _run_together(lookout.poll_when_needed(loop), self._keep_serving(loop, lookout))

    async def _keep_serving(self, loop: WorkLoop, lookout: Lookout) -> None:
        """A failure stays in here, since the lookout must go on polling meanwhile."""
        loss = "keeps none of its schedules" if loop.schedules else "is only polling"
        while True:
            try:
                await self._serve(loop, lookout)
            except Exception as error:
                cause = printable(describe_exception(error))
                logger.warning("Dispatch failed, so this worker %s: %s", loss, cause)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _serve(self, loop: WorkLoop, lookout: Lookout) -> None:
        await install(self._store)
        connector = Connector(self._store)
        served = None if loop.queues is None else [queue_key(q) or "default" for q in loop.queues]
        wake_queues = [f"salvor_{key}" for key in served or ["any"]]
        # A queue for each schedule, so that its ticks reach only the workers that have it.
        ticks = {f"salvor_tick_{queue_key(f'schedule {name}')}": name for name in loop.schedules}
        # A wake job blocks while the worker is full, so ticks get a procrastinate worker of their
        # own.
        await _run_together(
            lookout.watch(connector, [*wake_queues, *ticks], served),
            _wake(loop, connector, wake_queues),
            *([_tick(loop, connector, ticks)] if ticks else []),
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

    return _work(app, queues)


def _tick(loop: WorkLoop, connector: Connector, names: dict[str, str]) -> Coroutine[Any, Any, None]:
    app = App(connector=connector)

    @app.task(name="tick", retry=RetryStrategy(wait=1))
    async def tick(timestamp: int, schedule: str) -> None:
        await loop.tick(names[schedule], timestamp)

    for key, name in names.items():
        options: dict[str, Any] = {"queue": key, "task_kwargs": {"schedule": key}}
        app.periodic(cron=loop.schedules[name], periodic_id=key, **options)(tick)
    return _work(app, list(names))


def _work(app: App, queues: list[str]) -> Coroutine[Any, Any, None]:
    return app.run_worker_async(
        queues=queues,
        fetch_job_polling_interval=60,  # The lookout says when a job is due.
        update_heartbeat_interval=20,
        stalled_worker_timeout=60,  # As in jobs.sql.
        delete_jobs="always",
        install_signal_handlers=False,
        shutdown_graceful_timeout=0,
    )
