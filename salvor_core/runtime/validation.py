"""A caller's request, checked against the run's state: it becomes commands, or a refusal."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ..context import answer_schema, check_answer
from ..journal import (
    NO_OUTPUT,
    Abandon,
    Answer,
    Command,
    Resolve,
    Wake,
    WrongState,
    is_stranded,
    not_ours,
    still_running,
)
from ..log import (
    COPY,
    AnyEvent,
    Event,
    Opening,
    RunState,
    State,
    encode_output,
    kinds,
    takes_answer,
    wait_kind,
)
from ..specs import Store
from ..values import InvalidValue, Json, SalvorError, brief, brief_json, to_input, to_json
from .queries import Reader
from .views import doubts_of

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "UNSET"})()
_SETTLERS = ("resolve", "reconcile")


class View(NamedTuple):
    """A run as a request finds it."""

    events: Sequence[AnyEvent]  # With gaps, unless the request `reads_whole_log`.
    state: RunState
    executing: bool  # Whether an open write may be another driver's, and so not in doubt.
    now: int
    driven: bool = False  # By somebody other than the caller.

    @property
    def run_id(self) -> str:
        return self.events[0].run_id


class Request(Protocol):
    """What a caller asks of a run."""

    def commands(self, view: View) -> list[Command]:
        """What to record, given the run as it is now. Raises if the run cannot take it."""


def reads_whole_log(request: Request | None) -> bool:
    return isinstance(request, Resolution) or (isinstance(request, Send) and request.whole_log)


def commands_for(request: Request, view: View, by: Json) -> list[Command]:
    """A request's commands, with time and sender. A moved run takes none, and a copy `Abandon`."""
    if (custody := view.state.custody) is None:
        return [replace(command, at=view.now, by=by) for command in request.commands(view)]
    with suppress(SalvorError):  # Its advice would lead nowhere.
        commands = request.commands(view)
        if all(custody == COPY and isinstance(command, Abandon) for command in commands):
            return [replace(command, at=view.now, by=by) for command in commands]
    raise not_ours(view.run_id, custody)


class Send(NamedTuple):
    """A command that any run which has not ended can take, unless `check` raises."""

    command: Command
    check: Callable[[View], object] = lambda _: None
    whole_log: bool = False  # Whether `check` needs that.

    def commands(self, view: View) -> list[Command]:
        self.check(view)
        if view.state.terminal is not None:
            raise WrongState(f"Run {view.run_id} has ended: it is {view.state.status()}.")
        return [self.command]


class Recover:
    """A request to go on. It retries failed model calls, since nobody has to decide on those."""

    def commands(self, view: View) -> list[Command]:
        outages = [w for w in _retryable(view.state) if w.payload["value"]["kind"] == "model"]
        return [Answer(wait.seq, None) for wait in outages] or _wake(view)


class Resume:
    """An answer to a wait or, with no input, a retry of the calls that failed."""

    def __init__(self, input: object, wait: int | None) -> None:
        self._given, self._wait = input is not UNSET, wait
        self._value = to_input(input, "the answer") if self._given else None

    def commands(self, view: View) -> list[Command]:
        given, wait, value = self._given, self._wait, self._value
        waits, failures = view.state.waits, _retryable(view.state) if wait is None else []
        if wait is None and not given and view.state.terminal is not None:
            return []
        only_failures = not given or len(failures) == len(waits)
        if wait is None and value is None and failures and only_failures:
            return [Answer(failure.seq, None) for failure in failures]
        if wait is None and not given:
            if view.state.status() in (State.SUSPENDED, State.BUDGET_EXCEEDED):
                for opening in waits.values():
                    _require_answer(opening)
            return _wake(view)
        if wait is not None and wait not in waits and _came_due(view, wait):
            return _wake(view)
        opening = _choose(view, _implied(view, value) if wait is None else wait)
        if not given or opening.payload.get("performed"):
            _require_answer(opening)
        check_answer(opening, value, view.now)
        return [Answer(opening.seq, value)]


class Resolution:
    """A verdict on a write: one in doubt, one whose output is unusable, or a stranded claim's."""

    def __init__(self, output: object, performed: bool | None, seq: int | None) -> None:
        if (output is UNSET and performed is None) or (output is not UNSET and performed is False):
            raise InvalidValue("give the write's output if it happened, or performed=False if not")
        self._value = None if output is UNSET else to_json(output)
        self._performed, self._seq = performed is not False, seq
        self._stranded: Mapping[int, str] = {}  # Waits for claims, and the runs that hold those.

    async def find_stranded(self, store: Store, reader: Reader, run_id: str) -> None:
        """Note the run's waits for writes that no run of this store can settle."""
        run = await reader.info(run_id)
        # Before its first step a follow-up waits for its conversation, which only that can settle.
        following = run.after is not None and not run.steps
        self._stranded = {
            wait.id: wait.value["run_id"]
            for wait in ((await reader.get(run_id)).waits if run.open_waits else [])
            if wait.kind == "claim"
            and (wait.value.get("stranded") or not following)
            and await is_stranded(store, wait.value["run_id"])
        }

    def commands(self, view: View) -> list[Command]:
        seq, waits = self._seq, view.state.waits
        output = encode_output(self._value) if self._performed else NO_OUTPUT
        doubts = {doubt.seq: None for doubt in doubts_of(view.state, view.executing)}
        unusable = [wait for wait in waits.values() if wait.payload.get("performed")]
        if claims := [wait for wait in self._stranded if wait in waits and seq in (None, wait)]:
            others = [*doubts, *(wait.seq for wait in unusable)] if seq is None else []
            if len(claims + others) > 1:
                raise _which_write(view, sorted(claims + others))
            verdict = {"run_id": self._stranded[claims[0]], "performed": self._performed}
            return [Answer(claims[0], verdict | ({"output": output} if self._performed else {}))]
        targets = doubts | {_intent_before(view.events, wait): wait for wait in unusable}
        chosen = next((s for s, wait in targets.items() if wait and wait.seq == seq), seq)
        if not targets:
            state = view.state.status(view.driven)
            raise WrongState(f"Run {view.run_id} has no write to resolve: it is {state}.")
        # A verdict that is sent again, or late, must not settle a write that nobody has looked at.
        if chosen not in targets and (chosen is not None or len({*targets, *_settled(view)}) > 1):
            raise _which_write(view, list(targets))
        chosen = next(iter(targets)) if chosen is None else chosen
        if (wait := targets[chosen]) is None:
            if not self._performed and still_running((view.run_id, chosen)):
                raise WrongState(
                    f"The write at event {chosen} is still running in this process, so it may yet"
                    " happen. Resolve it once it has ended."
                )
            return [Resolve(chosen, "resolve", output)]
        if not self._performed:
            raise WrongState(
                f"The write at event {chosen} did happen: only its output is unusable."
            )
        check_answer(wait, self._value, view.now)
        return [Answer(wait.seq, self._value)]


def confirm(
    sent: Sequence[Command], since: Sequence[AnyEvent], unread: Sequence[Command], run_id: str
) -> None:
    """Raise if something else reached the run first, so that a posted command has no effect."""
    for command in sent:
        ahead = unread[: unread.index(command)] if command in unread else ()
        if any(map(command.conflicts_with, ahead)):
            raise WrongState(f"Run {run_id} has been sent another decision on this already.")
        for event in since:
            if command.is_superseded_by(event):
                raise WrongState(
                    f"Run {run_id} moved on before this could be recorded: see its {event.kind}"
                    f" at event {event.seq}."
                )
            if command.is_recorded_by(event):
                break


def _which_write(view: View, choices: Sequence[int]) -> WrongState:
    listed = ", ".join(map(str, choices))
    return WrongState(f"Say which write of run {view.run_id} to resolve, by seq: {listed}.")


def _wake(view: View) -> list[Command]:
    """Have a worker look at the run again, unless it has a driver anyway."""
    return [] if view.driven else [Wake()]


def _retryable(state: RunState) -> list[Event[kinds.Suspended]]:
    waits = (wait for wait in state.waits.values() if wait.kind == "Suspended")
    return [w for w in waits if wait_kind(w) == "failure" and not w.payload.get("performed")]


def _require_answer(wait: Opening) -> None:
    subject = f"Wait {wait.seq} of run {wait.run_id}"
    if wait.payload.get("performed"):
        raise WrongState(
            f"{subject} is for a write that happened, so it is not made again. Use resolve to"
            " replace its output."
        )
    if wait_kind(wait) not in ("failure", "timer", "claim", "child"):
        raise InvalidValue(
            f"{subject} needs an answer, and none was given. Resume with an input that fits"
            f" {brief_json(answer_schema(wait), 600)}."
        )


def _came_due(view: View, wait: int) -> bool:
    """Whether this is a failure whose own retry has come due, and is yet to be made."""
    at = bisect_left(view.events, wait, key=attrgetter("seq"))
    if at == len(view.events) or (opening := view.events[at]).seq != wait:
        return False
    if opening.payload.get("kind") != "failure":
        return False
    later = [e.kind for e in view.events[at + 1 :] if e.lane == opening.lane]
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
    open_now = [seq for seq, wait in waits.items() if takes_answer(wait)]
    if view.state.questions > 1 and open_now:
        listed = brief(", ".join(map(str, open_now)), 200)
        why = f"{len(open_now)} open waits" if len(open_now) > 1 else "asked before"
        raise WrongState(
            f"Run {view.run_id} has {why}, so say which wait this answers, with wait= or --wait."
            f" Open: {listed}."
        )
    return open_now[0] if open_now else view.state.last_question


def _choose(view: View, wait: int | None) -> Opening:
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
    elif wait is not None and wait < view.state.next_seq != len(view.events):
        detail = "if it was one, it has been answered or has expired"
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
        elif event.kind == "WriteResolved" or (
            (event.kind == "ToolCallCompleted" or event.kind == "ToolCallNotPerformed")
            and event.payload.get("settled_by") in _SETTLERS
        ):
            yield event.payload["seq"]


def _intent_before(events: Sequence[AnyEvent], wait: Opening) -> int:
    earlier = (events[seq] for seq in range(wait.seq, 0, -1))
    return next(e.seq for e in earlier if e.lane == wait.lane and e.kind == "ToolCallRequested")
