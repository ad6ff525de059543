"""How far a schedule has come, as the store has it, and which ticks are owed a run.

A schedule has one claim. The commit that creates a tick's run also changes that claim, and only if
nobody else has, so ticks start once and in order, whichever worker gets there and wherever one
dies. Nothing is written for a tick that starts nothing: the claim says when the last run started,
and that run says when it ended, so every worker finds the same ticks to have overlapped it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from ....journal import Summary
from ....log import SECOND, State, TamperEvident, pack, parse_time, unpack
from ....specs import ClaimChange, RunQuery, RunRow, Store
from ....values import hash_value
from .settings import SCHEDULE_LABEL, TICK_LABEL, Schedule, run_id_of

ON_TIME = 60 * SECOND  # How late a worker that was up may get to a tick without having missed it.

_DEFAULT_AGE = 600 * SECOND
_MOST_QUEUED = 100


@dataclass(frozen=True)
class Mark:
    """The value of a schedule's claim."""

    tick: int  # The last that started a run.
    through: int  # When it did. Every tick until then is done with, or in `owed`.
    owed: Sequence[int] = ()
    ended: int | None = None  # When that run ended, once it has been deleted.

    def replacing(self, name: str, stored: bytes | None) -> ClaimChange:
        return ClaimChange(_claim_key(name), pack(vars(self)), guarded=True, expected=stored)


@dataclass(frozen=True)
class Progress:
    """One reading of the store, taken at `now`."""

    schedule: Schedule
    now: int
    since: int  # When a worker first had the schedule with this timing.
    stored: bytes | None
    mark: Mark | None
    last_run: RunRow | None

    @classmethod
    async def read(cls, store: Store, schedule: Schedule, since: int, now: int) -> Progress:
        stored = await store.claim(_claim_key(schedule.name))
        mark = Mark(**unpack(stored)) if stored else await _mark_from_runs(store, schedule)
        rows = await store.runs(RunQuery(run_id=schedule.run_id(mark.tick))) if mark else ()
        return cls(schedule, now, since, stored, mark, rows[0] if rows else None)

    @property
    def through(self) -> int:
        return max(self.since, self.mark.through) if self.mark else self.since

    @property
    def must_wait(self) -> bool:
        """Whether the last run keeps the next from starting."""
        row = self.last_run
        return self.schedule.overlap != "allow" and row is not None and _end_of(row) is None

    @property
    def busy_until(self) -> int:
        """Ticks after `through`, and up to this time, overlapped the last run."""
        if self.mark is None or self.schedule.overlap == "allow":
            return self.through
        ended = self.mark.ended if self.last_run is None else _end_of(self.last_run)
        return self.now if self.must_wait else min(max(ended or 0, self.through), self.now)

    def owed(self, up_since: int) -> list[int]:
        """The ticks that are to start, oldest first, for a worker that has been up since then."""
        schedule, busy_until = self.schedule, self.busy_until
        owed = list(self.mark.owed) if self.mark else []
        most = max(_MOST_QUEUED, schedule.catch_up or 0)
        if schedule.overlap == "queue":
            owed += self._ticks(self.through, busy_until, most)
        on_time = self._ticks(max(busy_until, up_since, self.now - ON_TIME), self.now, most)
        count = 1 if schedule.catch_up is None else schedule.catch_up
        latest = self._ticks(max(busy_until, self._oldest(up_since)), self.now, count)
        return sorted({*owed, *on_time, *latest})[-most:]

    def _oldest(self, up_since: int) -> int:
        """The time until which missed ticks are too old to catch up on."""
        if self.schedule.catch_up_seconds is not None:
            return self.now - int(self.schedule.catch_up_seconds * SECOND)
        return min(up_since, self.now - _DEFAULT_AGE) if self.schedule.catch_up is None else 0

    def _ticks(self, after: int, until: int, most: int) -> list[int]:
        ticks = takewhile(lambda tick: tick > after, self.schedule.cron.until(until))
        return list(islice(ticks, most)) if until > after else []


async def first_seen(store: Store, schedule: Schedule) -> int | None:
    key = _since_key(schedule)
    stored = (await store.documents(key)).get(key)
    return None if stored is None else int(unpack(stored))


async def register(store: Store, schedule: Schedule, now: int) -> int:
    """Note that a worker has this schedule. Returns the time after which its ticks count."""
    while (since := await first_seen(store, schedule)) is None:
        has_claim = await store.claim(_claim_key(schedule.name))
        earlier = None if has_claim else await _mark_from_runs(store, schedule)
        await store.put_documents({_since_key(schedule): pack(earlier.tick if earlier else now)})
    return since


async def before_deleting(store: Store, row: RunRow) -> list[ClaimChange]:
    """The change that keeps the end of a schedule's last run known, if this is that run."""
    name = row.labels.get(SCHEDULE_LABEL)
    if name is None or not (stored := await store.claim(_claim_key(name))):
        return []
    mark = Mark(**unpack(stored))
    if row.run_id != run_id_of(name, mark.tick):  # Its children and forks may have its labels.
        return []
    return [replace(mark, ended=_end_of(row)).replacing(name, stored)]


async def _mark_from_runs(store: Store, schedule: Schedule) -> Mark | None:
    """Runs that were imported, or that release 0.1.0 started, come without the claim."""
    query = RunQuery(labels={SCHEDULE_LABEL: schedule.name}, newest_first=True, limit=20)
    rows = await store.runs(query)
    ticks = [t for row in rows if (t := _tick_of(row)) and row.run_id == schedule.run_id(t)]
    return Mark(max(ticks), max(ticks)) if ticks else None


def _tick_of(row: RunRow) -> int | None:
    with suppress(ValueError):
        return parse_time(row.labels.get(TICK_LABEL, ""))
    return None


def _end_of(row: RunRow) -> int | None:
    """When the run stopped being able to act in this store, or None if it has not."""
    try:
        summary = Summary.of(row)
    except TamperEvident:  # Nothing shows that it has ended, until it is deleted.
        return None
    over = State(summary.state).terminal and not (summary.writing and row.driven)
    return summary.updated_at if over or summary.custody else None


def _claim_key(name: str) -> str:
    return "schedule:" + hash_value(name)


def _since_key(schedule: Schedule) -> str:
    timing = [schedule.name, schedule.cron.expression, schedule.cron.timezone]
    return "schedule:" + hash_value(timing)
