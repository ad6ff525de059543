"""Sparing an idle worker its polls, by knowing when they would find nothing.

A run falls due in one of three ways. A commit leaves it due, and Postgres sends notice of the job
that it adds. A timer or a lease ends, at a time that one query tells in advance. Or a driver on
this machine dies, which its lock file shows. So the lookout asks again only after a notice or at
such a time, and after a long silence in case a job was never added.

Without notices, as behind a pooler, it has to ask all the time. While dispatch is broken it knows
nothing, and the worker polls.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from salvor_core.specs import StoreError, WorkLoop

from .jobs import Connector
from .store import PostgresStore

_POLL_SECONDS = 0.5
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_LOOK_AHEAD = "SELECT * FROM look_ahead(%(me)s, %(jobs)s::text[], %(runs)s::text[], %(age)s)"


class Lookout:
    def __init__(self, store: PostgresStore) -> None:
        self._store = store
        self._watching = self._run_due = False

    async def poll_when_needed(self, loop: WorkLoop) -> None:
        """A job wakes one worker. This wakes the others if that one leaves a run behind."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(StoreError):  # The worker reports an outage when it looks.
                if (
                    self._run_due
                    or not self._watching
                    or await self._store.driver.bury_local_dead()
                ):
                    self._run_due = False
                    await loop.wake()

    async def watch(
        self, connector: Connector, job_queues: list[str], run_queues: list[str] | None
    ) -> None:
        """Keep track of what is due, and tell procrastinate of jobs whose time has come."""
        lease = self._store.lease_seconds
        # A driver that joins after one look cannot have lapsed before the next.
        longest = min(lease, _LONGEST_PAUSE)
        patience = _POLL_SECONDS
        while True:
            connector.news.clear()
            ahead = await connector.execute_query_one_async(
                _LOOK_AHEAD,
                me=self._store.driver.id,
                jobs=job_queues,
                runs=run_queues,
                age=timedelta(seconds=lease),
            )
            self._watching, self._run_due = True, ahead["run_due"]
            try:
                if ahead["job_due"]:
                    await connector.announce_job()
                pause = min(ahead["seconds"], patience) if connector.hears_of_jobs else 0
                await asyncio.sleep(_SHORTEST_PAUSE)
                with suppress(TimeoutError):
                    async with asyncio.timeout(pause - _SHORTEST_PAUSE):
                        await connector.news.wait()
            finally:
                self._watching = False  # Until the next answer, which an outage holds up.
            # What follows a notice, such as a second try at a run, sends none itself.
            patience = _POLL_SECONDS if connector.news.is_set() else min(2 * patience, longest)
