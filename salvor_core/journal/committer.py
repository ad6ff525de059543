"""Group commit: the runs that are ready to commit share one append, and so one sync.

An append ends in one of three ways. If it lands, the journal is told so. If the store refuses it,
the journal repairs the cause and queues again. If it raises, nobody knows whether it landed, so the
same commit is sent again until the store says.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from time import monotonic
from typing import Any, NamedTuple, Protocol

from ..log import RunState
from ..specs import (
    Clock,
    Commit,
    Fenced,
    MailWaiting,
    Observer,
    Refusal,
    RunRow,
    Store,
    StoreError,
    StoreUnavailable,
)
from ..values import describe_exception
from .commands import AttemptStopped
from .loading import LogCache
from .running import still_running
from .tasks import end_tasks, start_task

_LONGEST_TURN = 0.005  # Seconds for which a lone run may keep the event loop to itself.
_OUTAGE_TIMEOUT = 60.0  # Seconds for which a store that is unavailable is tried again, at least.
_CLOSE_TIMEOUT = 2.0  # Seconds that closing spends on results that the store has not taken.

logger = logging.getLogger("salvor")


class PendingCommit(Protocol):
    """A journal, as the committer sees it."""

    run_id: str
    state: RunState

    def prepare(self) -> Commit:
        """Its next commit. It gives the same one until that is acknowledged or repaired."""

    def acknowledge(self) -> None: ...

    async def repair(self, refusal: Refusal) -> None:
        """Take the commit back and remove the cause of the refusal, or raise."""

    def fail(self, error: BaseException) -> None: ...

    def has_unsaved_results(self) -> bool:
        """Whether giving up would lose the outcome of a call that has started."""


class MailUncertain(MailWaiting):
    """A commit that may have landed had emptied the mailbox, so what is there now may be new."""


class _DeferredRelease(NamedTuple):
    """A run that is still owned here. Releasing it says that none of its code is running."""

    run_id: str
    epoch: int
    results: list[bytes]  # Commands to post first.
    writes: Sequence[int]  # Intents whose threads must end first.


class GroupCommitter:
    """Makes the commits of every run that this process owns in one store."""

    def __init__(self, store: Store, clock: Clock, on_commit: Observer = lambda _: None) -> None:
        self.store, self.clock, self.on_commit = store, clock, on_commit
        self.cache = LogCache()
        self._journals: dict[str, PendingCommit] = {}
        self._queue: list[PendingCommit] = []
        self._batch: list[PendingCommit] = []
        self._flushing = False
        self._idle: asyncio.Future[None] | None = None  # What the flushing task last slept on.
        self._last_yield = 0.0
        self._outages: dict[PendingCommit, tuple[int, float]] = {}  # Retries, and when to give up.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._deferred: list[_DeferredRelease] = []
        self._releasing = asyncio.Lock()

    def register(self, journal: PendingCommit) -> None:
        self._journals[journal.run_id] = journal

    def unregister(self, journal: PendingCommit) -> None:
        self._outages.pop(journal, None)
        if self._journals.get(journal.run_id) is journal:
            del self._journals[journal.run_id]

    def others_are_calling(self, run_id: str) -> bool:
        return any(each.state.calls for each in self._journals.values() if each.run_id != run_id)

    def committing(self) -> dict[str, RunState]:
        """The runs whose commits are queued or in flight."""
        return {journal.run_id: journal.state for journal in self._batch + self._queue}

    def submit(self, journal: PendingCommit, alone: bool = False) -> bool:
        """Queue a commit. One with nobody to share with is made in place; True if that landed."""
        alone = alone and len(self._journals) <= 1 and not self._flushing
        if alone and monotonic() - self._last_yield <= _LONGEST_TURN:
            commit = None
            try:
                results = self.store.append_now([commit := journal.prepare()])
            except Exception as error:
                return self._conclude(journal, commit, error)
            if results is not None:
                return self._conclude(journal, commit, results[0])
        self._queue.append(journal)
        if not self._flushing:
            self._flushing = True
            if self._idle is None:
                self.spawn(self._flush(), self._give_up)
            elif not self._idle.done():
                self._idle.set_result(None)
        return False

    def spawn(
        self, work: Coroutine[Any, Any, None], on_error: Callable[[BaseException], None]
    ) -> None:
        """Start a task that ends, at the latest, when the committer closes."""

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
        if any(run.run_id == run_id for run in self._deferred):
            await self.retry_releases()
        return await self.store.acquire(run_id)

    async def release_later(
        self, run_id: str, epoch: int, results: Sequence[bytes] = (), writes: Sequence[int] = ()
    ) -> None:
        """Let go of a run that no commit could release, once the store works and nothing runs."""
        self._deferred.append(_DeferredRelease(run_id, epoch, list(results), writes))
        await self.retry_releases()

    async def retry_releases(self) -> None:
        with suppress(StoreError):  # A store that is still down is tried again later.
            async with self._releasing:
                for run in list(self._deferred):
                    while run.results:
                        await self.store.post(run.run_id, run.results[0])
                        del run.results[0]
                    if not any(still_running((run.run_id, seq)) for seq in run.writes):
                        await self.store.release(run.run_id, run.epoch)
                        self._deferred.remove(run)

    def report_when_stopped(self, run_id: str, write: int) -> None:
        """Tell a run when its write's thread ends, which no other process can see."""

        async def report() -> None:
            while still_running((run_id, write)):
                await asyncio.sleep(0.05)
            command = AttemptStopped(write, at=self.clock.now())
            while True:
                with suppress(StoreUnavailable):
                    await self.store.post(run_id, command.to_bytes())
                    return
                await asyncio.sleep(1)

        self.spawn(report(), lambda _: None)

    async def close(self) -> None:
        if any(run.results for run in self._deferred):
            with suppress(TimeoutError):
                await asyncio.wait_for(self.retry_releases(), _CLOSE_TIMEOUT)
        for run in (run for run in self._deferred if run.results):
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

    async def _append(self, batch: list[PendingCommit]) -> None:
        commits = [journal.prepare() for journal in batch]
        results: Sequence[Exception | None]
        try:
            results = self.store.append_now(commits) or await self.store.append(commits)
        except Exception as error:
            results = [error] * len(commits)
        for journal, commit, result in zip(batch, commits, results, strict=True):
            self._conclude(journal, commit, result)

    def _give_up(self, error: BaseException) -> None:
        """Fail the runs that wait for these commits, since nobody else would wake them."""
        waiting = self._batch + self._queue
        self._batch, self._queue, self._flushing, self._idle = [], [], False, None
        for journal in waiting:
            journal.fail(error)

    def _conclude(
        self, journal: PendingCommit, commit: Commit | None, problem: Exception | None
    ) -> bool:
        if problem is None:
            if self._outages:
                self._outages.pop(journal, None)
            journal.acknowledge()
        elif commit is None:  # It could not even be prepared.
            journal.fail(problem)
        else:
            self.spawn(self._recover(journal, commit, problem), journal.fail)
        return problem is None

    async def _recover(self, journal: PendingCommit, commit: Commit, problem: Exception) -> None:
        refusal = (
            problem if isinstance(problem, Refusal) else await self._retry(journal, commit, problem)
        )
        repeats_a_release = journal in self._outages and commit.release and not commit.record
        if isinstance(refusal, Fenced) and repeats_a_release:  # Only the first reply was lost.
            await self.release_later(commit.run_id, commit.epoch)  # In case it was taken away.
            refusal = None
        if refusal is None:
            self._conclude(journal, commit, None)
        else:
            await journal.repair(refusal)
            self.submit(journal)

    async def _retry(
        self, journal: PendingCommit, commit: Commit, error: Exception
    ) -> Refusal | None:
        """After an append that raised: find out whether it landed, and make it again if not."""
        retries, give_up_at = self._outages.get(journal, (0, monotonic() + _OUTAGE_TIMEOUT))
        while (
            monotonic() < give_up_at or journal.has_unsaved_results()
            if isinstance(error, StoreUnavailable)
            else retries < 2
        ):
            await asyncio.sleep(min(0.01 * 2**retries, 1.0))
            retries = min(retries + 1, 10)
            self._outages[journal] = retries, give_up_at
            if commit.mail and not commit.record:
                return MailUncertain()  # Made twice, it could consume mail that has come since.
            try:
                refusal = (await self.store.append([commit]))[0]
                return None if refusal is None or await self._has_landed(commit) else refusal
            except Exception as again:
                error = again
        raise StoreError(
            f"Run {commit.run_id} stopped because its log could not be written:"
            f" {describe_exception(error)}. Recover it once the store works again."
        ) from error

    async def _has_landed(self, commit: Commit) -> bool:
        stored = await self.store.read(commit.run_id, commit.seq)
        if not stored or stored[0] != (commit.seq, commit.record):
            return False
        if commit.epoch or commit.release:
            return True
        # The same start, at the same instant, may have made the run for another driver.
        empty = Commit(commit.run_id, 1, commit.next_seq, commit.next_seq, None, commit.summary)
        return not isinstance((await self.store.append([empty]))[0], Fenced)
