"""A lane: one line of control in a run, and its place in the log."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Awaitable, Callable, Mapping
from hashlib import sha256
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

from ...journal import Stop
from ...log import CALL_NOTES, INTENTS, SECOND, Event, Failure
from ...values import Json, SalvorError, encode, masked, to_json
from ..errors import CallFailed, ContextError, ErrorStands, OperationCancelled

if TYPE_CHECKING:
    from ..budgets import Account
    from ..lane_group import Fan
    from .scheduler import Session


_NOT_RESULTS = INTENTS | CALL_NOTES


class Blocked(enum.Enum):
    TURN = enum.auto()  # For its next recorded event, or for the end of the replay.
    LINE = enum.auto()  # For lanes with earlier results to be handed theirs.
    SLOT = enum.auto()
    CHILDREN = enum.auto()
    BUDGET = enum.auto()
    OUTSIDE = enum.auto()  # For an answer, a deadline or a verdict.
    RETRY = enum.auto()  # Likewise, but also to look again from time to time.


class Joined(NamedTuple):
    """Failed calls whose results were all that was left for their branches to return."""

    after: Event | None  # The parent's latest event. Once it has a later one, they are settled.
    lanes: dict[CallFailed, Lane]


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

    def enter(self, name: str) -> Position:
        earlier = self._entered.get(name, 0)
        self._entered[name] = earlier + 1
        step = name.replace("%", "%25").replace("/", "%2F").replace("#", "%23")
        return Position(f"{self.text}/{step}#{earlier}" if earlier else f"{self.text}/{step}")


class Lane:
    """`with lane:` brackets one operation."""

    def __init__(self, session: Session, name: str = "", fan: Fan | None = None) -> None:
        self.session = session
        self.name = name
        self.fan = fan
        self.position = Position()
        self.accounts: tuple[Account, ...] = ()
        self.budgets_fail = False
        self.is_caught: Callable[[], bool] = bool  # Whether something around it takes a failure.
        self.batched = False
        self.patches: Mapping[str, bool] = {}
        self.fans_opened = 0
        self.children: Fan | None = None
        self.last: Event | None = None
        self.unanswered: Event | None = None  # Between `suspend` and `await_resume`.
        self.unexamined: list[CallFailed] = []  # Failures that were handed over in a `Result`.
        self.unawaited: str | None = None  # An operation that was written with no `await`.
        self.joined: Joined | None = None  # From its latest fan, if that had failures to hand on.
        self.delivered: Event | None = None  # Recorded for this lane from outside.
        self.task: asyncio.Task[Any] | None = None
        self.interruptions = 0  # Times that the session itself has cancelled the task.
        self.busy = False
        self.calling: str | None = None  # The effect of the call in flight, or "model".
        self.unwound = False  # Its code has raised, so only a new drive can take it further.
        self.admitted = fan is None  # Whether it holds one of its fan's slots.
        self.queued = False
        self.blocked: Blocked | None = None
        self._waker: asyncio.Future[None] | None = None

    def __enter__(self) -> None:
        if self.session.halted:
            raise self.session.halt()
        if self.busy:
            raise self.misuse(
                "one RunCtx was used by two tasks at once, or after its branch ended. Use"
                " ctx.map or ctx.gather, and in each branch the context that it is given"
            )
        if self.unanswered is not None:
            raise self.misuse("await_resume() must come directly after the wait was opened")
        if self.unexamined or self.unawaited:
            self.raise_overlooked()
        self.busy = True

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.busy, self.calling = False, None
        if self.session.line and not self.batched:
            self.leave_line()
        if error is None or isinstance(error, Exception | ErrorStands):
            return
        if isinstance(error, asyncio.CancelledError):
            self.session.halt(OperationCancelled(self.session.run_id))
        else:
            self.session.halt(None if isinstance(error, Stop) else error)

    @property
    def before_upgrade(self) -> bool:
        """Whether this lane's next event was recorded at an earlier format, and so stands."""
        ends = self.session.cursor.old_ends
        return bool(ends) and ends.get(self.name, -1) > (self.last.seq if self.last else -1)

    @property
    def labels(self) -> dict[str, str]:
        head = self.session.head
        return dict(head.payload.get("labels", ())) if head else {}

    def to_json(self, value: object) -> Json:
        """A value as this lane's next event holds it."""
        old = self.session.cursor.old_ends and self.before_upgrade
        return to_json(masked(value) if old else value)

    def raise_overlooked(self) -> None:
        """Code must not go on as if a call had worked when it failed, or was never made."""
        self.unexamined = [error for error in self.unexamined if not error.examined]
        if self.before_upgrade:
            self.unexamined, self.unawaited = [], None
        elif self.unawaited:
            raise self.misuse(f"`{self.unawaited}` did not happen: write `await` before it")
        elif self.unexamined:
            raise self.unexamined.pop(0)

    def misuse(self, what: str) -> Stop:
        return self.session.halt(ContextError(f"In run {self.session.run_id}, {what}."))

    async def replayed(self, patch: str | None = None, failing: bool = False) -> Event | None:
        """Wait for this lane's next recorded event, without taking it. None once it is live.

        Only a lane that is `failing` gets its `LaneFailed`. For mended code that is passed over.
        An error that was collected stands, since the flow has been handed it.
        """
        session = self.session
        while not session.live:
            event = session.cursor.next
            if (
                event is None
                or event.lane != self.name
                or (event.kind == "LaneFailed" and not failing)
            ):
                await self.block(Blocked.TURN)
            elif event.kind == "PatchApplied" and event.payload["name"] != patch:
                # The code asks about this patch later, or has dropped the old path and the check.
                self.patches = {**self.patches, self.take("PatchApplied", {}).payload["name"]: True}
            elif event.kind == "LaneFinished" and "traceback" in event.payload and not self.unwound:
                raise ErrorStands(Failure.from_dict(event.payload["failure"]))
            else:
                return event
        return None

    def next_if(self, kind: str) -> Event | None:
        """The next event, if it is this lane's and of this kind. It spares a replay most awaits."""
        event = self.session.cursor.next
        return (
            event if event is not None and event.kind == kind and event.lane == self.name else None
        )

    def take(self, kind: str, compared: Mapping[str, Json]) -> Event:
        try:
            event = self.session.cursor.take(kind, compared)
        except SalvorError as error:
            raise self.session.halt(error) from None
        return self._pass_on(event)

    def _pass_on(self, taken: Event) -> Event:
        session = self.session
        following = session.cursor.next
        if following is None or following.lane or len(session.lanes) > 1:
            self.reach(taken)
            session.advance()
        else:  # The only lane's turn comes again.
            self.last = taken
        return taken

    def emit(self, kind: str, payload: dict[str, Json]) -> Event:
        if self.session.halted:
            raise self.session.halt()
        return self.reach(self.session.journal.emit(kind, payload, self.name))

    def reach(self, event: Event) -> Event:
        """Make this the lane's latest event, and with a result, join the back of the line."""
        self.last = event
        if len(self.session.lanes) > 1:
            self.leave_line()
            if event.kind not in _NOT_RESULTS:
                self.session.line[self] = None
        return event

    def leave_line(self) -> None:
        line = self.session.line
        if self in line:
            del line[self]
            if line and (first := next(iter(line))).blocked is Blocked.LINE:
                first.wake()

    async def take_turn(self) -> None:
        """Let code go on in `seq` order, live as on replay, so that it may share state."""
        line = self.session.line
        if not self.batched:
            while self in line and next(iter(line)) is not self:
                await self.block(Blocked.LINE)
            self.leave_line()

    async def record(
        self, kind: str, payload: dict[str, Json], compared: Mapping[str, Json] | None = None
    ) -> Event:
        """Match the next recorded event, or emit this one. By default every field is compared."""
        if not self.session.live and await self.replayed():
            event = self.take(kind, payload if compared is None else compared)
        else:
            event = self.emit(kind, payload)
        if self.session.line:
            await self.take_turn()
        return event

    async def recorded_outcome(self, intent: Event) -> Event | None:
        """How a replayed call ended, or None if the log leaves it open."""
        if not self.next_if("ToolCallCompleted") and await self.replayed() is None:
            return self.take_delivery()
        try:
            event = self.session.cursor.take_outcome(intent)
        except SalvorError as error:
            raise self.session.halt(error) from None
        return self._pass_on(event)

    def close_call(self, intent: Event, kind: str, payload: dict[str, Json]) -> Event:
        """Emit an outcome. A halt does not prevent it, since the call has been made."""
        event = self.session.journal.mailroom.close_call(intent, kind, payload)
        if event is None or event.kind != kind:
            raise self.session.halt()
        return self.reach(event)

    def take_delivery(self) -> Event | None:
        event, self.delivered = self.delivered, None
        return event

    def commit(self) -> Awaitable[None]:
        return self.session.journal.commit(self.session.running == 1)

    async def commit_intent(self) -> None:
        """Commit, and make sure that the run is still this driver's as the call starts."""
        journal = self.session.journal
        await self.commit()
        if journal.stale:
            await journal.commit(force=True)

    async def hand_over(self) -> None:
        """Make a result durable before the flow's code sees it."""
        session = self.session
        if session.live and not self.batched:
            await self.commit()
        if session.line:
            await self.take_turn()
        if session.halted:
            raise session.halt()

    def derive_key(self, position: str, tool: str, input: Json) -> str:
        head = self.session.head
        assert head is not None
        place = f"{head.payload.get('lineage', head.run_id)}\n{position}\n{tool}\n"
        return "sha256:" + sha256(place.encode(errors="replace") + encode(input)).hexdigest()

    async def block(self, reason: Blocked) -> None:
        session = self.session
        if not session.halted or reason is Blocked.CHILDREN:
            if session.live and session.journal.owes:
                session.journal.commit_soon()
            if reason is not Blocked.LINE:
                self.leave_line()
            self.blocked = reason
            self._waker = asyncio.get_running_loop().create_future()
            session.lane_stopped()
            try:
                await self._waker
            finally:
                self.wake()
        if session.halted:
            raise session.halt()

    def wake(self) -> None:
        if (waker := self._waker) is not None:
            self.blocked = self._waker = None
            self.session.running += 1
            if not waker.done():
                waker.set_result(None)

    async def rest(self, retry_in: float | None = None) -> None:
        """Give up the slot until something is delivered, or until it is time to look again."""
        if self.delivered is not None:
            return
        journal = self.session.journal
        if retry_in is not None:
            at = self.session.services.clock.now() + int(retry_in * SECOND)
            journal.retry_at = min(at, journal.retry_at or at)
        self.vacate()
        await self.block(Blocked.OUTSIDE if retry_in is None else Blocked.RETRY)

    async def admit(self) -> None:
        """Wait for a slot. Only a call needs one."""
        self.request_slot()
        while not self.admitted:
            await self.block(Blocked.SLOT)

    def request_slot(self) -> None:
        if self.fan is not None and not (self.admitted or self.queued):
            self.queued = True
            self.fan.enqueue(self)

    def vacate(self) -> None:
        if self.fan is not None and self.admitted:
            self.admitted = False
            self.fan.free_slot()

    def hold_new_items(self, change: int) -> None:
        """While a failure or a doubt is open, no fan above it starts anything new."""
        fan = self.fan
        while fan is not None:
            fan.holds += change
            fan.fill()
            fan = fan.parent.fan
