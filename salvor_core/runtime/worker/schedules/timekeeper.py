"""Starting the runs of the schedules that one worker has."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from time import monotonic

from ....graph import Graph
from ....specs import ClaimTaken, Config, StoreError
from ....values import Json, SalvorError, describe_exception, printable
from ...create import Options, RunDeleted, RunIdTaken, Starts
from ...programs.inputs import accept_input
from ...programs.program import Program
from ...supervisor import Supervisor
from ..queues import QueueFilter
from .progress import Mark, Progress, register
from .settings import SCHEDULE_LABEL, Schedule, blaming, read_schedules

_CLOCK_SECONDS = 0.1  # The clock is read rather than slept on, since it may jump or stand still.
_LONGEST_PAUSE = 10.0  # Seconds between looks at a run that a tick is waiting for.

logger = logging.getLogger("salvor")


class Timekeeper:
    """Keeps the schedules whose runs this worker would take. It must have their code."""

    def __init__(self, supervisor: Supervisor, config: Config, selection: QueueFilter) -> None:
        self._tickers = {
            schedule.name: _Ticker(supervisor, schedule)
            for schedule in read_schedules(config)
            if selection.includes(schedule.labels_for(0))
        }

    async def check(self) -> None:
        """Raise if a schedule names a stored graph that cannot run."""
        for ticker in self._tickers.values():
            await ticker.program()

    def loops(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """A loop for each schedule, so that trouble with one delays no other."""
        return {name: ticker.keep for name, ticker in self._tickers.items()}

    def drive_ended(self, labels: Mapping[str, str]) -> None:
        if ticker := self._tickers.get(labels.get(SCHEDULE_LABEL, "")):
            ticker.look_soon()


class _Ticker:
    """Keeps one schedule. Between ticks it asks the store nothing, unless a tick is waiting."""

    def __init__(self, supervisor: Supervisor, schedule: Schedule) -> None:
        self._supervisor, self._schedule = supervisor, schedule
        self._store, self._clock = supervisor.store, supervisor.clock
        self._up_since = self._clock.now()
        self._nudged = False
        self._spent: set[int] = set()  # Ticks that were tried, whatever the claim says.
        # A hash may be a stored graph's, which only the store can tell.
        self._program = None if schedule.run.startswith("sha256:") else self._prepare(None)

    def look_soon(self) -> None:
        self._nudged = True

    async def program(self) -> Program:
        if self._program is None:
            document = await self._supervisor.programs.document(f"graph:{self._schedule.run}")
            self._program = self._prepare(document)
        return self._program

    async def keep(self) -> None:
        since = await register(self._store, self._schedule, self._up_since)
        await self.program()
        pause = _CLOCK_SECONDS
        while not self._supervisor.closing:
            now, self._nudged = self._clock.now(), False
            progress = await Progress.read(self._store, self._schedule, since, now)
            owed = progress.owed(self._up_since)
            self._spent.intersection_update(owed)
            owed = [tick for tick in owed if tick not in self._spent]
            if owed and not progress.must_wait:
                await self._start(Mark(owed[0], max(now, progress.through), owed[1:]), progress)
                await asyncio.sleep(0)
                pause = _CLOCK_SECONDS
            else:
                await self._wait(now, pause if owed else None)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _wait(self, now: int, pause: float | None) -> None:
        """Until the next tick. With a `pause`, no longer than that or than the last run's drive."""
        next_tick = next(self._schedule.cron.after(now), math.inf)
        give_up_at = monotonic() + (pause or math.inf)
        while now <= self._clock.now() < next_tick:
            if pause and (self._nudged or monotonic() >= give_up_at):
                return
            await asyncio.sleep(_CLOCK_SECONDS)

    async def _start(self, mark: Mark, progress: Progress) -> None:
        schedule, tick, program = self._schedule, mark.tick, await self.program()
        claim = mark.replacing(schedule.name, progress.stored)
        options = Options(schedule.budgets, detach=True, claims=[claim])
        run_id, labels = schedule.run_id(tick), schedule.labels_for(tick)
        try:
            with suppress(RunIdTaken, RunDeleted):  # Another worker has started this tick.
                await Starts(self._supervisor).start(
                    run_id, program, schedule.input, labels, options
                )
        except ClaimTaken:
            return  # The schedule has moved on since it was read.
        except StoreError:
            raise
        except SalvorError as error:  # Trying again would not help.
            cause = printable(describe_exception(error))
            logger.warning("Schedule %s missed a tick: %s", printable(schedule.name), cause)
        self._spent.add(tick)

    def _prepare(self, document: Json) -> Program:
        schedule, programs = self._schedule, self._supervisor.programs
        with blaming(schedule.name):
            program = programs.prepare(schedule.run if document is None else Graph.load(document))
            program.check_input(accept_input(program.target, schedule.input))
            if schedule.budgets and schedule.budgets.max_cost_usd is not None:
                programs.preflight(program, schedule.budgets)  # It needs prices.
        return program
