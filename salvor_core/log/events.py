"""Events: the envelope that carries a payload, and the groups that their kinds fall into."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    TypeAlias,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from msgspec import Struct
from typing_extensions import TypeVar

from ..values import (
    MAX_WRAPPED_DEPTH,
    InvalidValue,
    Json,
    SalvorError,
    brief_json,
    decode,
    encode,
    ordered_json,
    parse_json,
    same_json,
    serialize,
)
from . import kinds
from .timestamps import format_time, parse_time

SCHEMA_VERSION = 1
FORMAT = 2  # The rules under which events are recorded. A head that names none began under 1.
ROOT_LANE = ""
_MAX_LANE_DEPTH = 512  # The fold recurses over a lane's ancestors.

EVENT_FIELDS = {kind.__name__: tuple(kind.__annotations__) for kind in kinds.ALL}
REQUIRED_FIELDS = {kind.__name__: kind.__required_keys__ for kind in kinds.ALL}

# Records whose keys keep this order on the wire; all other objects are canonical.
_RECORDS = {
    "usage": ("input_tokens", "output_tokens"),
    "budget": ("kind", "limit"),
    "deduplicated_from": ("run_id", "seq"),
    "unresolved_write": ("seq", "tool"),
    "forked_from": ("run_id", "through_seq", "from_node", "graph_hash", "acknowledged_writes"),
}

# The literal types let `event.kind in HEADS` narrow an `AnyEvent`.
HEADS: frozenset[Literal["RunStarted", "GraphRunStarted", "FlowRunStarted"]] = frozenset(
    {"RunStarted", "GraphRunStarted", "FlowRunStarted"}
)
TERMINALS: frozenset[Literal["RunCompleted", "RunFailed", "RunAbandoned"]] = frozenset(
    {"RunCompleted", "RunFailed", "RunAbandoned"}
)
INTENTS: frozenset[Literal["ModelCallRequested", "ToolCallRequested"]] = frozenset(
    {"ModelCallRequested", "ToolCallRequested"}
)
# Each kind that closes an intent, and the kind of intent that it closes.
OUTCOMES: dict[
    Literal["ModelCallCompleted", "ModelCallFailed", "ToolCallCompleted", "ToolCallNotPerformed"],
    str,
] = {
    "ModelCallCompleted": "ModelCallRequested",
    "ModelCallFailed": "ModelCallRequested",
    "ToolCallCompleted": "ToolCallRequested",
    "ToolCallNotPerformed": "ToolCallRequested",
}
# What became known about a call that stays open.
CALL_NOTES: frozenset[Literal["ToolCallInDoubt", "ToolCallInterrupted"]] = frozenset(
    {"ToolCallInDoubt", "ToolCallInterrupted"}
)
# These say which store may act on a run. They can follow any end.
CUSTODY_NOTES = frozenset({"RunMoved", "RunCopied", "RunArrived", "RunTakenOver"})
# Notes say what happened to the run from outside its code, so no operation asks for them.
NOTES: frozenset[str] = (
    CALL_NOTES | CUSTODY_NOTES | {"SignalReceived", "LaneFailed", "WriteResolved", "FormatChanged"}
)
# So does what a parent and a child tell each other.
NOTES |= {"ChildRunEnded", "ChildBudgetReported", "ChildBudgetGranted"}
NOTES |= {"BudgetReported", "BudgetGranted"}
# A write that was under way when its run was abandoned is still accounted for.
AFTER_THE_END: frozenset[str] = CALL_NOTES | CUSTODY_NOTES | {"WriteResolved"}


class MalformedLog(SalvorError):
    """A log breaks the rules of its format. `rule` names the one it breaks."""

    code = "malformed_log"

    def __init__(self, position: int, detail: str, rule: str = "Malformed") -> None:
        super().__init__(f"The log is malformed at event {position}: {detail}.")
        self.position, self.detail, self.rule = position, detail, rule


STRICT_EVENTS = False  # True for our own mypy, which then refuses a read of an untyped payload.
if not STRICT_EVENTS:
    Payload = TypeVar("Payload", default=Any, covariant=True)
else:
    Payload = TypeVar("Payload", default=object, covariant=True)  # type: ignore[assignment, misc, unused-ignore]
Kind = TypeVar("Kind", bound=str, default=Any, covariant=True)


# A payload is plain JSON, so an event is never part of a cycle. Hiding events from the garbage
# collector keeps it from going over a long log again and again while that is read.
class Event(Struct, Generic[Payload, Kind], eq=False, gc=False):
    """One envelope. `at` is Unix nanoseconds, and `payload` holds plain JSON.

    `Event[kinds.Suspended]` is an event of one kind. An `AnyEvent` gets the type of its payload
    from a test of its `kind`.
    """

    run_id: str
    seq: int
    at: int
    kind: Kind
    payload: Payload
    lane: str = ROOT_LANE

    @property
    def recorded_at(self) -> str:
        return format_time(self.at)

    def to_dict(self) -> dict[str, Json]:
        """The envelope, with its keys in wire order."""
        fields: Json = self.payload
        payload = {
            name: in_wire_order(name, fields[name])
            for name in EVENT_FIELDS[self.kind]
            if name in fields
        }
        return {
            "run_id": self.run_id,
            "seq": self.seq,
            "schema_version": SCHEMA_VERSION,
            "recorded_at": self.recorded_at,
            **({"lane": self.lane} if self.lane else {}),
            "event": {"kind": self.kind, "payload": payload},
        }

    def to_json(self) -> str:
        """The envelope as one compact line."""
        return ordered_json(self.to_dict())

    @classmethod
    def from_json(cls, line: str | bytes) -> AnyEvent:
        return cls.from_dict(parse_json(line, "the event", MAX_WRAPPED_DEPTH))

    @classmethod
    def from_dict(cls, envelope: Mapping[str, Json]) -> AnyEvent:
        """Read an envelope from outside. Unknown keys are ignored; an unknown kind is not."""
        seq = envelope.get("seq") if isinstance(envelope, Mapping) else None
        if type(seq) is not int or not _is_count(seq):
            raise InvalidValue("an event must be an object with a whole number in `seq`")
        if not same_json(version := envelope.get("schema_version"), SCHEMA_VERSION):
            raise MalformedLog(
                seq, f"schema version {brief_json(version)} is not supported", "BadSchemaVersion"
            )
        try:
            kind, given = envelope["event"]["kind"], envelope["event"]["payload"]
            if kind not in EVENT_FIELDS:
                raise MalformedLog(seq, f"{brief_json(kind)} is not a kind of event")
            payload: Json = {
                name: _checked(name, given[name], _field_types(kind)[name])
                for name in EVENT_FIELDS[kind]
                if name in REQUIRED_FIELDS[kind] or given.get(name) is not None
            }
            at, lane = parse_time(envelope["recorded_at"]), str(envelope.get("lane") or ROOT_LANE)
            if lane.count("/") > _MAX_LANE_DEPTH:
                raise ValueError("its lane is nested too deeply")
            return Event(str(envelope["run_id"]), seq, at, kind, payload, lane)
        except KeyError as error:
            raise MalformedLog(seq, f"it has no {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise MalformedLog(seq, str(error)) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and encode(self.to_dict()) == encode(other.to_dict())

    def __repr__(self) -> str:
        lane = f" lane={self.lane}" if self.lane else ""
        return f"<Event {self.seq} {self.kind}{lane} {ordered_json(self.payload)[:120]}>"


if TYPE_CHECKING:
    Head: TypeAlias = (
        Event[kinds.RunStarted, Literal["RunStarted"]]
        | Event[kinds.GraphRunStarted, Literal["GraphRunStarted"]]
        | Event[kinds.FlowRunStarted, Literal["FlowRunStarted"]]
    )
    Intent: TypeAlias = (
        Event[kinds.ModelCallRequested, Literal["ModelCallRequested"]]
        | Event[kinds.ToolCallRequested, Literal["ToolCallRequested"]]
    )
    Opening: TypeAlias = (
        Event[kinds.Suspended, Literal["Suspended"]]
        | Event[kinds.BudgetExceeded, Literal["BudgetExceeded"]]
    )
    CallOutcome: TypeAlias = (
        Event[kinds.ModelCallCompleted, Literal["ModelCallCompleted"]]
        | Event[kinds.ModelCallFailed, Literal["ModelCallFailed"]]
        | Event[kinds.ToolCallCompleted, Literal["ToolCallCompleted"]]
        | Event[kinds.ToolCallNotPerformed, Literal["ToolCallNotPerformed"]]
    )
    Closing: TypeAlias = (
        Event[kinds.Resumed, Literal["Resumed"]] | Event[kinds.WaitExpired, Literal["WaitExpired"]]
    )
    Terminal: TypeAlias = (
        Event[kinds.RunCompleted, Literal["RunCompleted"]]
        | Event[kinds.RunFailed, Literal["RunFailed"]]
        | Event[kinds.RunAbandoned, Literal["RunAbandoned"]]
    )
    CustodyNote: TypeAlias = (
        Event[kinds.RunMoved, Literal["RunMoved"]]
        | Event[kinds.RunCopied, Literal["RunCopied"]]
        | Event[kinds.RunArrived, Literal["RunArrived"]]
        | Event[kinds.RunTakenOver, Literal["RunTakenOver"]]
    )
    AnyEvent: TypeAlias = (
        Head
        | Intent
        | CallOutcome
        | Opening
        | Closing
        | Terminal
        | CustodyNote
        | Event[kinds.FormatChanged, Literal["FormatChanged"]]
        | Event[kinds.ModelChanged, Literal["ModelChanged"]]
        | Event[kinds.HistoryShortened, Literal["HistoryShortened"]]
        | Event[kinds.AttachmentsLeftOut, Literal["AttachmentsLeftOut"]]
        | Event[kinds.HandedOff, Literal["HandedOff"]]
        | Event[kinds.ToolCallInDoubt, Literal["ToolCallInDoubt"]]
        | Event[kinds.ToolCallInterrupted, Literal["ToolCallInterrupted"]]
        | Event[kinds.WriteResolved, Literal["WriteResolved"]]
        | Event[kinds.NowObserved, Literal["NowObserved"]]
        | Event[kinds.RandomObserved, Literal["RandomObserved"]]
        | Event[kinds.Decided, Literal["Decided"]]
        | Event[kinds.ContinuedAsNew, Literal["ContinuedAsNew"]]
        | Event[kinds.PatchApplied, Literal["PatchApplied"]]
        | Event[kinds.SignalReceived, Literal["SignalReceived"]]
        | Event[kinds.BudgetAwaited, Literal["BudgetAwaited"]]
        | Event[kinds.LanesOpened, Literal["LanesOpened"]]
        | Event[kinds.LaneStarted, Literal["LaneStarted"]]
        | Event[kinds.LaneFinished, Literal["LaneFinished"]]
        | Event[kinds.LaneFailed, Literal["LaneFailed"]]
        | Event[kinds.ChildStarted, Literal["ChildStarted"]]
        | Event[kinds.ChildFinished, Literal["ChildFinished"]]
        | Event[kinds.ChildRunRequested, Literal["ChildRunRequested"]]
        | Event[kinds.ChildRunStarted, Literal["ChildRunStarted"]]
        | Event[kinds.ChildRunEnded, Literal["ChildRunEnded"]]
        | Event[kinds.ChildRunJoined, Literal["ChildRunJoined"]]
        | Event[kinds.BudgetReported, Literal["BudgetReported"]]
        | Event[kinds.BudgetGranted, Literal["BudgetGranted"]]
        | Event[kinds.ChildBudgetReported, Literal["ChildBudgetReported"]]
        | Event[kinds.ChildBudgetGranted, Literal["ChildBudgetGranted"]]
        | Event[kinds.NodeEntered, Literal["NodeEntered"]]
        | Event[kinds.NodeExited, Literal["NodeExited"]]
        | Event[kinds.NodeSkipped, Literal["NodeSkipped"]]
        | Event[kinds.BranchTaken, Literal["BranchTaken"]]
        | Event[kinds.MapFannedOut, Literal["MapFannedOut"]]
        | Event[kinds.MapIterationStarted, Literal["MapIterationStarted"]]
        | Event[kinds.MapIterationJoined, Literal["MapIterationJoined"]]
        | Event[kinds.FoldIterationStarted, Literal["FoldIterationStarted"]]
        | Event[kinds.FoldIterationJoined, Literal["FoldIterationJoined"]]
        | Event[kinds.FoldConverged, Literal["FoldConverged"]]
    )
else:
    Head = Intent = CallOutcome = Opening = Closing = Terminal = CustodyNote = AnyEvent = Event


def row_of(event: AnyEvent) -> Json:
    """An event as a checkpoint holds it."""
    return [event.seq, event.at, event.kind, event.payload, event.lane]


def event_of(run_id: str, row: Json) -> Event[Any]:
    return Event(run_id, *row)


def present(**fields: Json) -> dict[str, Json]:
    """The optional fields that are set."""
    return {name: value for name, value in fields.items() if value is not None}


def in_wire_order(name: str, value: Json) -> Json:
    if name not in _RECORDS:
        return value
    return {key: value[key] for key in _RECORDS[name] if key in value} | value


def _is_count(value: Json) -> bool:
    return type(value) is int and 0 <= value < 2**64


@cache
def _field_types(kind: str) -> dict[str, type | UnionType]:
    """The class that each field of this kind must have, going by its type in `kinds`."""
    hints = get_type_hints(getattr(kinds, kind))
    return {name: _class_of(hint) for name, hint in hints.items()}


def _class_of(hint: Any) -> type | UnionType:
    if hint is Any or Any in get_args(hint):  # Salvor (Rust) allows any JSON in these.
        return object
    if get_origin(hint) is Literal:
        return str
    if is_typeddict(hint) or get_origin(hint) is dict:
        return dict
    checked: type | UnionType = int | float if hint is float else hint
    return checked


def _checked(name: str, value: Json, wanted: type | UnionType) -> Json:
    if not issubclass(type(value), wanted):
        raise TypeError(f"its `{name}` has the wrong type")
    if wanted not in (object, bool) and isinstance(value, int) and not _is_count(value):
        raise ValueError(f"its `{name}` is out of range")
    if name == "usage" and not all(map(_is_count, value.values())):
        raise TypeError("its `usage` must hold whole numbers")
    if name in ("now", "deadline"):
        parse_time(value)
    if name in ("usage", "budget", "unresolved_write"):
        value = {key: value[key] for key in _RECORDS[name]} | value
    return decode(serialize(value))
