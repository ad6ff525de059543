"""What a model is told about the tool calls of a turn that was cut short."""

from collections.abc import Sequence
from typing import Final, cast

from ..context import Result, UnconfirmedWrites, edits_in
from ..log import CALL_NOTES, TERMINALS, AnyEvent, Failure, Suspend, decode_output, kinds
from ..loop import unfinished
from ..values import Json, brief_json

_ENDS_OF_A_CALL: Final = ("ToolCallCompleted", "ToolCallNotPerformed", "WriteResolved")


def result_of_unfinished(events: Sequence[AnyEvent], place: tuple[str, int] | None) -> Result:
    """What to tell the model about a call that gave no result. `place` is where it began."""
    if not any(event.kind in TERMINALS for event in reversed(events)):
        return Result("This call has not finished yet.")
    lane, start = place or ("", len(events))
    later = [e for e in events[start + 1 :] if e.kind not in CALL_NOTES and _is_within(e, lane)]
    if any(event.kind == "ChildStarted" for event in later):
        return _stopped_agent(events, later)
    calls = [event for event in later if event.kind in ("ToolCallRequested", *_ENDS_OF_A_CALL)]
    if not calls or _was_not_performed(last := calls[-1]):
        return unfinished("This call was not run.", ran=False)
    edits = _edits(events, later)
    if last.kind == "WriteResolved":
        output = decode_output(last.payload.get("output"))
        if isinstance(output, Failure):
            return unfinished(
                output.message, edits, ran=output.performed or output.kind == "unconfirmed"
            )
        return Result(output, edits=edits)
    if last.kind == "ToolCallCompleted":
        return unfinished("This call was made, and asked a question that was not answered.", edits)
    if last.kind == "ToolCallRequested" and last.payload["effect"] == "read":
        note = "This call was started and did not finish; its outcome is unknown."
        return unfinished(note, edits)
    return unfinished("The outcome of this call is unknown: it may or may not have happened.")


def note_late_errors(events: Sequence[AnyEvent], unconfirmed: UnconfirmedWrites) -> None:
    """Add the writes that answered with an error after their run's end, where no replay goes."""
    for event in events:
        if event.kind == "WriteResolved":
            failure, call = decode_output(event.payload.get("output")), events[event.payload["seq"]]
            is_error = isinstance(failure, Failure) and failure.kind == "unconfirmed"
            if is_error and call.kind == "ToolCallRequested":
                unconfirmed.add(
                    call.payload["tool"], call.payload["input"], str(failure), event.seq
                )


def _stopped_agent(events: Sequence[AnyEvent], later: Sequence[AnyEvent]) -> Result:
    """Report what a sub-agent had done. It is not an error result, since errors get shortened."""
    made, open_calls = [], dict[int, str]()
    for end in later:
        if end.kind == "ToolCallRequested" and end.payload["effect"] != "read":
            if "continues" in end.payload:
                open_calls = {k: v for k, v in open_calls.items() if v != _described(end.payload)}
            open_calls[end.seq] = _described(end.payload)
        elif end.kind in _ENDS_OF_A_CALL:
            if (
                isinstance(asked := decode_output(end.payload.get("output")), Suspend)
                and asked.state
            ):
                continue  # The call is not over.
            open_calls.pop(end.payload["seq"], None)
            call, output = events[end.payload["seq"]], end.payload.get("output")
            failure = decode_output(output)
            failed = isinstance(failure, Failure) and not failure.performed
            if isinstance(failure, Failure) and failure.kind == "unconfirmed":
                open_calls[call.seq] = _described(cast(kinds.ToolCallRequested, call.payload))
            is_change = call.payload.get("effect") != "read" and not _was_not_performed(end)
            if call.kind == "ToolCallRequested" and is_change and not failed:
                made.append(f"{_described(call.payload)}: {brief_json(output, 300)}")
    if not (made or open_calls):
        return unfinished(
            "The agent was stopped before it finished. It completed no change.", ran=False
        )
    lists = {
        "These of its calls did happen:": made,
        "These of its calls were started, and may or may not have happened:": open_calls.values(),
    }
    told = "\n".join("\n".join([title, *lines]) for title, lines in lists.items() if lines)
    return Result(f"The agent was stopped before it finished. {told}")


def _described(call: kinds.ToolCallRequested) -> str:
    return f"- `{call['tool']}` with {brief_json(call['input'], 600)}"


def _is_within(event: AnyEvent, lane: str) -> bool:
    return not lane or event.lane == lane or event.lane.startswith(f"{lane}/")


def _was_not_performed(end: AnyEvent) -> bool:
    return end.kind == "ToolCallNotPerformed" or end.payload.get("performed") is False


def _edits(events: Sequence[AnyEvent], later: Sequence[AnyEvent]) -> Json:
    """The arguments that an approver changed in the last approval among the `later` events."""
    for answer in reversed(later):
        if answer.kind == "Resumed":
            wait = events[answer.payload["wait"]]
            if wait.kind == "Suspended" and wait.payload.get("kind") == "approval":
                return edits_in(answer.payload["input"], wait)
    return None
