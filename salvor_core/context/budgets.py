"""Spending against budgets. A lane spends from every account that encloses it.

Sums are rebuilt from events on replay, but never decide anything there: whether a budget was
reached depends on other lanes, so the log says so.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..log import SECOND, Event, Failure, present
from ..specs import Budgets
from ..values import Json
from .errors import BudgetExhausted
from .scheduling.lane import Blocked, Lane
from .waits import await_answer

_ROUNDING = 1e-9  # So that five calls at 0.10 fit under 0.50.


class WorstCase(NamedTuple):
    cost_usd: float
    tokens: int


class Account:
    def __init__(self, budgets: Budgets, fails: bool, whole_run: bool = False) -> None:
        limits = (
            *(budgets.max_steps, budgets.max_tokens),
            *(budgets.max_cost_usd, budgets.max_wall_time_seconds),
        )
        self.spent = {"steps": 0.0, "tokens": 0.0, "cost_usd": 0.0, "wall_time": 0.0}
        self.limits = {
            k: float(v) for k, v in zip(self.spent, limits, strict=True) if v is not None
        }
        self.fails = fails
        self.whole_run = whole_run
        self.reserved: dict[int, WorstCase] = {}  # By the id of each intent in flight.
        self.wait: Event | None = None
        self.held: list[Lane] = []
        self._busy_periods: list[tuple[int, int]] = []

    def crossing(self, worst: WorstCase | None) -> tuple[str, float] | None:
        """The first limit that a call would cross, and the figure. None asks only about time."""
        for kind, limit in self.limits.items():
            if worst is None and not (kind == "wall_time" and self.whole_run):
                continue
            if worst is not None and kind == "cost_usd":
                if (observed := self.spent[kind] + worst.cost_usd) > limit + _ROUNDING:
                    return kind, observed
            elif self.spent[kind] >= limit:
                return kind, self.spent[kind]
        return None

    def is_crowded(self, worst: WorstCase) -> bool:
        """Whether only what other lanes have reserved keeps a call from fitting."""
        if not self.reserved:
            return False
        cost, tokens = map(sum, zip(*self.reserved.values(), strict=True))
        money_left = self.limits.get("cost_usd", math.inf) - self.spent["cost_usd"] - cost
        tokens_left = self.limits.get("tokens", math.inf) - self.spent["tokens"] - tokens
        return bool(worst.cost_usd > money_left + _ROUNDING or tokens_left <= 0)

    def extend(self, answer: Json) -> None:
        for name, amount in answer.get("extend", {}).items():
            if (kind := name.removesuffix("_seconds")) in self.limits:
                self.limits[kind] += min(max(amount, -1e18), 1e18)

    def add_time(self, intent: Event, outcome: Event) -> None:
        """Wall time is the time in which some call was in flight, so parking never counts."""
        if "redone" in outcome.payload or "settled_by" in outcome.payload:
            return  # Nobody knows how much of that was a crash or a wait for a person.
        start, end = intent.at, max(intent.at, outcome.at)
        while self._busy_periods and self._busy_periods[-1][1] >= start:
            earlier_start, earlier_end = self._busy_periods.pop()
            self.spent["wall_time"] -= (earlier_end - earlier_start) / SECOND
            start, end = min(start, earlier_start), max(end, earlier_end)
        self._busy_periods.append((start, end))
        self.spent["wall_time"] += (end - start) / SECOND

    def release_held(self) -> None:
        held, self.held = self.held, []
        for lane in held:
            if lane.blocked is Blocked.BUDGET:
                lane.wake()


def budgets_of(head: Event) -> Budgets | None:
    """The budgets that cover a whole run."""
    return Budgets(**head.payload["budgets"]) if "budgets" in head.payload else None


def reserve(lane: Lane, intent: Event, tokens: int = 0) -> None:
    worst = WorstCase(intent.payload.get("reserved_usd", 0.0), tokens)
    for account in lane.accounts:
        account.spent["steps"] += 1
        if worst.cost_usd or (tokens and "tokens" in account.limits):
            account.reserved[id(intent)] = worst


def charge(lane: Lane, intent: Event, outcome: Event, tokens: int) -> None:
    for account in lane.accounts:
        account.spent["steps"] -= outcome.kind == "ModelCallFailed"
        account.spent["tokens"] += tokens
        account.spent["cost_usd"] += outcome.payload.get("cost_usd", 0.0)
        if account.reserved.pop(id(intent), None) is not None and account.wait is None:
            account.release_held()
    charge_time(lane, intent, outcome)


def charge_time(lane: Lane, intent: Event, outcome: Event) -> None:
    for account in lane.accounts:
        if "wall_time" in account.limits:
            account.add_time(intent, outcome)


async def clear_budgets(lane: Lane, worst_case: Callable[[], WorstCase] | None) -> Event | None:
    """Hold the lane until its budgets allow a call. `worst_case` is given for a model call.

    Returns the lane's next recorded event, or None if it is live and has a slot.
    """
    while True:
        if recorded := await lane.replayed():
            if recorded.kind == "BudgetAwaited":
                lane.take("BudgetAwaited", {})
            elif recorded.kind == "BudgetExceeded" and _is_ours(lane, recorded):
                await _exceed(lane, lane.take("BudgetExceeded", {}))
            else:
                return recorded
        elif not lane.admitted:
            await lane.admit()
        elif not await _hold_for_budget(lane, worst_case() if worst_case else None):
            return None


def _is_ours(lane: Lane, exceeded: Event) -> bool:
    return bool(exceeded.payload.get("account", len(lane.accounts)) < len(lane.accounts))


async def _hold_for_budget(lane: Lane, worst_case: WorstCase | None) -> bool:
    for depth, account in enumerate(lane.accounts):
        crossing = account.crossing(worst_case)
        if account.wait is not None and (crossing or worst_case is not None):
            shared = {"wait": account.wait.seq}
            if lane.last is None or (lane.last.kind, lane.last.payload) != (
                "BudgetAwaited",
                shared,
            ):
                lane.emit("BudgetAwaited", shared)
            lane.vacate()
        elif crossing:
            kind, observed = crossing
            budget = {"kind": kind, "limit": account.limits[kind]}
            fields = present(budget=budget, observed=observed, account=depth)
            fails = present(fails=account.fails or None)
            await _exceed(lane, lane.emit("BudgetExceeded", fields | fails))
            return True
        elif worst_case is None or not account.is_crowded(worst_case):
            continue
        account.held.append(lane)
        await lane.block(Blocked.BUDGET)
        return True
    return False


async def _exceed(lane: Lane, exceeded: Event) -> None:
    if exceeded.payload.get("fails"):
        await lane.take_turn()
        raise BudgetExhausted(Failure("budget", describe_budget(exceeded)))
    account = lane.accounts[exceeded.payload["account"]]
    account.wait = exceeded
    if lane.session.live:
        account.release_held()  # Those held by reservations now share this wait.
        await lane.commit()
    account.extend((await await_answer(lane, exceeded)).payload["input"])
    account.wait = None
    account.release_held()


def describe_budget(exceeded: Event) -> str:
    budget, observed = exceeded.payload["budget"], exceeded.payload["observed"]
    if budget["kind"] == "cost_usd":
        return (
            f"the cost_usd budget is {budget['limit']:g}, and the next call could bring the total"
            f" to {observed:g}"
        )
    return f"the {budget['kind']} budget of {budget['limit']:.10g} is used up ({observed:.10g})"
