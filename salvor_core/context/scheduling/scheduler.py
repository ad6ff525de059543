"""One drive of one run: replays its log through the lanes, then lets them go live.

While the cursor has events, only the lane that owns the next one may proceed. A lane that cannot
proceed blocks, and the session counts those that have not. When none is left, the drive is over:
with events still unmatched it has diverged, and otherwise the run rests.
"""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from ...journal import Stop
from ...log import SECOND, Cursor, Divergence, Event, wait_kind
from ..answers import deadline_of
from ..calls.request import ModelRequest
from ..journal import Journal
from ..results import Result
from ..services import Services
from .deadlocks import Watchdog
from .lane import Blocked, Lane

if TYPE_CHECKING:
    from ..lane_group import Fan

SHORT_SLEEP = 5.0  # Seconds. A longer sleep parks the run and frees its process.

# Which calls in flight a stop lets finish.
EFFECTS_ONLY = ("write", "idempotent")
COSTLY_CALLS = (*EFFECTS_ONLY, "model")
EVERY_CALL = (*COSTLY_CALLS, "read")


class Watcher(Protocol):
    """Is shown what a replay rebuilds and the log does not hold."""

    def request(self, intent: Event, request: ModelRequest) -> None: ...

    def item(self, position: str, index: int, result: Result[Any]) -> None: ...


class Session:
    """Without a journal nothing ever goes live: the session stops where the log ends."""

    def __init__(
        self,
        run_id: str,
        events: Sequence[Event],
        services: Services,
        journal: Journal | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.run_id = run_id
        self.services = services
        self.watcher = watcher
        self.cursor = Cursor(events)
        self.head: Event | None = None
        self.live = False
        self.settling = False  # Just gone live: lanes with unfinished calls speak first.
        self.halted = False
        self.stopped = False  # Told to stop from outside, so nobody here should drive it again.
        self.error: BaseException | None = None
        self.running = 1
        self.root = Lane(self)
        self.lanes = {"": self.root}
        self.line: OrderedDict[Lane, None] = OrderedDict()  # Lanes with a result, in `seq` order.
        self.fans: dict[str, Fan] = {}
        self.withheld: set[str] = set()  # Fields that outputs so far have left out.
        self.open_keys: dict[str, str] = {}  # Of failed calls that may have happened, by call.
        self.on_live: Callable[[], None] = lambda: None
        self._dry = journal is None
        self._expiring = False
        self._sleeper: asyncio.Task[None] | None = None
        self._watchdog: Watchdog | None = None
        if journal is not None:
            self.journal = journal
            journal.runnable, journal.retry_at, journal.held = False, None, None
            journal.on_stop = self._stopped_by_journal
            journal.mailroom.on_event = self._deliver
            self.live = self.cursor.next is None

    @property
    def progress(self) -> object:
        """A value that changes with each event that is replayed or recorded."""
        replayed = self.cursor.next and self.cursor.next.seq
        return replayed, None if self._dry else self.journal.state.next_seq

    @property
    def others_are_calling(self) -> bool:
        """Whether another run of this runtime is in a call."""
        journals = () if self._dry else self.journal.writer.journals.values()
        return any(other.state.calls for other in journals if other is not self.journal)

    def watch_lanes(self) -> None:
        if self._watchdog is None and not self.halted:
            self._watchdog = Watchdog(self)

    def halt(self, error: BaseException | None = None) -> Stop:
        """End the drive. Calls in flight may still finish and be recorded. Raise the result."""
        if not self.halted:
            self.halted, self.error = True, error
            if self._sleeper is not None:
                self._sleeper.cancel()
            if self._watchdog is not None:
                self._watchdog.cancel()
            for lane in list(self.lanes.values()):
                if lane.blocked is not Blocked.CHILDREN:
                    lane.wake()
            for fan in list(self.fans.values()):
                fan.finish_if_done()
            if error is not None:
                self.interrupt(spare=COSTLY_CALLS)
        return Stop(f"run {self.run_id} has stopped")

    def stop(self, spare: Collection[str]) -> None:
        """Leave the run for another driver, cancelling every call but those of these kinds."""
        if not self.halted:
            self.leave_runnable()
        self.stopped = True
        self.halt()
        self.interrupt(spare)

    def leave_runnable(self) -> None:
        if not self._dry:
            self.journal.runnable = True

    def interrupt(self, spare: Collection[str]) -> None:
        current = asyncio.current_task()
        for lane in self.lanes.values():
            unwinding = lane.busy and lane.calling is None  # It will meet the halt by itself.
            if lane.task not in (None, current) and lane.calling not in spare and not unwinding:
                assert lane.task is not None
                lane.interruptions += lane.task.cancel()

    def advance(self) -> None:
        """Pass the turn on, after an event was taken or a fan was opened."""
        cursor = self.cursor
        while (event := cursor.next) is not None:
            if event.kind != "LaneStarted":
                lane = self.lanes.get(event.lane)
                if lane is not None and lane.blocked is Blocked.TURN:
                    lane.wake()
                return
            name, _, index = event.lane.rpartition(".")
            if name not in self.fans or not self.fans[name].replay_start(int(index), event):
                return
            cursor.starts_left[name] -= 1
            cursor.take("LaneStarted", {})
        if not (self._dry or self.live or self.halted):
            self._go_live()

    def lane_stopped(self) -> None:
        """Count one running lane fewer."""
        self.running -= 1
        if self.running == 0 and not self.halted:
            asyncio.get_running_loop().call_soon(self._rest_if_idle)

    def tick(self) -> None:
        """Act on deadlines that have come while other lanes keep the run going."""
        if not self.live or self.halted:
            return
        journal = self.journal
        if not journal.mailroom.expire_due(timers_only=True) and not self._expiring:
            self._expiring, self.running = True, self.running + 1
            journal.writer.spawn(self._expire_after_mail(), journal.fail)
        if journal.retry_at is not None and journal.retry_at <= self.services.clock.now():
            journal.retry_at = None
            for lane in self.lanes.values():
                if lane.blocked is Blocked.RETRY:
                    lane.wake()
        if journal.owes:
            journal.commit_soon()

    async def _expire_after_mail(self) -> None:
        """An answer that was posted in time must win, and a commit empties the mailbox."""
        now = self.services.clock.now()
        with suppress(Stop):
            await self.journal.commit(alone=False, force=True)
            if not self.halted:
                self.journal.mailroom.expire_due(now)
        self._expiring = False
        self.lane_stopped()

    def _go_live(self) -> None:
        self.live = True
        self.on_live()
        for lane in self.lanes.values():
            if lane.blocked is Blocked.TURN:
                lane.wake()
        if self.fans:
            self.settling = True
            self.running += 1
            asyncio.get_running_loop().call_soon(self._start_lanes)

    def _start_lanes(self) -> None:
        self.settling = False
        for fan in list(self.fans.values()):
            fan.fill()
        self.lane_stopped()

    def _deliver(self, event: Event) -> bool:
        lane = self.lanes.get(event.lane)
        if lane is None or lane.unwound or self.halted:
            return False
        lane.delivered = lane.reach(event)
        if lane.blocked in (Blocked.OUTSIDE, Blocked.RETRY):
            lane.wake()
        return True

    def _stopped_by_journal(self, error: BaseException | None) -> None:
        self.halt(error)
        self.interrupt(spare=EFFECTS_ONLY)

    def _rest_if_idle(self) -> None:
        while not self.running and (event := self.cursor.next) and event.kind == "LaneFailed":
            self.cursor.take("LaneFailed", {})  # The code has been mended, and fails there no more.
            self.advance()
        if self.running or self.halted:
            return
        if (event := self.cursor.next) is not None:
            self.halt(Divergence.at(event, "nothing in that lane"))
        elif not self._dry and (seconds := self._short_sleep()) is not None:
            if self._sleeper is not None:
                self._sleeper.cancel()
            self._sleeper = asyncio.create_task(self._sleep(seconds))
        else:
            self.halt()

    def _short_sleep(self) -> float | None:
        if self.journal.runnable or self.journal.mailroom.next_deadline() is None:
            return None
        timers = [w for w in self.journal.state.waits.values() if wait_kind(w) == "timer"]
        if not timers:
            return None
        seconds = (min(deadline_of(w) or 0 for w in timers) - self.services.clock.now()) / SECOND
        return max(seconds, 0.0) if seconds <= SHORT_SLEEP else None

    async def _sleep(self, seconds: float) -> None:
        await self.services.clock.sleep(seconds + 1e-6)
        self._sleeper = None
        self.tick()
        self._rest_if_idle()
