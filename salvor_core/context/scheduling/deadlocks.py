"""Noticing lanes that wait for one another, through a lock or a queue of the flow's own.

A lane that parks keeps its locks, so the lanes behind it would wait for ever. Salvor cannot see
what a lane's own code waits for. It can see that no operation is under way and nothing changes.
"""

import asyncio

from ...journal import awaited_frames, awaits_thread
from ...specs import Store
from ..errors import ContextError
from .lane import Lane
from .scheduler import Scheduler

# In looks, a second apart. A lane may hold a lock through a short sleep, of up to five seconds.
_TIMEOUT = 7
_LONG_TIMEOUT = 300  # If there is a sign that something else may yet let the lanes go on.


class Watchdog:
    """Halts a drive whose lanes have all been idle, outside any operation, for too long."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._progress: object = None
        self._idle_looks = 0

    def look(self) -> None:
        scheduler, journal = self._scheduler, self._scheduler.journal
        progress = (
            scheduler.cursor.next and scheduler.cursor.next.seq,
            journal and journal.state.next_seq,
        )
        lanes = (lane for lane in scheduler.lanes.values() if isinstance(lane, Lane))
        unblocked = [lane for lane in lanes if scheduler.blocked(lane) is None]
        idle = len(scheduler.lanes) > 1 and unblocked and not any(lane.busy for lane in unblocked)
        self._idle_looks = self._idle_looks + 1 if idle and progress == self._progress else 0
        self._progress = progress
        if self._idle_looks < _TIMEOUT or (
            self._idle_looks < _LONG_TIMEOUT and self._may_go_on(unblocked)
        ):
            return
        names = ", ".join(lane.name for lane in unblocked[:10])
        scheduler.halt(
            ContextError(
                f"In run {scheduler.run_id}, branches wait for each other, or for something that is"
                f" not an operation: nothing has moved for {self._idle_looks} s (lanes {names})."
                " Take the lock, semaphore, queue or event out of the flow, use concurrency= or"
                " after= of ctx.map instead, and recover the run."
            )
        )

    def _may_go_on(self, lanes: list[Lane]) -> bool:
        journal = self._scheduler.journal
        if journal and journal.committer.others_are_calling(journal.run_id):
            return True  # They may hold a semaphore that runs share.
        return any(lane.task is not None and _ends_by_itself(lane.task) for lane in lanes)


def _ends_by_itself(task: asyncio.Task[object]) -> bool:
    """A short sleep does not count, since that is how code polls for another lane."""
    return awaits_thread(task) or any(
        isinstance(frame.f_locals.get("self"), Store)
        or (frame.f_code is asyncio.sleep.__code__ and frame.f_locals["delay"] > 1)
        for frame in awaited_frames(task)
    )
