"""Owning runs. Each ownership is a task of the runtime's, so a cancelled caller harms no run."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from ..context import RunCtx, run_session
from ..context.budgets import budgets_of
from ..context.custody import load_journal, not_ours
from ..context.execution import close_session
from ..context.journal import Journal
from ..context.mail import Message
from ..context.scheduling.scheduler import COSTLY_CALLS, EFFECTS_ONLY, EVERY_CALL, Session
from ..context.services import Services
from ..context.writer import Writer
from ..journal import RunBusy, Summary, end_tasks, find_row, start_task
from ..log import COPY, Event, RunState, State, present
from ..specs import RunExists, RunQuery, StoreError
from ..values import Json, SalvorError, brief, decode, describe_exception, serialize
from .follow_ups import FollowUps
from .offline_replay import Replays
from .programs.loader import Program, Programs
from .queries import Reader
from .subscriptions import Subscriptions
from .validation import Request, View, confirm
from .views import Run

# What one process lacks and another may have. Such a run stays runnable.
MISSING_DEPENDENCY_CODES = frozenset(
    {"unknown_agent", "unknown_tool", "unknown_flow", "bad_config", "plugin_clash"}
)

UNWINDING = 2.0  # Seconds that closing waits for cancelled code, which may refuse to end.

_TICK_SECONDS = 0.1
_MAIL_PATIENCE = 5.0  # Seconds to wait for a driver to record mail, which is durable either way.

logger = logging.getLogger("salvor")


class Drive:
    task: asyncio.Task[Run[Any] | None]

    def __init__(self) -> None:
        self.session: Session | None = None
        self.spare: Collection[str] | None = None  # Set once it has been told to stop.

    def stop(self, spare: Collection[str]) -> None:
        self.spare = spare
        if self.session is not None:
            self.session.stop(spare)


class Drives:
    def __init__(
        self,
        writer: Writer,
        services: Services,
        programs: Programs,
        replays: Replays,
        reader: Reader,
        subscriptions: Subscriptions,
        active: dict[str, Drive],
    ) -> None:
        self.active = active
        self.closing = False
        self.on_runnable: list[Callable[[], None]] = []
        self._writer, self._store, self._services = writer, writer.store, services
        self._programs, self._replays = programs, replays
        self._reader, self._subscriptions = reader, subscriptions
        self.follow_ups = FollowUps(writer.store, programs, reader, self._with_journal)
        self._ticker: asyncio.Task[None] | None = None

    async def create(
        self,
        run_id: str,
        program: Program,
        begin: Callable[[Journal], None],
        detach: bool,
    ) -> Run[Any] | None:
        """Make a run from what `begin` puts in its journal. None if the id is in use here."""

        async def work(drive: Drive) -> Run[Any] | None:
            await self._programs.save(program.documents)
            journal = Journal(self._writer, self._services, run_id)
            begin(journal)
            journal.owes = journal.runnable = True
            with self._programs.loans.starting(run_id, program.lent, lambda: journal.epoch):
                if detach:
                    return await self._release(journal, program)
                return await self._drive(drive, journal, list(journal.buffer), program, [])

        return await self._own(run_id, work)

    async def send(self, run_id: str, request: Request, by: str | None, drive: bool) -> Run[Any]:
        """Record what a request asks for, through the mailbox if the run has a driver."""
        while (run := await self.take_up(run_id, request, by, drive)) is None:
            row, events = await self._reader.log(run_id)
            if not (row.driven or run_id in self.active):
                continue
            # An owner that has committed nothing cannot be in the middle of a write.
            executing = Summary.of(row).epoch == row.epoch and row.driven
            view = View(events, RunState(events), True, executing, self._services.clock.now())
            messages = self._stamp(_ask(request, view), by)
            await self._post(run_id, [m | {"id": uuid.uuid4().hex} for m in messages], len(events))
            return await (self.see_through(run_id) if drive else self._reader.get(run_id))
        return run

    async def recover(self, run_id: str, request: Request) -> Run[Any]:
        while (run := await self.take_up(run_id, request)) is None:
            if (local := self.active.get(run_id)) is not None:
                await asyncio.wait([local.task])
            elif (await find_row(self._store, run_id)).driven:
                raise RunBusy(f"Run {run_id} is being driven by another process; it needs no help.")
        return run

    async def see_through(self, run_id: str) -> Run[Any]:
        """Wait for a run to end or rest, and drive it if nobody else does."""
        with self._subscriptions.follow(run_id) as subscription:
            while True:
                row = await find_row(self._store, run_id)
                if self._reader.is_resting(row):
                    return await self._reader.get(run_id)
                if not row.driven and (run := await self.take_up(run_id, lambda _: [])):
                    return run
                await subscription.pause()

    async def take_up(
        self, run_id: str, request: Request, by: str | None = None, drive: bool = True
    ) -> Run[Any] | None:
        """Acquire a run, record a request, and drive it. None if it cannot be acquired."""
        return await self._own(run_id, lambda d: self._take_up(d, run_id, request, by, drive))

    async def hold(self, run_id: str, reason: str) -> None:
        """Set a run aside until somebody recovers it."""

        async def set_aside(journal: Journal, _: object) -> None:
            journal.held, journal.runnable, journal.retry_at = reason, False, None

        await self._with_journal(run_id, set_aside)

    async def close(self, grace: float) -> None:
        """Stop every drive. Writes in flight get `grace` seconds to finish and be recorded."""
        self.closing = True
        for drive in self.active.values():
            drive.stop(EVERY_CALL if drive.spare == EVERY_CALL else EFFECTS_ONLY)
        try:
            await self._await_active(grace)
        finally:
            for drive in self.active.values():
                drive.stop(())
            await self._await_active(UNWINDING)
            stuck = [drive.task for drive in self.active.values()]
            await end_tasks([*stuck, self._ticker] if self._ticker else stuck, UNWINDING)
            await self._writer.close()

    async def _with_journal(
        self, run_id: str, act: Callable[[Journal, Sequence[Event]], Awaitable[None]]
    ) -> None:
        """Own a run without driving it. Nothing happens if it has a driver, or is not ours."""

        async def work(_: Drive) -> None:
            if row := await self._writer.acquire(run_id):
                journal, events = await load_journal(self._writer, self._services, row)
                try:
                    if not journal.state.custody:
                        await act(journal, events)
                finally:
                    await journal.close()

        await self._own(run_id, work)

    async def _await_active(self, seconds: float) -> None:
        if self.active:
            await asyncio.wait([drive.task for drive in self.active.values()], timeout=seconds)

    async def _own(
        self, run_id: str, work: Callable[[Drive], Coroutine[Any, Any, Run[Any] | None]]
    ) -> Run[Any] | None:
        if run_id in self.active:
            return None
        drive = self.active[run_id] = Drive()
        if self.closing:  # It may record what it is asked to, but a call would be cut short.
            drive.stop(())
        outcome: asyncio.Future[Run[Any] | None] = asyncio.get_running_loop().create_future()

        async def own() -> None:
            try:
                result = await work(drive)
                if not outcome.done():
                    outcome.set_result(result)
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                if not outcome.done():
                    outcome.set_exception(error)
                elif not isinstance(error, RunExists):  # A repeated start harms no run.
                    logger.warning("Run %s stopped: %s", run_id, describe_exception(error))
            finally:
                leave()

        def leave() -> None:
            outcome.cancel()  # Unless it is settled already.
            if self.active.get(run_id) is drive:
                del self.active[run_id]
                self._subscriptions.drive_ended(run_id)

        drive.task = start_task(own(), leave)
        try:
            return await outcome
        except asyncio.CancelledError:
            if drive.spare is None:
                drive.stop(COSTLY_CALLS)
            raise

    async def _take_up(
        self, drive: Drive, run_id: str, request: Request, by: str | None, go_on: bool
    ) -> Run[Any] | None:
        if (row := await self._writer.acquire(run_id)) is None:
            return None
        journal, events = await load_journal(self._writer, self._services, row)
        program = None
        try:
            view = View(events, journal.state, False, False, self._services.clock.now())
            messages = self._stamp(_ask(request, view), by)
            if go_on and journal.state.terminal is None and not journal.state.custody:
                program = await self._load(journal, events[0])
            else:
                for message in messages:
                    journal.mailroom.deliver(message)
                    if message["verb"] == "wake":
                        journal.runnable, journal.held = True, None
        except BaseException:
            await self._release(journal, None)
            raise
        if program is None:
            return await self._release(journal, None)
        return await self._drive(drive, journal, events, program, messages)

    async def _load(self, journal: Journal, head: Event) -> Program:
        try:
            program = await self._programs.load(head)
            self._programs.preflight(program, budgets_of(head))
        except SalvorError as error:
            journal.held = brief(str(error), 600) if journal.runnable else journal.held
            raise
        return program

    async def _drive(
        self,
        drive: Drive,
        journal: Journal,
        events: Sequence[Event],
        program: Program,
        staged: list[Message],
    ) -> Run[Any]:
        head = events[0]
        try:
            holdup = await self.follow_ups.holdup(head, program.target)
            dialogue = await self._replays.dialogue_for(head, program, holdup)
            session = drive.session = Session(head.run_id, events, self._services, journal)
        except BaseException as error:
            journal.fail(error)
            await journal.close()
            raise

        def record_staged() -> None:
            for message in staged:
                journal.mailroom.deliver(message)

        async def body(ctx: RunCtx) -> None:
            await program.run(ctx, head.payload["input"], dialogue)

        session.on_live = record_staged  # Not sooner, so that a divergence changes nothing.
        if drive.spare is not None:
            session.stop(drive.spare)
        if self._ticker is None or self._ticker.done():
            self._ticker = asyncio.create_task(self._tick())
        await run_session(session, body)
        drive.session = None
        if not session.live and session.error is None:
            record_staged()
        if getattr(session.error, "code", None) in MISSING_DEPENDENCY_CODES:
            journal.runnable = True
        try:
            await close_session(session)
        finally:
            self._announce(journal)
        await self.follow_ups.wake_after(journal.state)
        if dialogue is not None and journal.state.status() is State.COMPLETED:
            dialogue.agent = self._programs.outline(dialogue.agent)  # It outlives the loan.
            self._replays.keep(head.run_id, journal.state.next_seq, dialogue)
        if (
            journal.runnable
            and drive.spare is None
            and not (session.stopped or journal.state.terminal)
        ):
            # Something came for a lane that had already stopped, and only a replay reaches it.
            if again := await self._take_up(drive, head.run_id, lambda _: [], None, True):
                return again
            return await self._reader.get(head.run_id)
        return self._snapshot(journal, program)

    async def _release(self, journal: Journal, program: Program | None) -> Run[Any]:
        await journal.close()
        self._announce(journal)
        await self.follow_ups.wake_after(journal.state)
        return self._snapshot(journal, program)

    def _announce(self, journal: Journal) -> None:
        if journal.runnable:
            for wake in self.on_runnable:
                wake()

    def _snapshot(self, journal: Journal, program: Program | None) -> Run[Any]:
        state = journal.state
        assert state.head is not None
        summary = Summary.from_state(state, journal.epoch, b"", journal.held)
        output_type = program.output_type if program else self._programs.output_type(state.head)
        run: Run[Any] = Run(state, summary, False, output_type)
        self._programs.loans.release_if_over(run.id, summary)
        if program is not None and run.state.terminal:
            self._programs.loans.keep_with(run, program.lent)
        return run

    def _stamp(self, messages: list[Message], by: Json) -> list[Message]:
        now = self._services.clock.now()
        return [{**message, "at": now, **present(by=by)} for message in messages]

    async def _post(self, run_id: str, messages: list[Message], seen: int) -> None:
        if not messages:
            return
        for message in messages:
            await self._store.post(run_id, serialize(message))
        give_up_at = monotonic() + _MAIL_PATIENCE
        with self._subscriptions.follow(run_id) as subscription:
            while (row := await find_row(self._store, run_id)).unread and monotonic() < give_up_at:
                self._check_mail(run_id)
                if row.driven or not await self.take_up(run_id, lambda _: [], drive=False):
                    await subscription.pause()
        unread = map(decode, await self._store.mail(run_id))
        confirm(messages, (await self._reader.log(run_id))[1][seen:], list(unread), run_id)

    def _check_mail(self, run_id: str) -> None:
        drive = self.active.get(run_id)
        if drive is not None and drive.session is not None and drive.session.live:
            drive.session.journal.commit_soon()  # The store refuses it, and the mail is read.

    async def _tick(self) -> None:
        """Let mail and deadlines reach runs that are in the middle of slow calls."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._writer.retry_releases()
            if not self.active:
                continue
            for drive in list(self.active.values()):
                if drive.session is not None:
                    drive.session.tick()
            with suppress(StoreError):  # The runs' own commits will report it.
                for row in await self._store.runs(RunQuery(with_mail=True)):
                    self._check_mail(row.run_id)


def _ask(request: Request, view: View) -> list[Message]:
    """What a request asks for. A moved run takes nothing, and a copy can only be abandoned."""
    if (custody := view.state.custody) is None:
        return request(view)
    with suppress(SalvorError):  # Its advice would lead nowhere.
        messages = request(view)
        if all(custody == COPY and message["verb"] == "abandon" for message in messages):
            return messages
    raise not_ours(view.run_id, custody)
