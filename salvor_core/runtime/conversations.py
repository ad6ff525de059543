"""Conversations that have a name. Each message is a run, which follows up the one before.

A message is durable once its run exists, and the commit that creates the run also takes the one
place after the latest run. So messages from any number of processes form one chain, and each is
answered once, by its own run. `follow_ups` holds a run back until those before it are at rest.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias, get_args
from uuid import uuid4

from ..journal import (
    MISSING_DEPENDENCY_CODES,
    UnknownRun,
    WrongState,
    conversation_key,
    deletion_key,
    follow_up_key,
    head_of,
)
from ..log import State, present
from ..specs import Agent, ClaimChange, ClaimTaken, RunRow
from ..values import (
    InvalidValue,
    SalvorError,
    brief,
    brief_json,
    canonical_json,
    same_json,
    validate_labels,
)
from .create import Options, RunIdTaken, Starts
from .programs.inputs import accept_input
from .programs.program import Program
from .queries import info_of
from .replacing import replacement_of
from .supervisor import Supervisor
from .views import Run, RunInfo, run_uuid

IfBusy: TypeAlias = Literal["queue", "interrupt", "reject"]

LABEL = "conversation"


class Conversation:
    """The chain of runs that has one name."""

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InvalidValue(f"a conversation's name is text that is not blank, not {name!r}")
        self._name = validate_labels({LABEL: name})[LABEL]
        self._subject = f"Conversation {brief_json(self._name)}"
        self._supervisor, self._store, self._reader = (
            supervisor,
            supervisor.store,
            supervisor.reader,
        )
        self._key = conversation_key(self._name)
        self._named: bytes | None = None  # The claim's value when it was last read.

    async def latest(self) -> RunInfo | None:
        """Its last run. None if it has had no message, or has been deleted."""
        self._named = run_id = await self._store.claim(self._key)
        latest = None
        while run_id:
            try:
                latest = await self._reader.info(run_id.decode())
            except UnknownRun:
                if await self._store.claim(deletion_key(run_id.decode())):
                    return None
                raise WrongState(
                    f"{self._subject} goes on in run {run_id.decode()}, which is not in this store."
                    " Import that run, or use another name."
                ) from None
            run_id = await self._store.claim(follow_up_key(latest.id)) or await self._fork(latest)
        return latest

    async def send(
        self,
        program: Program,
        message: object,
        if_busy: IfBusy,
        message_id: str | None,
        labels: Mapping[str, str] | None,
        options: Options,
    ) -> Run[Any]:
        if not isinstance(program.target, Agent):
            raise InvalidValue("only an agent can be sent a message")
        if if_busy not in get_args(IfBusy):
            raise InvalidValue(f"if_busy is queue, interrupt or reject, not {if_busy!r}")
        if message is None or (isinstance(message, str) and not message.strip()):
            raise InvalidValue("the message is empty")
        if message_id is not None and not (isinstance(message_id, str) and message_id):
            raise InvalidValue(f"a message_id is text that is not empty, not {message_id!r}")
        labels = validate_labels(labels or {})
        if labels.setdefault(LABEL, self._name) != self._name:
            raise InvalidValue(f"the label `{LABEL}` holds the conversation's name; leave it out")
        run = await self._add(program, message, if_busy, message_id, labels, options)
        if run.state.terminal:
            return run
        if if_busy == "interrupt" and run.after is not None:
            await self._supervisor.follow_ups.interrupt(run.id, run.after)
        if not options.detach:
            run = await self._drive(run, program)
        if not run.state.terminal and (ahead := await self._ahead_of(run)):
            run.waits = (await self._reader.get(ahead[0].run_id)).waits + run.waits
        return run

    async def _add(
        self,
        program: Program,
        message: object,
        if_busy: IfBusy,
        message_id: str | None,
        labels: Mapping[str, str],
        options: Options,
    ) -> Run[Any]:
        """Make the message's run, or find it. One that need not wait may be driven already."""
        new_id = run_uuid(canonical_json([LABEL, self._name, message_id or uuid4().hex]))
        turn = present(conversation=self._name, interrupts=if_busy == "interrupt" or None)
        while True:
            if (latest := await self.latest()) is not None:
                self._check_labels(latest, labels)
            if message_id and (sent := await self._sent(new_id, program, message, message_id)):
                return sent
            if options.messages is not None and latest is not None:
                raise WrongState(f"{self._subject} has begun already, so leave out messages=.")
            if if_busy == "reject" and latest is not None:
                await self._reject_if_busy(latest, new_id)
            claim = ClaimChange(self._key, new_id.encode(), True, self._named)
            options = options._replace(
                after=latest.id if latest else None, turn=turn, claims=[claim]
            )
            with suppress(ClaimTaken, RunIdTaken):  # Another message came first, or this very one.
                return await Starts(self._supervisor).start(
                    new_id, program, message, labels, options
                )

    def _check_labels(self, latest: RunInfo, labels: Mapping[str, str]) -> None:
        """They may be left out, but some of them would not show that it is this sender's."""
        if len(labels) > 1 and (differing := labels.items() ^ latest.labels.items()):
            raise InvalidValue(
                f"{self._subject} differs in the label {brief_json(min(differing)[0])}, so it may"
                " be somebody else's. Send all the labels that it began with, or use another name."
            )

    async def _sent(
        self, run_id: str, program: Program, message: object, message_id: str
    ) -> Run[Any] | None:
        """The run of a message that has been sent before."""
        try:
            row, loaded = await self._reader.recent(run_id)
        except UnknownRun:
            return None
        if not same_json(
            head_of(loaded.log).payload["input"], accept_input(program.target, message)
        ):
            raise RunIdTaken(
                f"{self._subject} has had another message with the id {brief_json(message_id)}."
                " Give each message an id of its own."
            )
        await self._lend(run_id, program)
        return self._reader.run_of(row, loaded.state)

    async def _reject_if_busy(self, latest: RunInfo, run_id: str) -> None:
        if (row := await self._supervisor.follow_ups.unsettled(latest.id)) and row.run_id != run_id:
            busy = await self._reader.get(row.run_id)
            why = "".join(f", on wait {w.id}: {brief(w.reason, 200)}" for w in busy.waits[:1])
            raise WrongState(
                f"{self._subject} is busy, so the message was not taken. Its run {busy.id} is"
                f' {busy.state}{why}. Send it later, or with if_busy="queue" or "interrupt".'
            )

    async def _drive(self, run: Run[Any], program: Program) -> Run[Any]:
        """See that the messages before this one are answered, if they can be, and then this one."""
        for row in await self._ahead_of(run):
            if info_of(row).state.terminal:
                break  # It has a write open, which the next run waits for by itself.
            await self._lend(row.run_id, program)
            if not (await self._go_on(row.run_id)).state.terminal:
                break
        return await self._go_on(run.id)

    async def _go_on(self, run_id: str) -> Run[Any]:
        """Drive a run, even one that is parked behind another, unless somebody else does."""
        supervisor = self._supervisor
        run = await supervisor.drive_or_wait(run_id)
        if run.after is None or run.steps or run.state.terminal:
            return run
        if await supervisor.follow_ups.unsettled(run.after) is not None:
            return run
        # What it waits for is over, and a crash has kept it from being woken.
        return await supervisor.acquire_and_drive(run_id) or await supervisor.drive_or_wait(run_id)

    async def _lend(self, run_id: str, program: Program) -> None:
        """An earlier message whose process died gets this caller's agent, if that is its own."""
        programs = self._supervisor.programs
        if program.lent is not None:
            head = await self._reader.head(run_id)
            if await programs.is_same(head, program) and not programs.differs_from_run(
                head, program
            ):
                programs.lend(head, program.lent, replace=False)

    async def _ahead_of(self, run: RunInfo) -> list[RunRow]:
        """The runs before this one that are not at rest, oldest first."""
        rows, after = [], None if run.steps else run.after
        while after and (row := await self._supervisor.follow_ups.unsettled(after)):
            rows.append(row)
            after = None if info_of(row).steps else info_of(row).after
        return rows[::-1]

    async def _fork(self, run: RunInfo) -> bytes | None:
        """The id of the fork that has replaced this run."""
        if run.state is not State.ABANDONED:
            return None
        fork = replacement_of((await self._reader.recent(run.id))[1].log)
        return fork.encode() if fork else None


async def answer_queued(supervisor: Supervisor, run: Run[Any]) -> Run[Any]:
    """Once a run has ended, drive the messages that were queued behind it. Returns that run.

    Their senders have left. If this runtime has a worker, they are left to that.
    """
    last: Run[Any] | None = run
    while last and last.conversation and not supervisor.on_runnable:
        if (queued := await supervisor.follow_ups.open_turn_after(last.id)) is None:
            break
        ended = last.state.terminal  # If not, the next has only been woken, and parks again.
        try:
            last = await supervisor.acquire_and_drive(queued)
        except SalvorError as error:
            if error.code not in MISSING_DEPENDENCY_CODES:
                raise
            break  # A process that has its code will go on.
        if not ended:
            break
    return run
