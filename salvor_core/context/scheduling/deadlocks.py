"""Noticing lanes that wait for one another, through a lock or a queue of the flow's own.

A lane that parks keeps its locks, so the lanes behind it would wait for ever. Salvor cannot see
what a lane's own code waits for. It can see that no operation is under way and nothing changes.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from ...journal import awaited_frames, awaits_thread
from ...specs import Store
from ..errors import ContextError
from .lane import Lane

if TYPE_CHECKING:
    from .scheduler import Session

# In looks, a second apart. A lane may hold a lock through a short sleep, of up to five seconds.
_PATIENCE = 7
_LONG_PATIENCE = 300  # If there is a sign that something else may yet let the lanes go on.


class Watchdog:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._progress: object = None
        self._idle_looks = 0
        self._look_later()

    def cancel(self) -> None:
        self._timer.cancel()

    def _look_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(1, self._look)

    def _look(self) -> None:
        session, progress = self._session, self._session.progress
        unblocked = [lane for lane in session.lanes.values() if lane.blocked is None]
        idle = len(session.lanes) > 1 and unblocked and not any(lane.busy for lane in unblocked)
        self._idle_looks = self._idle_looks + 1 if idle and progress == self._progress else 0
        self._progress = progress
        if self._idle_looks < _PATIENCE or (
            self._idle_looks < _LONG_PATIENCE and self._may_go_on(unblocked)
        ):
            self._look_later()
            return
        names = ", ".join(lane.name for lane in unblocked[:10])
        session.halt(
            ContextError(
                f"In run {session.run_id}, branches wait for each other, or for something that is"
                f" not an operation: nothing has moved for {self._idle_looks} s (lanes {names})."
                " Take the lock, semaphore, queue or event out of the flow, use concurrency= or"
                " after= of ctx.map instead, and recover the run."
            )
        )

    def _may_go_on(self, lanes: list[Lane]) -> bool:
        if self._session.others_are_calling:  # They may hold a semaphore that runs share.
            return True
        return any(lane.task is not None and _ends_by_itself(lane.task) for lane in lanes)


def _ends_by_itself(task: asyncio.Task[object]) -> bool:
    """A short sleep does not count, since that is how code polls for another lane."""
    return awaits_thread(task) or any(
        isinstance(frame.f_locals.get("self"), Store)
        or (frame.f_code is asyncio.sleep.__code__ and frame.f_locals["delay"] > 1)
        for frame in awaited_frames(task)
    )
