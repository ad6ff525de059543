"""What passes between a run and its relatives, whether or not any of them is being driven.

No commit spans two runs, so an end is *announced* in a second step: the run's open children are
abandoned, and its parent gets mail. Until that is done the run stays due, so whoever takes it after
a crash announces it again. Both steps are safe to repeat.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from ...context import standing_still
from ...journal import (
    MISSING_DEPENDENCY_CODES,
    Abandon,
    BudgetReport,
    ChildEnded,
    Command,
    Ending,
    Journal,
    Outcome,
    Stop,
    Summary,
    UnknownRun,
    WrongState,
    deletion_key,
    find_row,
    head_of,
    release_for,
    unborn_key,
)
from ...log import SECOND, AnyEvent, Head, State, TamperEvident, kinds, wait_kind
from ...specs import ClaimChange, Clock, RunRow, Store, StoreError
from ...values import Json, SalvorError, describe_exception, printable
from ..bounded_cache import BoundedCache
from ..offline_replay import Replays
from ..programs.loader import Programs
from ..programs.program import Program
from ..queries import Reader
from ..relatives import end_of, has_ended, open_children, row_of
from ..validation import Request, Send
from ..views import Run

_AT_ONCE = 32  # Children that are abandoned together.
_TRY_AGAIN = 60.0  # Seconds before another try at something that only a person can mend.
_HEAD_START = 0.25  # Seconds that workers get to take a child before its parent's caller does.

logger = logging.getLogger("salvor")


class Drivers(Protocol):
    """The supervisor, as a family uses it."""

    closing: bool

    async def submit(
        self, run_id: str, work: Callable[[Any], Coroutine[Any, Any, Any]]
    ) -> Any | None: ...

    async def acquire_and_drive(
        self, run_id: str, *, drive: bool = True, for_caller: bool = False
    ) -> Run[Any] | None: ...

    async def send(self, run_id: str, request: Request, by: Json, drive: bool) -> object: ...

    def check_mail(self, run_id: str) -> None: ...

    def is_active(self, run_id: str) -> bool: ...


class Family:
    """One for each open runtime."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        programs: Programs,
        reader: Reader,
        replays: Replays,
        drivers: Drivers,
    ) -> None:
        self.store, self.clock, self.programs, self.drivers = store, clock, programs, drivers
        self._reader, self._replays = reader, replays
        self._alone = False  # Whether the last child that was left to workers was not taken.
        self._borrowing: BoundedCache[_Lender] = BoundedCache(256)

    # Ends

    async def close(self, journal: Journal, outcome: Outcome) -> None:
        """Let a run go. If it has ended, its relatives are told first."""
        retry_at = None
        try:
            if outcome.ending is Ending.SET_ASIDE:
                await self._give_back(journal)
            retry_at = await self._announce(journal) if journal.must_announce else None
        finally:
            release = release_for(outcome, journal.release)
            await journal.close(release._replace(retry_at=retry_at) if retry_at else release)

    async def _give_back(self, journal: Journal) -> None:
        """Or its siblings would wait for budget that it holds."""
        head, report = journal.state.head, standing_still(journal.state)
        if head and "parent" in head.payload and report and journal.state.terminal is None:
            journal.record(kinds.BudgetReported, report)
            with suppress(Stop):
                await journal.commit()
                await self.tell(head.payload["parent"], BudgetReport(journal.run_id, report))

    async def _announce(self, journal: Journal) -> int | None:
        """Tell an ended run's relatives. Returns when to try again, if one could not be told."""
        with suppress(Stop):  # Closing the journal raises what stopped it.
            await journal.commit()
            state, told = journal.state, True
            assert state.head is not None and state.terminal is not None
            try:
                if unborn := await self._abandon(state.children.open, journal.run_id):
                    for child in unborn:
                        journal.change_claim(state.terminal, ClaimChange(unborn_key(child), b"1"))
                    await journal.commit(force=True)
                    await self._abandon(unborn, journal.run_id)
                if parent := state.head.payload.get("parent"):
                    told = await self.tell(parent, ChildEnded(end_of(state)))
            except StoreError as error:
                logger.warning("Run %s could not tell its relatives: %s", journal.run_id, error)
                return self.clock.now() + SECOND
            if not told:
                return self.clock.now() + int(_TRY_AGAIN * SECOND)
            journal.mark_announced()
        return None

    async def abandon_below(self, run_id: str) -> None:
        """Stop an abandoned run's descendants now, if its driver has not: it may be in a write."""
        if (row := await row_of(self.store, run_id)) and not self._reader.is_resting(row):
            await self._abandon(await open_children(self.store, row), run_id)
            if (summary := Summary.of(row)).parent or summary.children:
                await self.drivers.acquire_and_drive(run_id, drive=False)  # To announce its end.

    async def tell(self, run_id: str, command: Command) -> bool:
        """Post to a relative, unless it has ended. False if it is not in this store to be told."""
        if (row := await row_of(self.store, run_id)) is None:
            return bool(await self.store.claim(deletion_key(run_id)))
        try:
            if Summary.of(row).custody:
                return False
        except TamperEvident:  # It is being imported, or has to be restored.
            return False
        if not has_ended(row):
            await self.store.post(run_id, command.to_bytes())
            self.drivers.check_mail(run_id)
        return True

    async def _abandon(self, children: Iterable[str], parent: str) -> list[str]:
        """Returns those that do not exist."""
        request, missing = Send(Abandon(f"its parent, run {parent}, has ended")), []
        left = list(children)

        async def work() -> None:
            while left:
                child = left.pop()
                try:
                    with suppress(WrongState):  # It has ended, or is not this store's own.
                        await self.drivers.send(child, request, None, False)
                    if has_ended(await find_row(self.store, child)):
                        await self.abandon_below(child)
                except UnknownRun:
                    missing.append(child)
                except TamperEvident:  # Nothing will drive it.
                    continue

        workers = (work() for _ in range(min(len(left), _AT_ONCE)))
        for error in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
            raise error
        return missing

    # Driving

    async def attend(self, run_id: str) -> bool:
        """See a run and its descendants to rest, driving those that no worker takes.

        Returns whether any had work to do. A run that cannot be driven here is left as it is.
        """
        worked, offered, pause = False, False, 0.005
        while not self.drivers.closing and (row := await row_of(self.store, run_id)):
            if self._reader.is_resting(row):
                if not await self.attend_children(row):
                    break
            elif row.driven or self.drivers.is_active(run_id):
                self._alone &= self.drivers.is_active(run_id)
                await asyncio.sleep(pause := min(2 * pause, 0.25))
            elif not (offered or self._alone):
                offered = True
                await asyncio.sleep(self.clock.settling_time(_HEAD_START))
                self._alone = await row_of(self.store, run_id) == row
            elif not await self._drive(row):
                return False
            worked = True
        return worked

    async def attend_children(self, row: RunRow) -> bool:
        """`attend` below a run that rests. False if it still rests, and so do they."""
        children = [] if has_ended(row) else await open_children(self.store, row)
        for child in children:
            await self.attend(child)
            if await row_of(self.store, row.run_id) != row:
                return True
        return False

    async def pass_up(self, run: Run[Any]) -> Run[Any]:
        """After a caller has driven a child, drive the ancestors that have heard from it."""
        parent, drove = run.parent, False
        while parent is not None and (row := await row_of(self.store, parent)):
            if row.driven or self._reader.is_resting(row) or not await self._drive(row):
                break
            parent, drove = Summary.of(row).parent, True
        return await self._reader.get(run.id) if drove and not run.state.terminal else run

    async def _drive(self, row: RunRow) -> bool:
        try:
            await self.drivers.acquire_and_drive(row.run_id, for_caller=True)
        except Exception as error:  # It shows as that run's `held`.
            logger.warning("Run %s stopped: %s", row.run_id, printable(describe_exception(error)))
            return False
        return True

    # Code

    async def load(self, head: Head) -> Program:
        """A run's program. Code that a parent passed is found again by replaying that parent."""
        try:
            return await self.programs.load(head)
        except SalvorError as error:
            if "parent" not in head.payload or error.code not in MISSING_DEPENDENCY_CODES:
                raise
        if (lender := self._borrowing.get(parent := head.payload["parent"])) is None:
            lender = self._borrowing.put(parent, _Lender())
        async with lender.lock:
            if not self.programs.loans.knows(head.run_id) and monotonic() >= lender.failed_until:
                await asyncio.sleep(lender.rests_until - monotonic())
                began = monotonic()
                try:
                    events = (await self._reader.log(parent))[1]
                    program = await self.load(head_of(events))
                    await self._replays.replay(events, program, with_code=True)
                except Exception:  # The child's own error says what is missing.
                    lender.failed_until = monotonic() + 20 * (monotonic() - began)
                lender.rests_until = monotonic() + 4 * (monotonic() - began)
        return await self.programs.load(head)


class _Lender:
    """Keeps the replays of one parent, for its children's code, to a fraction of the time."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.rests_until = self.failed_until = 0.0


def has_only_news(row: RunRow, journal: Journal, events: Sequence[AnyEvent]) -> bool:
    """Whether a parked run is due only for the ends of children that no lane is waiting for."""
    state = journal.state
    if not (row.unread and events[-1].kind == "ChildRunEnded") or state.children.asking:
        return False
    return (
        row.listing.phase == state.status()
        and state.status() in (State.SUSPENDED, State.SLEEPING)
        and not (state.children.report or Summary.of(row).held)
        and all(event.kind == "ChildRunEnded" for event in events if event.seq >= row.next_seq)
        and all(wait_kind(wait) != "claim" for wait in state.waits.values())
    )
