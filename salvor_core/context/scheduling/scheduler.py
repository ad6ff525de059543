"""Decides which lane of a run goes next, during one drive.

**Phases.** A drive begins by `REPLAYING`: only the lane that owns the log's next event may proceed.
Once the log is used up the drive is `LIVE`. If a map is open at that moment, it is `RESUMING` for
one turn of the event loop, so that calls which were left open go on before any new item starts.
A drive with no journal never leaves the first phase, and stops where the log ends.

**Blocking.** A lane that cannot proceed blocks, for one of the reasons in `Blocked`. The scheduler
counts the lanes that have not. When none is left the drive is over: it has diverged if recorded
events remain, and otherwise the run parks.

**Order.** Lanes get their results in the order of the log, live as on replay, so that their code
may share state. A lane with a result joins `result_order`, and goes on when it is at the front.

**Slots.** Only a call needs one of its map's slots, and a lane gives its slot up when it parks.
`LaneGroup` hands them out.

**Dormant lanes** are left out of all this until they are answered: see `dormant.py`.

**Halting.** `halt` ends the drive. Every blocked lane wakes and raises `Stop`. Calls in flight may
still finish and be recorded, and nothing else is.
"""

from __future__ import annotations

import asyncio
import enum
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple, Protocol

from ...journal import Ending, Journal, Outcome, Stop, deadline_of
from ...log import SECOND, AnyEvent, CompactLog, Cursor, Divergence, wait_kind
from ...specs import Clock
from ...values import Json
from ..carried import Carried
from .dormant import MANY_WAITS, Dormant
from .place import place_of

SHORT_SLEEP = 5.0  # Seconds. A longer sleep parks the run and frees its process.
_LONGEST_TURN = 0.005


class Phase(enum.Enum):
    """How far a drive has come. See the top of this module."""

    REPLAYING = enum.auto()
    RESUMING = enum.auto()
    LIVE = enum.auto()


class Blocked(enum.Enum):
    """Why a lane is blocked, which says what will wake it."""

    REPLAY = enum.auto()  # Its next recorded event comes up, or the replay ends.
    RESULT_ORDER = enum.auto()  # The lanes with earlier results have been handed theirs.
    SLOT = enum.auto()  # Its group grants it a slot.
    CHILDREN = enum.auto()  # The lanes of its map have ended. Even a halt does not wake it.
    BUDGET = enum.auto()  # Another lane's reservation, or its wait for more budget, ends.
    EXTERNAL = enum.auto()  # An answer, a deadline or a verdict is delivered to it.
    RETRY = enum.auto()  # The same, or it is time to look again.


class CallKind(enum.Enum):
    """What a lane is in the middle of, which decides whether a stop cancels it."""

    WRITE = "write"
    IDEMPOTENT = "idempotent"
    READ = "read"
    MODEL = "model"
    OTHER = "other"  # An approval rule, `reconcile`, or a pause between attempts.


# The calls that a stop lets finish.
EFFECTS_ONLY = (CallKind.WRITE, CallKind.IDEMPOTENT)
COSTLY_CALLS = (*EFFECTS_ONLY, CallKind.MODEL)
EVERY_CALL = (*COSTLY_CALLS, CallKind.READ)
REPLAYING = Phase.REPLAYING


class Halt(NamedTuple):
    """Why a drive ended. With neither field set, the run has parked or ended."""

    error: BaseException | None = None
    interrupted: bool = False  # It was stopped from outside while it had work to do.


class Ticket(Protocol):
    """A lane, as the scheduler sees it."""

    name: str
    busy: bool  # Whether it is inside an operation.

    def receive(self, event: AnyEvent) -> bool: ...

    def interrupt(self, spare: Collection[CallKind]) -> None: ...


class Group(Protocol):
    """The lanes of one map, as the scheduler sees them."""

    def replay_start(self, index: int, event: AnyEvent) -> bool: ...

    def wake_dormant(self, index: int, closing: AnyEvent) -> bool: ...

    def fill(self) -> None: ...

    def finish_if_done(self) -> None: ...


class Scheduler:
    """Others may read its public fields, and only it changes them. It is its journal's listener."""

    def __init__(
        self,
        run_id: str,
        events: Sequence[AnyEvent],
        clock: Clock,
        journal: Journal | None,
        on_live: Callable[[], None] | None,
        cursor: Cursor | None = None,
    ) -> None:
        self.run_id, self.journal = run_id, journal
        self.cursor = cursor or Cursor(events)
        self.carried = Carried(events if isinstance(events, CompactLog) else None)
        self.phase = Phase.LIVE if journal and self.cursor.next is None else REPLAYING
        self.dormant: Dormant | None = None
        self.halted: Halt | None = None
        self.told_to_stop = False  # Even after it had halted. Nobody here should drive it again.
        self.running = 0  # Lanes that are not blocked, and work of its own that could wake one.
        self.lanes: dict[str, Ticket] = {}
        self.result_order: OrderedDict[Ticket, None] = OrderedDict()
        self._clock, self._on_live = clock, on_live
        self._groups: dict[str, Group] = {}
        self._blocked: dict[Ticket, tuple[Blocked, asyncio.Future[None]]] = {}
        self._retry_at: int | None = None
        self._expiring = False
        self._pause_at = 0.0
        self._sleeper: asyncio.Task[None] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._unwound: asyncio.Future[None] | None = None
        self._place = place_of(run_id) if journal else None
        if self._place is not None:
            self._place.attach(self)
        if journal is not None:
            journal.attach(self)

    @property
    def reached(self) -> int:
        """The position of the last event that the drive has come to."""
        if self.phase is not REPLAYING and self.journal is not None:
            return self.journal.state.next_seq - 1
        return (self.cursor.next.seq if self.cursor.next else self.cursor.length) - 1

    def should_pause(self) -> bool:
        """Whether a replay has had the event loop to itself for long enough."""
        if (now := monotonic()) < self._pause_at:
            return False
        due, self._pause_at = self._pause_at > 0, now + _LONGEST_TURN
        return due

    # Lanes and groups

    def allow_dormant_lanes(self, log: CompactLog, answered: Collection[int]) -> None:
        """For a graph's run, before it starts. Lanes with these waits are replayed in any case."""
        waits = self.journal.state.waits if self.journal else {}
        if len(waits) >= MANY_WAITS and not self.cursor.old_ends:
            self.dormant = Dormant(log, self.cursor, waits.values(), answered)

    def spawn(self, lane: Ticket) -> None:
        self.lanes[lane.name] = lane
        self.running += 1

    def remove(self, lane: Ticket) -> None:
        """Forget a lane that has ended. It counts as running until `lane_stopped`."""
        del self.lanes[lane.name]
        self.yield_turn(lane)
        self.lane_unwound()

    def hold(self) -> None:
        """Keep the run from parking until `lane_stopped`, for work that could wake a lane."""
        self.running += 1

    def lane_stopped(self) -> None:
        self.running -= 1
        if self.running == 0 and not self.halted:
            asyncio.get_running_loop().call_soon(self._park_if_idle)
        if self._place is not None:
            self._place.review()

    def open_group(self, name: str, group: Group, watchdog: Callable[[], None]) -> None:
        """The first group's `watchdog` is called every second from now on."""
        self._groups[name] = group
        if self._watchdog is None:
            self._watch(watchdog)
        self.advance()

    def close_group(self, name: str) -> None:
        del self._groups[name]

    # Blocking

    async def block(self, lane: Ticket, reason: Blocked, retry_in: float | None = None) -> None:
        """Return once the lane is woken. Raises `Stop` if the drive has halted."""
        if retry_in is not None:
            at = self._clock.now() + int(retry_in * SECOND)
            self._retry_at = min(at, self._retry_at or at)
        if not self.halted or reason is Blocked.CHILDREN:
            if self.journal and self.phase is not REPLAYING and self.journal.urgent:
                self.journal.commit_soon()
            if reason is not Blocked.RESULT_ORDER:
                self.yield_turn(lane)
            waker = asyncio.get_running_loop().create_future()
            self._blocked[lane] = reason, waker
            self.lane_stopped()
            try:
                await waker
            finally:
                self.wake(lane)
            if self._place is not None:
                await self._place.take()
        if self.halted:
            raise self.halt()

    def blocked(self, lane: Ticket) -> Blocked | None:
        return self._blocked[lane][0] if lane in self._blocked else None

    def wake(self, lane: Ticket, *reasons: Blocked) -> None:
        """Wake a lane if it is blocked for one of these reasons, or with none, for any."""
        if (blocked := self._blocked.get(lane)) and (not reasons or blocked[0] in reasons):
            del self._blocked[lane]
            self.running += 1
            if not blocked[1].done():
                blocked[1].set_result(None)

    def advance(self) -> None:
        """Pass the turn on in a replay, after an event was taken or a group was opened."""
        cursor = self.cursor
        while (event := cursor.next) is not None:
            if event.kind != "LaneStarted":
                if (lane := self.lanes.get(event.lane)) is not None:
                    self.wake(lane, Blocked.REPLAY)
                return
            name, _, index = event.lane.rpartition(".")
            if name not in self._groups or not self._groups[name].replay_start(int(index), event):
                return
            cursor.take("LaneStarted", {})
        if self.journal and self.phase is REPLAYING and not self.halted:
            self._go_live()

    # The order of results

    def result_ready(self, lane: Ticket, first: bool = False) -> None:
        """Queue a lane for its result. A map's parent goes `first`, in its last lane's place."""
        if not first:
            self.yield_turn(lane)
        self.result_order[lane] = None
        self.result_order.move_to_end(lane, last=not first)

    async def await_turn(self, lane: Ticket) -> None:
        order = self.result_order
        while lane in order and next(iter(order)) is not lane:
            await self.block(lane, Blocked.RESULT_ORDER)
        self.yield_turn(lane)

    def yield_turn(self, lane: Ticket) -> None:
        order = self.result_order
        if lane in order:
            del order[lane]
            if order:
                self.wake(next(iter(order)), Blocked.RESULT_ORDER)

    # Time

    def tick(self) -> None:
        """Act on deadlines that have come while other lanes keep the run going."""
        if (journal := self.journal) is None or self.phase is REPLAYING or self.halted:
            return
        if not journal.expire_due(timers_only=True) and not self._expiring:
            self._expiring, self.running = True, self.running + 1
            journal.committer.spawn(self._expire_after_mail(journal), journal.fail)
        if self._retry_at is not None and self._retry_at <= self._clock.now():
            self._retry_at = None
            self._wake_all(Blocked.RETRY)
        if journal.urgent:
            journal.commit_soon()

    # Ending the drive

    def halt(self, error: BaseException | None = None) -> Stop:
        """End the drive, unless it has ended already. Raise the result."""
        if not self.halted:
            self.halted = Halt(error)
            if self._place is not None:
                self._place.let_through()
            for timer in (self._sleeper, self._watchdog):
                if timer is not None:
                    timer.cancel()
            if self._blocked:
                self._wake_all(*(reason for reason in Blocked if reason is not Blocked.CHILDREN))
            for group in list(self._groups.values()):
                group.finish_if_done()
            if error is not None:
                self._interrupt(COSTLY_CALLS)
        return Stop(f"run {self.run_id} has stopped")

    def stop(self, spare: Collection[CallKind], overrule: bool = False) -> None:
        """Leave the run for another driver, cancelling every call but those of these kinds.

        With `overrule`, this is the reason for the halt even if there has been another.
        """
        self.told_to_stop = True
        if overrule or not self.halted:
            self.halt()
            self.halted = Halt(interrupted=True)
        self._interrupt(spare)

    async def finish(self) -> Outcome:
        """Halt, and wait for the calls that are still in flight."""
        if not self.halted:
            self.halt()
        while len(self.lanes) > 1 or self.lanes[""].busy:
            self._unwound = asyncio.get_running_loop().create_future()
            with suppress(asyncio.CancelledError):  # Whoever cancels this has cancelled them too.
                await self._unwound
        self.lanes.clear()  # The root refers back to this, and a cycle would outlive the drive.
        error, interrupted = self.halted or Halt()
        return Outcome(
            Ending.INTERRUPTED if interrupted else Ending.EXECUTED, error, self._retry_at
        )

    def lane_unwound(self) -> None:
        if self._unwound is not None and not self._unwound.done():
            self._unwound.set_result(None)

    # As its journal's listener

    @property
    def replaying(self) -> bool:
        return self.phase is REPLAYING

    def sums(self, log: CompactLog) -> Json:
        assert self.journal is not None
        return self.carried.to_json(self.journal.state, log)

    def delivered(self, event: AnyEvent) -> bool:
        lane = self.lanes.get(event.lane)
        if lane is None and self.dormant and not self.halted:
            name, _, index = event.lane.rpartition(".")
            return name in self._groups and self._groups[name].wake_dormant(int(index), event)
        if lane is None or self.halted or not lane.receive(event):
            return False
        self.wake(lane, Blocked.EXTERNAL, Blocked.RETRY)
        return True

    def stopped(self, error: BaseException | None) -> None:
        self.halt(error)
        self._interrupt(EFFECTS_ONLY)

    def _interrupt(self, spare: Collection[CallKind]) -> None:
        for lane in self.lanes.values():
            lane.interrupt(spare)

    def _wake_all(self, *reasons: Blocked) -> None:
        for lane in list(self.lanes.values()):
            self.wake(lane, *reasons)

    def _watch(self, watchdog: Callable[[], None]) -> None:
        def look() -> None:
            watchdog()
            self._watch(watchdog)

        if not self.halted:
            self._watchdog = asyncio.get_running_loop().call_later(1, look)

    def _go_live(self) -> None:
        self.phase = Phase.LIVE
        if self._on_live is not None:
            self._on_live()
        if self._blocked:
            self._wake_all(Blocked.REPLAY)
        if self._groups:
            self.phase = Phase.RESUMING
            self.running += 1
            asyncio.get_running_loop().call_soon(self._start_new_items)

    def _start_new_items(self) -> None:
        self.phase = Phase.LIVE
        for group in list(self._groups.values()):
            group.fill()
        self.lane_stopped()

    async def _expire_after_mail(self, journal: Journal) -> None:
        """An answer that was posted in time must win, and a commit empties the mailbox."""
        now = self._clock.now()
        with suppress(Stop):
            await journal.commit(alone=False, force=True)
            if not self.halted:
                journal.expire_due(now)
        self._expiring = False
        self.lane_stopped()

    def _park_if_idle(self) -> None:
        while not self.running and (event := self.cursor.next) and event.kind == "LaneFailed":
            self.cursor.take("LaneFailed", {})  # The code has been mended, and fails there no more.
            self.advance()
        if self.running or self.halted:
            return
        if (event := self.cursor.next) is not None:
            self.halt(Divergence.at(event, "nothing in that lane"))
        elif (seconds := self._short_sleep()) is not None:
            if self._sleeper is not None:
                self._sleeper.cancel()
            self._sleeper = asyncio.create_task(self._sleep(seconds))
        else:
            self.halt()

    def _short_sleep(self) -> float | None:
        """The seconds until the next timer, if that is soon enough to wait for in place."""
        journal = self.journal
        if journal is None or journal.release.runnable or journal.next_deadline() is None:
            return None
        if self._place is not None and self._place.pool.crowded:
            return None
        timers = [
            deadline_of(w) or 0 for w in journal.state.waits.values() if wait_kind(w) == "timer"
        ]
        if not timers or (seconds := (min(timers) - self._clock.now()) / SECOND) > SHORT_SLEEP:
            return None
        return max(seconds, 0.0)

    async def _sleep(self, seconds: float) -> None:
        await self._clock.sleep(seconds + 1e-6)
        self._sleeper = None
        self.tick()
        self._park_if_idle()
