"""Making new runs: starting one, following one up, and forking one."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from ..context import WrongState
from ..context.accounts import budgets_of
from ..context.journal import Journal
from ..graph import ForkPlan
from ..log import Event, present
from ..specs import Agent, Budgets, ClaimChange, ClaimTaken, RunExists, RunQuery, Store
from ..values import InvalidValue, Json, SalvorError, same_json, to_json, validate_labels
from .drives import Drives
from .follow_ups import follow_up_key
from .programs import Program, Programs
from .reading import Reader
from .runs import Run, RunInfo, run_uuid


class RunIdTaken(SalvorError):
    """The id belongs to a run of something else, or with other input."""

    code = "run_exists"


class RunDeleted(SalvorError):
    """The id belonged to a run that was deleted."""

    code = "run_deleted"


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
        if previous is not None and labels is None:
            labels = previous.labels or None
        fields = {**program.fields, "input": to_json(input)} | present(
            labels=None if labels is None else validate_labels(labels),
            budgets=budgets and budgets.to_dict(),
            after=after,
            after_events=after and await self._drives.follow_ups.settled_length(after, not detach),
        )
        program.check_input(fields["input"])
        if not detach:  # Otherwise the worker's keys are the ones that count.
            self._programs.preflight(program, budgets)

        def begin(journal: Journal) -> None:
            head = journal.emit(program.head_kind, fields)
            _unless_deleted(journal, head, chosen_id, after)
            if after is not None:
                claim = ClaimChange(follow_up_key(after), run_id.encode(), guarded=True)
                journal.change_claim(head, claim)

        try:
            if run := await self._create(run_id, program, begin, detach):
                return run
        except ClaimTaken as taken:
            winner = (await self._store.claim(taken.key) or b"").decode()
            raise WrongState(
                f"Run {after} has been followed up already, by run {winner}. Continue from there."
            ) from None
        head = (await self._reader.log(run_id))[1][0]
        if difference := _difference(head, program.head_kind, fields):
            raise RunIdTaken(f"Run {run_id} exists already, with {difference}. Choose another id.")
        self._programs.offer(head, program)
        return await (self._reader.get(run_id) if detach else self._drives.see_through(run_id))

    async def fork(self, chosen_id: str | None, plan: ForkPlan, now: int, detach: bool) -> Run[Any]:
        events = plan.child_log(run_id := _new_id(chosen_id), now)
        program = await self._programs.load(plan.prefix[0])
        if not detach:
            self._programs.preflight(program, budgets_of(events[0]))

        def begin(journal: Journal) -> None:
            journal.adopt(events)
            _unless_deleted(journal, events[0], chosen_id, events[0].payload.get("after"))

        run = await self._create(run_id, program, begin, detach)
        if run is None:
            raise RunIdTaken(f"Run {run_id} exists already. Choose another id for the fork.")
        return run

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
            if taken.key != deletion_key(deleted := taken.key.partition(":")[2]):
                raise
            raise RunDeleted(
                f"Run {deleted} was deleted. Its id is not used again, because its writes would be"
                " made again under the same idempotency keys. Choose another id."
            ) from None
        return run

    async def _check_previous(self, after: str, program: Program) -> RunInfo:
        previous = await self._reader.info(after)
        if not isinstance(program.target, Agent) or previous.kind != "agent":
            raise InvalidValue("only an agent can continue a conversation, and only an agent's")
        if not previous.state.terminal:
            raise WrongState(
                f"Run {after} is {previous.state}. Let it finish, or abandon it, before following"
                " it up."
            )
        return previous


def _new_id(chosen: str | None) -> str:
    return str(uuid.uuid4()) if chosen is None else run_uuid(chosen)


def _unless_deleted(journal: Journal, head: Event, *run_ids: str | None) -> None:
    """Have the commit that creates a run fail if any of these runs was deleted."""
    for run_id in filter(None, run_ids):
        journal.change_claim(head, ClaimChange(deletion_key(run_uuid(run_id)), None, guarded=True))


def _difference(head: Event, kind: str, fields: Mapping[str, Json]) -> str | None:
    """How a recorded start differs from the one asked for. A deploy may have changed a prompt."""
    names = ("agent_def_hash", "graph_hash", "flow", "name", "unpinned")
    if head.kind != kind or not any(
        n in fields and head.payload.get(n) == fields[n] for n in names
    ):
        return "another program"
    if not same_json(head.payload["input"], fields["input"]):
        return "other input"
    return None if head.payload.get("after") == fields.get("after") else "another conversation"
