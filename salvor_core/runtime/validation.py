"""What callers ask of a run, checked against its state and turned into messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..context.answers import QUESTIONS, answer_schema, check_answer
from ..context.mail import Message
from ..context.threads import still_running
from ..journal import WrongState
from ..log import CALL_NOTES, TERMINALS, Event, RunState, State, encode_output, present, wait_kind
from ..values import InvalidValue, Json, brief, brief_json, to_input, to_json
from .views import doubts_of

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "UNSET"})()
_SETTLERS = ("resolve", "reconcile")


@dataclass
class View:
    """A run as a request finds it."""

    events: Sequence[Event]
    state: RunState
    driven: bool  # By somebody other than the caller.
    executing: bool  # Whether an open write may be that driver's, and so not in doubt.
    now: int

    @property
    def run_id(self) -> str:
        return self.events[0].run_id

    def require_open(self) -> None:
        if self.state.terminal is not None:
            raise WrongState(f"Run {self.run_id} has ended: it is {self.state.status()}.")


Request = Callable[[View], list[Message]]


def recovery(view: View) -> list[Message]:
    """Nobody has to decide anything about a model call that failed, so recovering retries it."""
    failures = _retryable(view.state)
    outages = [wait for wait in failures if wait.payload["value"]["kind"] == "model"]
    return [_answer(wait, None) for wait in outages] or _wake(view)


def answer(input: object, wait: int | None) -> Request:
    given = input is not UNSET
    value = to_input(input, "the answer") if given else None

    def request(view: View) -> list[Message]:
        waits, failures = view.state.waits, _retryable(view.state)
        if wait is None and not given and view.state.terminal is not None:
            return []
        if (
            wait is None
            and value is None
            and failures
            and (not given or len(failures) == len(waits))
        ):
            return [_answer(failure, None) for failure in failures]
        if wait is None and not given:
            if view.state.status() in (State.SUSPENDED, State.BUDGET_EXCEEDED):
                for opening in waits.values():
                    _require_answer(opening)
            return _wake(view)
        if wait is not None and _came_due(view, wait):
            return _wake(view)
        opening = _choose(view, _implied(view, value) if wait is None else wait)
        if not given or opening.payload.get("performed"):
            _require_answer(opening)
        check_answer(opening, value, view.now)
        return [_answer(opening, value)]

    return request


def signal(name: str, payload: object) -> Request:
    message = {
        "verb": "signal",
        "name": to_json(str(name)),
        "payload": to_input(payload, "the signal's payload"),
    }

    def request(view: View) -> list[Message]:
        view.require_open()
        return [message]

    return request


def resolution(output: object, performed: bool | None, seq: int | None) -> Request:
    if (output is UNSET and performed is None) or (output is not UNSET and performed is False):
        raise InvalidValue("give the write's output if it happened, or performed=False if not")
    value = None if output is UNSET else to_json(output)

    def request(view: View) -> list[Message]:
        doubts = {doubt.seq: None for doubt in doubts_of(view.state, view.executing)}
        unusable = [w for w in view.state.waits.values() if w.payload.get("performed")]
        targets = doubts | {_intent_before(view.events, wait): wait for wait in unusable}
        chosen = next((s for s, wait in targets.items() if wait and wait.seq == seq), seq)
        if not targets:
            state = view.state.status(view.driven)
            raise WrongState(f"Run {view.run_id} has no write to resolve: it is {state}.")
        # A verdict that is sent again, or late, must not settle a write that nobody has looked at.
        if chosen not in targets and (chosen is not None or len({*targets, *_settled(view)}) > 1):
            listed = ", ".join(map(str, targets))
            raise WrongState(f"Say which write of run {view.run_id} to resolve, by seq: {listed}.")
        chosen = next(iter(targets)) if chosen is None else chosen
        if (wait := targets[chosen]) is None:
            if performed is False and still_running((view.run_id, chosen)):
                raise WrongState(
                    f"The write at event {chosen} is still running in this process, so it may yet"
                    " happen. Resolve it once it has ended."
                )
            found = {} if performed is False else {"output": encode_output(value)}
            return [{"verb": "resolve", "seq": chosen, "settled_by": "resolve", **found}]
        if performed is False:
            raise WrongState(
                f"The write at event {chosen} did happen: only its output is unusable."
            )
        check_answer(wait, value, view.now)
        return [_answer(wait, value)]

    return request


def abandonment(reason: str | None) -> Request:
    def request(view: View) -> list[Message]:
        view.require_open()
        return [{"verb": "abandon", **present(reason=reason and to_json(str(reason)))}]

    return request


def confirm(
    messages: Sequence[Message], since: Sequence[Event], unread: Sequence[Message], run_id: str
) -> None:
    """Raise if something else reached the run first, so that a posted message has no effect."""
    for message in messages:
        ahead = unread[: unread.index(message)] if message in unread else ()
        if any(_overtakes(letter, message) for letter in ahead):
            raise WrongState(f"Run {run_id} has been sent another decision on this already.")
        for event in since:
            if _supersedes(event, message):
                raise WrongState(
                    f"Run {run_id} moved on before this could be recorded: see its {event.kind}"
                    f" at event {event.seq}."
                )
            if _records(event, message):
                break


def _overtakes(earlier: Message, message: Message) -> bool:
    if earlier["verb"] == "abandon":
        return message["verb"] in ("answer", "signal")
    return any(key in message and earlier.get(key) == message[key] for key in ("wait", "seq"))


def _records(event: Event, message: Message) -> bool:
    if message["verb"] == "answer":
        return bool(event.payload.get("mail") == message["id"])
    if message["verb"] == "resolve":
        return event.payload.get("seq") == message["seq"] and event.kind not in CALL_NOTES
    return bool(
        event.kind == {"signal": "SignalReceived", "abandon": "RunAbandoned"}[message["verb"]]
    )


def _supersedes(event: Event, message: Message) -> bool:
    if event.kind == "RunMoved":
        return True
    if message["verb"] == "resolve":
        same = ("output" in event.payload, event.payload.get("output"))
        return _records(event, message) and same != ("output" in message, message.get("output"))
    if _records(event, message):
        return False
    if event.kind in ("Resumed", "WaitExpired"):
        return bool(event.payload["wait"] == message.get("wait"))
    return event.kind in TERMINALS


def _wake(view: View) -> list[Message]:
    """Have a worker look at the run again, unless it has a driver anyway."""
    return [] if view.driven else [{"verb": "wake"}]


def _answer(wait: Event, value: Json) -> Message:
    return {"verb": "answer", "wait": wait.seq, "input": value}


def _retryable(state: RunState) -> list[Event]:
    failures = (wait for wait in state.waits.values() if wait_kind(wait) == "failure")
    return [wait for wait in failures if not wait.payload.get("performed")]


def _require_answer(wait: Event) -> None:
    subject = f"Wait {wait.seq} of run {wait.run_id}"
    if wait.payload.get("performed"):
        raise WrongState(
            f"{subject} is for a write that happened, so it is not made again. Use resolve to"
            " replace its output."
        )
    if wait_kind(wait) not in ("failure", "timer", "claim"):
        raise InvalidValue(
            f"{subject} needs an answer, and none was given. Resume with an input that fits"
            f" {brief_json(answer_schema(wait), 600)}."
        )


def _came_due(view: View, wait: int) -> bool:
    """Whether this is a failure whose own retry has come due, and is yet to be made."""
    if not 0 <= wait < len(view.events) or view.events[wait].payload.get("kind") != "failure":
        return False
    later = [e.kind for e in view.events[wait + 1 :] if e.lane == view.events[wait].lane]
    return later == ["WaitExpired"]


def _implied(view: View, answer: Json) -> int | None:
    """The wait that an answer is for, if it names none and the run has any that take one.

    Once a run has asked twice, an answer that is sent again, or late, could approve something that
    nobody has seen.
    """
    waits = view.state.waits
    budgets = [seq for seq, wait in waits.items() if wait_kind(wait) == "budget"]
    if len(budgets) == 1 and isinstance(answer, dict) and "extend" in answer:
        return budgets[0]
    signalled = {event.payload["wait"] for event in view.events if "signal" in event.payload}
    asked = [event.seq for event in view.events if _takes_answer(event, signalled)]
    if len(asked) > 1 and (open_now := [seq for seq in asked if seq in waits]):
        listed = brief(", ".join(map(str, open_now)), 200)
        why = f"{len(open_now)} open waits" if len(open_now) > 1 else "asked before"
        raise WrongState(
            f"Run {view.run_id} has {why}, so say which wait this answers, with wait= or --wait."
            f" Open: {listed}."
        )
    return asked[-1] if asked else None


def _takes_answer(event: Event, signalled: set[int]) -> bool:
    if event.kind not in ("Suspended", "BudgetExceeded") or event.payload.get("fails"):
        return False
    kind = wait_kind(event)
    return kind in (*QUESTIONS, "budget") or (kind == "signal" and event.seq not in signalled)


def _choose(view: View, wait: int | None) -> Event:
    waits, run_id = view.state.waits, view.run_id
    if wait is not None and wait in waits:
        return waits[wait]
    if wait is None and len(waits) == 1:
        return next(iter(waits.values()))
    listed = brief(", ".join(map(str, waits)), 200)
    if wait is None and waits:
        raise WrongState(f"Run {run_id} has {len(waits)} open waits; say which one: {listed}.")
    closings = (e for e in reversed(view.events) if e.kind in ("Resumed", "WaitExpired"))
    if last := next((e for e in closings if wait in (None, e.payload.get("wait"))), None):
        what = "has expired" if last.kind == "WaitExpired" else "was answered already"
        detail = f"wait {last.payload.get('wait')} {what}"
    else:
        detail = f"it is {view.state.status(view.driven)}"
    which = "no open wait" if wait is None else f"no open wait {wait}"
    raise WrongState(
        f"Run {run_id} has {which}: {detail}." + (f" Open: {listed}." if waits else "")
    )


def _settled(view: View) -> Iterator[int]:
    """The earlier writes that somebody could have been asked to resolve."""
    for event in view.events:
        if event.kind == "Suspended" and event.payload.get("performed"):
            yield _intent_before(view.events, event)
        elif event.kind == "WriteResolved" or event.payload.get("settled_by") in _SETTLERS:
            yield event.payload["seq"]


def _intent_before(events: Sequence[Event], wait: Event) -> int:
    earlier = (events[seq] for seq in range(wait.seq, 0, -1))
    return next(e.seq for e in earlier if e.lane == wait.lane and e.kind == "ToolCallRequested")
