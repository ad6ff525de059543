"""Procrastinate feeds the work loop with two kinds of job: `wake`, and a schedule's `tick`.

Neither drives a run. A wake has the loop ask the store what is due, and a tick creates a run whose
id is the same on every worker.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any

from croniter import CroniterError, croniter
from procrastinate import App, RetryStrategy

from salvor_core.specs import ConfigError, WorkLoop
from salvor_core.toolkit import brief_json

from .commits import queue_key
from .jobs import Connector, install
from .store import PostgresStore

_TIMER_SECONDS = 0.1  # A job that falls due sends no notice, so procrastinate polls for those.


class PostgresDispatcher:
    poll_seconds = 0.5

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
        await install(self._store)
        connector = Connector(self._store)
        # A wake job blocks while the worker is full, so ticks get a procrastinate worker of their
        # own.
        parts = [_wake(loop, connector), self._tidy(connector)]
        parts += [_tick(loop, connector)] if loop.schedules else []
        tasks = list(map(asyncio.create_task, parts))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            connector.patient = False
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _tidy(self, connector: Connector) -> None:
        seconds = self._store.lease_seconds
        while True:
            await connector.execute_query_async(
                "SELECT tidy(%(age)s)", age=timedelta(seconds=seconds)
            )
            await asyncio.sleep(seconds / 5)


def _wake(loop: WorkLoop, connector: Connector) -> Coroutine[Any, Any, None]:
    app = App(connector=connector)

    @app.task(name="wake")
    async def wake() -> None:
        with suppress(asyncio.CancelledError):  # The worker is stopping, which is no failure.
            await loop.wake()

    keys = ["any"] if loop.queues is None else [queue_key(q) or "default" for q in loop.queues]
    return _work(app, [f"salvor_{key}" for key in keys], _TIMER_SECONDS)


def _tick(loop: WorkLoop, connector: Connector) -> Coroutine[Any, Any, None]:
    app = App(connector=connector)
    # A queue for each schedule, so that its ticks reach only the workers that have it.
    names = {f"salvor_tick_{queue_key(f'schedule {name}')}": name for name in loop.schedules}

    @app.task(name="tick", retry=RetryStrategy(wait=1))
    async def tick(timestamp: int, schedule: str) -> None:
        await loop.tick(names[schedule], timestamp)

    for key, name in names.items():
        options: dict[str, Any] = {"queue": key, "task_kwargs": {"schedule": key}}
        app.periodic(cron=loop.schedules[name], periodic_id=key, **options)(tick)
    return _work(app, list(names), PostgresDispatcher.poll_seconds)


def _work(app: App, queues: list[str], poll_seconds: float) -> Coroutine[Any, Any, None]:
    return app.run_worker_async(
        queues=queues,
        fetch_job_polling_interval=poll_seconds,
        delete_jobs="always",
        install_signal_handlers=False,
        shutdown_graceful_timeout=0,
    )
