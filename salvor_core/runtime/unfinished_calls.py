"""What a model is told about the tool calls of a turn that was cut short."""

from collections.abc import Sequence

from ..context import Result
from ..context.answers import edits_in
from ..log import CALL_NOTES, Event, Failure, decode_output, wait_kind
from ..loop import unfinished
from ..values import Json, brief_json

_ENDS_OF_A_CALL = ("ToolCallCompleted", "ToolCallNotPerformed", "WriteResolved")


def result_of_unfinished(events: Sequence[Event], place: tuple[str, int] | None) -> Result:
    """The truth about a call that the run never got a result from, given where the call began."""
    lane, start = place or ("", len(events))
    later = [e for e in events[start + 1 :] if e.kind not in CALL_NOTES and _is_within(e, lane)]
    if any(event.kind == "ChildStarted" for event in later):
        return _stopped_agent(events, later)
    calls = [event for event in later if event.kind in ("ToolCallRequested", *_ENDS_OF_A_CALL)]
    if not calls or _was_not_performed(last := calls[-1]):
        return unfinished("This call was not run.")
    edits = _edits(events, later)
    if last.kind == "WriteResolved":
        output = decode_output(last.payload.get("output"))
        if isinstance(output, Failure):
            return unfinished(output.message, edits)
        return Result(output, edits=edits)
    if last.kind == "ToolCallCompleted":
        return unfinished("This call was made, and asked a question that was not answered.", edits)
    if last.payload["effect"] == "read":
        return unfinished(
            "This call was started and did not finish; its outcome is unknown.", edits
        )
    return unfinished("The outcome of this call is unknown: it may or may not have happened.")


def _stopped_agent(events: Sequence[Event], later: Sequence[Event]) -> Result:
    """No error, because its list of what was done must reach the model whole."""
    made, open_calls = [], {}
    for end in later:
        if end.kind == "ToolCallRequested" and end.payload["effect"] != "read":
            open_calls[end.seq] = _described(end.payload)
        elif end.kind in _ENDS_OF_A_CALL:
            open_calls.pop(end.payload["seq"], None)
        if end.kind in _ENDS_OF_A_CALL and not _was_not_performed(end):
            call, output = events[end.payload["seq"]].payload, decode_output(end.payload["output"])
            failed = isinstance(output, Failure) and not output.performed
            if call["effect"] != "read" and not failed:
                result = brief_json(end.payload["output"], 300)
                made.append(f"{_described(call)}: {result}")
    if not (made or open_calls):
        return unfinished("The agent was stopped before it finished. It completed no change.")
    lists = {
        "These of its calls did happen:": made,
        "These of its calls were started, and may or may not have happened:": open_calls.values(),
    }
    told = "\n".join("\n".join([title, *lines]) for title, lines in lists.items() if lines)
    return Result(f"The agent was stopped before it finished. {told}")


def _described(call: Json) -> str:
    return f"- `{call['tool']}` with {brief_json(call['input'], 600)}"


def _is_within(event: Event, lane: str) -> bool:
    return not lane or event.lane == lane or event.lane.startswith(f"{lane}/")


def _was_not_performed(end: Event) -> bool:
    return end.kind == "ToolCallNotPerformed" or end.payload.get("performed") is False


def _edits(events: Sequence[Event], later: Sequence[Event]) -> Json:
    answers = [(e, events[e.payload["wait"]]) for e in later if e.kind == "Resumed"]
    edits = [edits_in(a.payload["input"], w) for a, w in answers if wait_kind(w) == "approval"]
    return edits[-1] if edits else None
