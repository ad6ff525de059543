"""One printable line for each event."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from string import Formatter

from ..values import Json, as_text, brief, brief_json, short_hash
from .events import AnyEvent, Event
from .sentinels import Failure, Suspend, decode_output
from .timestamps import SECOND, format_time


def describe_usage(usage: Mapping[str, int]) -> str:
    cached = f", {usage['cache_tokens']} cached" if usage.get("cache_tokens") else ""
    return f"{usage['input_tokens']} in, {usage['output_tokens']} out{cached}"


_TEMPLATES = {
    "RunStarted": "agent {agent_def_hash} input {input}",
    "GraphRunStarted": "graph {graph_hash} input {input}",
    "FlowRunStarted": "flow {flow} input {input}",
    "FormatChanged": "format {format} from here on",
    "ModelCallRequested": "request {request_hash}",
    "ModelCallCompleted": "usage {usage}",
    "ModelCallFailed": "{error}",
    "ModelChanged": "to {model} ({reason})",
    "HistoryShortened": "to fit {room} tokens",
    "AttachmentsLeftOut": "at {places}",
    "HandedOff": "to agent {agent}",
    "ToolCallRequested": "{tool} [{effect}] input {input}",
    "ToolCallInDoubt": "write {seq} may have happened: {error}",
    "ToolCallInterrupted": "call {seq} was interrupted: {error}",
    "ToolCallNotPerformed": "write {seq} did not happen, by {settled_by}",
    "WriteResolved": "write {seq} performed: {performed}",
    "NowObserved": "{now}",
    "RandomObserved": "{value}",
    "Decided": "{name}: {value}",
    "PatchApplied": "patch {name}",
    "ContinuedAsNew": "generation {generation} input {input}",
    "Suspended": "{reason}",
    "Resumed": "input {input}",
    "WaitExpired": "wait {wait} reached its time",
    "SignalReceived": "signal {name} payload {payload}",
    "BudgetExceeded": "{budget}, observed {observed}",
    "BudgetAwaited": "held by wait {wait}",
    "LanesOpened": "{count} lane(s)",
    "LaneStarted": "lane {lane}",
    "LaneFinished": "lane {lane}",
    "LaneFailed": "lane {lane}: {error}",
    "ChildStarted": "run {program} input {input}",
    "ChildFinished": "{program} finished",
    "ChildRunRequested": "child run {child}: {program} input {input}",
    "ChildRunStarted": "child run {child}",
    "ChildRunEnded": "child run {child} {state}",
    "ChildRunJoined": "child run {child} {state}",
    "BudgetReported": "spent {spent}",
    "BudgetGranted": "granted: {granted}, within {room}",
    "ChildBudgetReported": "child run {child} {report}",
    "ChildBudgetGranted": "child run {child} {grant}",
    "RunCompleted": "output {output}",
    "RunFailed": "{error}",
    "RunAbandoned": "{reason}",
    "RunMoved": "moved to another store, in {file}",
    "RunArrived": "arrived from another store",
    "RunCopied": "imported as a copy",
    "RunTakenOver": "taken over by this store",
    "NodeEntered": "enter {node}",
    "NodeExited": "exit {node}",
    "NodeSkipped": "skip {node}: {reason}",
    "BranchTaken": "branch {node} -> {case}",
    "MapFannedOut": "map {node} fan-out {items}",
    "MapIterationStarted": "map {node}[{index}] child {child_run}",
    "MapIterationJoined": "map {node}[{index}] joined",
    "FoldIterationStarted": "fold {node}[{index}] started",
    "FoldIterationJoined": "fold {node}[{index}] joined",
    "FoldConverged": "fold {node} converged on [{winner_index}]: {reason}",
}
_FORMATS: dict[str, Callable[[Json], str]] = {
    **dict.fromkeys(("agent_def_hash", "graph_hash", "request_hash", "child_run"), short_hash),
    **dict.fromkeys(("input", "output", "items", "value", "payload", "performed"), brief_json),
    "usage": describe_usage,
    "budget": lambda budget: brief(f"{as_text(budget['kind'])} limit {as_text(budget['limit'])}"),
}
_SUFFIXES = {
    "parent": " (child of run {parent})",
    "wanted": ", asks for {wanted}",
    "purpose": " for a {purpose}",
    "max_response_tokens": ", replies of up to {max_response_tokens} tokens",
    "cleared": "; results cleared from {cleared} message(s)",
    "excerpt": "; latest results cut to {excerpt} characters",
    "summarised": "; {summarised} message(s) summarised",
    "kept": "; by the agent's own function",
    "finding": "; {finding}",
    "scope": " in {scope}",
    "outcome": " ({outcome})",
    "failure": " failed",
    "settled_by": " (by {settled_by})",
    "deduplicated_from": " (deduplicated)",
    "by": " (from {by})",
}


def event_kind(event: AnyEvent | Mapping[str, Json]) -> str:
    """The kind of an event, or of an envelope as JSON."""
    return str(_as_event(event).kind)


def event_detail(event: AnyEvent | Mapping[str, Json]) -> str:
    """The last field of a `history` line. It holds no control characters."""
    event = _as_event(event)
    payload = event.payload
    text = _outcome(event.payload["output"]) if event.kind == "ToolCallCompleted" else ""
    for literal, name, show in _layout(event.kind, *payload):
        text += literal + show(event.lane if name == "lane" else payload.get(name, ""))
    return text


def history_line(event: AnyEvent) -> str:
    return f"{event.seq:>4}  {_moment(event.at // SECOND)}  {event.kind:<19}  {event_detail(event)}"


# Progress prints a line for every event of a long map, so what lines share is worked out once.
@lru_cache(maxsize=1024)
def _layout(kind: str, *present: str) -> list[tuple[str, str, Callable[[Json], str]]]:
    template = _TEMPLATES.get(kind, "")
    for name, suffix in _SUFFIXES.items():
        if name in present and f"{{{name}}}" not in template:
            template += suffix
    parts = Formatter().parse(template)
    return [(literal, name or "", _FORMATS.get(name or "", _plain)) for literal, name, *_ in parts]


@lru_cache(maxsize=16)
def _moment(second: int) -> str:
    return format_time(second * SECOND).replace("T", " ")


def _plain(value: Json) -> str:
    return brief(as_text(value))


def _outcome(recorded: Json) -> str:
    match decode_output(recorded):
        case Failure(message=message):
            return f"error {brief(message)}"
        case Suspend(reason=reason):
            return f"suspend {brief(reason)}"
        case output:
            return f"output {brief_json(output)}"


def _as_event(event: AnyEvent | Mapping[str, Json]) -> AnyEvent:
    return event if isinstance(event, Event) else Event.from_dict(event)
