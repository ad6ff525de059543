"""One drive's care for its children, in a task beside the run's lanes.

While the minder is at work the run does not park, so the ends of its children reach live lanes and
cost no replay. How long that is depends on who drives the parent:

- **A caller** waits anyway. It stays until every descendant rests, and drives the children that no
  worker takes.
- **A worker** parks a parent with a short log at once. It keeps one with a long log until there has
  been no news for several times what a replay would cost, so replays take a bounded share of the
  time. Meanwhile the parent gives up its place in the worker.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any

from ...context import ChildProgram, Execution, Funds, Phase, rest
from ...journal import (
    ChildEnded,
    Command,
    Journal,
    Stop,
    Summary,
    deletion_key,
    unborn_key,
)
from ...log import FORMAT, Event, TamperEvident
from ...specs import ClaimChange, RunExists
from ...values import Json
from ..programs.child_code import ChildCode, Prepared
from ..relatives import end_of, has_ended, lost_end, row_of, state_of
from .family import Family

_AT_ONCE = 64  # Children that a caller drives at once.
_SHORT_LOG = 200  # Events.
_PATIENCE, _MOST_PATIENCE = 0.0005, 30.0  # Seconds without news, for each event and in all.
_LOOK_AGAIN = 0.5  # Seconds after which children that were resting are looked at again.


class Minder(ChildCode):
    """The `ChildRuns` of a live drive. It does nothing in a run that has no relatives."""

    funds: Funds

    def __init__(self, family: Family, journal: Journal, replayed: int, for_caller: bool) -> None:
        super().__init__(family.programs)
        self.funds = Funds(journal, self._send, self._stir)
        self._family, self._journal, self._for_caller = family, journal, for_caller
        self._unreplayed = journal.state.next_seq - replayed  # What a checkpoint spares a drive.
        self._execution: Execution | None = None
        self._task: asyncio.Task[None] | None = None
        self._context = copy_context()  # The driver's, and not that of the lane that stirs it.
        self._stirred = asyncio.Event()
        self._outbox: deque[tuple[str, Command]] = deque()
        self._queue: deque[str] = deque()
        self._attended: dict[str, asyncio.Task[None]] = {}
        self._given_up: set[str] = set()
        self._changed = False  # Since all the open children were last queued.
        self._news_at = 0.0

    def attach(self, execution: Execution) -> None:
        self._execution = execution

    def go_live(self) -> None:
        self._journal.on_news = self._hear
        children = self._journal.state.children
        if children.open or children.report:
            self.funds.resend()
            self._stir()

    async def close(self) -> None:
        """After the drive. A child that has ended gets to finish, and the others are stopped."""
        execution, self._execution = self._execution, None
        journal, tasks = self._journal, [*self._attended.values(), *filter(None, [self._task])]
        journal.on_news = bool
        for child, task in self._attended.items():
            if child in journal.state.children.open:
                task.cancel()
        if tasks:
            self._stirred.set()
            await asyncio.wait(tasks)
        if execution and execution.scheduler.phase is not Phase.REPLAYING:
            if journal.state.terminal is None and not journal.release.runnable:
                self.funds.give_back()
            try:
                await self._flush()
            except (Stop, Exception):  # The next drive sends them.
                journal.deliver(None)
        del self.funds  # It refers back to this, and a cycle would wait for the collector.

    # For `ctx.start` and `ctx.join`

    def lend(self, child: str, program: ChildProgram) -> None:
        if child in self._journal.state.children.open:
            super().lend(child, program)

    async def create(self, child: str, program: ChildProgram, head: Mapping[str, Json]) -> None:
        assert isinstance(program, Prepared)
        family, code = self._family, program.program
        payload = {**family.programs.head_fields(code), **head, "format": FORMAT}
        first: Event[Any] = Event(child, 0, family.clock.now(), code.head_kind, payload)
        guards = [ClaimChange(key(child), None, True) for key in (deletion_key, unborn_key)]
        with suppress(RunExists):
            await family.drivers.submit(
                child, lambda d: d.create(code, [first], guards, True, None)
            )
        self.lend(child, program)
        self._queue.append(child)
        self._stir()

    async def end_of(self, child: str) -> Mapping[str, Json] | None:
        store, head = self._family.store, self._journal.state.head
        if head is None or (row := await row_of(store, child)) is None or not has_ended(row):
            return None
        parent = Summary.of(row).parent  # A fork may join again a child that its origin joined.
        is_own = parent == head.run_id or (parent and "forked_from" in head.payload)
        return end_of(await state_of(store, row)) if is_own else None

    # The task

    def _send(self, run_id: str, command: Command) -> None:
        self._outbox.append((run_id, command))
        self._stir()

    def _hear(self) -> bool:
        if heard := self._stir():
            self.funds.wake_lanes()
        return heard

    def _stir(self) -> bool:
        """Have the task look at everything again. False if the drive is over."""
        if self._execution is None or (scheduler := self._execution.scheduler).halted:
            return False
        self._changed, self._news_at = True, monotonic()
        self._stirred.set()
        if self._task is None:
            scheduler.hold()
            self._task = asyncio.create_task(
                self._run(self._execution), context=self._context.copy()
            )
        return True

    async def _run(self, execution: Execution) -> None:
        scheduler = execution.scheduler
        try:
            while not scheduler.halted:
                self._stirred.clear()
                self.funds.serve()
                await self._flush()
                stay = self._watch if self._for_caller else self._linger
                if not (scheduler.halted or await stay() or self._stirred.is_set()):
                    break
        except Stop:
            pass
        except Exception as error:
            scheduler.halt(error)
        finally:
            self._task = None
            scheduler.lane_stopped()

    async def _flush(self) -> None:
        while count := len(self._outbox):
            await self._journal.commit(alone=False)
            for _ in range(count):
                run_id, command = self._outbox[0]
                await self._family.tell(run_id, command)
                self._outbox.popleft()
                self._queue.append(run_id)

    async def _linger(self) -> bool:
        """For a worker: wait for news. False once the run should park."""
        state = self._journal.state
        events = state.next_seq - max(self._unreplayed, state.restart.seq if state.restart else 0)
        self._queue.clear()
        if not state.children.open or events <= _SHORT_LOG:
            return False
        left = self._news_at + min(events * _PATIENCE, _MOST_PATIENCE) - monotonic()
        if left > 0:
            await rest(self._journal.run_id, self._await_stir(min(left, _LOOK_AGAIN)))
        return left > 0

    async def _watch(self) -> bool:
        """For a caller: attend to the children until something happens. False once all rest."""
        if not (children := self._journal.state.children.open):
            self._queue.clear()
            return False
        while self._queue and len(self._attended) < _AT_ONCE:
            child = self._queue.popleft()
            if child in children and child not in self._attended and child not in self._given_up:
                self._attended[child] = asyncio.create_task(self._attend(child))
        if self._attended:
            await self._await_stir(_LOOK_AGAIN)
            if not (self._stirred.is_set() or self._queue):
                self._queue.extend(children)
            return True
        if changed := self._changed:
            self._changed = False
            self._queue.extend(children)
        else:
            await self._journal.commit(alone=False, force=True)  # This reads its mail.
        return changed

    async def _await_stir(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._stirred.wait()

    async def _attend(self, child: str) -> None:
        try:
            if await self._family.attend(child):
                self._changed = True
            if child in self._journal.state.children.open:
                await self._fetch_end(child)
        except TamperEvident:
            self._given_up.add(child)
        except Stop:
            pass
        except Exception as error:
            if self._execution is not None:
                self._execution.scheduler.halt(error)
        finally:
            self._attended.pop(child, None)
            self._stirred.set()

    async def _fetch_end(self, child: str) -> None:
        """Take the end of a child that cannot send it, such as one that was deleted."""
        store, journal = self._family.store, self._journal
        if (row := await row_of(store, child)) is None:
            if await store.claim(deletion_key(child)):
                journal.apply(ChildEnded(lost_end(child, "it was deleted")))
        elif has_ended(row) and not Summary.of(row).custody:
            await journal.commit(alone=False, force=True)
            if child in journal.state.children.open:
                journal.apply(ChildEnded(end_of(await state_of(store, row))))
        elif not row.driven and row.listing.due_at == 0 and Summary.of(row).held:
            self._given_up.add(child)
