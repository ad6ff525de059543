"""The spans that a log describes. A fold over events, with no OpenTelemetry in it.

A span is named by the position of the event that opens it, and comes out whole with the event that
closes it. So any process that has the log arrives at the same spans under the same parents.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from salvor_core import Event
from salvor_core.toolkit import HEADS, INTENTS, OUTCOMES, TERMINALS, copied_count, parent_lane

_WAITS = ("Suspended", "BudgetExceeded")
_NOTES = ("SignalReceived", "WriteResolved", "FormatChanged")


@dataclass(frozen=True)
class Span:
    opening: Event
    closing: Event
    parent: int | None
    settles: Event | None = None  # The intent, for the settling of a write that was in doubt.

    @property
    def id(self) -> int:
        return self.opening.seq


@dataclass(frozen=True)
class _Open:
    opening: Event
    parent: int | None

    def close(self, closing: Event) -> Span:
        return Span(self.opening, closing, self.parent)


class Outline:
    def __init__(self, head: Event) -> None:
        self.head = head
        self.began_at: int | None = None  # A fork begins with its first event of its own.
        through = head.payload.get("forked_from", {}).get("through_seq", -1)
        self._copied = copied_count(head) or through + 1
        self._scopes: dict[str, list[_Open]] = {}  # Nodes and children, by lane, outermost first.
        self._calls: dict[str, _Open] = {}
        self._doubts: dict[int, _Open] = {}
        self._waits: dict[int, _Open] = {}
        self._failures: dict[str, Event] = {}  # That may have ended the agent in this lane.

    def apply(self, event: Event) -> Iterator[Span]:
        """The spans that this event closes, innermost first."""
        kind, lane, fields = event.kind, event.lane, event.payload
        if self.began_at is None and min(event.seq, fields.get("seq", event.seq)) >= self._copied:
            self.began_at = event.at
        if kind not in _NOTES:
            yield from self._leave_failed_agent(event)
        if kind in HEADS:
            self._scopes[lane] = [_Open(event, None)]
        elif kind in ("NodeEntered", "ChildStarted"):
            self._scopes.setdefault(lane, []).append(self._open(event))
        elif kind == "ModelCallRequested" and event.seq < copied_count(self.head):
            pass  # Even if it was left open, its span and its cost are the origin's.
        elif kind in INTENTS:
            self._calls[lane] = self._open(event)
        elif kind in _WAITS and not fields.get("fails"):
            self._waits[event.seq] = self._open(event)
        elif kind in ("Resumed", "WaitExpired") and fields.get("wait") in self._waits:
            yield self._waits.pop(fields["wait"]).close(event)
        elif kind in (*OUTCOMES, "ToolCallInDoubt", "WriteResolved"):
            yield from self._close_call(event)
        elif kind in ("NodeExited", "ChildFinished"):
            yield from self._close_scope(event)
        elif kind in ("LaneFinished", "LaneFailed"):
            yield from (scope.close(event) for scope in reversed(self._scopes.pop(lane, [])))
        elif kind in TERMINALS:
            yield from self._close_all(event)
        gave_up = kind == "ModelCallFailed" and not fields.get("retrying")
        if gave_up or (kind == "BudgetExceeded" and fields.get("fails")):
            self._failures[lane] = event

    def _open(self, event: Event) -> _Open:
        lane = event.lane
        while lane and not self._scopes.get(lane):
            lane = parent_lane(lane)
        return _Open(event, self._scopes[lane][-1].opening.seq)

    def _close_call(self, event: Event) -> Iterator[Span]:
        seq, in_doubt = event.payload["seq"], event.kind == "ToolCallInDoubt"
        if call := self._calls.pop(event.lane, None):
            yield call.close(event)
            if in_doubt:
                self._doubts[seq] = call
        elif not in_doubt and (call := self._doubts.pop(seq, None)):
            yield Span(event, event, call.parent, call.opening)

    def _close_scope(self, event: Event) -> Iterator[Span]:
        scopes = self._scopes.get(event.lane, [])
        while scopes and scopes[-1].parent is not None:
            yield (span := scopes.pop().close(event))
            if closes(event, span.opening):
                return

    def _close_all(self, event: Event) -> Iterator[Span]:
        self._doubts |= {call.opening.seq: call for call in self._calls.values()}
        scopes = (scope for stack in self._scopes.values() for scope in stack)
        still_open = [*self._calls.values(), *self._waits.values(), *scopes]
        self._calls, self._waits = {}, {}
        for each in sorted(still_open, key=lambda each: -each.opening.seq):
            yield each.close(event)

    def _leave_failed_agent(self, event: Event) -> Iterator[Span]:
        """A child that fails records no end. Unless the run parks on it, its caller has gone on."""
        failure, scopes = self._failures.pop(event.lane, None), self._scopes.get(event.lane)
        parked = event.kind == "Suspended" and "after" in event.payload
        program = scopes[-1].opening.payload.get("program", "") if scopes else ""
        if failure and scopes and program.startswith("agent ") and not parked:
            yield scopes.pop().close(failure)


def closes(event: Event, opening: Event) -> bool:
    """Whether this is the node's or the child's own end, and not that of something around it."""
    same = all(event.payload.get(n) == opening.payload.get(n) for n in ("node", "scope", "program"))
    return same and event.kind in ("NodeExited", "ChildFinished")
