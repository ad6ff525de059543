"""Holding a lane until its budgets allow a call. A lane spends from every meter around it.

Sums are rebuilt from events on replay, but never decide anything there: whether a budget was
reached depends on other lanes, so the log says so.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from ..log import AnyEvent, Event, Failure, Head, kinds, present
from ..specs import Budgets
from .errors import BudgetExhausted
from .meters import WorstCase
from .scheduling.lane import Lane
from .scheduling.scheduler import Blocked
from .waits import await_answer


def budgets_of(head: Head) -> Budgets | None:
    """The budgets that cover a whole run."""
    return Budgets(**head.payload["budgets"]) if "budgets" in head.payload else None


async def await_budget(
    lane: Lane, worst_case: Callable[[], Awaitable[WorstCase]] | None
) -> AnyEvent | None:
    """Hold the lane until its budgets allow a call. `worst_case` is given for a model call.

    Returns the lane's next recorded event, or None if it is live and has a slot.
    """
    n = len(lane.scope.meters)  # An event that names no meter of these is the caller's own.
    while True:
        if recorded := await lane.peek_recorded():
            if recorded.kind == "BudgetAwaited":
                lane.take(kinds.BudgetAwaited, {})
            elif recorded.kind == "BudgetExceeded" and recorded.payload.get("account", n) < n:
                await _exceed(lane, lane.take(kinds.BudgetExceeded, {}))
            else:
                return recorded
        elif not lane.has_slot:
            await lane.acquire_slot()
        elif not await _hold_for_budget(lane, await worst_case() if worst_case else None):
            return None


async def _hold_for_budget(lane: Lane, worst_case: WorstCase | None) -> bool:
    runs = lane.services.child_runs
    for depth, meter in enumerate(lane.scope.meters):
        crossing = meter.crossing(worst_case)
        if worst_case and runs and runs.funds and runs.funds.holds_up(meter, worst_case):
            pass  # The parent's answer wakes it.
        elif meter.wait is not None and (crossing or worst_case is not None):
            shared, last = {"wait": meter.wait.seq}, lane.last
            if not (last and last.kind == "BudgetAwaited" and last.payload == shared):
                lane.emit(kinds.BudgetAwaited, shared)
            lane.release_slot()
        elif crossing:
            kind, observed = crossing
            budget = {"kind": kind, "limit": meter.limits[kind]}
            fields = present(budget=budget, observed=observed, account=depth)
            fails = present(fails=meter.fails or None)
            await _exceed(lane, lane.emit(kinds.BudgetExceeded, fields | fails))
            return True
        elif worst_case is None or not meter.blocked_by_reservations(worst_case):
            continue
        meter.add_waiter(partial(lane.scheduler.wake, lane, Blocked.BUDGET))
        await lane.scheduler.block(lane, Blocked.BUDGET)
        return True
    return False


async def _exceed(lane: Lane, exceeded: Event[kinds.BudgetExceeded]) -> None:
    if exceeded.payload.get("fails"):
        await lane.await_turn()
        raise BudgetExhausted(Failure("budget", describe_budget(exceeded)))
    meter = lane.scope.meters[exceeded.payload["account"]]
    meter.open_wait(exceeded)
    if lane.live:
        meter.wake_waiters()  # Those blocked by reservations now share this wait.
        await lane.commit()
    meter.extend((await await_answer(lane, exceeded)).payload.get("input"))


def describe_budget(exceeded: Event[kinds.BudgetExceeded]) -> str:
    budget, observed = exceeded.payload["budget"], exceeded.payload["observed"]
    if budget["kind"] == "cost_usd":
        return (
            f"the cost_usd budget is {budget['limit']:g}, and the next call could bring the total"
            f" to {observed:g}"
        )
    return f"the {budget['kind']} budget of {budget['limit']:.10g} is used up ({observed:.10g})"
