"""Planning a fork: which events are copied, and which writes would happen again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..log import (
    INTENTS,
    OUTCOMES,
    Event,
    RunState,
    format_time,
    is_write,
    parse_time,
    present,
    renumber,
)
from ..values import Json, SalvorError, brief, brief_json, in_bulk


@dataclass(frozen=True)
class WriteHazard:
    """A call that the origin made after the fork point, and that the fork would make again."""

    seq: int
    tool: str
    input: Json
    idempotency_key: str | None
    recorded_at: str

    @classmethod
    def of(cls, intent: Event) -> "WriteHazard":
        call = intent.payload
        return cls(
            intent.seq, call["tool"], call["input"], call["idempotency_key"], intent.recorded_at
        )

    def to_dict(self) -> dict[str, Json]:
        return dict(vars(self))


class ForkError(SalvorError):
    """A fork was refused. `code` says why, and `writes` lists the writes concerned."""

    def __init__(self, code: str, message: str, writes: Sequence[WriteHazard] = ()) -> None:
        super().__init__(message)
        self.code, self.writes = code, list(writes)


@dataclass(frozen=True)
class ForkPlan:
    origin: str
    from_node: str | None  # None for a fork at a call.
    through_seq: int
    graph_hash: str | None
    writes: list[WriteHazard]  # Each needs consent.
    idempotent_calls: list[WriteHazard]  # Made again under the same keys, with no consent needed.
    unacknowledged: list[WriteHazard]
    prefix: list[Event] = field(repr=False)

    @property
    def would_proceed(self) -> bool:
        return not self.unacknowledged

    def to_dict(self) -> dict[str, Json]:
        return {
            "dry_run": True,
            "origin": self.origin,
            "from_node": self.from_node,
            "through_seq": self.through_seq,
            "graph_hash": self.graph_hash,
            "prefix_event_count": len(self.prefix),
            "writes": [write.to_dict() for write in self.writes],
            "idempotent_calls": [call.to_dict() for call in self.idempotent_calls],
            "unacknowledged_writes": [write.seq for write in self.unacknowledged],
            "would_proceed": self.would_proceed,
        }

    @in_bulk()
    def child_log(self, run_id: str, now: int) -> list[Event]:
        """The events that the fork starts with. Raises `ForkError` while a write lacks consent."""
        if missing := self.unacknowledged:
            named = ", ".join(f"{w.seq} ({brief(w.tool)})" for w in missing[:10])
            more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
            raise ForkError(
                "write_replay_hazard",
                f"The fork would make these writes again: {named}{more}. Acknowledge them by"
                " position to go ahead.",
                missing,
            )
        events = [Event(run_id, e.seq, e.at, e.kind, e.payload, e.lane) for e in self.prefix]
        renumber(events[self.through_seq + 1 :], self.through_seq + 1)
        for wait in RunState(events).waits.values():
            if "deadline" in wait.payload:  # A wait that is asked again gets its whole time again.
                deadline = now + parse_time(wait.payload["deadline"]) - wait.at
                wait.payload = {**wait.payload, "deadline": format_time(deadline)}
        head = events[0]
        origin = present(
            run_id=self.origin,
            through_seq=self.through_seq,
            from_node=self.from_node,
            graph_hash=self.graph_hash,
            acknowledged_writes=[write.seq for write in self.writes],
        )
        lineage = head.payload.get("lineage", self.origin)
        head.payload = {**head.payload, "forked_from": origin, "lineage": lineage}
        return events


def plan_fork(
    events: Sequence[Event],
    at: str | int,
    acknowledge_writes: Iterable[int] | Literal["all"] = (),
) -> ForkPlan:
    """Plan a fork that starts again at a top-level node, or at the call with this position."""
    if not events:
        raise ForkError("unknown_run", "There is no run to fork.")
    head = events[0]
    if open_writes := RunState(events).open_writes():
        raise ForkError(
            "origin_needs_reconciliation",
            f"Run {head.run_id} cannot be forked while its write at event {open_writes[0].seq} has"
            " no outcome. Let it finish, or resolve it.",
            [WriteHazard.of(write) for write in open_writes],
        )
    cut = _node_position(events, at) if isinstance(at, str) else _call_position(events, at)
    prefix, rest = list(events[:cut]), events[cut:]
    unfinished = {intent.seq: intent for intent in RunState(prefix).calls.values()}
    for event in rest:
        if event.kind in (*OUTCOMES, "WriteResolved") and event.payload["seq"] in unfinished:
            prefix.append(_as_outcome(event))
    calls = [event for event in rest if event.kind == "ToolCallRequested"]
    writes = [WriteHazard.of(call) for call in calls if is_write(call)]
    consent = {w.seq for w in writes} if acknowledge_writes == "all" else set(acknowledge_writes)
    return ForkPlan(
        origin=head.run_id,
        from_node=at if isinstance(at, str) else None,
        through_seq=cut - 1,
        graph_hash=head.payload.get("graph_hash"),
        writes=writes,
        idempotent_calls=[WriteHazard.of(c) for c in calls if c.payload["effect"] == "idempotent"],
        unacknowledged=[write for write in writes if write.seq not in consent],
        prefix=prefix,
    )


def _node_position(events: Sequence[Event], node: str) -> int:
    run_id = events[0].run_id
    if events[0].kind != "GraphRunStarted":
        raise ForkError(
            "not_a_graph_run",
            f"Run {run_id} is not a graph run, so it has no nodes. Fork it at a call's position.",
        )
    entered = {
        event.payload["node"]: event.seq
        for event in events
        if event.kind == "NodeEntered" and "scope" not in event.payload
    }
    if node not in entered:
        raise ForkError(
            "invalid_fork_node",
            f"Run {run_id} never entered a top-level node {brief_json(node)}. It entered:"
            f" {brief(', '.join(entered), 400) or 'none'}.",
        )
    return entered[node]


def _call_position(events: Sequence[Event], seq: int) -> int:
    if not 0 <= seq < len(events) or events[seq].kind not in INTENTS:
        raise ForkError(
            "invalid_fork_point",
            f"Event {seq} of run {events[0].run_id} is not the request of a model or tool call.",
        )
    return seq


def _as_outcome(event: Event) -> Event:
    """A write that was settled after its run was abandoned is an ordinary outcome in the fork."""
    if event.kind != "WriteResolved":
        return event
    fields = {"seq": event.payload["seq"], "settled_by": "resolve"}
    if event.payload["performed"]:
        kind, fields["output"] = "ToolCallCompleted", event.payload.get("output")
    else:
        kind = "ToolCallNotPerformed"
    return Event(event.run_id, event.seq, event.at, kind, fields, event.lane)
