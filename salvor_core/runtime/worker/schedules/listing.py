"""Schedules as callers see them. Listing needs the settings, and none of their code."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from ....log import to_datetime
from ....specs import Config, Store
from ....values import Json, to_json
from ...queries import info_of
from .progress import ON_TIME, Progress, first_seen
from .settings import Schedule, read_schedules


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule, its next tick, and what became of its last. Times are in its time zone."""

    name: str
    cron: str
    timezone: str
    run: str
    overlap: str
    next_tick: datetime | None
    last_tick: datetime | None  # None until a tick has come since a worker first had it.
    outcome: str | None  # The state of that tick's run, or deleted, skipped, queued, due or missed.
    last_run_id: str | None  # The latest run that it started, which may be an earlier tick's.
    queued: int  # Ticks that wait for that run to end.

    def to_dict(self) -> dict[str, Json]:
        return dict(to_json(vars(self)))


async def list_schedules(store: Store | None, config: Config, now: int) -> list[ScheduleInfo]:
    """`store` is None if it has not been made yet."""
    found = []
    for schedule in read_schedules(config):
        if store is None:
            found.append(_describe(Progress(schedule, now, now, None, None, None)))
        else:
            since = await first_seen(store, schedule)
            since = now if since is None else since
            found.append(_describe(await Progress.read(store, schedule, since, now)))
    return found


def _describe(progress: Progress) -> ScheduleInfo:
    schedule, mark, now = progress.schedule, progress.mark, progress.now
    last = next(schedule.cron.until(now), None)
    if last is None or last <= progress.since:
        last = mark.tick if mark else None
    owed = progress.owed(up_since=now)
    return ScheduleInfo(
        name=schedule.name,
        cron=schedule.cron.expression,
        timezone=schedule.cron.timezone,
        run=schedule.run,
        overlap=schedule.overlap,
        next_tick=_local(schedule, next(schedule.cron.after(now), None)),
        last_tick=_local(schedule, last),
        outcome=None if last is None else _outcome(progress, last, owed),
        last_run_id=schedule.run_id(mark.tick) if mark else None,
        queued=len(owed) if progress.must_wait else 0,
    )


def _outcome(progress: Progress, tick: int, owed: list[int]) -> str:
    if progress.mark and tick == progress.mark.tick:
        return info_of(progress.last_run).state.value if progress.last_run else "deleted"
    if tick in owed:
        return "queued" if progress.must_wait else "due"
    if tick <= progress.busy_until:
        return "skipped"
    return "due" if tick > progress.now - ON_TIME else "missed"


def _local(schedule: Schedule, at: int | None) -> datetime | None:
    return None if at is None else to_datetime(at).astimezone(schedule.cron.zone)
