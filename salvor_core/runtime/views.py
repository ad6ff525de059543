"""Runs as callers see them."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Generic

from typing_extensions import TypeVar

from ..context import answer_schema, describe_budget
from ..journal import Summary, deadline_of
from ..log import (
    Opening,
    RunState,
    State,
    describe_call,
    format_time,
    present,
    to_datetime,
    wait_kind,
)
from ..values import FieldNotRecorded, InvalidValue, Json, Typed, brief, brief_json, clone, to_json

T = TypeVar("T", default=Any, covariant=True)

_NAMESPACE = uuid.UUID("5a1f0c3e-7b0d-4c55-9d0a-6f3e2b8a41c7")


def run_uuid(run_id: str | uuid.UUID) -> str:
    """The id under which a run is stored: a UUID as it is, or one derived from any other text."""
    text = str(run_id) if isinstance(run_id, uuid.UUID) else run_id
    if not isinstance(text, str) or not text:
        raise InvalidValue(f"a run id is text that is not empty, not {run_id!r}")
    try:
        if len(text) == 36 and str(uuid.UUID(text)) == text.lower():
            return text.lower()
    except ValueError:
        pass
    return str(uuid.uuid5(_NAMESPACE, to_json(text)))


@dataclass(frozen=True)
class Wait:
    """Something that a run waits for. Answer it with `resume(run_id, answer, wait=id)`."""

    id: int
    kind: str  # gate, ask, tool, approval, budget, timer, signal, failure, claim or child
    reason: str
    input_schema: Json
    value: Json  # What is under review.
    run_id: str
    node: str | None
    lane: str
    opened_at: datetime
    deadline: datetime | None

    @classmethod
    def of(cls, event: Opening) -> Wait:
        if event.kind == "Suspended":
            reason, node = event.payload["reason"], event.payload.get("node")
            value = event.payload.get("value", event.payload.get("name"))
        else:
            reason, node = describe_budget(event), None
            value = {"budget": event.payload["budget"], "observed": event.payload["observed"]}
        deadline = deadline_of(event)
        return cls(
            id=event.seq,
            kind=wait_kind(event),
            reason=reason,
            input_schema=clone(answer_schema(event)),
            value=clone(value),
            run_id=event.run_id,
            node=node,
            lane=event.lane,
            opened_at=to_datetime(event.at),
            deadline=None if deadline is None else to_datetime(deadline),
        )

    def to_dict(self) -> dict[str, Json]:
        return dict(to_json(vars(self)))


@dataclass(frozen=True)
class Doubt:
    """A write that may or may not have happened. Settle it with `resolve(run_id, seq=seq)`."""

    seq: int
    tool: str
    input: Json
    idempotency_key: str | None
    recorded_at: str
    error: str

    def to_dict(self) -> dict[str, Json]:
        return {"kind": "tool", "effect": "write", **vars(self)}


def doubts_of(state: RunState, driven: bool) -> list[Doubt]:
    """The writes in doubt. If the run is `driven`, an unmarked write is simply still running."""
    found = []
    for intent in state.open_writes():
        mark, call = state.doubts.get(intent.seq), intent.payload
        if mark is not None or not driven:
            error = mark.payload["error"] if mark else "its driver stopped while it was under way"
            if mark and "finding" in mark.payload:
                error += f"; {mark.payload['finding']}"
            key, input = call["idempotency_key"], clone(call["input"])
            found.append(Doubt(intent.seq, call["tool"], input, key, intent.recorded_at, error))
    return found


def usage_of(totals: RunState | Summary) -> dict[str, int]:
    usage = {"input_tokens": totals.input_tokens, "output_tokens": totals.output_tokens}
    return usage | present(cache_tokens=totals.cache_tokens or None)  # Read and written.


def cost_of(totals: RunState | Summary, cut_off: bool) -> tuple[float, int]:
    """The cost, and how many model calls it leaves out. With `cut_off`, open calls count too."""
    cost, unpriced = totals.cost_usd, totals.unpriced_calls or 0
    if cut_off:
        return cost + (totals.open_cost_usd or 0), unpriced + (totals.open_unpriced_calls or 0)
    return cost, unpriced


class RunInfo:
    """What a listing shows of a run. It comes from the run's summary, so no log is read."""

    def __init__(
        self, run_id: str, summary: Summary, labels: Mapping[str, str], events: int, driven: bool
    ) -> None:
        self.id = run_id
        self.state: State = summary.status(driven)
        self.labels = dict(labels)
        self.event_count = events
        self.driven = driven  # Whether a live process has it.
        self.kind = summary.kind  # agent, graph or flow
        self.program = summary.program  # The agent's or graph's hash, or the flow's name.
        self.name = summary.name
        self.steps = summary.steps
        self.cost_usd, self.unpriced_calls = cost_of(summary, self.state.terminal or not driven)
        self.usage = usage_of(summary)
        self.open_waits = summary.waits
        self.held = None if self.state.terminal else summary.held  # Why no worker goes on with it.
        self.custody = summary.custody  # `copy` or `moved`, if this store may not act on it.
        self.forked_from = summary.forked_from
        self.after = summary.after
        self.parent = summary.parent
        # How many children it has started, how many have not ended, and its waits for them.
        self.child_count, self.open_children, self.open_joins = summary.children or (0, 0, 0)
        if self.state.terminal:  # Its end has abandoned them.
            self.open_children = self.open_joins = 0
        self._summary = summary

    @property
    def started_at(self) -> datetime:
        return to_datetime(self._summary.started_at)

    @property
    def updated_at(self) -> datetime:
        return to_datetime(self._summary.updated_at)

    def to_dict(self) -> dict[str, Json]:
        return {
            "run": self.id,
            "status": {"state": self.state.value},
            "kind": self.kind,
            "program": self.program,
            "event_count": self.event_count,
            "first_recorded_at": format_time(self._summary.started_at),
            "last_recorded_at": format_time(self._summary.updated_at),
            "usage": self.usage,
            "cost_usd": self.cost_usd,
            "unpriced_calls": self.unpriced_calls,
            "step_count": self.steps,
            "open_waits": self.open_waits,
            **present(
                name=self.name,
                agent_def_hash=self.program if self.kind == "agent" else None,
                labels=self.labels or None,
                driver=None if self.state.terminal else "attached" if self.driven else "none",
                held=self.held,
                custody=self.custody,
                forked_from=self.forked_from,
                after=self.after,
                parent=self.parent,
                child_count=self.child_count or None,
                open_children=self.open_children if self.child_count else None,
            ),
        }

    def __repr__(self) -> str:
        return f"<Run {self.id} {self.state}{self._note()}>"

    def _note(self) -> str:
        return f", held: {brief(self.held, 200)}" if self.held else ""


class Run(RunInfo, Generic[T]):
    """A snapshot of a run, with its input, output and waits. Ask again for a newer one."""

    def __init__(
        self, state: RunState, summary: Summary, driven: bool, output_type: Typed[Any] | None = None
    ) -> None:
        head = state.head
        assert head is not None
        labels = head.payload.get("labels", {})
        super().__init__(head.run_id, summary, labels, state.next_seq, driven)
        self._head, self._fold, self._output_type = head, state, output_type

    @cached_property
    def input(self) -> Json:
        return clone(self._head.payload["input"])

    @cached_property
    def status(self) -> dict[str, Json]:
        """The state and what goes with it, as JSON."""
        return dict(clone({"state": self.state.value, **self._fold.status_fields(self.driven)}))

    @cached_property
    def output(self) -> T:
        """The result, of the program's output type where that is known. None until it completes."""
        output: T = self.status.get("output")  # type: ignore[assignment]
        if self._output_type is not None and self.state is State.COMPLETED:
            try:
                output = self._output_type.parse(output, f"the output of run {self.id}")
            except FieldNotRecorded:
                raise
            except InvalidValue:  # The type has changed since; the record is still the truth.
                return output
        return output

    @cached_property
    def waits(self) -> list[Wait]:
        return [Wait.of(event) for event in self._fold.waits.values()]

    @property
    def open_child_ids(self) -> list[str]:
        """The children whose end it has not recorded. `list(parent=)` gives them all."""
        return [*self._fold.children.open]

    @property
    def conversation(self) -> str | None:
        """The name by which `send` knows its conversation."""
        return self._head.payload.get("conversation") if self._head.kind == "RunStarted" else None

    @cached_property
    def doubts(self) -> list[Doubt]:
        return doubts_of(self._fold, self.driven)

    @property
    def pending(self) -> dict[str, Json] | None:
        intent = self._fold.pending_call()
        return clone(describe_call(intent)) if intent else None

    @property
    def error(self) -> str | None:
        """Why it failed, is in doubt, has parked on a failure, or is held."""
        if self.state is State.FAILED:
            return str(self.status["error"])
        for doubt in self.doubts:
            return f"the write `{doubt.tool}` at event {doubt.seq} is in doubt: {doubt.error}"
        return next((wait.reason for wait in self.waits if wait.kind == "failure"), self.held)

    def to_dict(self) -> dict[str, Json]:
        return {
            **super().to_dict(),
            "status": self.status,
            "next_seq": self.event_count,
            "pending": self.pending,
            "waits": [wait.to_dict() for wait in self.waits],
            "doubts": [doubt.to_dict() for doubt in self.doubts],
        }

    def __str__(self) -> str:
        lines = [f"Run {self.id}: {self.state}"]
        lines += [f"  child of run {self.parent}"] if self.parent else []
        if self.state is State.COMPLETED:
            output = self.status["output"]
            text = output if isinstance(output, str) else brief_json(output, 2000)
            lines += [brief(line, 2000) for line in text.splitlines()[:200]]
        lines += [f"  wait {w.id} ({w.kind}): {brief(w.reason, 200)}" for w in self.waits[:20]]
        if self.error and not any(wait.reason == self.error for wait in self.waits):
            lines.append(f"  {brief(self.error, 600)}")
        return "\n".join(lines)

    def _note(self) -> str:
        if self.state is State.COMPLETED:
            return f": {brief_json(self.status['output'])}"
        note = self.error or next((wait.reason for wait in self.waits), None)
        return f": {brief(note, 120)}" if note else ""

    def _repr_html_(self) -> str:
        from html import escape

        return f'<pre style="white-space: pre-wrap">{escape(str(self))}</pre>'
