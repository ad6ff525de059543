"""A fan: the lanes of one `ctx.map`, their slots, and what happens when one of them fails.

Which items start, and whether a failure is collected, depend on timing. So both are recorded, and
a replay follows the log. A lane gives up its slot while it rests, and a fan with no lane at work
gives up its parent's.
"""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal

from ..journal import Stop, start_task
from ..log import Divergence, Event, Failure, present
from ..values import InvalidValue, describe_exception, to_json
from .direct_calls import FlowCode
from .errors import CallFailed, ErrorStands, Expired, OperationCancelled
from .results import Result, errors_in
from .scheduling.lane import Blocked, Joined, Lane, Position
from .tracebacks import report_error
from .waits import can_retry, park_on_failure

OnError = Literal["park", "collect", "raise"]

MAX_ITEMS = 1_000_000


class Fan:
    def __init__(
        self,
        parent: Lane,
        work: Callable[[Lane, int], Awaitable[Any]],
        count: int,
        concurrency: int,
        on_error: OnError,
        max_failures: int | None,
        after: Sequence[Iterable[int]] | None,
    ) -> None:
        self.parent = parent
        self.holds = 0
        self._session = parent.session
        self._work = work
        self._limit = concurrency
        self._on_error = on_error
        allowed = count if max_failures is None else max_failures
        self._max_failures = allowed if on_error == "collect" else 0
        self._collected: set[int] = set()
        self._is_map = after is None
        self._results: list[Any] = [None] * count
        self._errors: dict[int, Exception] = {}
        self._returned_failures: dict[int, tuple[CallFailed, Lane]] = {}
        self._unexamined: dict[int, list[CallFailed]] = {}  # Now the parent's to look at.
        self._started = bytearray(count)
        self._unstarted = count
        self._slots_used = 0
        self._waiting: list[tuple[int, Lane]] = []  # A heap, so that earlier items go first.
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._needs = [0] * count
        self._unlocks: dict[int, list[int]] = {}
        for index, earlier in enumerate(after or ()):
            for need in set(earlier):
                if not 0 <= need < index:
                    raise InvalidValue(f"item {index} can only come after earlier items")
                self._needs[index] += 1
                self._unlocks.setdefault(need, []).append(index)
        self._ready = [index for index in range(count) if not self._needs[index]]
        self._name = f"{parent.name}/{parent.fans_opened}".lstrip("/")
        self._position = parent.position.next_call()
        parent.fans_opened += 1

    async def run(self) -> list[Any]:
        parent, session = self.parent, self._session
        await parent.record("LanesOpened", {"count": len(self._results)})
        session.fans[self._name] = parent.children = self
        session.watch_lanes()
        try:
            session.advance()
            self.fill()
            while not self._done():
                await parent.block(Blocked.CHILDREN)
        finally:
            parent.children = None
            del session.fans[self._name]
        await parent.take_turn()
        if session.halted:
            raise session.halt()
        if self._errors:
            # A bug comes first, or the code that catches a sibling's failure would hide it.
            errors = [self._errors[index] for index in sorted(self._errors)]
            bugs = [] if parent.before_upgrade else [e for e in errors if _is_bug(e)]
            raise (bugs or errors)[0]
        if failures := self._returned_failures:
            parent.joined = Joined(parent.last, dict(failures[index] for index in sorted(failures)))
        for index in sorted(self._unexamined):
            parent.unexamined += self._unexamined[index]
        return self._results

    def replay_start(self, index: int, event: Event) -> bool:
        known = index < len(self._started) and not self._started[index]
        if known and not self._session.halted:
            self._start(index).reach(event)
        return known

    def fill(self) -> None:
        """Hand free slots to lanes that want to go on, and then to new items."""
        session = self._session
        if not session.live or session.halted or session.settling:
            return
        if not self.parent.admitted:
            if self._waiting or self._can_start():
                self.parent.request_slot()
            return
        while self._slots_used < self._limit and (self._waiting or self._can_start()):
            self._slots_used += 1
            if self._waiting:
                self._grant(heapq.heappop(self._waiting)[1])
            else:
                lane = self._start(heapq.heappop(self._ready))
                lane.admitted = True
                lane.emit("LaneStarted", {})
        if self._tasks and not self._slots_used:
            self.parent.vacate()

    def enqueue(self, lane: Lane) -> None:
        heapq.heappush(self._waiting, (int(lane.name.rpartition(".")[2]), lane))
        self.fill()

    def free_slot(self) -> None:
        self._slots_used -= 1
        self.fill()

    def finish_if_done(self) -> None:
        if self._done() and self.parent.blocked is Blocked.CHILDREN:
            line = self._session.line
            line[self.parent] = None  # It takes the place of its last lane.
            line.move_to_end(self.parent, last=False)
            self.parent.wake()

    def _done(self) -> bool:
        if self._tasks:
            return False
        failed = self._errors and not self._session.cursor.starts_left[self._name]
        return bool(self._session.halted or failed or not self._unstarted)

    def _can_start(self) -> bool:
        while self._ready and self._started[self._ready[0]]:
            heapq.heappop(self._ready)
        if not self._ready or self.holds or self._errors:
            return False
        # Lanes that wait for a budget leave their slots, but more of them would only wait too.
        return not (self._tasks and any(account.wait for account in self.parent.accounts))

    def _grant(self, lane: Lane) -> None:
        lane.queued = False
        if lane.name not in self._session.lanes:  # It asked for its children, who are done.
            self._slots_used -= 1
            return
        lane.admitted = True
        if lane.children is not None:
            lane.children.fill()
        elif lane.blocked is Blocked.SLOT:
            lane.wake()
        elif lane.blocked is not None:
            lane.vacate()

    def _start(self, index: int) -> Lane:
        session, parent = self._session, self.parent
        lane = session.lanes[f"{self._name}.{index}"] = Lane(session, f"{self._name}.{index}", self)
        lane.position = Position(f"{self._position}.{index}")
        lane.accounts, lane.budgets_fail = parent.accounts, parent.budgets_fail
        lane.batched, lane.patches = parent.batched, parent.patches
        lane.is_caught = lambda: self._collects(index) or self._raises()
        self._started[index] = True
        self._unstarted -= 1
        session.running += 1

        def never_started() -> None:
            session.halt(OperationCancelled(session.run_id))
            self._leave(lane, index)

        self._tasks[index] = start_task(self._run_lane(lane, index), never_started)
        return lane

    async def _run_lane(self, lane: Lane, index: int) -> None:
        session = self._session
        lane.task = self._tasks[index]
        try:
            if not session.halted:
                with FlowCode(lane):
                    await self._run_item(lane, index)
        except Stop:
            session.halt()
        except asyncio.CancelledError:
            session.halt(OperationCancelled(session.run_id))
        except BaseException as error:
            session.halt(error)
        finally:
            self._leave(lane, index)

    def _leave(self, lane: Lane, index: int) -> None:
        session = self._session
        if index not in self._tasks:
            return
        lane.busy = True  # A context that was kept is of no use any more.
        del session.lanes[lane.name], self._tasks[index]
        lane.leave_line()
        lane.vacate()
        self.fill()
        self.finish_if_done()
        if session.live and self._tasks:
            session.journal.commit_soon()  # The others may be in slow calls.
        session.lane_stopped()

    async def _run_item(self, lane: Lane, index: int) -> None:
        await lane.take_turn()
        try:
            output = await self._work(lane, index)
            returned = set(errors_in(output)) if lane.unexamined else ()
            failures = [error for error in lane.unexamined if error in returned]
            lane.unexamined = [error for error in lane.unexamined if error not in returned]
            lane.raise_overlooked()
            with lane:
                await lane.replayed()
                for failed in failures:
                    self._unexamined.setdefault(index, []).append(failed)
                    if failed.event is lane.last and self._is_map:
                        self._returned_failures[index] = failed, lane
                await lane.record("LaneFinished", {}, {"failure": None})
        except ErrorStands as recorded:
            await self._fail(lane, index, CallFailed(recorded.failure))
        except Exception as error:
            await self._fail(lane, index, error)
        else:
            self._finish(index, output)

    async def _fail(self, lane: Lane, index: int, error: Exception) -> None:
        session = self._session
        if session.halted:
            return
        lane.unwound = True
        expected, failure = isinstance(error, CallFailed), _failure_of(error)
        if _has_failed_so_before(lane, error, failure):
            if await lane.replayed(failing=True):
                lane.take("LaneFailed", {})
            self._errors[index] = error
            await lane.take_turn()
            return
        recorded = await lane.replayed()
        collected = not failure.performed and self._collects(index)
        raised = expected and not (failure.performed or collected) and self._raises()
        if recorded:
            if "failure" not in recorded.payload:
                raise session.halt(Divergence.at(recorded, f"an error ({failure.message})"))
            fields = lane.take("LaneFinished", {}).payload
            failure, collected = Failure.from_dict(fields["failure"]), "raised" not in fields
        elif collected or raised:
            bug = None if expected else report_error(session.run_id, f"lane {lane.name}", error)
            fields = present(failure=to_json(failure.to_dict()), raised=raised or None)
            lane.emit("LaneFinished", fields | present(traceback=bug))
        elif can_retry(lane, error):
            assert isinstance(error, CallFailed)
            await park_on_failure(lane, error)
        else:
            lane.emit("LaneFailed", {"error": to_json(failure.message)})
        if collected:
            self._finish(index, None, CallFailed(failure))
        else:
            self._errors[index] = error
        await lane.take_turn()

    def _collects(self, index: int) -> bool:
        """Whether this item may fail. A yes is kept for it, since a nested lane acts on it."""
        if len(self._collected) < self._max_failures:
            self._collected.add(index)
        return index in self._collected

    def _raises(self) -> bool:
        return self._on_error == "raise" or self.parent.is_caught()

    def _finish(self, index: int, output: object, error: CallFailed | None = None) -> None:
        result: Result[Any] = Result(output, error, before_upgrade=self.parent.before_upgrade)
        self._results[index] = result if self._on_error == "collect" else result.output
        if self._session.watcher is not None and self._is_map:
            self._session.watcher.item(self.parent.position.text, index, result)
        for later in self._unlocks.pop(index, ()):
            self._needs[later] -= 1
            if not self._needs[later]:
                heapq.heappush(self._ready, later)


def _has_failed_so_before(lane: Lane, error: Exception, failure: Failure) -> bool:
    """Whether the log ends this lane with an uncaught error, and the code is no further on."""
    cursor = lane.session.cursor
    before = cursor.failed_lanes.get(lane.name)
    if before is None or lane.last is None or lane.last.seq != cursor.lane_ends[lane.name]:
        return False
    if cursor.next is None or cursor.next.seq > before.seq:  # It was passed over as mended.
        return False
    return before.payload["error"] == failure.message or not can_retry(lane, error)


def _is_bug(error: Exception) -> bool:
    return not isinstance(error, CallFailed | Expired)


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, CallFailed):
        return error.failure
    return Failure("exception", to_json(describe_exception(error)))
