"""The replay cursor: hands recorded events back in order, and compares each with the request.

Events are handed out strictly in the order of `seq`, so each lane waits until the next event is its
own. Notes are skipped, because no operation asks for them. The exception is the `LaneFailed` that
ends a lane: its position decides when the lane's parent goes on. Once the last event is taken the
cursor is exhausted, and only then may the run make live calls.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ..values import Json, SalvorError, brief, brief_json, canonical_json, same_json
from . import kinds
from .compaction import UNASKED, CompactLog, old_ends_of
from .describe import event_detail
from .events import (
    AFTER_THE_END,
    HEADS,
    OUTCOMES,
    TERMINALS,
    AnyEvent,
    CallOutcome,
    Event,
    Intent,
    MalformedLog,
)
from .sentinels import decode_failure


class Divergence(SalvorError):
    """The code asked for something other than what the log holds at `position`."""

    code = "divergence"

    def __init__(self, run_id: str, position: int, recorded: str, requested: str) -> None:
        super().__init__(
            f"Run {run_id} diverged at event {position}: the log has {recorded} but the code"
            f" asked for {requested}. Resume with the code that started it, guard the change"
            " with ctx.patched(), or else fork it at an earlier call or abandon it."
        )
        self.position, self.recorded, self.requested = position, recorded, requested

    @classmethod
    def at(cls, event: AnyEvent, requested: str) -> Divergence:
        return cls(event.run_id, event.seq, f"{event.kind} ({event_detail(event)})", requested)


class Cursor:
    """A position in a replay. `next` is the event to take, or None once the log is exhausted."""

    def __init__(self, events: Sequence[AnyEvent] = ()) -> None:
        self.retried: set[int] = set()  # Failures that a wait was opened to retry.
        self.never_ran: set[int] = set()  # Their intents, if the tool refused the input.
        self.interrupted: set[int] = set()  # Intents whose tools have ended a drive.
        # Lanes whose last event is an uncaught error.
        self.failed_lanes: dict[str, Event[kinds.LaneFailed]] = {}
        self.starts_left: Counter[str] = Counter()  # Lanes still to start, by group.
        self.lane_ends: dict[str, int] = {}  # Each lane's last event, apart from the root's.
        self.objected: set[int] = set()  # Their events that a `Decided` follows.
        compact = events if isinstance(events, CompactLog) else CompactLog()
        self.snapshots, self.restart = compact.snapshots, compact.restart
        self.length = max(len(events), compact.length)
        self._reopened: dict[str, int] = {}  # Where each lane last parked on a failure.
        self._index(events, compact.folded)
        self.old_ends = old_ends_of(events)
        errors = {event.seq for event in self.failed_lanes.values()}
        asked = [event for event in events if event.kind not in UNASKED or event.seq in errors]
        self._events = iter(list(filter(self._stands, asked)) if self._reopened else asked)
        self._passed_over: set[str] = set()
        self.next: AnyEvent | None = next(self._events, None)

    def pass_over(self, lanes: Collection[str]) -> None:
        """Leave out all the events of these lanes, which have not started."""
        passed = self._passed_over
        if lanes and not passed:
            self._events = (event for event in self._events if event.lane not in passed)
        passed.update(lanes)
        if self.next is not None and self.next.lane in passed:
            self.next = next(self._events, None)

    def over(self, events: Sequence[AnyEvent]) -> Cursor:
        """A cursor for one lane that was passed over."""
        twin = copy.copy(self)
        twin.next, twin._events = events[0], iter(events[1:])
        return twin

    def take(self, kind: str, compared: Mapping[str, Json]) -> AnyEvent:
        """Consume the next event, which must be of this kind and have these fields."""
        event = self.next
        assert event is not None
        if event.kind != kind:
            fields = f" {brief_json(compared, 160)}" if compared else ""
            raise Divergence.at(event, kind + fields)
        for name, value in compared.items():
            recorded = event.payload.get(name)
            same = recorded == value if type(value) is str else recorded is value
            if not (same or same_json(recorded, value)):
                sides = _contrast(canonical_json(recorded), canonical_json(value))
                what = f" of {brief_json(event.payload.get('tool'))}" if "tool" in compared else ""
                what = f"{kind}{'' if name == 'tool' else what} with {name}"
                raise Divergence(event.run_id, event.seq, f"{what} {sides[0]}", sides[1])
        self.next = next(self._events, None)
        return event

    def take_outcome(self, intent: Intent) -> CallOutcome:
        """Consume the event that closes `intent`."""
        event = self.next
        assert event is not None
        if (
            event.kind not in OUTCOMES
            or OUTCOMES[event.kind] != intent.kind
            or event.payload["seq"] != intent.seq
        ):
            raise MalformedLog(event.seq, f"it should close the call at event {intent.seq}")
        self.next = next(self._events, None)
        return event

    def _index(self, events: Sequence[AnyEvent], gaps_before: int) -> None:
        ended, position = False, -1
        outcomes: dict[str, Event[kinds.ToolCallCompleted]] = {}  # The last of each lane.
        for event in events:
            kind, position = event.kind, position + 1
            if position and position < event.seq <= gaps_before:
                position = event.seq
            if event.seq != position or event.run_id != events[0].run_id:
                raise MalformedLog(position, "the event there is out of place")
            if (kind in HEADS) != (position == 0):
                raise MalformedLog(position, "a log has one head, at its start")
            if ended and kind not in AFTER_THE_END:
                raise MalformedLog(position, "the run has ended already")
            if event.lane:
                if kind == "LaneStarted":
                    self.starts_left[event.lane.rpartition(".")[0]] += 1
                elif event.kind == "LaneFailed":
                    self.failed_lanes[event.lane] = event
                else:
                    self.failed_lanes.pop(event.lane, None)
                if kind == "Decided":
                    self.objected.add(self.lane_ends.get(event.lane, 0))
                if kind not in UNASKED:
                    self.lane_ends[event.lane] = position
            if kind in TERMINALS:
                ended = True
            elif event.kind == "Suspended" and "after" in event.payload:
                self.retried.add(after := event.payload["after"])
                self._reopened[event.lane] = position
                if (outcome := outcomes.get(event.lane)) and outcome.seq == after:
                    failure = decode_failure(outcome.payload["output"])
                    if failure is not None and failure.kind == "invalid_input":
                        self.never_ran.add(outcome.payload["seq"])
            elif event.kind == "ToolCallCompleted":
                outcomes[event.lane] = event
            elif event.kind == "ToolCallInterrupted":
                self.interrupted.add(event.payload["seq"])

    def _stands(self, event: Event) -> bool:
        """False for a `LaneFinished` that was undone, by reopening the lane to retry a failure."""
        return event.kind != "LaneFinished" or event.seq > self._reopened.get(event.lane, 0)


def _contrast(recorded: str, requested: str) -> tuple[str, str]:
    """Both texts, from a little before the first place where they differ."""
    pairs = enumerate(zip(recorded, requested, strict=False))
    first = next((i for i, (a, b) in pairs if a != b), min(len(recorded), len(requested)))
    start = 0 if first < 80 else first - 40
    left, right = (("…" if start else "") + brief(t[start:], 120) for t in (recorded, requested))
    return left, right
