"""Making new runs: starting one, following one up, and forking one."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..context.budgets import budgets_of
from ..context.custody import away_key, not_ours
from ..context.journal import Journal
from ..journal import Summary, WrongState
from ..log import Event, State, present
from ..specs import Agent, Budgets, ClaimChange, ClaimTaken, RunExists, RunQuery, Store
from ..values import (
    InvalidValue,
    Json,
    SalvorError,
    brief_json,
    same_json,
    validate_labels,
)
from .code.namesakes import holds_values, why_no_worker_can_have
from .drives import Drives
from .follow_ups import follow_up_key
from .programs.inputs import accept_input
from .programs.loader import Program, Programs
from .queries import Reader
from .replacing import replacement_of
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


def deletion_key(run_id: str) -> str:
    """The claim that a deleted run leaves behind, so that its id is never used again."""
    return f"gone:{run_id}"


class Starts:
    def __init__(self, store: Store, programs: Programs, drives: Drives, reader: Reader) -> None:
        self._store, self._programs, self._drives, self._reader = store, programs, drives, reader

    async def start(
        self,
        chosen_id: str | None,
        program: Program,
        input: object,
        labels: Mapping[str, str] | None,
        *,
        budgets: Budgets | None = None,
        after: str | None = None,
        detach: bool,
    ) -> Run[Any]:
        run_id = _new_id(chosen_id)
        if budgets is not None and not isinstance(budgets, Budgets):
            raise InvalidValue("budgets must be a Budgets")
        previous = None if after is None else await self._check_previous(after, program)
        if previous is not None:
            labels = _follow_up_labels(previous, validate_labels(labels or {})) or None
        fields = {
            **self._programs.head_fields(program),
            "input": accept_input(program.target, input),
        } | present(
            labels=None if labels is None else validate_labels(labels),
            budgets=budgets and budgets.to_dict(),
            after=after,
            after_events=after and await self._drives.follow_ups.settled_length(after, not detach),
        )
        program.check_input(fields["input"])
        if not detach:  # Otherwise the worker's keys are the ones that count.
            self._programs.preflight(program, budgets)

        left_to_others = detach and not self._drives.on_runnable  # No work loop runs here.
        held = why_no_worker_can_have(fields.get("code")) if left_to_others else None

        def begin(journal: Journal) -> None:
            head = journal.emit(program.head_kind, fields)
            _unless_deleted(journal, head, chosen_id, after)
            journal.held = held
            if after is not None:
                claim = ClaimChange(follow_up_key(after), run_id.encode(), guarded=True)
                journal.change_claim(head, claim)
                _unless_away(journal, head, after)

        try:
            if run := await self._create(run_id, program, begin, detach):
                if held:
                    logger.warning("Run %s is held: %s", run_id, held)
                return run
        except ClaimTaken as taken:
            winner = (await self._store.claim(taken.key) or b"").decode()
            way_on = "Continue from there"
            if not await self._store.runs(RunQuery(run_id=winner)):
                way_on = "That run is not in this store, so import it or start a new conversation"
            raise WrongState(
                f"Run {after} has been followed up already, by run {winner}. {way_on}."
            ) from None
        row, (head, *_) = await self._reader.log(run_id)
        inherited = previous.labels if previous else {}
        is_same = await self._programs.is_same(head, program)
        if difference := _difference(head, fields, inherited) if is_same else "another program":
            raise RunIdTaken(f"Run {run_id} exists already, with {difference}. Choose another id.")
        if program.lent is not None and not self._programs.differs_from_run(head, program):
            # The code that it has stays, unless that could not go on.
            self._programs.lend(head, program.lent, replace=Summary.of(row).held is not None)
        return await (self._reader.get(run_id) if detach else self._drives.see_through(run_id))

    async def program_of_fork(self, head: Event, detach: bool) -> Program:
        """The origin's program, checked as for a start."""
        origin = head.payload["forked_from"]["run_id"]
        program = await self._programs.load(Event(origin, 0, head.at, head.kind, head.payload))
        if not detach:
            self._programs.preflight(program, budgets_of(head))
        return program

    async def fork(
        self, events: Sequence[Event], claims: Sequence[ClaimChange], detach: bool
    ) -> Run[Any] | None:
        """Make a run that begins with these events. None if its id is taken."""
        head = events[0]

        def begin(journal: Journal) -> None:
            journal.adopt(events)
            _unless_deleted(journal, head, head.run_id, head.payload.get("after"))
            _unless_away(journal, head, head.payload["forked_from"]["run_id"])
            for claim in claims:
                journal.change_claim(head, claim)

        return await self._create(
            head.run_id, await self.program_of_fork(head, detach), begin, detach
        )

    async def _create(
        self,
        run_id: str,
        program: Program,
        begin: Callable[[Journal], None],
        detach: bool,
    ) -> Run[Any] | None:
        """The new run, or None if the id is taken."""
        try:
            while (run := await self._drives.create(run_id, program, begin, detach)) is None:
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

    async def _check_previous(self, after: str, program: Program) -> RunInfo:
        previous = await self._reader.info(after)
        if not isinstance(program.target, Agent) or previous.kind != "agent":
            raise InvalidValue("only an agent can continue a conversation, and only an agent's")
        if previous.custody:
            raise not_ours(after, previous.custody)
        if not previous.state.terminal:
            raise WrongState(
                f"Run {after} is {previous.state}. Let it finish, or abandon it, before following"
                " it up."
            )
        if previous.state is not State.ABANDONED and not holds_values(program.target):
            return previous  # Its log has nothing to say, and need not be read.
        events = (await self._reader.log(after))[1]
        if fork := replacement_of(events):
            raise WrongState(
                f"Run {after} was replaced by its fork, run {fork}. Continue from there; if there"
                " is no such run, fork it again."
            )
        if names := self._programs.differs_from_turn(events[0], program):
            raise WrongState(
                f"Run {after} had another agent of this name, so its conversation may be somebody"
                f" else's. They differ in: {names}. If this agent is meant to go on with it, as"
                " after a change of key, pass it to runtime.lend for that run first."
            )
        return previous


def _new_id(chosen: str | None) -> str:
    return str(uuid.uuid4()) if chosen is None else run_uuid(chosen)


def _unless_deleted(journal: Journal, head: Event, *run_ids: str | None) -> None:
    """Have the commit that creates a run fail if any of these runs was deleted."""
    for run_id in filter(None, run_ids):
        journal.change_claim(head, ClaimChange(deletion_key(run_uuid(run_id)), None, guarded=True))


def _unless_away(journal: Journal, head: Event, run_id: str) -> None:
    """Have the commit that creates a run fail if the run it comes from has just been moved."""
    journal.change_claim(head, ClaimChange(away_key(run_id), None, guarded=True))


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


def _difference(
    head: Event, fields: Mapping[str, Json], inherited: Mapping[str, str]
) -> str | None:
    """How a recorded start differs from the one asked for."""
    recorded = head.payload
    if not same_json(recorded["input"], fields["input"]):
        return "other input"
    if recorded.get("after") != fields.get("after"):
        return "another conversation"
    if {**inherited, **recorded.get("labels", {})} != fields.get("labels", {}):
        return "other labels"
    return None
