"""The work loop: drives every run that is new, answered, due or has lost its driver."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic

from ..context import OwnershipLost
from ..context.summary import Summary
from ..log import TamperEvident
from ..specs import Clock, RunQuery, RunRow, Store, StoreError
from ..values import SalvorError, describe_exception, printable
from .drives import EVERY_CALL, Drives

_SUSPECT = 2  # Drivers in a row that died without a commit, after which a run is driven alone.
_SET_ASIDE = 4
_PAGE = 200
_RETRY_SKIPPED = 60.0  # Seconds before this worker looks again at a run that it could not drive.

logger = logging.getLogger("salvor")


class Worker:
    def __init__(
        self,
        drives: Drives,
        store: Store,
        clock: Clock,
        concurrency: int,
        labels: Mapping[str, str],
        poll_seconds: float,
    ) -> None:
        self._drives, self._store, self._clock = drives, store, clock
        self._concurrency, self._labels, self._poll_seconds = concurrency, labels, poll_seconds
        self._running: dict[str, asyncio.Task[None]] = {}
        self._skipped: dict[str, tuple[int, float]] = {}  # Log length when skipped, and until when.
        self._alone: str | None = None
        self._wake = asyncio.Event()

    async def run(self, once: bool) -> None:
        """Cancelling this lets calls in flight finish and be recorded, then releases the runs."""
        self._drives.on_runnable.append(self._wake.set)
        try:
            while True:
                self._wake.clear()
                idle = not self._running
                try:
                    await self._start_due_runs()
                except StoreError as error:
                    if once:
                        raise
                    logger.warning("Looking for runs failed: %s", printable(str(error)))
                if once and idle and not self._running:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_seconds):
                        await self._wake.wait()
        finally:
            self._drives.on_runnable.remove(self._wake.set)
            await self._drain()

    async def _start_due_runs(self) -> None:
        query = RunQuery(due_by=self._clock.now(), labels=self._labels)
        while (free := self._concurrency - len(self._running)) > 0 and self._alone is None:
            query.limit = _PAGE if self._skipped else min(_PAGE, free + 8)
            rows = await self._store.runs(query)
            for row in filter(self._wants, rows):
                deaths = _deaths(row)
                if _SUSPECT <= deaths < _SET_ASIDE:
                    if self._running:
                        return  # It waits for an empty worker, so no other run takes the blame.
                    self._alone = row.run_id
                self._running[row.run_id] = asyncio.create_task(self._drive(row, deaths))
                if self._alone or len(self._running) >= self._concurrency:
                    return
            if len(rows) < query.limit:
                return
            query.after = rows[-1].position

    def _wants(self, row: RunRow) -> bool:
        if row.run_id in self._running or row.run_id in self._drives.active:
            return False
        length, until = self._skipped.get(row.run_id, (0, 0.0))
        if length == row.next_seq and monotonic() < until:
            return False
        self._skipped.pop(row.run_id, None)
        return True

    async def _drive(self, row: RunRow, deaths: int) -> None:
        run_id = row.run_id
        try:
            if deaths >= _SET_ASIDE:
                reason = (
                    f"set aside after {deaths + 1} drivers in a row died; recover it to try again"
                )
                logger.warning("Run %s was %s", run_id, reason)
                await self._drives.hold(run_id, reason)
            else:
                await self._drives.take_up(run_id, lambda _: [])
        except (Exception, SystemExit) as error:
            cause = printable(describe_exception(error))
            logger.warning("Run %s stopped: %s", run_id, cause, exc_info=_is_bug(error))
            brief_trouble = isinstance(error, StoreError | OwnershipLost)
            with suppress(StoreError):
                row = (await self._store.runs(RunQuery(run_id=run_id)) or [row])[0]
            until = monotonic() + (1.0 if brief_trouble else _RETRY_SKIPPED)
            self._skipped[run_id] = row.next_seq, until
        finally:
            del self._running[run_id]
            self._alone = None if self._alone == run_id else self._alone
            self._wake.set()

    async def _drain(self) -> None:
        for run_id, task in list(self._running.items()):
            if drive := self._drives.active.get(run_id):
                drive.stop(EVERY_CALL)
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
    return not isinstance(error, SalvorError)
