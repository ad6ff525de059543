"""Sharing budgets between a parent and its children, in whatever processes they run.

A child makes no model call until its parent has set that call's worst case aside:

    child                                     parent
    BudgetReported(spent, held, wanted)  ──>  ChildBudgetReported
    BudgetGranted(granted, room)         <──  ChildBudgetGranted

Every figure is a total since the child began, so a message that is sent twice does no harm. Each
side commits before it sends, and a report gives up all that the child was granted before. So the
parent never counts less than a child may spend. It grants what fits, waits if calls in flight are
in the way, and otherwise refuses. The child then parks on an ordinary budget wait, and what a
person adds there is the child's own. A child asks on behalf of its own children too.

These events are notes. Only a live drive acts on them, and it goes by the fold.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ..journal import BudgetGrant, BudgetReport, Command, Journal
from ..log import (
    SHARED_LIMITS,
    WHOLE_RUN,
    Amounts,
    Head,
    RunState,
    Tally,
    held_after,
    kinds,
    present,
)
from ..specs import Budgets
from ..values import Json
from .meters import ROUNDING, BudgetMeter, WorstCase


def used_by(state: RunState) -> Tally:
    """What a run and its descendants have used."""
    tokens = state.input_tokens + state.output_tokens + state.cache_tokens
    own = {"steps": state.steps, "tokens": tokens, "cost_usd": state.cost_usd}
    below = state.children.tally(WHOLE_RUN)
    spent, held = ({kind: own[kind] + sums.get(kind, 0) for kind in own} for sums in below)
    held["cost_usd"] += state.open_cost_usd
    return Tally(spent, held)


def standing_still(state: RunState) -> dict[str, Json] | None:
    """The report of a child that nobody will drive, which frees what it was granted."""
    if (report := state.children.report) is None:
        return None
    ceiling, (spent, held) = held_after(report, state.children.grant or {}), used_by(state)
    spent["cost_usd"] += state.open_cost_usd  # A call that was cut off is charged in full.
    # What a person has added to its budget is not in the fold, and is not the parent's to pay.
    spent, held = ({k: min(sums[k], most) for k, most in ceiling.items()} for sums in (spent, held))
    return {"number": report["number"] + 1, "spent": spent, "held": held}


def allowance_under(meters: tuple[BudgetMeter, ...]) -> dict[str, object] | None:
    """What the head of a child says of the limits that it shares with these budgets."""
    limits: Amounts = {}
    for meter in meters:
        for kind in SHARED_LIMITS:
            if kind in meter.limits:
                left = max(meter.limits[kind] - meter.total(kind), 0)
                limits[kind] = min(left, limits.get(kind, left))
    fails = any(meter.fails for meter in meters)
    return {"limits": limits, "fails": fails} if limits else None


def allowance_of(head: Head) -> BudgetMeter | None:
    """The meter for what a child may spend of its parent's budgets."""
    if (allowance := head.payload.get("allowance")) is None:
        return None
    meter = BudgetMeter(Budgets(), allowance["fails"], whole_run=True)
    meter.limits.update(allowance["limits"])
    return meter


class Funds:
    """One drive's dealings in budget. `send` commits what is recorded, then posts a command."""

    def __init__(
        self, journal: Journal, send: Callable[[str, Command], None], stir: Callable[[], object]
    ) -> None:
        self._journal, self._send, self._stir = journal, send, stir
        self._meters: dict[str, list[BudgetMeter]] = {WHOLE_RUN: []}
        self._allowance: BudgetMeter | None = None
        self._parent = ""
        self._first_limits: Amounts = {}
        self._watched: set[BudgetMeter] = set()

    def begin(self, head: Head, allowance: BudgetMeter | None, own: Sequence[BudgetMeter]) -> None:
        for meter in filter(None, (allowance, *own)):
            self.share(meter, WHOLE_RUN)
        restart = self._journal.state.restart
        for account, limits in restart.payload.get("accounts", {}).items() if restart else ():
            meter = BudgetMeter(Budgets(), fails=False)
            meter.limits.update(limits)
            self.share(meter, account)
        if allowance is not None and "parent" in head.payload:  # A fork of a child has none.
            self._allowance, self._parent = allowance, head.payload["parent"]
            self._first_limits = head.payload["allowance"]["limits"]
            allowance.others = partial(self._beyond, allowance)

    def share(self, meter: BudgetMeter, account: str) -> None:
        """Count the children of this account against the meter."""
        if meter.account is None:
            meter.account, meter.others = account, partial(self._tally, account)
            self._meters.setdefault(account, []).append(meter)
            if len(self._meters) > 2 * len(kept := self._journal.state.children.accounts) + 1:
                self._meters = {name: self._meters[name] for name in kept if name in self._meters}

    def left_to_children(self) -> dict[str, Amounts]:
        """The limits of the blocks that open children spend from, less this run's own spending.

        A restart records them, because those blocks are never replayed.
        """
        children = self._journal.state.children.open.values()
        accounts = {name for known in children for name in known["accounts"]} - {WHOLE_RUN}
        return {
            name: {k: meter.limits[k] - meter.spent[k] for k in SHARED_LIMITS if k in meter.limits}
            for name in sorted(accounts)
            for meter in self._meters.get(name, ())
        }

    # As a child

    def holds_up(self, meter: BudgetMeter, worst: WorstCase) -> bool:
        """Whether a call must wait for the parent's answer. If so, the parent has been asked."""
        if meter is not self._allowance or meter.wait is not None:
            return False
        # A token limit only stops calls once it is reached, so the last call needs what is left.
        left = meter.limits.get("tokens", 0) - meter.total("tokens")
        tokens = max(min(worst.tokens, left), 1)
        return self._must_ask({"steps": 1, "tokens": tokens, "cost_usd": worst.cost_usd})

    def give_back(self) -> None:
        """As the run parks, free what it was granted and has not spent."""
        if self._allowance is not None and not self._is_asking():
            known, now = self._journal.state.children.report, self._standing()
            if known and (known["spent"], self._ceiling()) != now:
                self._report(now, None)

    def resend(self) -> None:
        """An earlier drive may have died between committing a message and sending it."""
        head, children = self._journal.state.head, self._journal.state.children
        if head and "parent" in head.payload and children.report and not self._is_answered():
            self._send(head.payload["parent"], BudgetReport(self._journal.run_id, children.report))
        for child, known in children.open.items():
            if known.get("answer"):
                self._send(child, BudgetGrant(known["answer"]))

    def _must_ask(self, need: Amounts) -> bool:
        meter, children, now = self._allowance, self._journal.state.children, self._standing()
        assert meter is not None
        ceiling, wanted = self._ceiling(), self._standing(need).held
        if all(wanted[kind] <= ceiling.get(kind, 0) + ROUNDING for kind in wanted):
            return False
        report, grant = children.report, children.grant
        refused = self._is_answered() and grant and not grant["granted"]
        if refused and any(_exceeds(meter, kind, need.get(kind, 0)) for kind in wanted):
            self._report(now, None)  # A refusal is used once, since the parent's limit may rise.
            return False
        if not (self._is_asking() and report and (report["spent"], report["held"]) == now):
            self._report(now, wanted)
        return True

    def _report(self, now: Tally, wanted: Amounts | None) -> None:
        earlier = self._journal.state.children.report
        number = earlier["number"] + 1 if earlier else 1
        report = present(number=number, spent=now.spent, held=now.held, wanted=wanted)
        self._journal.record(kinds.BudgetReported, report, urgent=True)
        self._send(self._parent, BudgetReport(self._journal.run_id, report))

    def _standing(self, need: Amounts | None = None) -> Tally:
        """What counts against the parent's budgets: all but what a person has added here."""
        meter, used = self._allowance, used_by(self._journal.state)
        assert meter is not None
        used.held["tokens"] += sum(worst.tokens for worst in meter.reserved.values())
        for kind, amount in (need or {}).items():
            used.held[kind] += amount
        added = {kind: meter.limits[kind] - first for kind, first in self._first_limits.items()}
        spent, held = ({k: round(max(sums[k] - added[k], 0), 12) for k in added} for sums in used)
        return Tally(spent, held)

    def _ceiling(self) -> Amounts:
        children = self._journal.state.children
        return held_after(children.report or {}, children.grant or {})

    def _is_answered(self) -> bool:
        report, grant = self._journal.state.children.report, self._journal.state.children.grant
        return bool(report and grant and report["number"] == grant["number"])

    def _is_asking(self) -> bool:
        return "wanted" in (self._journal.state.children.report or ()) and not self._is_answered()

    def _beyond(self, meter: BudgetMeter) -> Tally:
        """What to add to the allowance's own count, so that it has the room that was last told."""
        state, first = self._journal.state, self._first_limits
        room = state.children.grant["room"] if state.children.grant else first
        used, below = used_by(state).spent, state.children.tally(WHOLE_RUN)
        spent = {k: used[k] - meter.spent[k] + first[k] - room.get(k, first[k]) for k in first}
        held = {k: spent[k] + below.held.get(k, 0) - below.spent.get(k, 0) for k in first}
        return Tally(spent, held)

    # As a parent

    def serve(self) -> None:
        """Answer the children that ask, in turn, and have this run's own lanes look again."""
        asking = self._journal.state.children.asking
        while asking and self._answer(next(iter(asking))):
            pass
        for meter in self._all_meters():
            if meter not in self._watched and asking:
                self._watched.add(meter)
                meter.add_waiter(partial(self._freed, meter))

    def wake_lanes(self) -> None:
        for meter in self._all_meters():
            if meter.wait is None:
                meter.wake_waiters()

    def _answer(self, child: str) -> bool:
        """False if it has to wait."""
        known = self._journal.state.children.open[child]
        report, accounts = known["report"], known["accounts"]
        need = {kind: amount - report["held"][kind] for kind, amount in report["wanted"].items()}
        meters = [meter for name in accounts for meter in self._meters.get(name, ())]
        limits = [(meter, kind) for meter in meters for kind in need if kind in meter.limits]
        # A `ctx.limit` that a deploy has taken away has nothing to give.
        refused = any(name not in self._meters for name in accounts)
        room = dict(report["spent"]) if refused else {}
        own = [(meter, kind) for meter, kind in limits if meter is not self._allowance]
        if not (refused := refused or any(_exceeds(m, kind, need[kind]) for m, kind in own)):
            if self._allowance is not None and self._must_ask(need):
                return False
            refused = any(_exceeds(meter, kind, need[kind]) for meter, kind in limits)
        if not refused and any(
            need[kind] and _exceeds(meter, kind, need[kind] + meter.outstanding(kind))
            for meter, kind in limits
        ):
            return False
        for meter, kind in limits:
            most = report["spent"][kind] + max(meter.limits[kind] - meter.total(kind), 0)
            room[kind] = min(most, room.get(kind, most))
        grant = {"number": report["number"], "granted": not refused, "room": room}
        self._journal.record(kinds.ChildBudgetGranted, {"child": child, "grant": grant}, "", True)
        self._send(child, BudgetGrant(grant))
        return True

    def _freed(self, meter: BudgetMeter) -> None:
        self._watched.discard(meter)
        self._stir()

    def _tally(self, account: str) -> Tally:
        return self._journal.state.children.tally(account)

    def _all_meters(self) -> Iterator[BudgetMeter]:
        return (meter for meters in self._meters.values() for meter in meters)


def _exceeds(meter: BudgetMeter, kind: str, amount: float) -> bool:
    return amount > 0 and meter.total(kind) + amount > meter.limits[kind] + ROUNDING
