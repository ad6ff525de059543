"""What reaches a run from outside: answers, signals, verdicts on writes, and abandonment.

The run's owner applies a command by the same rules whether it came from its own caller or through
the store's mailbox, where it is a JSON object with a `verb`. The sender has checked it against the
run, but something else may have come first, so a command that no longer applies does nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

from msgspec import Struct, structs

from ..log import (
    ALL_CHILDREN,
    TERMINALS,
    WHOLE_RUN,
    AnyEvent,
    Event,
    Intent,
    RunState,
    charge_for,
    format_time,
    kinds,
    present,
    worst_case_of,
)
from ..values import Json, decode, serialize, to_json

NO_OUTPUT: Any = object()


class Recorder(Protocol):
    """The part of a `Journal` that commands use."""

    state: RunState
    on_news: Callable[[], bool]

    def record(
        self, kind: type[Any], payload: Mapping[str, Json], lane: str = "", urgent: bool = False
    ) -> Event[Any]: ...

    def record_outcome(
        self, intent: Intent, kind: type[Any], payload: Mapping[str, Json]
    ) -> AnyEvent | None: ...

    def deliver(self, event: AnyEvent | None) -> None: ...

    def end_text(self, intent: Intent) -> str: ...


class Command(Struct, frozen=True, kw_only=True):
    """One whose verb only a later release knows is read as this, and does nothing."""

    verb: ClassVar[str] = ""

    at: int = 0  # When it was sent. An answer that was sent in time beats its deadline.
    by: Json = None
    id: str | None = None  # Set if it goes through the mailbox, so that its sender can find it.

    @staticmethod
    def from_bytes(data: bytes) -> Command:
        stored = decode(data)
        kind = _BY_VERB.get(stored["verb"], Command)
        return kind(**{name: stored[name] for name in kind.__struct_fields__ if name in stored})

    def to_bytes(self) -> bytes:
        values = ((each, getattr(self, each.name)) for each in structs.fields(self))
        given = {f.name: value for f, value in values if f.name == "at" or value is not f.default}
        return serialize({"verb": self.verb, **given})

    def apply(self, journal: Recorder) -> None:
        """Record it, if it still applies."""

    def is_recorded_by(self, event: AnyEvent) -> bool:
        return False

    def is_superseded_by(self, event: AnyEvent) -> bool:
        """Whether this event, coming first, leaves the command with no effect."""
        ends = event.kind in TERMINALS and not self.is_recorded_by(event)
        return ends or event.kind == "RunMoved"

    def conflicts_with(self, earlier: Command) -> bool:
        """Whether a command that is ahead in the mailbox will leave this one with no effect."""
        return False


class Answer(Command, frozen=True):
    """Closes an open wait."""

    verb = "answer"

    wait: int
    input: Json

    def apply(self, journal: Recorder) -> None:
        if wait := journal.state.waits.get(self.wait):
            fields = {"input": self.input, "wait": wait.seq, **present(by=self.by, mail=self.id)}
            journal.deliver(journal.record(kinds.Resumed, fields, wait.lane, urgent=True))

    def is_recorded_by(self, event: AnyEvent) -> bool:
        return event.kind == "Resumed" and event.payload.get("mail") == self.id

    def is_superseded_by(self, event: AnyEvent) -> bool:
        if event.kind == "Resumed" or event.kind == "WaitExpired":
            return event.payload.get("wait") == self.wait and not self.is_recorded_by(event)
        return super().is_superseded_by(event)

    def conflicts_with(self, earlier: Command) -> bool:
        same_wait = isinstance(earlier, Answer) and earlier.wait == self.wait
        return same_wait or isinstance(earlier, Abandon)


class Signal(Command, frozen=True):
    """A named message, which is kept until the run waits for it."""

    verb = "signal"

    name: str
    payload: Json

    def apply(self, journal: Recorder) -> None:
        if journal.state.terminal is None:
            fields = {"name": self.name, "payload": self.payload, **present(by=self.by)}
            journal.record(kinds.SignalReceived, fields, urgent=True)
            for wait in journal.state.waits.values():
                if wait.kind == "Suspended" and wait.payload.get("name") == self.name:
                    answer_with_signal(journal, wait)
                    break

    def is_recorded_by(self, event: AnyEvent) -> bool:
        return event.kind == "SignalReceived"

    def conflicts_with(self, earlier: Command) -> bool:
        return isinstance(earlier, Abandon)


def answer_with_signal(journal: Recorder, wait: Event[kinds.Suspended]) -> None:
    """Close a wait with the oldest signal of its name, if one has come."""
    if received := journal.state.signals.get(wait.payload["name"]):
        signal = received[0]
        fields = {"input": signal.payload["payload"], "wait": wait.seq, "signal": signal.seq}
        fields |= present(by=signal.payload.get("by"))
        journal.deliver(journal.record(kinds.Resumed, fields, wait.lane, urgent=True))


class Resolve(Command, frozen=True):
    """A verdict on the write at `seq`, from a person or from a driver that has lost the run."""

    verb = "resolve"

    seq: int
    settled_by: str
    output: Json = NO_OUTPUT  # With none, the write was not performed.
    traceback: str | None = None

    def apply(self, journal: Recorder) -> None:
        for intent in journal.state.open_writes():
            if intent.seq == self.seq:
                performed = self.output is not NO_OUTPUT
                kind = kinds.ToolCallCompleted if performed else kinds.ToolCallNotPerformed
                fields = {"settled_by": self.settled_by} | (
                    {"output": self.output} if performed else {}
                )
                fields |= present(by=self.by, traceback=self.traceback)
                journal.deliver(journal.record_outcome(intent, kind, fields))

    def is_recorded_by(self, event: AnyEvent) -> bool:
        match event.kind:
            case "ToolCallCompleted" | "ToolCallNotPerformed" | "WriteResolved":
                return event.payload["seq"] == self.seq
        return False

    def is_superseded_by(self, event: AnyEvent) -> bool:
        if self.is_recorded_by(event):
            return bool(event.payload.get("output", NO_OUTPUT) != self.output)
        return event.kind == "RunMoved"

    def conflicts_with(self, earlier: Command) -> bool:
        return isinstance(earlier, Resolve) and earlier.seq == self.seq


class Abandon(Command, frozen=True):
    """Ends the run, keeping what a model has written so far and noting the first open write."""

    verb = "abandon"

    reason: str | None = None

    def apply(self, journal: Recorder) -> None:
        if journal.state.terminal is None:
            fields = present(reason=self.reason, by=self.by)
            for call in list(journal.state.calls.values()):
                if call.kind == "ModelCallRequested":
                    if (text := journal.end_text(call)).strip():
                        stopped = {"error": "it was stopped", "text": to_json(text)}
                        stopped |= charge_for(worst_case_of(call))
                        journal.record_outcome(call, kinds.ModelCallFailed, stopped)
                elif call.payload["effect"] != "read":
                    write = {"seq": call.seq, "tool": call.payload["tool"]}
                    fields.setdefault("unresolved_write", write)
            journal.record(kinds.RunAbandoned, fields, urgent=True)

    def is_recorded_by(self, event: AnyEvent) -> bool:
        return event.kind == "RunAbandoned"


class AttemptStopped(Command, frozen=True):
    """The process in which a write's thread went on says that the thread has ended."""

    verb = "stopped"

    write: int

    def apply(self, journal: Recorder) -> None:
        mark = journal.state.doubts.get(self.write)
        if mark is not None and "stopped_at" not in mark.payload:
            fields = {"seq": self.write, "error": mark.payload["error"]}
            fields["stopped_at"] = format_time(self.at)
            journal.record(kinds.ToolCallInDoubt, fields, mark.lane, urgent=True)


class LookAgain(Command, frozen=True):
    """Makes the run runnable, because something that it waits for in another run has changed."""

    verb = "look_again"

    def apply(self, journal: Recorder) -> None:
        journal.deliver(None)


class ChildEnded(Command, frozen=True):
    """A child's end. A crash may send it again, so it counts only while the child is open."""

    verb = "child_ended"

    end: Json

    def apply(self, journal: Recorder) -> None:
        state, child = journal.state, self.end["child"]
        if state.terminal is None and child in state.children.open:
            joins = [*state.children.joins.get(child, ())]
            if len(state.children.open) == 1:
                joins += state.children.joins.get(ALL_CHILDREN, ())
            _record_news(journal, kinds.ChildRunEnded, self.end)
            for wait in joins:
                Answer(wait, None).apply(journal)


class BudgetReport(Command, frozen=True):
    """What a child has spent, and perhaps how much more it wants."""

    verb = "budget_report"

    child: str
    report: Json

    def apply(self, journal: Recorder) -> None:
        known = journal.state.children.open.get(self.child)
        if journal.state.terminal is not None or known is None:
            return
        if self.report["number"] > known.get("report", {}).get("number", 0):
            fields = {"child": self.child, "report": self.report}
            _record_news(journal, kinds.ChildBudgetReported, fields)


class BudgetGrant(Command, frozen=True):
    """A parent's answer. It counts only for the child's latest report."""

    verb = "budget_grant"

    grant: Json

    def apply(self, journal: Recorder) -> None:
        state, number = journal.state, self.grant["number"]
        report, earlier = state.children.report, state.children.grant
        is_new = earlier is None or earlier["number"] < number
        if state.terminal is None and report and report["number"] == number and is_new:
            _record_news(journal, kinds.BudgetGranted, self.grant)


def _record_news(journal: Recorder, kind: type[Any], fields: Mapping[str, Json]) -> None:
    """With no drive to see it, news needs one only if something may be waiting for budget."""
    state = journal.state
    held = state.children.tally(WHOLE_RUN)
    matters = kind is not kinds.ChildRunEnded or held.held != held.spent or state.children.asking
    journal.record(kind, fields, urgent=True)
    if not journal.on_news() and matters:
        journal.deliver(None)


class Wake(Command, frozen=True):
    """A caller asks for the run to go on. It is never stored: it only changes the `Release`."""


_BY_VERB: dict[str, type[Command]] = {
    kind.verb: kind for kind in (Answer, Signal, Resolve, Abandon, AttemptStopped, LookAgain)
} | {kind.verb: kind for kind in (ChildEnded, BudgetReport, BudgetGrant)}
