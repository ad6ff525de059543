"""Finding due runs, when some of them are runs that this worker cannot drive.

Such a run stays due, for the sake of other workers, and it is older than whatever comes next. So
a run that failed here is *skipped* for a while. After that it is *doubtful*, as is every run of a
program that this worker was found to lack, and gets only the room that other runs leave.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from ...journal import MISSING_DEPENDENCY_CODES, OwnershipLost, Summary
from ...log import TamperEvident
from ...specs import Clock, RunRow, Store, StoreError
from ...values import SalvorError
from .places import Places
from .queues import Source

_PAGE = 200
_RETRY_SKIPPED = 60.0  # Seconds before this worker looks again at a run that it could not drive.
_RETRY_SOON = 1.0  # The same, if the trouble was the store's. Also the least between long scans.
_FORGET_AFTER = 3600.0

Start = Callable[[Sequence[RunRow], str], Awaitable[None]]


class Failures:
    """The runs and programs that this worker could not drive."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[int, float, bool]] = {}  # Log length, until when, if lasting.
        self._programs: set[tuple[str, str] | None] = set()

    def add(self, row: RunRow, error: BaseException) -> None:
        lasting = not isinstance(error, StoreError | OwnershipLost)
        if isinstance(error, SalvorError) and error.code in MISSING_DEPENDENCY_CODES:
            self._programs.add(_program_of(row))
        self._runs.pop(row.run_id, None)  # So that the oldest come first.
        now = monotonic()
        while (first := next(iter(self._runs), None)) and self._runs[first][
            1
        ] < now - _FORGET_AFTER:
            del self._runs[first]
        if row.listing.due_at is not None:
            until = now + (_RETRY_SKIPPED if lasting else _RETRY_SOON)
            self._runs[row.run_id] = row.next_seq, until, lasting

    def clear(self, row: RunRow) -> None:
        self._runs.pop(row.run_id, None)
        if self._programs:
            self._programs.discard(_program_of(row))

    def is_skipped(self, row: RunRow) -> bool:
        length, until, _ = self._runs.get(row.run_id, (0, 0.0, False))
        return length == row.next_seq and monotonic() < until

    def is_doubtful(self, row: RunRow) -> bool:
        length, _, lasting = self._runs.get(row.run_id, (0, 0.0, False))
        if lasting and length == row.next_seq:
            return True
        return bool(self._programs) and _program_of(row) in self._programs


class Backlog:
    """The due runs of one source."""

    def __init__(
        self, source: Source, store: Store, clock: Clock, places: Places, failures: Failures
    ) -> None:
        self._source, self._store, self._clock = source, store, clock
        self._places, self._failures = places, failures
        # Reading past many doubtful runs is slow, so most looks begin after them.
        self._floor: int | None = None
        self._floor_until = 0.0
        self._has_doubtful = False
        self._retry_after: int | None = None  # How far the doubtful ones have had their turn.

    def rewind(self) -> None:
        """Have the next look read everything."""
        self._floor = self._retry_after = None

    async def start_sound(self, start: Start) -> None:
        """Offer `start` the runs that nothing speaks against, oldest first, while there is room."""
        failures, began = self._failures, monotonic()
        if began >= self._floor_until:
            self._floor = None
        after, leading = self._floor, self._floor is None
        while (room := self._places.room(self._source.queue)) > 0:
            limit = min(_PAGE, room + 8) if after is None else _PAGE
            rows = await self._page(after, limit)
            ready = [row for row in rows if not failures.is_skipped(row)]
            sound = [row for row in ready if not failures.is_doubtful(row)]
            self._has_doubtful |= len(sound) < len(ready)
            await start(sound, self._source.queue)
            if len(rows) < limit:
                return
            after, leading = rows[-1].position, leading and not sound
            if leading and limit == _PAGE:
                self._floor = after
                self._floor_until = monotonic() + max(_RETRY_SOON, 10 * (monotonic() - began))

    async def start_doubtful(self, start: Start) -> None:
        """Offer `start` the next few doubtful runs, if there is room to spare."""
        failures, queue = self._failures, self._source.queue
        while self._has_doubtful and (room := self._places.room(queue)) > 0:
            rows = await self._page(self._retry_after, _PAGE)
            turn = [r for r in rows if failures.is_doubtful(r) and not failures.is_skipped(r)]
            await start(turn[:room], queue)
            if turn:
                self._retry_after = turn[:room][-1].position
                return
            self._has_doubtful = len(rows) == _PAGE
            self._retry_after = rows[-1].position if self._has_doubtful else None

    async def _page(self, after: int | None, limit: int) -> Sequence[RunRow]:
        query = self._source.query(self._clock.now())
        query.after, query.limit = after, limit
        if after is not None:
            await asyncio.sleep(0)  # A quick store never yields, and runs share the loop.
        return await self._store.runs(query)


def _program_of(row: RunRow) -> tuple[str, str] | None:
    try:
        summary = Summary.of(row)
    except TamperEvident:
        return None
    return summary.kind, summary.program
