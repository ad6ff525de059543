"""Finding the run that kills its workers, without stopping the others or blaming them.

A crash costs every run in the process its driver, so deaths alone prove nothing. After two in a
row a run is a *suspect*, and its next drive is a *trial*. A worker holds one trial at a time,
beside its other runs. A trial is over once the run commits, which clears it, or has *passed* by
outlasting its term. The term grows with each pass, to catch a run that kills slowly.

Only a death during a trial counts against a run. Its next trial is then its *last*: that has a
short head start on new runs, and no run that has lost a driver starts beside it. A death during
that one sets the run aside.

The beginning and the passing of a trial are stored as documents, because anything written to the
run itself would count as progress.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

from ...journal import Summary
from ...log import TamperEvident, pack
from ...specs import RunQuery, RunRow, Store, StoreError
from ..bounded_cache import BoundedCache

_SUSPECT = 2  # Drivers in a row that died without a commit.

_TERM = 2.0  # Seconds: the first term, and the head start.
_GROWTH = 4
_CHECK_SECONDS = 0.1


def deaths_of(row: RunRow) -> int:
    """How many drivers have taken the run since one of them last got anything done."""
    try:
        return row.epoch - Summary.of(row).epoch
    except TamperEvident:
        return 0


class Record(NamedTuple):
    """What a suspect's trials have shown since it last got anything done."""

    strikes: int  # How many of its latest drives, in a row, died on trial.
    passes: int

    @property
    def is_guilty(self) -> bool:
        return self.strikes >= 2


class _Trial(NamedTuple):
    run_id: str
    is_last: bool
    began: float


class Trials:
    """One worker's trials."""

    def __init__(self, store: Store, wake: Callable[[], None]) -> None:
        self._store, self._wake = store, wake
        self._current: _Trial | None = None
        self._kept_waiting = False
        self._records: BoundedCache[Record] = BoundedCache(1024)

    def admits(self, row: RunRow) -> bool:
        """Whether this run may start now. If not, the worker is woken once it may."""
        if (trial := self._current) is None:
            return True
        deaths = deaths_of(row)
        head_start = monotonic() < trial.began + _TERM
        waits = deaths >= _SUSPECT or (trial.is_last and (deaths > 0 or head_start))
        self._kept_waiting |= waits
        return not waits

    async def in_order(self, rows: Sequence[RunRow]) -> list[tuple[RunRow, Record | None]]:
        """Each run, with its record if it is a suspect. Those due for a last trial come first."""
        found = [(r, await self._record_of(r) if deaths_of(r) >= _SUSPECT else None) for r in rows]
        return sorted(found, key=lambda pair: -pair[1].strikes if pair[1] else 0)

    async def begin(self, row: RunRow, record: Record) -> None:
        await self._note(row, "began")
        self._current = _Trial(row.run_id, record.strikes > 0, monotonic())
        self._kept_waiting = False

    async def watch(self, row: RunRow, record: Record, has_company: Callable[[], bool]) -> None:
        """End the trial once the run commits or passes. Alone, it has only itself to blame."""
        began, term = monotonic(), _TERM * _GROWTH**record.passes
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(StoreError):
                rows = await self._store.runs(RunQuery(run_id=row.run_id))
                if not rows or deaths_of(rows[0]) < _SUSPECT:
                    break
                if monotonic() >= began + term and (self._kept_waiting or has_company()):
                    await self._note(row, "passed")
                    break
            if self._kept_waiting and began + _TERM <= monotonic() < began + _TERM + 1:
                self._wake()  # Its head start is over.
        self.end(row.run_id)

    def end(self, run_id: str) -> None:
        if self._current is not None and self._current.run_id == run_id:
            self._current = None
            self._wake()

    async def _record_of(self, row: RunRow) -> Record:
        if known := self._records.get(name := (row.run_id, row.epoch)):
            return known
        stored = await self._store.documents(f"trial:{row.run_id}:")
        strikes = passes = 0
        for epoch in range(row.epoch - deaths_of(row) + 1, row.epoch + 1):
            passed = _key(row, epoch, "passed") in stored
            passes += passed
            strikes = strikes + 1 if _key(row, epoch, "began") in stored and not passed else 0
        return self._records.put(name, Record(strikes, passes))

    async def _note(self, row: RunRow, fact: str) -> None:
        await self._store.put_documents({_key(row, row.epoch + 1, fact): pack(True)})


def _key(row: RunRow, epoch: int, fact: str) -> str:
    return f"trial:{row.run_id}:{epoch}:{fact}"
