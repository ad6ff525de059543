"""Making new runs: starting one, following one up, and forking one."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..context import budgets_of
from ..journal import (
    Command,
    Summary,
    WrongState,
    away_key,
    deletion_key,
    follow_up_key,
    head_of,
    not_ours,
)
from ..log import FORMAT, AnyEvent, Event, Head, State, present
from ..loop import accept_messages
from ..specs import Agent, Budgets, ClaimChange, ClaimTaken, RunExists, RunQuery
from ..values import (
    InvalidValue,
    Json,
    SalvorError,
    brief_json,
    same_json,
    validate_labels,
)
from .code.namesakes import holds_values, why_no_worker_can_have
from .programs.inputs import accept_input
from .programs.program import Program
from .replacing import replacement_of
from .supervisor import Supervisor
from .views import Run, RunInfo, run_uuid

logger = logging.getLogger("salvor")


class RunIdTaken(SalvorError):
    """The id belongs to a run of something else, or with other input."""

    code = "run_exists"


class RunDeleted(SalvorError):
    """The id belonged to a run that was deleted."""

    code = "run_deleted"


def run_deleted(run_id: str) -> RunDeleted:
    return RunDeleted(
        f"Run {run_id} was deleted. Its id is not used again, because its writes would be made"
        " again under the same idempotency keys. Choose another id."
    )


class Options(NamedTuple):
    """How to start a run. `send` also sets the last two."""

    budgets: Budgets | None = None
    after: str | None = None
    messages: Iterable[object] | None = None
    detach: bool = False
    turn: Mapping[str, Json] = {}  # What the head says of its place in a named conversation.
    claims: Sequence[ClaimChange] = ()


class Starts:
    """Checks what a new run would be, and has a driver create it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._store = supervisor, supervisor.store
        self._programs, self._reader = supervisor.programs, supervisor.reader

    async def start(
        self,
        chosen_id: str | None,
        program: Program,
        input: object,
        labels: Mapping[str, str] | None,
        options: Options,
    ) -> Run[Any]:
        run_id, (budgets, after, messages, detach, turn, _) = _new_id(chosen_id), options
        if messages is not None and (after or not isinstance(program.target, Agent)):
            raise InvalidValue("only an agent takes messages=, and not together with after=")
        if budgets is not None and not isinstance(budgets, Budgets):
            raise InvalidValue("budgets must be a Budgets")
        previous = None if after is None else await self._check_previous(after, program, bool(turn))
        if previous is not None:
            labels = _follow_up_labels(previous, validate_labels(labels or {})) or None
        fields = {
            **self._programs.head_fields(program),
            "input": accept_input(program.target, input),
        } | present(
            labels=None if labels is None else validate_labels(labels),
            budgets=budgets and budgets.to_dict(),
            after=after,
            after_events=after
            and await self._supervisor.follow_ups.settled_length(after, not (detach or turn)),
            messages=None if messages is None else accept_messages(messages) or None,
            **turn,
        )
        program.check_input(fields["input"])
        if not detach:  # Otherwise the worker's keys are the ones that count.
            self._programs.preflight(program, budgets)

        left_to_others = detach and not self._supervisor.on_runnable  # No work loop runs here.
        held = why_no_worker_can_have(fields.get("code")) if left_to_others else None

        # `send` sees to the runs that this one waits for, before it is driven.
        waits = bool(turn) and after is not None and "after_events" not in fields
        payload = {**fields, "format": FORMAT}
        first: Event[Any] = Event(
            run_id, 0, self._supervisor.clock.now(), program.head_kind, payload
        )
        claims = [*_unless_deleted(chosen_id, after), *options.claims]
        if after is not None:
            only_follow_up = ClaimChange(follow_up_key(after), run_id.encode(), guarded=True)
            claims += [only_follow_up, _unless_away(after)]
        try:
            if run := await self._create(program, [first], claims, detach or waits, held):
                if held:
                    logger.warning("Run %s is held: %s", run_id, held)
                return run
        except ClaimTaken as taken:
            if turn or after is None:
                raise  # The claim is the caller's own: `send`, for one, tries the next place.
            winner = (await self._store.claim(taken.key) or b"").decode()
            way_on = "Continue from there"
            if not await self._store.runs(RunQuery(run_id=winner)):
                way_on = "That run is not in this store, so import it or start a new conversation"
            raise WrongState(
                f"Run {after} has been followed up already, by run {winner}. {way_on}."
            ) from None
        row, loaded = await self._reader.recent(run_id)
        head = head_of(loaded.log)
        inherited = previous.labels if previous else {}
        is_same = await self._programs.is_same(head, program)
        if difference := _difference(head, fields, inherited) if is_same else "another program":
            raise RunIdTaken(f"Run {run_id} exists already, with {difference}. Choose another id.")
        if program.lent is not None and not self._programs.differs_from_run(head, program):
            # The code that it has stays, unless that could not go on.
            self._programs.lend(head, program.lent, replace=Summary.of(row).held is not None)
        return await (
            self._reader.get(run_id) if detach or turn else self._supervisor.drive_or_wait(run_id)
        )

    async def program_of_fork(self, head: Head, detach: bool) -> Program:
        """The origin's program, checked as for a start."""
        origin = head.payload["forked_from"]["run_id"]
        as_origin: Event[Any] = Event(origin, 0, head.at, head.kind, head.payload)
        program = await self._programs.load(as_origin)
        if not detach:
            self._programs.preflight(program, budgets_of(head))
        return program

    async def fork(
        self,
        events: Sequence[AnyEvent],
        claims: Sequence[ClaimChange],
        detach: bool,
        commands: Sequence[Command],
    ) -> Run[Any] | None:
        """Make a run that begins with these events. None if its id is taken."""
        head = head_of(events)
        origin, after = head.payload["forked_from"]["run_id"], head.payload.get("after")
        guards = _unless_deleted(head.run_id, after if isinstance(after, str) else None)
        program = await self.program_of_fork(head, detach)
        claims = [*guards, _unless_away(origin), *claims]
        return await self._create(program, events, claims, detach, commands=commands)

    async def _create(
        self,
        program: Program,
        events: Sequence[AnyEvent],
        claims: Sequence[ClaimChange],
        detach: bool,
        held: str | None = None,
        commands: Sequence[Command] = (),
    ) -> Run[Any] | None:
        """The new run, or None if the id is taken."""
        run_id, submit = events[0].run_id, self._supervisor.submit
        try:
            while not (
                run := await submit(
                    run_id, lambda d: d.create(program, events, claims, detach, held, commands)
                )
            ):
                if await self._store.runs(RunQuery(run_id=run_id)):
                    break
                await asyncio.sleep(0.002)  # Another start in this process is about to commit.
        except RunExists:
            return None
        except ClaimTaken as taken:
            if taken.key == away_key(subject := taken.key.partition(":")[2]):
                raise not_ours(subject, (await self._reader.info(subject)).custody) from None
            if taken.key != deletion_key(subject):
                raise
            raise run_deleted(subject) from None
        return run

    async def _check_previous(self, after: str, program: Program, queues: bool) -> RunInfo:
        previous = await self._reader.info(after)
        if not isinstance(program.target, Agent) or previous.kind != "agent":
            raise InvalidValue("only an agent can continue a conversation, and only an agent's")
        if previous.custody:
            raise not_ours(after, previous.custody)
        if not (previous.state.terminal or queues):
            raise WrongState(
                f"Run {after} is {previous.state}. Let it finish, or abandon it, before following"
                " it up."
            )
        if previous.state is not State.ABANDONED and not holds_values(program.target):
            return previous  # Its log has nothing to say, and need not be read.
        events = (await self._reader.recent(after))[1].log
        if fork := replacement_of(events):
            raise WrongState(
                f"Run {after} was replaced by its fork, run {fork}. Continue from there; if there"
                " is no such run, fork it again."
            )
        if names := self._programs.differs_from_turn(head_of(events), program):
            raise WrongState(
                f"Run {after} had another agent of this name, so its conversation may be somebody"
                f" else's. They differ in: {names}. If this agent is meant to go on with it, as"
                " after a change of key, pass it to runtime.lend for that run first."
            )
        return previous


def _new_id(chosen: str | None) -> str:
    return str(uuid.uuid4()) if chosen is None else run_uuid(chosen)


def _unless_deleted(*run_ids: str | None) -> list[ClaimChange]:
    """Have the commit that creates a run fail if any of these runs was deleted."""
    return [
        ClaimChange(deletion_key(run_uuid(each)), None, guarded=True) for each in run_ids if each
    ]


def _unless_away(run_id: str) -> ClaimChange:
    """Have the commit that creates a run fail if the run it comes from has just been moved."""
    return ClaimChange(away_key(run_id), None, guarded=True)


def _follow_up_labels(previous: RunInfo, given: Mapping[str, str]) -> dict[str, str]:
    """A follow-up gets the whole history, so it belongs to whoever the conversation does."""
    for name, value in previous.labels.items():
        if given.get(name, value) != value:
            raise InvalidValue(
                f"Run {previous.id} has another value for the label {brief_json(name)} than"
                f" {brief_json(given[name])}, and a follow-up cannot change a label. Leave it out,"
                " or start a new conversation."
            )
    return {**previous.labels, **given}


def _difference(head: Head, fields: Mapping[str, Json], inherited: Mapping[str, str]) -> str | None:
    """How a recorded start differs from the one asked for."""
    recorded = head.payload
    if not same_json(recorded["input"], fields["input"]):
        return "other input"
    if not same_json(recorded.get("messages"), fields.get("messages")):
        return "other messages"
    if recorded.get("after") != fields.get("after"):
        return "another conversation"
    if {**inherited, **recorded.get("labels", {})} != fields.get("labels", {}):
        return "other labels"
    return None
