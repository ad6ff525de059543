"""What reaches a run from outside: answers, signals, verdicts on writes, deadlines, abandonment.

Each is a JSON message with a `verb`. Whoever owns the run records it by the same rules, whether it
came through the mailbox or from the owner's own caller.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ..journal import claim_after
from ..log import CALL_NOTES, Event, RunState, format_time, present, wait_kind
from ..values import Json
from .answers import deadline_of

if TYPE_CHECKING:
    from .journal import Journal

Message = dict[str, Json]

_OF_A_VERDICT = ("output", "settled_by", "by", "traceback")


def find_write(state: RunState, seq: int) -> Event | None:
    return next((intent for intent in state.open_writes() if intent.seq == seq), None)


class Mailroom:
    """Turns messages into events. Senders check them; one that has lost a race is dropped."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._deadlines: list[tuple[int, int]] = []
        self.on_event: Callable[[Event], bool] = lambda _: False  # True if a lane takes it up.

    def deliver(self, message: Message) -> None:
        self.expire_due(message["at"])
        verb, ended = message["verb"], self._journal.state.terminal is not None
        if verb == "resolve":
            self._resolve(message)
        elif verb == "stopped":
            self._stopped(message)
        elif verb == "look_again":
            self._journal.runnable = True
        elif verb == "answer" and not ended:
            self._answer(message)
        elif verb == "signal" and not ended:
            self._signal(message)
        elif verb == "abandon" and not ended:
            self._abandon(message)

    def late_result(self, outcome: Event) -> Message:
        """The message by which a write's result reaches a run that its driver no longer has."""
        result = {k: v for k, v in outcome.payload.items() if k in ("seq", "output", "traceback")}
        return {"verb": "resolve", "at": outcome.at, "settled_by": "driver", **result}

    def opened(self, wait: Event) -> None:
        """Start watching a wait that was just emitted."""
        if (deadline := deadline_of(wait)) is not None:
            heapq.heappush(self._deadlines, (deadline, wait.seq))
        if wait_kind(wait) == "signal":
            self._hand_over_signal(wait)

    def watch_deadlines(self) -> None:
        waits = self._journal.state.waits.values()
        self._deadlines = sorted((at, w.seq) for w in waits if (at := deadline_of(w)) is not None)

    def next_deadline(self) -> int | None:
        while self._deadlines and self._deadlines[0][1] not in self._journal.state.waits:
            heapq.heappop(self._deadlines)
        return self._deadlines[0][0] if self._deadlines else None

    def expire_due(self, now: int | None = None, timers_only: bool = False) -> bool:
        """Close the waits whose time has come. False if `timers_only` left some open."""
        while (deadline := self.next_deadline()) is not None:
            now = self._journal.services.clock.now() if now is None else now
            if deadline > now:
                break
            wait = self._journal.state.waits[self._deadlines[0][1]]
            if timers_only and wait_kind(wait) != "timer":
                return False
            self._record("WaitExpired", {"wait": wait.seq}, wait.lane)
        return True

    def close_call(self, intent: Event, kind: str, payload: dict[str, Json]) -> Event | None:
        """Emit the outcome of a call and settle its claim. After the run's end, writes only."""
        journal = self._journal
        ended = journal.state.terminal is not None
        if ended and not find_write(journal.state, intent.seq):
            return None
        if ended and kind not in CALL_NOTES:
            kept = {k: v for k, v in payload.items() if k in ("output", "by", "traceback")}
            fields = {"seq": intent.seq, "performed": kind == "ToolCallCompleted", **kept}
            event = journal.emit("WriteResolved", fields, intent.lane)
        else:
            event = journal.emit(kind, {"seq": intent.seq, **payload}, intent.lane)
        journal.owes = True
        if "claimed" in intent.payload and kind != "ToolCallInterrupted":
            journal.change_claim(event, claim_after(intent, kind, payload))
        return event

    def _answer(self, message: Message) -> None:
        if wait := self._journal.state.waits.get(message["wait"]):
            who = present(by=message.get("by"), mail=message.get("id"))
            self._record("Resumed", {"input": message["input"], "wait": wait.seq, **who}, wait.lane)

    def _signal(self, message: Message) -> None:
        name = message["name"]
        fields = {"name": name, "payload": message["payload"], **present(by=message.get("by"))}
        self._journal.emit("SignalReceived", fields)
        self._journal.owes = True
        with suppress(StopIteration):
            waits = self._journal.state.waits.values()
            self._hand_over_signal(next(w for w in waits if w.payload.get("name") == name))

    def _hand_over_signal(self, wait: Event) -> None:
        if inbox := self._journal.state.signals.get(wait.payload["name"]):
            signal = inbox[0]
            fields = {"input": signal.payload["payload"], "wait": wait.seq, "signal": signal.seq}
            self._record("Resumed", fields | present(by=signal.payload.get("by")), wait.lane)

    def _resolve(self, message: Message) -> None:
        if intent := find_write(self._journal.state, message["seq"]):
            fields = {k: v for k, v in message.items() if k in _OF_A_VERDICT}
            kind = "ToolCallCompleted" if "output" in message else "ToolCallNotPerformed"
            if event := self.close_call(intent, kind, fields):
                self._announce(event)

    def _stopped(self, message: Message) -> None:
        """The process in which a write's thread went on says that it has ended."""
        mark = self._journal.state.doubts.get(message["write"])
        if mark is not None and "stopped_at" not in mark.payload:
            fields = {name: mark.payload[name] for name in ("seq", "error")}
            fields["stopped_at"] = format_time(message["at"])
            self._journal.emit("ToolCallInDoubt", fields, mark.lane)
            self._journal.owes = True

    def _abandon(self, message: Message) -> None:
        fields = present(reason=message.get("reason"), by=message.get("by"))
        calls = self._journal.state.calls.values()
        if writes := [call for call in calls if call.payload.get("effect", "read") != "read"]:
            fields["unresolved_write"] = {"seq": writes[0].seq, "tool": writes[0].payload["tool"]}
        self._journal.emit("RunAbandoned", fields)
        self._journal.owes = True

    def _record(self, kind: str, payload: dict[str, Json], lane: str) -> None:
        self._announce(self._journal.emit(kind, payload, lane))

    def _announce(self, event: Event) -> None:
        self._journal.owes = True
        if not self.on_event(event):
            self._journal.runnable = True
