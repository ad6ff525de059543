"""All that a run knows of its child runs, and of its own share of its parent's budget.

    ChildRunRequested ──> open ──ChildRunEnded──> ended ──ChildRunJoined──> forgotten

Each budget that children spend from is an *account*. What an open child holds stays in its
accounts' sums, and what it spent in all stays there for good. `context/funds.py` has the rules.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from ..values import Json, clone
from . import kinds
from .events import Event, Opening

Amounts: TypeAlias = dict[str, float]  # By kind of limit.

SHARED_LIMITS = ("steps", "tokens", "cost_usd")
WHOLE_RUN = "run"  # The account that every child spends from.
ALL_CHILDREN = ""  # What a run waits for before it completes, in place of one child's id.


class Tally(NamedTuple):
    """What has been used of a budget. `held` is `spent` and all that may yet be, unasked."""

    spent: Amounts
    held: Amounts


class Children:
    """Folded from events. It holds only JSON, and nothing of a child that has been joined."""

    def __init__(self) -> None:
        self.count = 0  # Of all that were ever started.
        self.open: dict[str, dict[str, Any]] = {}  # Each one's accounts, report and answer.
        self.ended: dict[str, kinds.ChildRunEnded] = {}
        self.joins: dict[str, list[int]] = {}  # Open waits, by the child that they are for.
        self.join_count = 0
        self.asking: dict[str, None] = {}  # Those that wait for budget, longest first.
        self.accounts: dict[str, dict[str, Any]] = {}
        # As a child: its latest report to its parent, and the latest answer.
        self.report: kinds.BudgetReported | None = None
        self.grant: kinds.BudgetGranted | None = None

    def to_json(self) -> Json:
        return clone({**vars(self), "asking": list(self.asking)})

    @classmethod
    def from_json(cls, saved: Json) -> Children:
        children = cls()
        vars(children).update(clone(saved), asking=dict.fromkeys(saved["asking"]))
        return children

    def tally(self, account: str) -> Tally:
        sums = self.accounts.get(account)
        return Tally(sums["spent"], sums["held"]) if sums else Tally({}, {})

    def tally_of(self, child: str) -> Tally:
        report, answer = self.open[child].get("report", {}), self.open[child].get("answer", {})
        return Tally(report.get("spent", {}), held_after(report, answer))

    def request(self, event: Event[kinds.ChildRunRequested]) -> None:
        blocks = event.payload.get("accounts")
        accounts = [WHOLE_RUN, *map(str, blocks if isinstance(blocks, list) else ())]
        self.count += 1
        self.open[event.payload["child"]] = {"accounts": accounts}
        for name in accounts:
            self.accounts.setdefault(name, {"spent": {}, "held": {}})

    def open_wait(self, wait: Opening) -> None:
        if wait.kind == "Suspended" and wait.payload.get("kind") == "child":
            value: Json = wait.payload.get("value")
            child = str(value.get("run_id", "")) if isinstance(value, dict) else ALL_CHILDREN
            self.joins.setdefault(child, []).append(wait.seq)
            self.join_count += 1

    def end(self, event: Event[kinds.ChildRunEnded]) -> None:
        if (child := event.payload["child"]) in self.open:
            spent = event.payload.get("spent", {})
            self._update(child, report={"spent": spent, "held": spent}, answer={})
            del self.open[child]
            self.ended[child] = event.payload
            self.asking.pop(child, None)
            self.join_count -= len(self.joins.pop(child, ()))
            if not self.open:
                self.join_count -= len(self.joins.pop(ALL_CHILDREN, ()))

    def join(self, event: Event[kinds.ChildRunJoined]) -> None:
        self.ended.pop(event.payload["child"], None)

    def hear(self, event: Event[kinds.ChildBudgetReported]) -> None:
        if (child := event.payload["child"]) in self.open:
            self._update(child, report=event.payload["report"], answer={})
            if "wanted" in event.payload["report"]:
                self.asking.setdefault(child)
            else:
                self.asking.pop(child, None)

    def answer(self, event: Event[kinds.ChildBudgetGranted]) -> None:
        if (child := event.payload["child"]) in self.open:
            self._update(child, answer=event.payload["grant"])
            self.asking.pop(child, None)

    def restart(self) -> None:
        """After `continue_as_new`, only open children can still spend from a block's budget."""
        if len(self.accounts) > 1:
            used = {WHOLE_RUN}.union(*(known["accounts"] for known in self.open.values()))
            self.accounts = {name: sums for name, sums in self.accounts.items() if name in used}

    def tell_parent(self, event: Event[kinds.BudgetReported]) -> None:
        self.report = event.payload

    def hear_parent(self, event: Event[kinds.BudgetGranted]) -> None:
        self.grant = event.payload

    def _update(self, child: str, **changes: object) -> None:
        before = self.tally_of(child)
        self.open[child].update(changes)
        after = self.tally_of(child)
        for name in self.open[child]["accounts"]:
            for field, old, new in zip(Tally._fields, before, after, strict=True):
                sums = self.accounts[name][field]
                for kind in {*old, *new}:
                    # Rounding keeps `held` equal to `spent` once nothing is outstanding.
                    sums[kind] = round(sums.get(kind, 0) + new.get(kind, 0) - old.get(kind, 0), 12)


def held_after(report: Mapping[str, Any], answer: Mapping[str, Any]) -> Amounts:
    """The most that a child may have spent before it asks again."""
    granted = "wanted" in report and answer.get("granted") and answer["number"] == report["number"]
    return dict(report["wanted"] if granted else report.get("held", {}))
