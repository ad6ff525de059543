"""The work loop: drives every run that is new, answered, due or has lost its driver."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from ...context import EVERY_CALL, Place
from ...journal import Ending, Outcome
from ...specs import Dispatcher, RunQuery, RunRow, StoreError
from ...values import InvalidValue, SalvorError, describe_exception, printable
from ..plugins.manager import Plugins
from ..supervisor import Supervisor
from .backlog import Backlog, Failures
from .places import Places
from .queues import QueueFilter
from .schedules.timekeeper import Timekeeper
from .suspects import Record, Trials, deaths_of

_POLL_SECONDS = 0.1
_FEED_AGAIN = 2.0  # Seconds before a dispatcher that failed is tried again.
_LONGEST_PAUSE = 30.0  # Seconds before a loop that keeps dying is started again.
_MOST_RESTING = 1000  # Runs that sleep in memory. Any more park, however short their sleep.

logger = logging.getLogger("salvor")


class Worker:
    """Looks for due runs and drives them. It is also the `WorkLoop` that a dispatcher feeds.

    Making one raises whatever is wrong with its settings. `check` raises what only the store shows.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        plugins: Plugins,
        concurrency: int,
        selection: QueueFilter,
        once: bool = False,
        poll_seconds: float | None = None,
    ) -> None:
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InvalidValue("concurrency must be a whole number, and at least 1")
        self._supervisor, self._store, self._once = supervisor, supervisor.store, once
        self.queues = selection.queues
        self._wake = asyncio.Event()
        self._looked = asyncio.Event()  # Set by the next look that has room for a run.
        self._running: dict[str, tuple[asyncio.Task[None], Place]] = {}
        self._taken = 0  # A run may come and go during one look, so `_running` cannot tell.
        sources = selection.sources(plugins.config)
        limits = {source.queue: source.limit for source in sources}
        # With `once`, nothing would come back for a run that parked.
        most_resting = math.inf if once else _MOST_RESTING
        self._places = Places(concurrency, limits, most_resting, self._wake.set)
        self._failures, self._trials = Failures(), Trials(self._store, self._wake.set)
        self._backlogs = [
            Backlog(source, self._store, supervisor.clock, self._places, self._failures)
            for source in sources
        ]
        self._timekeeper = Timekeeper(supervisor, {} if once else plugins.config, selection)
        self._dispatcher: Dispatcher | None = (
            None if once else plugins.one("salvor_dispatcher", "A dispatcher", store=self._store)
        )
        if self._dispatcher is not None:
            self._dispatcher.check(self)
        if poll_seconds is None:
            poll_seconds = self._dispatcher.poll_seconds if self._dispatcher else _POLL_SECONDS
        self._poll_seconds = poll_seconds

    async def wake(self) -> None:
        self._wake.set()
        await self._looked.wait()

    async def check(self) -> None:
        await self._timekeeper.check()

    async def run(self) -> None:
        """Cancelling this lets calls in flight finish and be recorded, then releases the runs."""
        helpers = []
        if self._dispatcher is not None:
            helpers.append(asyncio.create_task(self._keep_fed(self._dispatcher)))
        for name, keep in self._timekeeper.loops().items():
            helpers.append(asyncio.create_task(_keep_alive(f"Schedule {printable(name)}", keep)))
        try:
            with self._supervisor.waking(self._wake.set):
                await (self._poll() if self._once else _keep_alive("The work loop", self._poll))
        finally:
            for task in helpers:
                task.cancel()
            await self._drain()
            await asyncio.gather(*helpers, return_exceptions=True)

    async def _poll(self) -> None:
        confirming = False  # That no run is left, with a look that takes no short cut.
        while not self._supervisor.closing:
            self._wake.clear()
            idle, taken = not self._running, self._taken
            try:
                with self._places.looking():
                    await self._look()
            except StoreError as error:
                if self._once:
                    raise
                logger.warning("Looking for runs failed: %s", printable(str(error)))
            if self._once and idle and self._taken == taken:
                if confirming:
                    return
                confirming = True
                for backlog in self._backlogs:
                    backlog.rewind()
                continue
            confirming = False
            with suppress(TimeoutError):
                async with asyncio.timeout(self._poll_seconds):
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
        if self._places.full:
            return
        looked, self._looked = self._looked, asyncio.Event()
        self._backlogs = self._backlogs[1:] + self._backlogs[:1]  # Each takes its turn to go first.
        try:
            for backlog in self._backlogs:
                await backlog.start_sound(self._start)
            for backlog in self._backlogs:
                await backlog.start_doubtful(self._start)
        finally:
            looked.set()

    async def _start(self, rows: Sequence[RunRow], queue: str) -> None:
        """Start as many of these runs as may start now."""
        for row, record in await self._trials.in_order(rows):
            if self._places.room(queue) <= 0:
                return
            is_guilty = record is not None and record.is_guilty
            if self._is_here(row.run_id) or not (is_guilty or self._trials.admits(row)):
                continue
            if record is not None and not is_guilty:
                await self._trials.begin(row, record)
                if self._places.room(queue) <= 0:  # A resting run has taken it meanwhile.
                    self._trials.end(row.run_id)
                    return
            self._taken += 1
            place = self._places.open(row.run_id, queue)
            task = asyncio.create_task(self._drive(row, record, place))
            task.add_done_callback(partial(self._leave, row, place))
            self._running[row.run_id] = task, place

    def _is_here(self, run_id: str) -> bool:
        return run_id in self._running or run_id in self._supervisor.active

    async def _drive(self, row: RunRow, record: Record | None, place: Place) -> None:
        place.enter()
        try:
            if record is None:
                await self._supervisor.acquire_and_drive(row.run_id)
            elif record.is_guilty:
                await self._set_aside(row)
            else:
                await self._drive_on_trial(row, record)
            self._failures.clear(row)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            cause = printable(describe_exception(error))
            logger.warning("Run %s stopped: %s", row.run_id, cause, exc_info=_is_bug(error))
            with suppress(StoreError):
                row = (await self._store.runs(RunQuery(run_id=row.run_id)) or [row])[0]
            self._failures.add(row, error)

    async def _drive_on_trial(self, row: RunRow, record: Record) -> None:
        logger.warning("Run %s has lost %d drivers in a row", row.run_id, deaths_of(row))
        watch = asyncio.create_task(self._trials.watch(row, record, lambda: len(self._running) > 1))
        try:
            await self._supervisor.acquire_and_drive(row.run_id)
        finally:
            watch.cancel()

    async def _set_aside(self, row: RunRow) -> None:
        reason = f"set aside after {deaths_of(row)} drivers in a row died; recover it to try again"
        logger.warning("Run %s was %s", row.run_id, reason)
        outcome = Outcome(Ending.SET_ASIDE, SalvorError(reason))
        await self._supervisor.with_journal(row.run_id, lambda *_: asyncio.sleep(0, outcome))

    def _leave(self, row: RunRow, place: Place, _: object) -> None:
        del self._running[row.run_id]
        self._places.close(place)
        self._trials.end(row.run_id)
        self._timekeeper.drive_ended(row.labels)
        self._wake.set()

    async def _drain(self) -> None:
        for run_id, (task, place) in list(self._running.items()):
            if driver := self._supervisor.active.get(run_id):
                driver.stop(EVERY_CALL)
            else:
                task.cancel()
            place.close()
        if self._running:
            await asyncio.wait([task for task, _ in self._running.values()])


async def _keep_alive(what: str, loop: Callable[[], Awaitable[None]]) -> None:
    """Run a loop until it returns. If it dies, say so and start it again."""
    pause = _POLL_SECONDS
    while True:
        began = monotonic()
        try:
            return await loop()
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from error
            pause = _POLL_SECONDS if monotonic() - began > _LONGEST_PAUSE else pause
            cause = printable(describe_exception(error))
            message = "%s has stopped, and starts again in %.1f s: %s"
            logger.error(message, what, pause, cause, exc_info=_is_bug(error))
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _is_bug(error: BaseException) -> bool:
    """Whether to log a traceback. What a tool raised has been logged already."""
    return isinstance(error, Exception | SystemExit) and not isinstance(error, SalvorError)
