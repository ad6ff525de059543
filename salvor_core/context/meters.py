"""What has been spent against one budget, and what calls in flight have reserved."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..log import SECOND, AnyEvent, Event, Intent, Tally, kinds
from ..specs import Budgets
from ..values import Json

ROUNDING = 1e-9  # So that five calls at 0.10 fit under 0.50.


class WorstCase(NamedTuple):
    """The most that one model call could spend."""

    cost_usd: float
    tokens: int


class BudgetMeter:
    """Counts spending against one set of limits.

    With `fails`, reaching a limit raises. Otherwise the run parks until the limit is extended.
    """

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
        self.wait: Event[kinds.BudgetExceeded] | None = None  # Open, for more budget.
        self.account: str | None = None  # Its name in `Children`, once a child spends from it.
        self.others: Callable[[], Tally] | None = None  # What other runs have used of it.
        self._waiters: list[Callable[[], None]] = []
        self._busy_periods: list[tuple[int, int]] = []
        # A lane, its last event, and what tells this meter from others that were made there.
        self.made_at: tuple[str, AnyEvent, str] | None = None
        # What was restored counts the events before `base`, but no answer to `_open_at_base`.
        self.base, self._open_at_base = 0, None

    def to_json(self, calling_since: int) -> Json:
        """The sums. A call that is yet to end began no earlier than `calling_since`."""
        busy = [list(period) for period in self._busy_periods if period[1] >= calling_since]
        sums = {"spent": dict(self.spent), "limits": dict(self.limits)}
        return {**sums, "busy": busy, "wait": self.wait.seq if self.wait else None}

    def restore(self, saved: Json, base: int) -> None:
        self.spent, self.limits = dict(saved["spent"]), dict(saved["limits"])
        self._busy_periods = [(start, end) for start, end in saved["busy"]]
        self.base, self._open_at_base = base, saved["wait"]

    @property
    def money_left(self) -> float:
        return self.limits.get("cost_usd", math.inf) - self.total("cost_usd")

    def total(self, kind: str) -> float:
        """What this run and the others that share the budget have spent."""
        return self.spent[kind] + (self.others().spent.get(kind, 0) if self.others else 0)

    def outstanding(self, kind: str) -> float:
        """What calls in flight have reserved, here and in other runs."""
        held = 0 if kind == "steps" else sum(getattr(w, kind) for w in self.reserved.values())
        others = self.others() if self.others else Tally({}, {})
        return float(held + others.held.get(kind, 0) - others.spent.get(kind, 0))

    def crossing(self, worst: WorstCase | None) -> tuple[str, float] | None:
        """The first limit that a call would cross, and the figure. None asks only about time."""
        for kind, limit in self.limits.items():
            if worst is None and not (kind == "wall_time" and self.whole_run):
                continue
            if worst is not None and kind == "cost_usd":
                if (observed := self.total(kind) + worst.cost_usd) > limit + ROUNDING:
                    return kind, observed
            elif self.total(kind) >= limit:
                return kind, self.total(kind)
        return None

    def blocked_by_reservations(self, worst: WorstCase) -> bool:
        """Whether only what other lanes have reserved keeps a call from fitting."""
        if not (self.reserved or self.others):
            return False
        return worst.cost_usd > self.money_left - self.outstanding("cost_usd") + ROUNDING or any(
            self.total(kind) + self.outstanding(kind) >= self.limits.get(kind, math.inf)
            for kind in ("steps", "tokens")
        )

    def reserve(self, intent: Intent, worst: WorstCase) -> None:
        self.spent["steps"] += intent.seq >= self.base
        if worst.cost_usd or (worst.tokens and "tokens" in self.limits):
            self.reserved[id(intent)] = worst

    def charge(self, intent: Intent, outcome: AnyEvent, tokens: int, cost_usd: float) -> None:
        if outcome.seq >= self.base:
            self.spent["steps"] -= outcome.kind == "ModelCallFailed"
            self.spent["tokens"] += tokens
            self.spent["cost_usd"] += cost_usd
        if self.reserved.pop(id(intent), None) is not None and self.wait is None:
            self.wake_waiters()

    def open_wait(self, exceeded: Event[kinds.BudgetExceeded]) -> None:
        self.wait = exceeded

    def extend(self, answer: Json) -> None:
        """Close the wait with its answer."""
        assert self.wait is not None
        counted = self._open_at_base != self.wait.seq < self.base
        for name, amount in () if counted else answer.get("extend", {}).items():
            if (kind := name.removesuffix("_seconds")) in self.limits:
                self.limits[kind] += min(max(amount, -1e18), 1e18)
        self.wait = None
        self.wake_waiters()

    def add_time(self, intent: Intent, outcome: AnyEvent) -> None:
        """Wall time is the time in which some call was in flight, so parking never counts."""
        if "wall_time" not in self.limits or outcome.seq < self.base:
            return
        if "redone" in outcome.payload or "settled_by" in outcome.payload:
            return  # Nobody knows how much of that was a crash or a wait for a person.
        start, end = intent.at, max(intent.at, outcome.at)
        while self._busy_periods and self._busy_periods[-1][1] >= start:
            earlier_start, earlier_end = self._busy_periods.pop()
            self.spent["wall_time"] -= (earlier_end - earlier_start) / SECOND
            start, end = min(start, earlier_start), max(end, earlier_end)
        self._busy_periods.append((start, end))
        self.spent["wall_time"] += (end - start) / SECOND

    def add_waiter(self, wake: Callable[[], None]) -> None:
        self._waiters.append(wake)

    def wake_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for wake in waiters:
            wake()
