"""The work loop: drives every run that is new, answered, due or has lost its driver."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from time import monotonic

from ...context import EVERY_CALL
from ...journal import Ending, Outcome, OwnershipLost, Summary
from ...log import TamperEvident
from ...specs import ConfigError, Dispatcher, RunQuery, RunRow, StoreError
from ...values import InvalidValue, SalvorError, describe_exception, printable
from ..plugins.manager import Plugins
from ..supervisor import Supervisor
from .queues import QueueFilter, Source
from .schedules import Schedules

_SUSPECT = 2  # Drivers in a row that died without a commit, after which a run is driven alone.
_SET_ASIDE = 4
_PAGE = 200
_POLL_SECONDS = 0.1
_FEED_AGAIN = 2.0  # Seconds before a dispatcher that failed is tried again.
_RETRY_SKIPPED = 60.0  # Seconds before this worker looks again at a run that it could not drive.

logger = logging.getLogger("salvor")


class Worker:
    """Looks for due runs and drives them. It is also the `WorkLoop` that a dispatcher feeds."""

    def __init__(
        self, supervisor: Supervisor, plugins: Plugins, concurrency: int, selection: QueueFilter
    ) -> None:
        if concurrency < 1:
            raise InvalidValue("concurrency must be at least 1")
        self._supervisor, self._store, self._clock = supervisor, supervisor.store, supervisor.clock
        self._plugins, self._concurrency, self._selection = plugins, concurrency, selection
        self._schedules = Schedules(supervisor)
        self.queues, self.schedules = selection.queues, self._schedules.crons
        self._sources = selection.sources(plugins.config)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._taken = 0  # A run may come and go during one look, so `_running` cannot tell.
        self._by_queue: Counter[str] = Counter()
        self._skipped: dict[str, tuple[int, float]] = {}  # Log length when skipped, and until when.
        self._alone: str | None = None
        self._wake = asyncio.Event()
        self._looked = asyncio.Event()  # Set by the next look that has room for a run.

    async def wake(self) -> None:
        self._wake.set()
        await self._looked.wait()

    async def tick(self, schedule: str, at: int) -> None:
        await self._schedules.tick(schedule, at)

    async def run(self, once: bool, poll_seconds: float | None) -> None:
        """Cancelling this lets calls in flight finish and be recorded, then releases the runs."""
        plugins, dispatcher = self._plugins, None
        if not once:
            await self._schedules.load(plugins.config, self._selection)
            dispatcher = plugins.one("salvor_dispatcher", "A dispatcher", store=self._store)
        if dispatcher is not None:
            dispatcher.check(self)
        elif self.schedules:
            raise ConfigError(
                "This store has no dispatcher to time the `schedules` in the settings. Use a"
                " postgresql:// store, or start those runs from cron with a run id for each tick."
            )
        if poll_seconds is None:
            poll_seconds = dispatcher.poll_seconds if dispatcher else _POLL_SECONDS
        feeding = [asyncio.create_task(self._keep_fed(dispatcher))] if dispatcher else []
        try:
            with self._supervisor.waking(self._wake.set):
                await self._poll(once, poll_seconds)
        finally:
            for task in feeding:
                task.cancel()
            await self._drain()
            await asyncio.gather(*feeding, return_exceptions=True)

    async def _poll(self, once: bool, poll_seconds: float) -> None:
        while not self._supervisor.closing:
            self._wake.clear()
            idle, taken = not self._running, self._taken
            try:
                await self._look()
            except StoreError as error:
                if once:
                    raise
                logger.warning("Looking for runs failed: %s", printable(str(error)))
            if once and idle and self._taken == taken:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(poll_seconds):
                    await self._wake.wait()

    async def _keep_fed(self, dispatcher: Dispatcher) -> None:
        while True:
            try:
                await dispatcher.feed(self)
            except Exception as error:
                cause = printable(describe_exception(error))
                logger.warning("Dispatch failed, so this worker is only polling: %s", cause)
            if (task := asyncio.current_task()) and task.cancelling():
                return
            await asyncio.sleep(_FEED_AGAIN)

    async def _look(self) -> None:
        if self._alone is not None or len(self._running) >= self._concurrency:
            return
        looked, self._looked = self._looked, asyncio.Event()
        self._sources = self._sources[1:] + self._sources[:1]  # Each takes its turn to go first.
        try:
            for source in self._sources:
                if not await self._start_due_runs(source):
                    return
        finally:
            looked.set()

    async def _start_due_runs(self, source: Source) -> bool:
        """Start the source's due runs. Returns False if no other run may start just now."""
        query = source.query(self._clock.now())
        while (room := self._room(source)) > 0:
            query.limit = _PAGE if self._skipped else min(_PAGE, room + 8)
            rows = await self._store.runs(query)
            for row in filter(self._wants, rows):
                deaths = _deaths(row)
                if _SUSPECT <= deaths < _SET_ASIDE:
                    if self._running:  # It waits for an empty worker, so no other takes the blame.
                        return False
                    self._alone = row.run_id
                self._taken += 1
                self._by_queue[source.queue] += 1
                self._running[row.run_id] = asyncio.create_task(self._drive(row, deaths, source))
                if self._alone or self._room(source) <= 0:
                    return not self._alone
            if len(rows) < query.limit:
                break
            query.after = rows[-1].position
        return True

    def _room(self, source: Source) -> int:
        free = self._concurrency - len(self._running)
        return min(free, source.limit - self._by_queue[source.queue]) if source.limit else free

    def _wants(self, row: RunRow) -> bool:
        if row.run_id in self._running or row.run_id in self._supervisor.active:
            return False
        length, until = self._skipped.get(row.run_id, (0, 0.0))
        if length == row.next_seq and monotonic() < until:
            return False
        self._skipped.pop(row.run_id, None)
        return True

    async def _drive(self, row: RunRow, deaths: int, source: Source) -> None:
        run_id = row.run_id
        try:
            if deaths >= _SET_ASIDE:
                reason = (
                    f"set aside after {deaths + 1} drivers in a row died; recover it to try again"
                )
                logger.warning("Run %s was %s", run_id, reason)
                outcome = Outcome(Ending.SET_ASIDE, SalvorError(reason))
                await self._supervisor.with_journal(run_id, lambda *_: asyncio.sleep(0, outcome))
            else:
                await self._supervisor.acquire_and_drive(run_id)
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            cause = printable(describe_exception(error))
            logger.warning("Run %s stopped: %s", run_id, cause, exc_info=_is_bug(error))
            brief_trouble = isinstance(error, StoreError | OwnershipLost)
            with suppress(StoreError):
                row = (await self._store.runs(RunQuery(run_id=run_id)) or [row])[0]
            until = monotonic() + (1.0 if brief_trouble else _RETRY_SKIPPED)
            self._skipped[run_id] = row.next_seq, until
        finally:
            del self._running[run_id]
            self._by_queue[source.queue] -= 1
            self._alone = None if self._alone == run_id else self._alone
            self._wake.set()

    async def _drain(self) -> None:
        for run_id, task in list(self._running.items()):
            if driver := self._supervisor.active.get(run_id):
                driver.stop(EVERY_CALL)
            else:
                task.cancel()
        if self._running:
            await asyncio.wait(list(self._running.values()))


def _deaths(row: RunRow) -> int:
    """How many drivers have taken the run since one of them last got anything done."""
    try:
        return row.epoch - Summary.of(row).epoch
    except TamperEvident:
        return 0


def _is_bug(error: BaseException) -> bool:
    """Whether to log a traceback. What a tool raised has been logged already."""
    return isinstance(error, Exception | SystemExit) and not isinstance(error, SalvorError)
