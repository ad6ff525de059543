"""The spans that a log describes. A fold over events, with no OpenTelemetry in it.

A span is named by the position of the event that opens it, and comes out whole with the event that
closes it. So any process that has the log arrives at the same spans under the same parents.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from salvor_core import AnyEvent, Event, Json, kinds
from salvor_core.toolkit import HEADS, INTENTS, OUTCOMES, TERMINALS, Head, copied_count, parent_lane

_NOTES = ("SignalReceived", "WriteResolved", "FormatChanged")
_REMEDIES = ("ModelChanged", "HistoryShortened")  # After a failure, these mean that it goes on.


@dataclass(frozen=True)
class Span:
    opening: AnyEvent
    closing: AnyEvent
    parent: int | None
    settles: AnyEvent | None = None  # For a span that settles a write in doubt, the write's intent.
    model: str | None = None  # The last that replied directly under it, or else the first asked.
    call_id: str | None = None  # What the model called this tool call.

    @property
    def id(self) -> int:
        return self.opening.seq


@dataclass
class _Open:
    opening: AnyEvent
    parent: int | None
    model: str | None = None
    call_id: str | None = None
    asked: list[Json] = field(default_factory=list)  # Calls of the latest reply, not yet begun.
    begun: dict[str, Json] = field(default_factory=dict)  # The latest of them in each lane.

    def close(self, closing: AnyEvent) -> Span:
        return Span(self.opening, closing, self.parent, None, self.model, self.call_id)

    def note_request(self, intent: Event[kinds.ModelCallRequested]) -> None:
        self.model = self.model or intent.payload.get("model")

    def note_reply(self, intent: AnyEvent, reply: Event[kinds.ModelCallCompleted]) -> None:
        if intent.kind == "ModelCallRequested" and "purpose" not in intent.payload:
            self.model = intent.payload.get("model", self.model)
        content = reply.payload["response"].get("content")
        blocks = content if isinstance(content, list) else ()
        self.asked, self.begun = [each for each in blocks if each.get("type") == "tool_use"], {}

    def take_call_id(self, intent: Event[kinds.ToolCallRequested]) -> str | None:
        """The log does not tie an intent to the reply that asked for it, so we match them up."""
        call = intent.payload
        retried = [self.begun[intent.lane]] if intent.lane in self.begun else []
        named = [each for each in (*retried, *self.asked) if each.get("name") == call["tool"]]
        same = [
            each for each in named if each.get("input") in (call["input"], {"value": call["input"]})
        ]
        # An approver may have edited the input.
        block = next(iter(same or (named if call.get("approval") == "granted" else ())), None)
        if block is None:
            return None
        self.asked = [each for each in self.asked if each is not block]
        self.begun[intent.lane] = block
        return str(block.get("id"))


class Outline:
    def __init__(self, head: Head, conversation: str) -> None:
        self.head, self.conversation = head, conversation
        self.began_at: int | None = None  # A fork begins with its first event of its own.
        origin = head.payload.get("forked_from")
        self._copied = copied_count(head) or (origin["through_seq"] + 1 if origin else 0)
        self._scopes: dict[str, list[_Open]] = {}  # Nodes and children, by lane, outermost first.
        self._calls: dict[str, _Open] = {}
        self._doubts: dict[int, _Open] = {}
        self._waits: dict[int, _Open] = {}
        self._failures: dict[
            str, AnyEvent
        ] = {}  # By lane: a failure that may have ended its agent.

    def apply(self, event: AnyEvent) -> Iterator[Span]:
        """The spans that this event closes, innermost first."""
        lane = event.lane
        if self.began_at is None and _begun_at(event) >= self._copied:
            self.began_at = event.at
        if event.kind not in _NOTES:
            yield from self._leave_failed_agent(event)
        if event.kind == "ModelCallRequested":
            self._scope_of(lane).note_request(event)
        elif event.kind == "ModelCallCompleted":
            call = self._calls.get(lane)
            self._scope_of(lane).note_reply(call.opening if call else event, event)
        elif event.kind in ("HandedOff", "MapIterationStarted", "FoldIterationStarted"):
            yield from self._close_handoff(lane, event)
        if event.kind in HEADS:
            self._scopes[lane] = [_Open(event, None)]
        elif event.kind in ("NodeEntered", "ChildStarted", "HandedOff"):
            self._scopes.setdefault(lane, []).append(self._open(event))
        elif event.kind == "ModelCallRequested" and event.seq < copied_count(self.head):
            pass  # Even if it was left open, its span and its cost are the origin's.
        elif event.kind in INTENTS:
            self._calls[lane] = self._open(event)
        elif event.kind == "BudgetExceeded" and event.payload.get("fails"):
            self._failures[lane] = event
        elif event.kind in ("Suspended", "BudgetExceeded"):
            self._waits[event.seq] = self._open(event)
        elif event.kind in ("Resumed", "WaitExpired"):
            if wait := self._waits.pop(event.payload.get("wait", -1), None):
                yield wait.close(event)
        elif event.kind in OUTCOMES or event.kind in ("ToolCallInDoubt", "WriteResolved"):
            yield from self._close_call(event, event.payload["seq"])
            if event.kind == "ModelCallFailed" and not event.payload.get("retrying"):
                self._failures[lane] = event
        elif event.kind in ("NodeExited", "ChildFinished"):
            yield from self._close_scope(event)
        elif event.kind in ("LaneFinished", "LaneFailed"):
            yield from (scope.close(event) for scope in reversed(self._scopes.pop(lane, [])))
        elif event.kind in TERMINALS:
            yield from self._close_all(event)

    def _open(self, event: AnyEvent) -> _Open:
        scope = self._scope_of(event.lane)
        call_id = scope.take_call_id(event) if event.kind == "ToolCallRequested" else None
        return _Open(event, scope.opening.seq, call_id=call_id)

    def _scope_of(self, lane: str) -> _Open:
        while lane and not self._scopes.get(lane):
            lane = parent_lane(lane)
        return self._scopes[lane][-1]

    def _close_call(self, event: AnyEvent, seq: int) -> Iterator[Span]:
        in_doubt = event.kind == "ToolCallInDoubt"
        if call := self._calls.pop(event.lane, None):
            yield call.close(event)
            if in_doubt:
                self._doubts[seq] = call
        elif not in_doubt and (call := self._doubts.pop(seq, None)):
            yield Span(event, event, call.parent, call.opening, call_id=call.call_id)

    def _close_scope(self, event: AnyEvent) -> Iterator[Span]:
        scopes = self._scopes.get(event.lane, [])
        while scopes and scopes[-1].parent is not None:
            yield (span := scopes.pop().close(event))
            if closes(event, span.opening):
                return

    def _close_handoff(self, lane: str, event: AnyEvent) -> Iterator[Span]:
        """An agent that was handed the conversation has it until the next takes it, or it ends."""
        if (scopes := self._scopes.get(lane)) and scopes[-1].opening.kind == "HandedOff":
            yield scopes.pop().close(event)

    def _close_all(self, event: AnyEvent) -> Iterator[Span]:
        self._doubts |= {call.opening.seq: call for call in self._calls.values()}
        scopes = (scope for stack in self._scopes.values() for scope in stack)
        still_open = [*self._calls.values(), *self._waits.values(), *scopes]
        self._calls, self._waits = {}, {}
        for each in sorted(still_open, key=lambda each: -each.opening.seq):
            yield each.close(event)

    def _leave_failed_agent(self, event: AnyEvent) -> Iterator[Span]:
        """Close the span of a sub-agent that failed, since it records no end of its own.

        The lane's next event shows that its caller has gone on, unless that event parks the run
        or makes another try.
        """
        failure, scopes = self._failures.pop(event.lane, None), self._scopes.get(event.lane)
        parked = event.kind == "Suspended" and "after" in event.payload
        if not failure or not scopes or parked or event.kind in _REMEDIES:
            return
        if event.kind == "ModelCallRequested" and "purpose" in event.payload:
            return  # A summary that was too long is asked for in smaller parts.
        yield from self._close_handoff(event.lane, failure)
        if not scopes or (opening := scopes[-1].opening).kind != "ChildStarted":
            return
        if opening.payload["program"].startswith("agent "):
            yield scopes.pop().close(failure)


def closes(event: AnyEvent, opening: AnyEvent) -> bool:
    """Whether this is the node's or the child's own end, and not that of something around it."""
    if event.kind == "NodeExited" and opening.kind == "NodeEntered":
        end, start = event.payload, opening.payload
        return (end["node"], end.get("scope")) == (start["node"], start.get("scope"))
    if event.kind == "ChildFinished" and opening.kind == "ChildStarted":
        return event.payload["program"] == opening.payload["program"]
    return False


def _begun_at(event: AnyEvent) -> int:
    """The position of the call that an event reports on, or else its own."""
    if event.kind in OUTCOMES or event.kind in (
        "ToolCallInDoubt",
        "ToolCallInterrupted",
        "WriteResolved",
    ):
        return event.payload["seq"]
    return event.seq
