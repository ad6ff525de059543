"""One ownership of one run: acquire it, load its code, execute that, and release it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..context import CallKind, Execution, Phase, RunCtx, Services, budgets_of, cursor_over
from ..journal import (
    Answer,
    Command,
    Ending,
    GroupCommitter,
    Journal,
    Outcome,
    Summary,
    Wake,
    head_of,
)
from ..log import AnyEvent
from ..loop import Dialogue
from ..specs import ClaimChange
from ..values import Json, SalvorError
from .children.family import Family, has_only_news
from .children.minder import Minder
from .follow_ups import FollowUps
from .offline_replay import NEEDS_WHOLE_LOG
from .programs.loader import Programs
from .programs.program import Program
from .queries import Reader
from .validation import Request, View, commands_for, reads_whole_log
from .views import Run

Act = Callable[[Journal, Sequence[AnyEvent]], Awaitable[Outcome | None]]

_LONG_REPLAY = 10_000  # Events, which take a tenth of a second or more.

logger = logging.getLogger("salvor")


class Collaborators(NamedTuple):
    """What all the drivers of one runtime share."""

    committer: GroupCommitter
    services: Services
    programs: Programs
    reader: Reader
    follow_ups: FollowUps
    family: Family
    on_runnable: Sequence[Callable[[], None]]  # Called when a run is released with work to do.


class RunDriver:
    """Each of `create`, `acquire_and_drive` and `with_journal` is a whole ownership."""

    task: asyncio.Task[None]

    def __init__(self, run_id: str, shared: Collaborators) -> None:
        self.run_id, self._shared = run_id, shared
        self.spare: Collection[CallKind] | None = None  # Set once it has been told to stop.
        self._execution: Execution | None = None
        self._for_caller = True  # Somebody waits for this drive, so it sees to its children too.

    async def create(
        self,
        program: Program,
        events: Sequence[AnyEvent],
        claims: Sequence[ClaimChange],
        detach: bool,
        held: str | None,
        commands: Sequence[Command] = (),
    ) -> Run[Any]:
        """Make a run that begins with these events. Raises the store's refusal, if it has one."""
        programs = self._shared.programs
        if program.documents:
            await programs.save(program.documents)
        journal = Journal(self._shared.committer, self.run_id)
        journal.create(events, claims, held)
        for command in commands:
            journal.apply(command)
        with programs.loans.starting(self.run_id, program.lent, lambda: journal.epoch):
            if detach:
                return await self._release(journal, Outcome(Ending.RECORDED), program)
            run = await self._drive(journal, program, ())
            return (
                run
                or await self.acquire_and_drive(for_caller=True)
                or await self._shared.reader.get(self.run_id)
            )

    async def acquire_and_drive(
        self,
        request: Request | None = None,
        by: Json = None,
        drive: bool = True,
        for_caller: bool = False,
    ) -> Run[Any] | None:
        """Record what a request asks for, and go on. None if the run has another driver."""
        shared, drove = self._shared, False
        self._for_caller = for_caller = for_caller or request is not None
        while row := await shared.committer.acquire(self.run_id):
            journal, events = await Journal.load(
                shared.committer, row, whole=reads_whole_log(request)
            )
            state, ending = journal.state, Ending.RECORDED
            try:
                view = View(events, state, False, shared.services.clock.now())
                commands = commands_for(request, view, by) if request else []
                if not drive or state.terminal or state.custody:
                    program = None
                    for command in commands:
                        journal.apply(command)
                        ending = Ending.WOKEN if isinstance(command, Wake) else ending
                elif not for_caller and has_only_news(row, journal, events):
                    program, ending = None, Ending.EXECUTED
                    journal.rest()
                else:
                    ending = Ending.NOT_LOADED
                    program = await shared.family.load(head := head_of(events))
                    shared.programs.preflight(program, budgets_of(head))
            except BaseException as error:
                ending = ending if isinstance(error, SalvorError) else Ending.RECORDED
                await self._release(journal, Outcome(ending, error), None)
                raise
            if program is None:
                return await self._release(journal, Outcome(ending), None)
            if run := await self._drive(journal, program, commands):
                return run
            request, drove = None, True
        return await shared.reader.get(self.run_id) if drove else None

    async def with_journal(self, act: Act, whole: bool) -> None:
        """Own a run without driving it. Nothing happens if it has a driver, or is not ours."""
        if row := await self._shared.committer.acquire(self.run_id):
            journal, events = await Journal.load(self._shared.committer, row, whole=whole)
            outcome = None
            try:
                outcome = None if journal.state.custody else await act(journal, events)
            finally:
                await self._shared.family.close(journal, outcome or Outcome(Ending.RECORDED))

    def stop(self, spare: Collection[CallKind]) -> None:
        """Leave the run for another driver, letting calls of these kinds finish."""
        self.spare = spare
        if self._execution is not None:
            self._execution.scheduler.stop(spare)

    def tick(self) -> None:
        if self._execution is not None:
            self._execution.scheduler.tick()

    def check_mail(self) -> None:
        """The store refuses a commit while mail is waiting, and the journal then reads it."""
        scheduler = self._execution and self._execution.scheduler
        if scheduler and scheduler.journal and scheduler.phase is not Phase.REPLAYING:
            scheduler.journal.commit_soon()

    async def _drive(
        self, journal: Journal, program: Program, commands: Sequence[Command]
    ) -> Run[Any] | None:
        """None if something came for a lane that had stopped, which only a new drive reaches."""
        shared, unapplied = self._shared, list(commands)

        def apply_commands() -> None:  # Only once it is live, so that a divergence changes nothing.
            while unapplied:
                journal.apply(unapplied.pop(0))

        answered = {command.wait for command in commands if isinstance(command, Answer)}
        for whole in (False, True):
            execution, dialogue, skipped = await self._execute(
                journal, program, apply_commands, whole, answered
            )
            outcome = execution.outcome
            if not (skipped and isinstance(outcome.error, NEEDS_WHOLE_LOG)):
                break
            logger.debug("Run %s is replayed with no snapshot: %r", self.run_id, outcome.error)
        if outcome.error is None:
            apply_commands()
        run = await self._release(journal, outcome, program)
        if outcome.error is not None:
            raise outcome.error
        if dialogue is not None:
            shared.follow_ups.keep(journal, dialogue)
        stopped = self.spare is not None or execution.scheduler.told_to_stop
        return None if journal.release.runnable and not (stopped or journal.state.terminal) else run

    async def _execute(
        self,
        journal: Journal,
        program: Program,
        on_live: Callable[[], None],
        whole: bool,
        answered: Collection[int],
    ) -> tuple[Execution, Dialogue | None, bool]:
        """Run the code once. Also returns whether it went on from any snapshot."""
        shared, dialogue = self._shared, None

        def go_live() -> None:
            minder.go_live()
            on_live()

        try:
            if whole:
                await journal.read_whole()
            head = head_of(log := journal.to_replay())
            if head.kind == "RunStarted":
                dialogue = await shared.follow_ups.dialogue_for(journal, log, program, whole)
            elif head.kind == "FlowRunStarted" and len(log) > _LONG_REPLAY:
                shared.programs.warn_of_long_replays(head, len(log))
            cursor = await cursor_over(log)
            minder = Minder(shared.family, journal, len(log), self._for_caller)
            services = replace(shared.services, child_runs=minder)
            execution = Execution(self.run_id, log, services, journal, go_live, cursor=cursor)
            if head.kind == "GraphRunStarted" and not whole:
                execution.scheduler.allow_dormant_lanes(log, answered)
            minder.attach(execution)
        except BaseException as error:
            journal.fail(error)
            await journal.close()
            raise
        skipped = log.skips or (dialogue is not None and not dialogue.history.whole)
        self._execution = execution
        if self.spare is not None:
            execution.scheduler.stop(self.spare)
        async with execution as lane:
            await program.run(RunCtx(lane), head.payload["input"], dialogue)
        self._execution = None
        await minder.close()
        return execution, dialogue, skipped

    async def _release(
        self, journal: Journal, outcome: Outcome, program: Program | None
    ) -> Run[Any]:
        """Let the run go, and return it as it was left."""
        shared = self._shared
        try:
            await shared.family.close(journal, outcome)
        finally:
            for wake in shared.on_runnable if journal.release.runnable else ():
                wake()
        state, programs = journal.state, shared.programs
        assert state.head is not None
        if state.terminal is not None:
            await shared.follow_ups.wake_after(state)
        summary = Summary.from_state(state, journal.epoch, b"", journal.release.held)
        output_type = program.output_type if program else programs.output_type(state.head)
        run: Run[Any] = Run(state, summary, False, output_type)
        programs.loans.release_if_over(self.run_id, summary)
        if program is not None and program.lent is not None and state.terminal is not None:
            programs.loans.keep_with(run, program.lent)
        return run
