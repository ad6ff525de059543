"""Which event may come next. Logs from outside are checked against these rules."""

from collections.abc import Iterable

from .events import (
    AFTER_THE_END,
    CUSTODY_NOTES,
    HEADS,
    INTENTS,
    NOTES,
    OUTCOMES,
    AnyEvent,
    MalformedLog,
)
from .state import RunState

# These may stand between an intent and its outcome.
_BESIDE_A_CALL = NOTES - {"LaneFailed"} | {"RunAbandoned"}


def check_next(state: RunState, event: AnyEvent) -> None:
    """Raise `MalformedLog` unless `event` may follow the log that `state` was folded from."""
    if broken := _broken_rule(state, event):
        raise MalformedLog(event.seq, broken[1], broken[0])


def check_log(events: Iterable[AnyEvent]) -> RunState:
    """Check a whole log, and return its fold."""
    state = RunState()
    for event in events:
        check_next(state, event)
        state.apply(event)
    return state


def _broken_rule(state: RunState, event: AnyEvent) -> tuple[str, str] | None:
    kind, intent = event.kind, state.calls.get(event.lane)
    if event.seq != state.next_seq:
        return "NonContiguousSeq", f"event {state.next_seq} should come next"
    if state.head is None:
        return None if kind in HEADS else ("ExpectedRunStarted", f"a run cannot start with {kind}")
    if event.run_id != state.head.run_id:
        return "RunIdMismatch", "it belongs to another run"
    if kind in HEADS:
        return "DuplicateRunStarted", "the run has started already"
    end = state.terminal
    if end and kind not in (AFTER_THE_END if end.kind == "RunAbandoned" else CUSTODY_NOTES):
        return "AfterTerminal", "the run has ended already"
    if intent is not None and kind not in _BESIDE_A_CALL:
        if (intent.kind, kind) == ("ModelCallRequested", "RunFailed"):
            return None  # Salvor (Rust) records no outcome for a model call that fails.
        if event.kind not in OUTCOMES or OUTCOMES[event.kind] != intent.kind:
            return "ExpectedCompletion", f"the call at event {intent.seq} has no outcome yet"
        if event.payload["seq"] != intent.seq:
            return "MiscorrelatedCompletion", f"the open call is the one at event {intent.seq}"
    if intent is None and kind in OUTCOMES:
        return "UncorrelatedCompletion", "no call is open"
    if event.kind in INTENTS and event.payload["seq"] != event.seq:
        return "IntentSeqMismatch", "an intent must carry its own position"
    return None
