"""Group commit: the runs that are ready to commit share one append, and so one sync."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from ..journal import end_tasks, start_task
from ..specs import RunRow, Store, StoreError
from .threads import still_running

if TYPE_CHECKING:
    from .journal import Journal

_LONGEST_TURN = 0.005  # Seconds for which a lone run may keep the event loop to itself.
_LAST_TRY = 2.0  # Seconds that closing spends on results that the store has not taken.

logger = logging.getLogger("salvor")


@dataclass(eq=False)
class _Unreleased:
    """A run that could not be released by a commit. Releasing it says that nothing goes on here."""

    run_id: str
    epoch: int
    results: list[bytes]  # Messages to post first.
    writes: Sequence[int]  # Intents whose threads must end first.


class Writer:
    """One for each open store."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.journals: dict[str, Journal] = {}  # The runs that this driver owns or is creating.
        self._queue: list[Journal] = []
        self._batch: list[Journal] = []
        self._flushing = False
        self._idle: asyncio.Future[None] | None = None  # What the flushing task last slept on.
        self._last_yield = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unreleased: list[_Unreleased] = []
        self._releasing = asyncio.Lock()

    def commit_now(self, journal: Journal) -> bool:
        """Append in place if there is nobody to share with. That saves two turns of the loop."""
        if len(self.journals) > 1 or self._flushing:
            return False
        if monotonic() - self._last_yield > _LONGEST_TURN:
            return False
        try:
            results = self.store.append_now([journal.seal()])
        except Exception as error:
            journal.settle(error)
            return False
        if results is None:
            self.enqueue(journal)
            return False
        journal.settle(results[0])
        return results[0] is None

    def enqueue(self, journal: Journal) -> None:
        self._queue.append(journal)
        if not self._flushing:
            self._flushing = True
            if self._idle is None:
                self.spawn(self._flush(), self._give_up)
            elif not self._idle.done():
                self._idle.set_result(None)

    def spawn(
        self, work: Coroutine[Any, Any, None], on_error: Callable[[BaseException], None]
    ) -> None:
        async def guarded() -> None:
            try:
                await work
            except BaseException as error:
                on_error(error)

        def never_started() -> None:
            work.close()
            on_error(asyncio.CancelledError())

        task = start_task(guarded(), never_started, Context())  # It serves every run alike.
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def acquire(self, run_id: str) -> RunRow | None:
        if any(run.run_id == run_id for run in self._unreleased):
            await self.retry_releases()
        return await self.store.acquire(run_id)

    async def abandon_ownership(
        self, run_id: str, epoch: int, results: Sequence[bytes] = (), writes: Sequence[int] = ()
    ) -> None:
        """Let go of a run that could not be released by a commit."""
        self._unreleased.append(_Unreleased(run_id, epoch, list(results), writes))
        await self.retry_releases()

    async def retry_releases(self) -> None:
        with suppress(StoreError):  # A store that is still down is tried again later.
            async with self._releasing:
                for run in list(self._unreleased):
                    while run.results:
                        await self.store.post(run.run_id, run.results[0])
                        del run.results[0]
                    if not any(still_running((run.run_id, seq)) for seq in run.writes):
                        await self.store.release(run.run_id, run.epoch)
                        self._unreleased.remove(run)

    async def close(self) -> None:
        if any(run.results for run in self._unreleased):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.retry_releases(), _LAST_TRY)
        for run in (run for run in self._unreleased if run.results):
            logger.warning("Run %s has results that could not be stored", run.run_id)
        await end_tasks(self._tasks)

    async def _flush(self) -> None:
        while True:
            while self._queue:
                self._batch, self._queue = self._queue, []
                await self._append(self._batch)
            self._batch, self._flushing, self._last_yield = [], False, monotonic()
            self._idle = asyncio.get_running_loop().create_future()
            await self._idle

    def _give_up(self, error: BaseException) -> None:
        """Nobody else would wake the runs that wait for these commits."""
        waiting = self._batch + self._queue
        self._batch, self._queue, self._flushing, self._idle = [], [], False, None
        for journal in waiting:
            journal.fail(error)

    async def _append(self, batch: list[Journal]) -> None:
        commits = [journal.seal() for journal in batch]
        try:
            results = self.store.append_now(commits) or await self.store.append(commits)
        except Exception as error:
            for journal in batch:
                journal.settle(error)
        else:
            for journal, result in zip(batch, results, strict=True):
                journal.settle(result)
