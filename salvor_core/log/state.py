"""The state fold: what a run's events add up to. It accepts any prefix and never fails.

Each lane has at most one open call and one open wait. A lane is active unless it waits, has
finished, or has unfinished lanes beneath it. Across lanes the first of these wins: terminal, in
doubt, active, over budget, suspended, sleeping.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import Any, Literal

from ..values import Json
from . import kinds
from .children import Children
from .events import (
    HEADS,
    ROOT_LANE,
    TERMINALS,
    AnyEvent,
    Closing,
    CustodyNote,
    Event,
    Head,
    Intent,
    Opening,
    Terminal,
    event_of,
    in_wire_order,
    present,
    row_of,
)
from .timestamps import parse_time


class State(StrEnum):
    """Where a run stands. `completed`, `failed` and `abandoned` are its ends."""

    NOT_STARTED = "not_started"
    RUNNING = "running"
    AWAITING_MODEL = "awaiting_model"
    AWAITING_TOOL = "awaiting_tool"
    NEEDS_RECONCILIATION = "needs_reconciliation"
    SUSPENDED = "suspended"
    BUDGET_EXCEEDED = "budget_exceeded"
    SLEEPING = "sleeping"
    COMPLETED = "completed"
    FAILED = "failed"
    ABANDONED = "abandoned"

    @property
    def terminal(self) -> bool:
        return self in _ENDINGS.values()

    def __repr__(self) -> str:
        return repr(self.value)


_ENDINGS = {
    "RunCompleted": State.COMPLETED,
    "RunFailed": State.FAILED,
    "RunAbandoned": State.ABANDONED,
}
COPY, MOVED = "copy", "moved"  # Why a store may not act on a run that it holds.
_WAIT_STATES = (State.BUDGET_EXCEEDED, State.SUSPENDED, State.SLEEPING)


_TOTALS = (
    *("next_seq", "updated_at", "format", "steps", "input_tokens", "output_tokens", "cache_tokens"),
    *("cost_usd", "unpriced_calls", "open_cost_usd", "questions", "last_question"),
)


def parent_lane(lane: str) -> str:
    return lane.rpartition("/")[0]


def wait_kind(opening: Opening) -> str:
    """gate, ask, tool, approval, budget, timer, signal, failure, claim or child."""
    return "budget" if opening.kind == "BudgetExceeded" else str(opening.payload.get("kind", "ask"))


def takes_answer(opening: Opening) -> bool:
    """Whether somebody may send this wait an answer of their own choosing."""
    if (kind := wait_kind(opening)) == "failure" and opening.kind == "Suspended":
        failure: Json = opening.payload.get("value", {})
        return bool(failure.get("kind") == "cut_off")  # It takes a higher limit.
    return kind in ("gate", "ask", "tool", "approval", "budget", "signal")


def is_write(intent: Intent) -> bool:
    return intent.payload.get("effect") == "write"


def worst_case_of(intent: Event[kinds.ModelCallRequested]) -> float | None:
    """What a model call is charged if it is cut off. None if its price is not known."""
    return intent.payload.get("reserved_usd", intent.payload.get("worst_case_usd"))


def charge_for(worst: float | None) -> dict[str, Json]:
    """The fields of an attempt that may have been billed, though it has no `usage`."""
    return {"unpriced": True} if worst is None else {"cost_usd": worst}


def copied_count(head: Head) -> int:
    """How many events a fork copied, whose calls another run has paid for."""
    count = head.payload.get("forked_from", {}).get("copied")
    return count if type(count) is int else 0


class RunState:
    """What a run's events add up to so far. `apply` adds one event, at constant cost."""

    def __init__(self, events: Iterable[AnyEvent] = ()) -> None:
        self.next_seq = 0
        self.updated_at = 0
        self.head: Head | None = None
        self.terminal: Terminal | None = None
        self.custody: str | None = None  # `COPY` or `MOVED`, unless the run is this store's own.
        self.custody_note: CustodyNote | None = None  # The event that made it so.
        self.writes_moved = 0  # Open writes that left with the run.
        self._moved: tuple[
            Terminal | None,
            dict[int, Opening],
            dict[str, Intent],
            dict[int, Event[kinds.ToolCallInDoubt]],
        ]
        self.format = 0  # Of the latest events.
        self.input_tokens = self.output_tokens = self.cache_tokens = self.steps = 0
        self.cost_usd = 0.0
        self.unpriced_calls = 0  # Model calls that `cost_usd` leaves out.
        # What the open model calls add to those two, if they never finish.
        self.open_cost_usd, self.open_unpriced_calls = 0.0, 0
        self._copied = 0
        self.calls: dict[str, Intent] = {}  # Open intents, by lane.
        self.doubts: dict[int, Event[kinds.ToolCallInDoubt]] = {}  # The latest, by open write.
        self.waits: dict[int, Opening] = {}  # Open waits, by id.
        # Signals that were received, and not yet taken by a wait.
        self.signals: dict[str, deque[Event[kinds.SignalReceived]]] = {}
        self.children = Children()  # Child runs.
        self.questions = 0  # Waits that took an answer, or could have. A signal is no answer.
        self.last_question: int | None = None  # The last of those that has closed.
        self.restart: Event[kinds.ContinuedAsNew] | None = None  # The latest.
        self.open_write_count = self._open_model_calls = 0
        self._writing: tuple[str, ...] = ("write",)  # The effects whose open calls are writes.
        self._wait_of_lane: dict[str, Opening] = {}
        self._wait_counts = dict.fromkeys(_WAIT_STATES, 0)
        self._sharing: dict[int, list[str]] = {}  # Lanes held by another lane's budget wait.
        self._active: set[str] = set()
        self._children = {ROOT_LANE: 0}  # Unfinished lanes, and how many each has beneath it.
        for event in events:
            self.apply(event)

    def apply(self, event: AnyEvent) -> None:
        self.next_seq = event.seq + 1
        self.updated_at = event.at
        if event.lane not in self._children:
            self._open_lane(event.lane)
        if rule := _RULES.get(event.kind):
            rule(self, event)

    def copy(self) -> RunState:
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | set):
                setattr(twin, name, value.copy())
        twin.signals = {name: inbox.copy() for name, inbox in self.signals.items()}
        twin._sharing = {wait: [*lanes] for wait, lanes in self._sharing.items()}
        twin.children = Children.from_json(vars(self.children))
        return twin

    def totals(self) -> dict[str, Json]:
        """All that the fold of a compacted log would get wrong."""
        unread = [row_of(event) for inbox in self.signals.values() for event in inbox]
        totals = {name: getattr(self, name) for name in _TOTALS}
        return totals | {"signals": unread, "children": self.children.to_json()}

    def restore(self, totals: Mapping[str, Json]) -> None:
        assert self.head is not None
        vars(self).update({name: totals[name] for name in _TOTALS}, signals={})
        self.children = Children.from_json(totals["children"])
        for row in totals["signals"]:
            self._receive_signal(event_of(self.head.run_id, row))

    def status(self, driven: bool = False) -> State:
        """With `driven`, a write is taken to be executing unless it is marked as in doubt."""
        if self.terminal is not None:
            return _ENDINGS[self.terminal.kind]
        if self.doubts or (self.open_write_count and not driven):
            return State.NEEDS_RECONCILIATION
        if self.calls:
            return State.AWAITING_MODEL if self._open_model_calls else State.AWAITING_TOOL
        if not self._active:
            for state, count in self._wait_counts.items():
                if count:
                    return state
        return State.RUNNING if self.head else State.NOT_STARTED

    def wait_of(self, lane: str) -> Opening | None:
        return self._wait_of_lane.get(lane)

    def open_writes(self) -> list[Event[kinds.ToolCallRequested, Literal["ToolCallRequested"]]]:
        return [
            intent
            for intent in self.calls.values()
            if intent.kind == "ToolCallRequested" and intent.payload["effect"] in self._writing
        ]

    def pending_call(self) -> Intent | None:
        """The open intent that matters most: one in doubt, else a write, else the oldest."""
        return min(
            self.calls.values(),
            key=lambda call: (call.seq not in self.doubts, not is_write(call), call.seq),
            default=None,
        )

    def status_fields(self, driven: bool = False) -> dict[str, Json]:
        """What goes with the state: the output, the error, the reason for waiting."""
        state = self.status(driven)
        if self.terminal is not None:
            fields = {k: in_wire_order(k, v) for k, v in self.terminal.payload.items() if k != "by"}
            if fields.pop("unresolved_write", None) and (writes := self.open_writes()):
                fields["unresolved_write"] = {
                    "seq": writes[0].seq,
                    "tool": writes[0].payload["tool"],
                }
            return fields
        if state not in _WAIT_STATES:
            return {}
        if state is State.SLEEPING:
            timers = (
                w.payload.get("deadline", "") for w in self.waits.values() if w.kind == "Suspended"
            )
            return {"wake_at": min(filter(None, timers), key=parse_time, default=None)}
        wait = next(w for w in self.waits.values() if _wait_state(w) is state)
        if wait.kind == "Suspended":
            return {"reason": wait.payload["reason"], "input_schema": wait.payload["input_schema"]}
        budget = in_wire_order("budget", wait.payload["budget"])
        return {"budget": budget, "observed": wait.payload["observed"]}

    def to_dict(self) -> dict[str, Json]:
        """The fold in the format of Salvor (Rust)."""
        kind = self.status().title().replace("_", "")
        result: dict[str, Json] = {
            "status": {"kind": kind, **self.status_fields()},
            "next_seq": self.next_seq,
            "usage": {"input_tokens": self.input_tokens, "output_tokens": self.output_tokens},
        }
        if intent := self.pending_call():
            call = describe_call(intent)
            key = present(idempotency_key=call.pop("idempotency_key", None))
            result["pending_call"] = call | {"kind": call["kind"].title()} | key
        return result

    def _start(self, event: Head) -> None:
        self.head, self.format = event, event.payload.get("format", 1)
        self._copied = copied_count(event)
        self._active.add(ROOT_LANE)

    def _change_format(self, event: Event[kinds.FormatChanged]) -> None:
        self.format = event.payload["format"]

    def _end(self, event: Terminal) -> None:
        self.terminal = event
        self.waits = {}
        if event.kind == "RunAbandoned" and self.format > 1:
            # Nothing will make an idempotent call again under its key, so it is like any write.
            self._writing = ("write", "idempotent")
            self.open_write_count = len(self.open_writes())

    def _move_away(self, event: Event[kinds.RunMoved]) -> None:
        """End the run in this store. Its waits and calls are kept, in case it comes back."""
        self._come_back(event)
        self.custody, self.custody_note, self.updated_at = MOVED, event, event.at
        self._moved = self.terminal, self.waits, self.calls, self.doubts
        self.waits, self.calls, self.doubts = {}, {}, {}
        self.writes_moved, self.open_write_count = self.open_write_count, 0
        if self.terminal is None:
            reason = f"it was moved to another store, in {event.payload['file']}"
            self.terminal = Event[kinds.RunAbandoned, Literal["RunAbandoned"]](
                event.run_id, event.seq, event.at, "RunAbandoned", {"reason": reason}
            )

    def _become_copy(self, event: Event[kinds.RunCopied]) -> None:
        self._come_back(event)
        self.custody, self.custody_note = COPY, event

    def _come_back(self, _: Event) -> None:
        if self.custody == MOVED:
            self.terminal, self.waits, self.calls, self.doubts = self._moved
            self.writes_moved, self.open_write_count = 0, self.writes_moved
        self.custody = self.custody_note = None
        if self.terminal is not None:  # A move does not make an old run young again for `prune`.
            self.updated_at = self.terminal.at

    def _open_call(self, event: Intent) -> None:
        if event.lane in self.calls:
            self._close_call(event)
        self.calls[event.lane] = event
        if event.kind == "ModelCallRequested":
            self._count_model_call(event, +1)
            self.steps += event.seq >= self._copied
        elif event.payload["effect"] == "write":
            self.open_write_count += 1

    def _close_call(self, event: Event) -> None:
        if (intent := self.calls.pop(event.lane, None)) is None:
            return
        if intent.kind == "ModelCallRequested":
            self._count_model_call(intent, -1)
        elif intent.payload["effect"] in self._writing:
            self.open_write_count -= 1
        self.doubts.pop(intent.seq, None)

    def _count_model_call(self, intent: Event[kinds.ModelCallRequested], change: int) -> None:
        self._open_model_calls += change
        if not self._open_model_calls:  # So that no rounding error is left over.
            self.open_cost_usd, self.open_unpriced_calls = 0.0, 0
        elif intent.seq >= self._copied:
            worst = worst_case_of(intent)
            self.open_cost_usd += change * (worst or 0.0)
            self.open_unpriced_calls += change * (worst is None)

    def _close_model_call(
        self,
        event: Event[kinds.ModelCallCompleted, Literal["ModelCallCompleted"]]
        | Event[kinds.ModelCallFailed, Literal["ModelCallFailed"]],
    ) -> None:
        self._close_call(event)
        if self._copied and event.payload["seq"] < self._copied:
            return
        self.unpriced_calls += "unpriced" in event.payload
        self.cost_usd += event.payload.get("cost_usd", 0.0)
        if event.kind == "ModelCallCompleted" and (usage := event.payload["usage"]):
            self.unpriced_calls += "cost_usd" not in event.payload
            self.input_tokens += usage["input_tokens"]
            self.output_tokens += usage["output_tokens"]
            self.cache_tokens += usage.get("cache_tokens", 0)

    def _doubt(self, event: Event[kinds.ToolCallInDoubt]) -> None:
        if event.lane in self.calls:
            self.doubts[self.calls[event.lane].seq] = event

    def _open_wait(self, event: Opening) -> None:
        if event.payload.get("fails") or self.custody == MOVED:
            return
        self._close_wait(event)
        self.waits[event.seq] = self._wait_of_lane[event.lane] = event
        self._wait_counts[_wait_state(event)] += 1
        self.children.open_wait(event)
        self.questions += takes_answer(event)
        self._active.discard(event.lane)

    def _share_wait(self, event: Event[kinds.BudgetAwaited]) -> None:
        if event.payload["wait"] in self.waits:
            self._sharing.setdefault(event.payload["wait"], []).append(event.lane)
            self._active.discard(event.lane)

    def _close_wait(self, event: Opening | Closing) -> None:
        if (opening := self._wait_of_lane.pop(event.lane, None)) is None:
            return
        self.waits.pop(opening.seq, None)
        self._wait_counts[_wait_state(opening)] -= 1
        self._active.update((event.lane, *self._sharing.pop(opening.seq, ())))
        if "signal" in event.payload and opening.kind == "Suspended":
            self.questions -= 1
            if inbox := self.signals.get(opening.payload.get("name", "")):
                inbox.popleft()
        elif takes_answer(opening):
            self.last_question = opening.seq

    def _continue(self, event: Event[kinds.ContinuedAsNew]) -> None:
        self.restart = event
        self.children.restart()

    def _receive_signal(self, event: Event[kinds.SignalReceived]) -> None:
        self.signals.setdefault(event.payload["name"], deque()).append(event)

    def _open_lane(self, lane: str) -> None:
        parent = parent_lane(lane)
        if parent not in self._children:
            self._open_lane(parent)
        self._children[lane] = 0
        self._children[parent] += 1
        self._active.add(lane)
        self._active.discard(parent)

    def _close_lane(self, event: Event) -> None:
        parent = parent_lane(event.lane)
        if event.lane == ROOT_LANE or parent not in self._children:
            return
        del self._children[event.lane]
        self._active.discard(event.lane)
        self._children[parent] -= 1
        if not self._children[parent]:
            self._active.add(parent)


# A rule takes the kinds that it is listed under, which the type of a dict cannot say.
_RULES: dict[str, Callable[[RunState, Any], None]] = {
    **dict.fromkeys(HEADS, RunState._start),
    **dict.fromkeys(TERMINALS, RunState._end),
    "RunMoved": RunState._move_away,
    "RunCopied": RunState._become_copy,
    "RunArrived": RunState._come_back,
    "RunTakenOver": RunState._come_back,
    "FormatChanged": RunState._change_format,
    "ModelCallRequested": RunState._open_call,
    "ModelCallCompleted": RunState._close_model_call,
    "ModelCallFailed": RunState._close_model_call,
    "ToolCallRequested": RunState._open_call,
    "ToolCallCompleted": RunState._close_call,
    "ToolCallNotPerformed": RunState._close_call,
    "WriteResolved": RunState._close_call,
    "ToolCallInDoubt": RunState._doubt,
    "Suspended": RunState._open_wait,
    "BudgetExceeded": RunState._open_wait,
    "BudgetAwaited": RunState._share_wait,
    "Resumed": RunState._close_wait,
    "WaitExpired": RunState._close_wait,
    "ContinuedAsNew": RunState._continue,
    "SignalReceived": RunState._receive_signal,
    "LaneFinished": RunState._close_lane,
    "LaneFailed": RunState._close_lane,
    "ChildRunRequested": lambda state, event: state.children.request(event),
    "ChildRunEnded": lambda state, event: state.children.end(event),
    "ChildRunJoined": lambda state, event: state.children.join(event),
    "ChildBudgetReported": lambda state, event: state.children.hear(event),
    "ChildBudgetGranted": lambda state, event: state.children.answer(event),
    "BudgetReported": lambda state, event: state.children.tell_parent(event),
    "BudgetGranted": lambda state, event: state.children.hear_parent(event),
}


def describe_call(intent: Intent) -> dict[str, Json]:
    """An open intent, as the `pending` object of the HTTP API."""
    if intent.kind == "ModelCallRequested":
        return {"kind": "model", "seq": intent.seq, "request_hash": intent.payload["request_hash"]}
    payload: Mapping[str, object] = intent.payload
    fields = {name: payload[name] for name in ("tool", "input", "effect", "idempotency_key")}
    return {"kind": "tool", "seq": intent.seq, **fields}


def _wait_state(opening: Opening) -> State:
    if opening.kind == "BudgetExceeded":
        return State.BUDGET_EXCEEDED
    return State.SLEEPING if wait_kind(opening) == "timer" else State.SUSPENDED
