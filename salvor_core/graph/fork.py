"""Planning a fork: which events are copied, and what could then happen twice.

A fork is a second copy of a piece of work, so it goes ahead only when somebody has decided about
each way in which both copies could act:

- A write that the origin made after the point is acknowledged by its position.
- An origin that has not ended is replaced, or is named in `alongside`.
- A *relative* is another run that goes on from the same start: an earlier fork, a follow-up, or the
  origin's own origin. One that has made writes, or still can, is named in `alongside`.
- No `all` covers an earlier fork at the same point, or a request sent twice would write twice.
- A child run is never shared. One started before the point must have ended, and the fork copies
  that end. One started after it is started anew, so its descendants' writes need consent too.
- An approval covers one call, so it is copied only together with that call.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as changed
from typing import Literal, NamedTuple

from msgspec import structs

from ..log import (
    CALL_NOTES,
    HEADS,
    INTENTS,
    NOTES,
    OUTCOMES,
    TERMINALS,
    AnyEvent,
    Event,
    RunState,
    copied_count,
    decode_failure,
    format_time,
    is_write,
    kinds,
    parse_time,
    renumber,
    wait_kind,
)
from ..log.events import in_wire_order
from ..values import InvalidValue, Json, SalvorError, brief, brief_json

Consent = Iterable[int] | Literal["all"]
Alongside = Iterable[str] | Literal["all"]


@dataclass(frozen=True)
class WriteHazard:
    """A call that the origin made after the fork point, and that the fork would make again."""

    seq: int
    tool: str
    input: Json
    idempotency_key: str | None
    recorded_at: str
    run_id: str | None = None  # The descendant that made it. `seq` is then its child's start.

    @classmethod
    def of(cls, intent: Event[kinds.ToolCallRequested]) -> WriteHazard:
        call = intent.payload
        return cls(
            intent.seq, call["tool"], call["input"], call["idempotency_key"], intent.recorded_at
        )

    def to_dict(self) -> dict[str, Json]:
        return {k: v for k, v in vars(self).items() if k != "run_id" or v is not None}


@dataclass
class Offspring:
    """What a child run and its own descendants have done."""

    end: Mapping[str, Json] | None = None  # The child's, as a parent records it.
    writes: list[WriteHazard] = field(default_factory=list)
    idempotent_calls: list[WriteHazard] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # Those with a write that has no outcome.
    open: list[str] = field(default_factory=list)

    def add(self, start: AnyEvent, run_id: str, events: Sequence[AnyEvent]) -> None:
        """Count one of them. With no events, its log is gone, and it may have written anything."""
        if not events:
            unknown = WriteHazard(start.seq, "unknown", None, None, start.recorded_at, run_id)
            self.writes.append(unknown)
            return
        state = RunState(events)
        for call in (event for event in events if event.kind == "ToolCallRequested"):
            if (effect := call.payload["effect"]) != "read":
                found = changed(WriteHazard.of(call), seq=start.seq, run_id=run_id)
                (self.writes if effect == "write" else self.idempotent_calls).append(found)
        if any(map(is_write, state.open_writes())) or state.writes_moved:
            self.unsettled.append(run_id)
        if not any(event.kind in TERMINALS for event in reversed(events)):
            self.open.append(run_id)


class Relative(NamedTuple):
    """Another run that goes on from the same start as the fork would."""

    run_id: str
    events: Sequence[AnyEvent]  # Empty if its log is deleted, damaged or in another store.
    ancestor: bool = False
    deleted: bool = False
    children: Mapping[str, Offspring] = {}


@dataclass(frozen=True)
class RunHazard:
    """Another run that has done, or may yet do, what the fork would."""

    run_id: str
    state: str  # `unknown` if its log cannot be read here.
    may_act: bool  # Whether it has not ended, or has a write with no outcome.
    writes: list[WriteHazard]

    def to_dict(self) -> dict[str, Json]:
        writes = [write.to_dict() for write in self.writes]
        return {"run": self.run_id, "state": self.state, "may_act": self.may_act, "writes": writes}

    def __str__(self) -> str:
        tools = brief(", ".join(dict.fromkeys(write.tool for write in self.writes)))
        return f"{self.run_id} ({self.state}{', wrote ' + tools if tools else ''})"


class ForkError(SalvorError):
    """A fork was refused. `code` says why; `writes` and `runs` list those concerned."""

    def __init__(
        self,
        code: str,
        message: str,
        writes: Sequence[WriteHazard] = (),
        runs: Sequence[RunHazard] = (),
    ) -> None:
        super().__init__(message)
        self.code, self.writes, self.runs = code, list(writes), list(runs)


@dataclass(frozen=True)
class ForkPlan:
    """What a fork would copy and repeat, and what somebody must still agree to."""

    origin: str
    from_node: str | None  # None for a fork at a call.
    through_seq: int
    graph_hash: str | None
    writes: list[WriteHazard]  # Each needs consent.
    idempotent_calls: list[WriteHazard]  # Made again under the same keys, with no consent needed.
    unacknowledged: list[WriteHazard]
    prefix: list[AnyEvent] = field(repr=False)
    origin_open: bool = False
    needs_choice: bool = False  # The origin is open, and neither replaced nor knowingly kept.
    other_runs: list[RunHazard] = field(default_factory=list)  # Each needs consent.
    unacknowledged_runs: list[RunHazard] = field(default_factory=list)
    approvals: list[int] = field(default_factory=list)  # The origin's waits that are asked again.
    new_id: str | None = None  # The id that the origin was replaced by, if no run has it yet.

    @property
    def would_proceed(self) -> bool:
        return not (self.unacknowledged or self.needs_choice or self.unacknowledged_runs)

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
            "unacknowledged_writes": _positions(self.unacknowledged),
            "origin_open": self.origin_open,
            "needs_choice": self.needs_choice,
            "other_runs": [run.to_dict() for run in self.other_runs],
            "unacknowledged_runs": [run.run_id for run in self.unacknowledged_runs],
            "approvals": self.approvals,
            "would_proceed": self.would_proceed,
        }

    def check(self) -> None:
        """Raise `ForkError`, with all that is still to be decided, unless it would proceed."""
        if problems := dict(self._problems()):
            code, message = next(iter(problems)), " ".join(problems.values())
            raise ForkError(code, message, self.unacknowledged, self.unacknowledged_runs)

    def child_log(self, run_id: str, now: int) -> list[AnyEvent]:
        """The events that the fork starts with. Raises as `check` does."""
        self.check()
        events = [structs.replace(event, run_id=run_id) for event in self.prefix]
        gap = next((i for i, event in enumerate(events) if event.seq != i), len(events))
        renumber(events[gap:], gap)
        for wait in RunState(events).waits.values():
            # A wait that is asked again gets its whole time again.
            if wait.kind == "Suspended" and "deadline" in wait.payload:
                deadline = now + parse_time(wait.payload["deadline"]) - wait.at
                wait.payload = {**wait.payload, "deadline": format_time(deadline)}
        origin: kinds.ForkOrigin = {
            "run_id": self.origin,
            "through_seq": self.through_seq,
            "acknowledged_writes": _positions(self.writes),
            "copied": len(events),
        }
        if self.from_node is not None:
            origin["from_node"] = self.from_node
        if self.graph_hash is not None:
            origin["graph_hash"] = self.graph_hash
        origin = in_wire_order("forked_from", origin)
        head = events[0]
        assert head.kind in HEADS
        head.payload = head.payload.copy()
        head.payload["forked_from"] = origin
        head.payload.pop("parent", None)  # A child has one end, which is its origin's to give.
        head.payload.setdefault("lineage", self.origin)
        return events

    def _problems(self) -> Iterator[tuple[str, str]]:
        if self.unacknowledged:
            named = _some(
                [
                    f"{w.seq} ({brief(w.tool)}{f', in run {w.run_id}' if w.run_id else ''})"
                    for w in self.unacknowledged
                ]
            )
            yield (
                "write_replay_hazard",
                f"The fork would make these writes again: {named}. Acknowledge them by position to"
                " go ahead.",
            )
        if self.needs_choice:
            yield (
                "origin_still_open",
                f"Run {self.origin} has not ended, so both it and the fork could make the writes"
                " that are still to come. Either pass `replace`, which abandons it first, or keep"
                " both by naming it in `alongside`.",
            )
        if self.unacknowledged_runs:
            yield (
                "other_run_hazard",
                "The fork could repeat what these runs have written or may still write:"
                f" {_some(list(map(str, self.unacknowledged_runs)))}. Go on with one of them"
                " instead, or name them by id in `alongside` to go ahead.",
            )


def plan_fork(
    events: Sequence[AnyEvent],
    at: str | int,
    acknowledge_writes: Consent = (),
    *,
    replace: bool = False,
    alongside: Alongside = (),
    relatives: Iterable[Relative] = (),
    children: Mapping[str, Offspring] = {},
) -> ForkPlan:
    """Plan a fork that starts again at a top-level node, or at the call with this position."""
    if not events:
        raise ForkError("unknown_run", "There is no run to fork.")
    head, state = events[0], RunState(events)
    # An idempotent call that is open is no obstacle: the fork presents the same key.
    if open_writes := [call for call in state.open_writes() if is_write(call)]:
        raise ForkError(
            "origin_needs_reconciliation",
            f"Run {head.run_id} cannot be forked while its write at event {open_writes[0].seq} has"
            " no outcome. Let it finish, or resolve it.",
            [WriteHazard.of(write) for write in open_writes],
        )
    cut = _node_position(events, at) if isinstance(at, str) else _call_position(events, at)
    prefix, rest = list(events[:cut]), events[cut:]
    unfinished = {intent.seq: intent for intent in RunState(prefix).calls.values()}
    for event in map(_as_outcome, rest):
        if event.kind in OUTCOMES and event.payload["seq"] in unfinished:
            prefix.append(event)
    if approvals := _unused_approvals(prefix, events):
        dropped = {seq for _, positions in approvals for seq in positions}
        prefix = [event for event in prefix if event.seq not in dropped]
    prefix += _ends_of_children(prefix, events, children)
    again = _offspring_in(rest, children)
    _require_at_rest(head.run_id, again, origin_ended=state.terminal is not None)

    calls = [event for event in rest if event.kind == "ToolCallRequested"]
    writes = [WriteHazard.of(call) for call in calls if is_write(call)]
    writes = sorted([*writes, *(w for each in again for w in each.writes)], key=lambda w: w.seq)
    idempotent = [WriteHazard.of(c) for c in calls if c.payload["effect"] == "idempotent"]
    idempotent += (call for each in again for call in each.idempotent_calls)
    others = _other_runs(relatives := list(relatives), prefix, events, children)
    repeats = {r.run_id for r in relatives if _is_fork_at(r.events, head.run_id, cut)}
    covered = [run for run in others if run.run_id not in repeats]  # By an `all`.
    kept = {head.run_id, *(r.run_id for r in covered)} if alongside == "all" else set(alongside)
    if replace and alongside != "all" and head.run_id in kept:
        raise InvalidValue(f"run {head.run_id} cannot be both replaced and kept alongside its fork")
    if acknowledge_writes == "all":
        consent = {write.seq for write in writes}
        kept.update(run.run_id for run in covered if not run.may_act)
    else:
        consent = set(acknowledge_writes)
    return ForkPlan(
        origin=head.run_id,
        from_node=at if isinstance(at, str) else None,
        through_seq=cut - 1,
        graph_hash=head.payload["graph_hash"] if head.kind == "GraphRunStarted" else None,
        writes=writes,
        idempotent_calls=idempotent,
        unacknowledged=[write for write in writes if write.seq not in consent],
        prefix=prefix,
        origin_open=state.terminal is None,
        needs_choice=state.terminal is None and not replace and head.run_id not in kept,
        other_runs=others,
        unacknowledged_runs=[run for run in others if run.run_id not in kept],
        approvals=sorted(wait for wait, _ in approvals),
    )


def _positions(writes: Iterable[WriteHazard]) -> list[int]:
    return list(dict.fromkeys(write.seq for write in writes))


def _offspring_in(events: Iterable[AnyEvent], children: Mapping[str, Offspring]) -> list[Offspring]:
    found = []
    for event in events:
        if event.kind == "ChildRunRequested":
            if (known := children.get(child := event.payload["child"])) is None:
                (known := Offspring()).add(event, child, ())
            found.append(known)
    return found


def _require_at_rest(origin: str, offspring: Sequence[Offspring], origin_ended: bool) -> None:
    if writing := [run_id for each in offspring for run_id in each.unsettled]:
        raise ForkError(
            "child_needs_reconciliation",
            f"Run {origin} cannot be forked while these of its descendants have a write with no"
            f" outcome: {_some(writing)}. Let each finish, or resolve it.",
        )
    if origin_ended and (going := [run_id for each in offspring for run_id in each.open]):
        raise ForkError(
            "child_still_open",
            f"Run {origin} has ended, but these of its descendants have not: {_some(going)}."
            " Abandon them first.",
        )


def _ends_of_children(
    prefix: Sequence[AnyEvent], events: Sequence[AnyEvent], children: Mapping[str, Offspring]
) -> list[AnyEvent]:
    """The events that end each child which is open at the fork point, as it really ended."""
    state, last, added = RunState(prefix), events[-1], list[AnyEvent]()
    if not state.children.open:
        return []

    def add(kind: str, payload: Mapping[str, Json], lane: str = "") -> None:
        event: Event[Json] = Event(
            last.run_id, last.seq + 1 + len(added), last.at, kind, payload, lane
        )
        added.append(event)

    ends = {e.payload["child"]: e.payload for e in events if e.kind == "ChildRunEnded"}
    started = {e.payload["child"] for e in prefix if e.kind == "ChildRunStarted"}
    for start in (event for event in prefix if event.kind == "ChildRunRequested"):
        if (child := start.payload["child"]) not in state.children.open:
            continue
        if (end := ends.get(child) or children.get(child, Offspring()).end) is None:
            raise ForkError(
                "child_still_open",
                f"Run {last.run_id} started run {child} before this point, and a fork cannot share"
                f" it. Let it end, abandon it, or fork at event {start.seq} or earlier.",
            )
        if child not in started:
            add("ChildRunStarted", {"child": child}, start.lane)
        add("ChildRunEnded", end)
        for wait in state.children.joins.get(child, ()):
            add("Resumed", {"input": None, "wait": wait}, state.waits[wait].lane)
    return added


def _unused_approvals(
    prefix: Sequence[AnyEvent], events: Sequence[AnyEvent]
) -> list[tuple[int, list[int]]]:
    """The approvals whose calls the fork has yet to make: each one's wait, and the positions of
    its answer and of what its lane recorded since.

    Without those events, the lane is back at the open wait. They hold no call that succeeded.
    """
    waits = [event for event in events if event.kind == "Suspended"]
    asked = {wait.seq for wait in waits if wait_kind(wait) == "approval"}
    retried = {wait.payload.get("after") for wait in waits if not wait.payload.get("performed")}
    unused: dict[str, tuple[int, list[int]]] = {}
    for event in prefix if asked else ():
        kind = event.kind
        if event.kind == "Resumed" and event.payload.get("wait") in asked:
            unused.pop(event.lane, None)
            if event.payload["input"]["approved"] is True:
                unused[event.lane] = event.payload["wait"], [event.seq]
        elif kind == "ChildStarted" or (kind == "ToolCallCompleted" and event.seq not in retried):
            unused.pop(event.lane, None)
        elif event.lane in unused and (kind in CALL_NOTES or kind not in NOTES):
            unused[event.lane][1].append(event.seq)
    return list(unused.values())


def _is_fork_at(events: Sequence[AnyEvent], origin: str, cut: int) -> bool:
    made = _origin_of(events)
    return made is not None and (made.get("run_id"), made.get("through_seq")) == (origin, cut - 1)


def _origin_of(events: Sequence[AnyEvent]) -> kinds.ForkOrigin | None:
    head = events[0] if events else None
    return head.payload.get("forked_from") if head is not None and head.kind in HEADS else None


def _other_runs(
    relatives: Sequence[Relative],
    prefix: Sequence[AnyEvent],
    origin: Sequence[AnyEvent],
    children: Mapping[str, Offspring],
) -> list[RunHazard]:
    if not relatives:
        return []
    # The fork does not make a write that it copies. One that the origin repeated from its own
    # origin is listed as the origin's.
    copied = {write.idempotency_key for write in _writes_made(prefix, children)}
    listed = {write.idempotency_key for write in _writes_made(origin, children)}
    found = []
    for run_id, events, ancestor, deleted, theirs in relatives:
        if not events:
            found.append(RunHazard(run_id, "unknown", not deleted, []))
            continue
        state, known = RunState(events), (listed if ancestor else copied) - {None}
        # A fork that an earlier release made does not say how many events it copied.
        through = made.get("through_seq", 0) if (made := _origin_of(events)) else 0
        own = events[(copied_count(state.head) if state.head else 0) or through :]
        writes = [
            write for write in _writes_made(own, theirs) if write.idempotency_key not in known
        ]
        # A run that was moved to another store goes on there, though it has ended here.
        ended = any(event.kind in TERMINALS for event in reversed(events))
        may_act = not ended or state.open_write_count + state.writes_moved > 0
        may_act |= any(each.open or each.unsettled for each in _offspring_in(own, theirs))
        if may_act or writes:
            found.append(RunHazard(run_id, state.status().value, may_act, writes))
    return found


def _writes_made(
    events: Sequence[AnyEvent], children: Mapping[str, Offspring]
) -> list[WriteHazard]:
    """The writes among these events, less those that are known not to have happened."""
    intents = {}
    for event in map(_as_outcome, events):
        if event.kind == "ToolCallRequested" and is_write(event):
            intents[event.seq] = event
        elif event.kind in OUTCOMES and event.payload["seq"] in intents:
            failure = decode_failure(event.payload.get("output"))
            if event.kind == "ToolCallNotPerformed" or (failure and not failure.performed):
                del intents[event.payload["seq"]]
    below = [write for each in _offspring_in(events, children) for write in each.writes]
    return [*map(WriteHazard.of, intents.values()), *below]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _node_position(events: Sequence[AnyEvent], node: str) -> int:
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


def _call_position(events: Sequence[AnyEvent], seq: int) -> int:
    if not 0 <= seq < len(events) or events[seq].kind not in (*INTENTS, "ChildRunRequested"):
        raise ForkError(
            "invalid_fork_point",
            f"Event {seq} of run {events[0].run_id} is not the request of a model or tool call,"
            " or of a child run.",
        )
    return seq


def _as_outcome(event: AnyEvent) -> AnyEvent:
    """A write that was settled after its run was abandoned is an ordinary outcome in the fork."""
    if event.kind != "WriteResolved":
        return event
    seq, place = event.payload["seq"], (event.run_id, event.seq, event.at)
    if event.payload["performed"]:
        done = kinds.ToolCallCompleted(
            seq=seq, settled_by="resolve", output=event.payload.get("output")
        )
        return Event[kinds.ToolCallCompleted, Literal["ToolCallCompleted"]](
            *place, "ToolCallCompleted", done, event.lane
        )
    not_done = kinds.ToolCallNotPerformed(seq=seq, settled_by="resolve")
    return Event[kinds.ToolCallNotPerformed, Literal["ToolCallNotPerformed"]](
        *place, "ToolCallNotPerformed", not_done, event.lane
    )
