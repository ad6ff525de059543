"""A lane: one line of control in a run. It is the one API that operations use.

Every operation has the same shape, inside `with lane:`. It asks `peek_recorded` for the lane's next
event. If there is one, it compares that with `take`. If not, the lane is live, so it does the thing
and calls `emit`. Before the flow's code sees a result, `commit_result` makes that durable.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from ...journal import Journal, Stop, WholeLogNeeded
from ...log import (
    CALL_NOTES,
    INTENTS,
    AnyEvent,
    Event,
    Failure,
    Head,
    Intent,
    Opening,
    Snapshot,
    event_of,
    kinds,
    row_of,
)
from ...specs import ClaimChange
from ...values import Json, SalvorError
from ..carried import name_of
from ..errors import CallFailed, ContextError, ErrorStands, OperationCancelled
from ..meters import BudgetMeter
from ..repeats import UnconfirmedWrites
from ..services import Services
from .scheduler import REPLAYING, Blocked, CallKind, Scheduler

P = TypeVar("P")

_NOT_RESULTS = INTENTS | CALL_NOTES


class Scope(NamedTuple):
    """What the blocks around an operation have set. A new lane begins with its parent's."""

    meters: tuple[BudgetMeter, ...] = ()  # Outermost first.
    budgets_fail: bool = False  # Whether a budget that is opened here fails rather than parks.
    batched: bool = False  # Whether a result may share a commit with the next intent.
    patches: Mapping[str, bool] = {}
    is_caught: Callable[[], bool] = bool  # Whether something around it catches a failed call.
    unconfirmed: UnconfirmedWrites | None = None  # Set inside an agent.


class Position:
    """Where in the program a call is made. It is the same in a retry and in a fork."""

    __slots__ = ("_calls", "_entered", "text")

    def __init__(self, text: str = "") -> None:
        self.text = text
        self._calls = 0
        self._entered: dict[str, int] = {}

    def next_call(self) -> str:
        self._calls += 1
        return f"{self.text}/#{self._calls - 1}"

    def to_json(self, scopes: bool) -> Json:
        return [self._calls, dict(self._entered) if scopes else {}]

    def restore(self, saved: Json) -> None:
        self._calls, self._entered = saved[0], self._entered | saved[1]

    def enter(self, name: str) -> Position:
        earlier = self._entered.get(name, 0)
        self._entered[name] = earlier + 1
        if not name.isalnum():
            name = name.replace("%", "%25").replace("/", "%2F").replace("#", "%23")
        return Position(f"{self.text}/{name}#{earlier}" if earlier else f"{self.text}/{name}")


class Joined(NamedTuple):
    """Branches that returned a failed `Result` as their last act. They can be retried in place."""

    after: AnyEvent | None  # The parent's latest event. Once it has a later one, they cannot.
    lanes: dict[CallFailed, Lane]


class Slots(Protocol):
    """The lanes of one map, as one of them or their parent sees them."""

    def enqueue(self, lane: Lane) -> None: ...

    def free_slot(self) -> None: ...

    def fill(self) -> None: ...

    def hold(self, change: int) -> None: ...


class Lane:
    """Others may read its public fields, and only it changes them."""

    journal: Journal  # Only a live lane uses it, and a drive with none never goes live.

    def __init__(self, scheduler: Scheduler, services: Services, name: str = "") -> None:
        self.name, self.run_id, self.services = name, scheduler.run_id, services
        self.scheduler, self.cursor = scheduler, scheduler.cursor
        self.journal = scheduler.journal  # type: ignore[assignment]
        self.head: Head | None = None
        self.scope = Scope()
        self.position = Position()
        self.last: AnyEvent | None = None  # Its latest event.
        self.busy = False  # Whether it is inside an operation.
        self.has_slot = True
        self.catching_up = False  # Whether it replays on a cursor of its own, having been dormant.
        self.joined: Joined | None = None
        self.task: asyncio.Task[Any] | None = None
        self.interruptions = 0  # Times that a stop has cancelled the task.
        self.withheld, self.open_keys = scheduler.carried.withheld, scheduler.carried.open_keys
        self.generation: Position | None = None  # That of the run's own flow, if this is its lane.
        self.next_state: list[object] = []  # What that flow has asked to continue with.
        self._group: Slots | None = None
        self._children: Slots | None = None
        self.groups_opened = 0
        self._meters_made: tuple[AnyEvent | None, int] = None, 0  # After which event, how many.
        self._queued = False  # For a slot.
        self._call: CallKind | None = None
        self._delivered: AnyEvent | None = None
        self._unwound = False  # Its code has raised, so only a new drive can take it further.
        # Slips that the next operation reports.
        self._unanswered: Opening | None = None
        self._unexamined: list[CallFailed] = []
        self._unawaited: str | None = None
        scheduler.spawn(self)

    def branch(self, name: str, group: Slots, position: str, is_caught: Callable[[], bool]) -> Lane:
        lane = Lane(self.scheduler, self.services, name)
        lane.head = self.head
        lane.scope, lane.position = self.scope._replace(is_caught=is_caught), Position(position)
        lane._group, lane.has_slot = group, False
        return lane

    @property
    def live(self) -> bool:
        return self.scheduler.phase is not REPLAYING and not self.catching_up

    @property
    def before_upgrade(self) -> bool:
        """Whether this lane's next event was recorded at an earlier format, and so stands."""
        ends = self.cursor.old_ends
        return bool(ends) and ends.get(self.name, -1) > (self.last.seq if self.last else -1)

    @property
    def labels(self) -> dict[str, str]:
        return dict(self.head.payload.get("labels", ())) if self.head else {}

    # One operation

    def __enter__(self) -> None:
        if self.scheduler.halted:
            raise self.halt()
        if self.busy:
            raise self.misuse(
                "one RunCtx was used by two tasks at once, or after its branch ended. Use"
                " ctx.map or ctx.gather, and in each branch the context that it is given"
            )
        if self._unanswered is not None:
            raise self.misuse("await_resume() must come directly after the wait was opened")
        if self._unexamined or self._unawaited:
            self.raise_overlooked()
        self.busy = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scheduler, self.busy, self._call = self.scheduler, False, None
        if scheduler.result_order and not self.scope.batched:
            scheduler.yield_turn(self)
        if error is not None and not isinstance(error, Exception | ErrorStands):
            cancelled = isinstance(error, asyncio.CancelledError)
            error = OperationCancelled(self.run_id) if cancelled else error
            scheduler.halt(None if isinstance(error, Stop) else error)
        if scheduler.halted:
            scheduler.lane_unwound()

    def halt(self, error: BaseException | None = None) -> Stop:
        """End the drive, with an error that the flow cannot catch. Raise the result."""
        return self.scheduler.halt(error)

    def check_not_halted(self) -> None:
        if self.scheduler.halted:
            raise self.halt()

    def misuse(self, what: str) -> Stop:
        return self.halt(ContextError(f"In run {self.run_id}, {what}."))

    # Slips: code must not go on as if a call had worked when it failed, or was never made.

    def expect_examined(self, failures: Iterable[CallFailed]) -> None:
        self._unexamined += failures

    def pass_on_failures(self, returned: Iterable[CallFailed]) -> list[CallFailed]:
        """Give up those unexamined failures that a branch returns, for its parent to look at."""
        if not self._unexamined:
            return []
        returned = set(returned)
        failures = [error for error in self._unexamined if error in returned]
        self._unexamined = [error for error in self._unexamined if error not in returned]
        return failures

    def note_unawaited(self, written: str) -> None:
        self._unawaited = written

    def expect_resume(self, wait: Opening | None) -> Opening | None:
        """Set the wait that `await_resume` must take next. Returns the one that was set before."""
        earlier, self._unanswered = self._unanswered, wait
        return earlier

    def raise_overlooked(self) -> None:
        self._unexamined = [error for error in self._unexamined if not error.examined]
        if self.before_upgrade:
            self._unexamined, self._unawaited = [], None
        elif self._unawaited:
            raise self.misuse(f"`{self._unawaited}` did not happen: write `await` before it")
        elif self._unexamined:
            raise self._unexamined.pop(0)

    # Scope

    def begin(self, head: Head, meters: tuple[BudgetMeter, ...]) -> None:
        self.head = head
        for meter in meters:
            self.add_meter(meter)
            self.rescope(meters=meters)

    def add_meter(self, meter: BudgetMeter) -> None:
        if self.last is not None:
            after, count = self._meters_made
            self._meters_made = self.last, (number := count + 1 if after is self.last else 0)
            self.scheduler.carried.begin(meter, self.name, self.last, number)

    def find_snapshot(self, anchor: AnyEvent, name: str) -> Snapshot | None:
        """One that was taken under other budgets is of no use: the sums are not theirs."""
        found = self.cursor.snapshots.get((self.name, anchor.seq, name))
        if found is not None and found.meters != list(map(name_of, self.scope.meters)):
            raise self.halt(WholeLogNeeded())
        return found

    def rescope(self, **changes: Any) -> dict[str, Any]:
        """Change some fields of the scope. Returns the changes that put them back."""
        before, self.scope = self.scope, self.scope._replace(**changes)
        return {name: getattr(before, name) for name in changes}

    def move_to(self, position: Position) -> None:
        self.position = position

    # Snapshots and generations

    def progress(self, scopes: bool) -> Callable[[], Json]:
        """How far the lane has come, for `skip_to`."""
        last, position, groups = self.last, self.position.to_json(scopes), self.groups_opened
        assert last is not None
        return lambda: {"last": row_of(last), "position": position, "groups": groups}

    def skip_to(self, progress: Json) -> None:
        self.last, self.groups_opened = event_of(self.run_id, progress["last"]), progress["groups"]
        self.position.restore(progress["position"])

    def restart_with(self, state: list[object]) -> None:
        self.next_state = state

    def begin_generation(self, restart: Event[kinds.ContinuedAsNew] | None) -> None:
        if restart is not None:
            self.position = Position(f"/#generation{restart.payload['generation']}")
            self.groups_opened = restart.payload.get("groups", 0)
            self.rescope(patches={})
        self.generation, self.next_state, self.joined = self.position, [], None

    # Replaying

    def catch_up(self, events: Sequence[AnyEvent]) -> None:
        """Replay these first, which are all that it has recorded."""
        self.last, self.cursor, self.catching_up = events[0], self.cursor.over(events[1:]), True

    async def peek_recorded(
        self, patch: str | None = None, failing: bool = False
    ) -> AnyEvent | None:
        """Wait for this lane's next recorded event, without taking it. None once it is live.

        Only a lane that is `failing` gets its `LaneFailed`. For mended code that is passed over.
        An error that a map has collected stands, since the flow has been handed it.
        """
        while self.scheduler.phase is REPLAYING or self.catching_up:
            event = self.cursor.next
            if (
                event is None
                or event.lane != self.name
                or (event.kind == "LaneFailed" and not failing)
            ):
                await self.scheduler.block(self, Blocked.REPLAY)
            elif event.kind == "PatchApplied" and (name := event.payload["name"]) != patch:
                # The code asks about this patch later, or has dropped the old path and the check.
                self.take(kinds.PatchApplied, {})
                self.rescope(patches={**self.scope.patches, name: True})
            elif (
                event.kind == "LaneFinished" and "traceback" in event.payload and not self._unwound
            ):
                raise ErrorStands(Failure.from_dict(event.payload["failure"]))
            else:
                return event
        return None

    def next_if(self, kind: type[P]) -> Event[P] | None:
        """The next event, if it is this lane's and of this kind. It spares a replay most awaits."""
        event: Any = self.cursor.next
        mine = event is not None and event.kind == kind.__name__ and event.lane == self.name
        return event if mine else None

    def take(self, kind: type[P], compared: Mapping[str, Json]) -> Event[P]:
        """Consume the next recorded event, which must be of this kind and have these fields."""
        try:
            event: Event[Any] = self.cursor.take(kind.__name__, compared)
        except SalvorError as error:
            raise self.halt(error) from None
        self._pass_turn(event)
        return event

    async def recorded_outcome(self, intent: Intent) -> AnyEvent | None:
        """How a replayed call ended, or None if the log leaves it open."""
        if not self.next_if(kinds.ToolCallCompleted) and await self.peek_recorded() is None:
            return self.take_delivery()
        try:
            event = self.cursor.take_outcome(intent)
        except SalvorError as error:
            raise self.halt(error) from None
        self._pass_turn(event)
        return event

    def _pass_turn(self, taken: AnyEvent) -> None:
        following = self.cursor.next
        if self.catching_up:
            self.last, self.catching_up = taken, following is not None
        elif following is None or following.lane or len(self.scheduler.lanes) > 1:
            self.advance_to(taken)
            self.scheduler.advance()
        else:  # The only lane's turn comes again.
            self.last = taken

    # Recording

    def emit(self, kind: type[P], payload: Mapping[str, Json], urgent: bool = False) -> Event[P]:
        if self.scheduler.halted:
            raise self.halt()
        event: Event[Any] = self.journal.record(kind, payload, self.name, urgent)
        self.last = event
        if len(self.scheduler.lanes) > 1:
            self.advance_to(event)
        return event

    async def record(
        self, kind: type[P], payload: Mapping[str, Json], compared: Mapping[str, Json] | None = None
    ) -> Event[P]:
        """Match the next recorded event, or emit this one. By default every field is compared."""
        if self.scheduler.phase is REPLAYING and self.scheduler.should_pause():
            await self._pause()
        if not self.live and (self.next_if(kind) or await self.peek_recorded()):
            event = self.take(kind, payload if compared is None else compared)
        else:
            event = self.emit(kind, payload)
        if self.scheduler.result_order:
            await self.await_turn()
        return event

    def advance_to(self, event: AnyEvent) -> None:
        """Make this the lane's latest event. If it is a result, queue the lane for its turn."""
        self.last = event
        if len(self.scheduler.lanes) > 1:
            if event.kind in _NOT_RESULTS:
                self.scheduler.yield_turn(self)
            else:
                self.scheduler.result_ready(self)

    async def await_turn(self) -> None:
        """Wait until the lanes with earlier results have been handed theirs."""
        if not self.scope.batched:
            await self.scheduler.await_turn(self)

    def yield_turn(self) -> None:
        """Let lanes with later results go first, before doing something slow."""
        self.scheduler.yield_turn(self)

    def commit(self) -> Awaitable[None]:
        return self.journal.commit(self.scheduler.running == 1)

    async def commit_result(self) -> None:
        """Make a result durable, and wait for its turn, before the flow's code sees it."""
        scheduler = self.scheduler
        if not self.scope.batched:
            if scheduler.phase is not REPLAYING:
                await self.journal.commit(scheduler.running == 1)
            elif scheduler.should_pause():
                await self._pause()
            if scheduler.result_order:
                await scheduler.await_turn(self)
        if scheduler.halted:
            raise self.halt()

    async def _pause(self) -> None:
        """Let the event loop's other work go on during a long replay."""
        await asyncio.sleep(0)
        self.check_not_halted()

    # Calls

    async def begin_call(
        self, call: CallKind, kind: type[P], fields: Mapping[str, Json], claim: ClaimChange | None
    ) -> Event[P]:
        """Record an intent. Only a read may start before that is durable."""
        if not self.has_slot:
            await self.acquire_slot()
        intent: Event[Any] = self.emit(kind, fields)
        journal, self._call = self.journal, call
        if claim is not None:
            journal.change_claim(intent, claim)
        if call is not CallKind.READ or journal.urgent or journal.stale:
            await self.confirm_ownership(call)
        return intent

    async def confirm_ownership(self, call: CallKind) -> None:
        """Commit, and make sure that the run is still this driver's as an attempt starts."""
        journal, self._call = self.journal, call
        await journal.commit(self.scheduler.running == 1)
        if journal.committer.store.leases and journal.stale:
            await journal.commit(force=True)

    def close_call(self, intent: Intent, kind: type[P], fields: Mapping[str, Json]) -> Event[P]:
        """Record what became of a call. A halt does not prevent it, since the call was made."""
        event: Event[Any] | None = self.journal.record_outcome(intent, kind, fields)
        if event is None or event.kind != kind.__name__:
            raise self.halt()
        if event.kind not in CALL_NOTES:
            self._call = None
        self.last = event
        if len(self.scheduler.lanes) > 1:
            self.advance_to(event)
        return event

    @contextmanager
    def in_call(self, call: CallKind) -> Iterator[None]:
        """For anything else that is slow, and that a stop should cancel."""
        self._call = call
        try:
            yield
        finally:
            self._call = None

    def end_call(self) -> None:
        """For an attempt that is over although its intent stays open, or that never began."""
        self._call = None

    def interrupt(self, spare: Collection[CallKind]) -> None:
        unwinding = self.busy and self._call is None  # It will meet the halt by itself.
        spared = unwinding or self._call in spare or self.task is asyncio.current_task()
        if self.task is not None and not spared:
            self.interruptions += self.task.cancel()

    # Parking

    async def park(self, retry_in: float | None = None) -> None:
        """Give up the slot until something is delivered, or until it is time to look again."""
        if self._delivered is None:
            self.release_slot()
            reason = Blocked.EXTERNAL if retry_in is None else Blocked.RETRY
            await self.scheduler.block(self, reason, retry_in)

    def receive(self, event: AnyEvent) -> bool:
        """Take an event that was recorded for this lane from outside, unless it has unwound."""
        if not self._unwound:
            self.advance_to(event)
            self._delivered = event
        return not self._unwound

    def take_delivery(self, put_back: AnyEvent | None = None) -> AnyEvent | None:
        event, self._delivered = self._delivered, put_back
        return event

    def unwind(self) -> None:
        self._unwound = True

    # Slots and groups

    async def acquire_slot(self) -> None:
        self.request_slot()
        while not self.has_slot:
            await self.scheduler.block(self, Blocked.SLOT)

    def request_slot(self) -> None:
        if self._group is not None and not (self.has_slot or self._queued):
            self._queued = True
            self._group.enqueue(self)

    def grant_slot(self) -> None:
        """Use the slot, lend it to this lane's own map, or give it back if it has parked since."""
        self.has_slot, self._queued = True, False
        if self._children is not None:
            self._children.fill()
        elif (reason := self.scheduler.blocked(self)) is Blocked.SLOT:
            self.scheduler.wake(self)
        elif reason is not None:
            self.release_slot()

    def release_slot(self) -> None:
        if self._group is not None and self.has_slot:
            self.has_slot = False
            self._group.free_slot()

    def hold_new_items(self, change: int) -> None:
        """While a failure or a doubt is open, no map above it starts a new item."""
        if self._group is not None:
            self._group.hold(change)

    def name_next_group(self) -> str:
        self.groups_opened += 1
        return f"{self.name}/{self.groups_opened - 1}".lstrip("/")

    def set_children(self, group: Slots | None) -> None:
        self._children = group

    def join(self, retryable: dict[CallFailed, Lane]) -> None:
        self.joined = Joined(self.last, retryable)

    def run_in(self, task: asyncio.Task[Any] | None) -> None:
        """Name the task that a stop cancels."""
        self.task = task

    def end(self) -> None:
        self.busy = True  # A context that was kept is of no use any more.
        self.scheduler.remove(self)
        self.release_slot()
