"""The lanes of one `ctx.map`: which start when, their slots, and what a failure leads to.

Which items start, and whether a failure is collected, depend on timing. So both are recorded, and
a replay follows the log. A lane gives up its slot while it is parked, and a group with no lane at
work gives up its parent's.
"""

from __future__ import annotations

import asyncio
import heapq
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Literal

from ..journal import Stop, start_task
from ..log import AnyEvent, Divergence, Failure, kinds, present
from ..values import InvalidValue, describe_exception, to_json
from .direct_calls import FlowCode
from .errors import CallFailed, ErrorStands, Expired, OperationCancelled
from .results import Result, errors_in
from .scheduling.deadlocks import Watchdog
from .scheduling.lane import Lane
from .scheduling.scheduler import Blocked, Phase
from .snapshots import FinishedItems, Items
from .tracebacks import report_error
from .waits import can_retry, park_on_failure

OnError = Literal["park", "collect", "raise"]

MAX_ITEMS = 1_000_000


class LaneGroup:
    """Runs `work` for each index, on its own lane, once the indexes in `after` have finished."""

    def __init__(
        self,
        parent: Lane,
        work: Callable[[Lane, int], Awaitable[Any]],
        count: int,
        concurrency: int,
        on_error: OnError,
        max_failures: int | None,
        after: Sequence[Iterable[int]] | None,
        items: Items | None = None,
    ) -> None:
        self._parent, self._scheduler = parent, parent.scheduler
        self._holds = 0  # Failures and doubts that are open in its lanes, or beneath them.
        self._awaits_budget = False
        self._work, self._items = work, items
        self._finished: FinishedItems | None = None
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
        self._dormant: set[int] = set()
        self._needs = [0] * count
        self._unlocks: dict[int, list[int]] = {}
        for index, earlier in enumerate(after or ()):
            for need in set(earlier):
                if not 0 <= need < index:
                    raise InvalidValue(f"item {index} can only come after earlier items")
                self._needs[index] += 1
                self._unlocks.setdefault(need, []).append(index)
        self._ready = [index for index in range(count) if not self._needs[index]]
        self._name, self._position = parent.name_next_group(), parent.position.next_call()
        self._recorded_starts = parent.cursor.starts_left[self._name]  # Still to be replayed.

    async def run(self) -> list[Any]:
        parent, scheduler = self._parent, self._scheduler
        opened: Any = await parent.record(kinds.LanesOpened, {"count": len(self._results)})
        if self._items is not None:
            self._finished = FinishedItems(parent, self._name, opened, self._items)
            for index, output in self._finished.restore():
                self._started[index], self._unstarted = True, self._unstarted - 1
                self._finish(index, output)
            self._pass_over_dormant()
        parent.set_children(self)
        try:
            scheduler.open_group(self._name, self, Watchdog(scheduler).look)
            self.fill()
            while not self._done():
                await scheduler.block(parent, Blocked.CHILDREN)
        finally:
            parent.set_children(None)
            scheduler.close_group(self._name)
        await parent.await_turn()
        parent.check_not_halted()
        if self._errors:
            # A bug comes first, or the code that catches a sibling's failure would hide it.
            errors = [self._errors[index] for index in sorted(self._errors)]
            bugs = [] if parent.before_upgrade else [e for e in errors if _is_bug(e)]
            raise (bugs or errors)[0]
        if failures := self._returned_failures:
            parent.join(dict(failures[index] for index in sorted(failures)))
        for index in sorted(self._unexamined):
            parent.expect_examined(self._unexamined[index])
        return self._results

    def replay_start(self, index: int, event: AnyEvent) -> bool:
        known = index < len(self._started) and not self._started[index]
        if known and not self._scheduler.halted:
            self._start(index).advance_to(event)
        self._recorded_starts -= known
        return known

    def wake_dormant(self, index: int, closing: AnyEvent) -> bool:
        if index not in self._dormant or (dormant := self._scheduler.dormant) is None:
            return False
        self._dormant.remove(index)
        self._unstarted += 1
        lane = self._start(index)
        lane.catch_up([*dormant.events_of(lane.name), closing])
        return True

    def fill(self) -> None:
        """Hand free slots to lanes that want to go on, and then to new items."""
        if self._scheduler.phase is not Phase.LIVE or self._scheduler.halted:
            return
        if not self._parent.has_slot:
            if self._waiting or self._can_start():
                self._parent.request_slot()
            return
        while self._slots_used < self._limit and (self._waiting or self._can_start()):
            if not self._waiting:
                self._slots_used += 1
                lane = self._start(heapq.heappop(self._ready))
                lane.grant_slot()
                lane.emit(kinds.LaneStarted, {})
            elif (first := heapq.heappop(self._waiting))[0] in self._tasks:  # Or it has ended.
                self._slots_used += 1
                first[1].grant_slot()
        if (self._tasks or self._dormant) and not self._slots_used:
            self._parent.release_slot()

    def enqueue(self, lane: Lane) -> None:
        heapq.heappush(self._waiting, (int(lane.name.rpartition(".")[2]), lane))
        self.fill()

    def free_slot(self) -> None:
        self._slots_used -= 1
        self.fill()

    def hold(self, change: int) -> None:
        self._holds += change
        self.fill()
        self._parent.hold_new_items(change)

    def finish_if_done(self) -> None:
        if self._done() and self._scheduler.blocked(self._parent) is Blocked.CHILDREN:
            self._scheduler.result_ready(self._parent, first=True)
            self._scheduler.wake(self._parent)

    def _pass_over_dormant(self) -> None:
        meters, scheduler = self._parent.scope.meters, self._scheduler
        if scheduler.dormant is not None:
            counted = min((meter.base for meter in meters), default=math.inf)
            self._dormant = scheduler.dormant.pass_over(self._name, counted)
            self._unstarted -= len(self._dormant)
            self._recorded_starts -= len(self._dormant)
            for index in self._dormant:
                self._started[index] = True

    def _done(self) -> bool:
        if self._tasks or (self._dormant and not self._scheduler.halted):
            return False
        failed = self._errors and not self._recorded_starts
        return bool(self._scheduler.halted or failed or not self._unstarted)

    def _can_start(self) -> bool:
        while self._ready and self._started[self._ready[0]]:
            heapq.heappop(self._ready)
        if not self._ready or self._holds or self._errors:
            return False
        # Lanes that wait for a budget leave their slots, but more of them would only wait too.
        used_up = next((meter for meter in self._parent.scope.meters if meter.wait), None)
        if used_up is None or not (self._tasks or self._dormant):
            return True
        if not self._awaits_budget:  # The lane that is given more may be in another map.
            self._awaits_budget = True
            used_up.add_waiter(self._budget_changed)
        return False

    def _budget_changed(self) -> None:
        self._awaits_budget = False
        asyncio.get_running_loop().call_soon(self.fill)  # The lane that waited goes first.

    def _start(self, index: int) -> Lane:
        scheduler = self._scheduler
        name, position = f"{self._name}.{index}", f"{self._position}.{index}"
        lane = self._parent.branch(
            name, self, position, lambda: self._reserve_failure(index) or self._raises()
        )
        self._started[index] = True
        self._unstarted -= 1

        def never_started() -> None:
            scheduler.halt(OperationCancelled(scheduler.run_id))
            self._leave(lane, index)

        self._tasks[index] = start_task(self._run_lane(lane, index), never_started)
        return lane

    async def _run_lane(self, lane: Lane, index: int) -> None:
        scheduler = self._scheduler
        lane.run_in(self._tasks[index])
        try:
            if not scheduler.halted:
                with FlowCode(lane):
                    await self._run_item(lane, index)
        except Stop:
            scheduler.halt()
        except asyncio.CancelledError:
            scheduler.halt(OperationCancelled(scheduler.run_id))
        except BaseException as error:
            scheduler.halt(error)
        finally:
            self._leave(lane, index)

    def _leave(self, lane: Lane, index: int) -> None:
        scheduler = self._scheduler
        if index not in self._tasks:
            return
        del self._tasks[index]
        lane.end()
        self.fill()
        self.finish_if_done()
        if lane.live and self._tasks:
            lane.journal.commit_soon()  # The others may be in slow calls.
        scheduler.lane_stopped()

    async def _run_item(self, lane: Lane, index: int) -> None:
        await lane.await_turn()
        try:
            output = await self._work(lane, index)
            failures = lane.pass_on_failures(errors_in(output))
            lane.raise_overlooked()
            with lane:
                await lane.peek_recorded()
                for failed in failures:
                    self._unexamined.setdefault(index, []).append(failed)
                    if failed.event is lane.last and self._is_map:
                        self._returned_failures[index] = failed, lane
                await lane.record(kinds.LaneFinished, {}, {"failure": None})
        except ErrorStands as recorded:
            await self._fail(lane, index, CallFailed(recorded.failure))
        except Exception as error:
            await self._fail(lane, index, error)
        else:
            self._finish(index, output)
            if self._finished is not None:
                self._finished.add(index, output)

    async def _fail(self, lane: Lane, index: int, error: Exception) -> None:
        scheduler = self._scheduler
        if scheduler.halted:
            return
        lane.unwind()
        expected, failure = isinstance(error, CallFailed), _failure_of(error)
        if _has_failed_so_before(lane, error, failure):
            if await lane.peek_recorded(failing=True):
                lane.take(kinds.LaneFailed, {})
            self._errors[index] = error
            await lane.await_turn()
            return
        recorded = await lane.peek_recorded()
        collected = not failure.performed and self._reserve_failure(index)
        raised = expected and not (failure.performed or collected) and self._raises()
        if recorded:
            if "failure" not in recorded.payload:
                raise scheduler.halt(Divergence.at(recorded, f"an error ({failure.message})"))
            ending = lane.take(kinds.LaneFinished, {}).payload
            failure, collected = Failure.from_dict(ending["failure"]), "raised" not in ending
        elif collected or raised:
            bug = None if expected else report_error(scheduler.run_id, f"lane {lane.name}", error)
            fields = present(failure=to_json(failure.to_dict()), raised=raised or None)
            lane.emit(kinds.LaneFinished, fields | present(traceback=bug))
        elif can_retry(lane, error):
            assert isinstance(error, CallFailed)
            await park_on_failure(lane, error)
        else:
            lane.emit(kinds.LaneFailed, {"error": to_json(failure.message)})
        if collected:
            self._finish(index, None, CallFailed(failure))
        else:
            self._errors[index] = error
        await lane.await_turn()

    def _reserve_failure(self, index: int) -> bool:
        """Reserve one of `max_failures` for this item, if any is left.

        The reservation stays, because a nested map may already have chosen to raise, not park.
        """
        if len(self._collected) < self._max_failures:
            self._collected.add(index)
        return index in self._collected

    def _raises(self) -> bool:
        return self._on_error == "raise" or self._parent.scope.is_caught()

    def _finish(self, index: int, output: object, error: CallFailed | None = None) -> None:
        result: Result[Any] = Result(output, error, before_upgrade=self._parent.before_upgrade)
        self._results[index] = result if self._on_error == "collect" else result.output
        if (observer := self._parent.services.replay_observer) and self._is_map:
            observer.item(self._parent.position.text, index, result)
        for later in self._unlocks.pop(index, ()):
            self._needs[later] -= 1
            if not self._needs[later]:
                heapq.heappush(self._ready, later)


def _has_failed_so_before(lane: Lane, error: Exception, failure: Failure) -> bool:
    """Whether the log ends this lane with an uncaught error, and the code is no further on."""
    cursor = lane.cursor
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
