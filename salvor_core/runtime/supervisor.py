"""The drivers of one runtime. Each is a task of its own, so a cancelled caller harms no run."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

from msgspec.structs import replace

from ..context import COSTLY_CALLS, EFFECTS_ONLY, EVERY_CALL, Services
from ..journal import (
    Command,
    GroupCommitter,
    Loaded,
    RunBusy,
    Summary,
    end_tasks,
    find_row,
    read_log,
    start_task,
)
from ..log import AnyEvent
from ..specs import RunExists, RunQuery, Store, StoreError
from ..values import Json, describe_exception
from .children.family import Family
from .driver import Act, Collaborators, RunDriver
from .follow_ups import FollowUps
from .offline_replay import Replays
from .programs.loader import Programs
from .queries import Reader
from .subscriptions import Subscriptions
from .validation import Request, View, commands_for, confirm, reads_whole_log
from .views import Run

T = TypeVar("T")

CANCEL_TIMEOUT = 2.0  # Seconds that closing waits for cancelled code, which may refuse to end.

_TICK_SECONDS = 0.1
_MAIL_TIMEOUT = 5.0  # Seconds to wait for a driver to record mail, which is durable either way.

logger = logging.getLogger("salvor")


class Supervisor:
    """Starts drivers, at most one for each run, and gets requests to runs that have one already."""

    def __init__(
        self, store: Store, services: Services, programs: Programs, subscriptions: Subscriptions
    ) -> None:
        self.active: dict[str, RunDriver] = {}
        self.closing = False
        self.store, self.clock, self.programs = store, services.clock, programs
        self._committer = GroupCommitter(store, self.clock, subscriptions.on_events)
        cache, is_active = self._committer.cache, self.active.__contains__
        self.reader = Reader(store, cache, programs, subscriptions, self.clock, is_active)
        self.replays = Replays(programs, self.reader, services)
        self.follow_ups = FollowUps(store, services, programs, self.reader, self.replays, self)
        self.family = Family(store, self.clock, programs, self.reader, self.replays, self)
        self.on_runnable: list[Callable[[], None]] = []
        self._subscriptions = subscriptions
        self.committing = self._committer.committing
        self._shared = Collaborators(
            self._committer,
            services,
            programs,
            self.reader,
            self.follow_ups,
            self.family,
            self.on_runnable,
        )
        self._ticker: asyncio.Task[None] | None = None

    async def submit(
        self, run_id: str, work: Callable[[RunDriver], Coroutine[Any, Any, T]]
    ) -> T | None:
        """Give a new driver its work, and wait for it. None if the run has a driver here."""
        if run_id in self.active:
            return None
        driver = self.active[run_id] = RunDriver(run_id, self._shared)
        if self.closing:  # It may record what it is asked to, but a call would be cut short.
            driver.stop(())
        elif self._ticker is None or self._ticker.done():
            self._ticker = asyncio.create_task(self._tick())
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def own() -> None:
            try:
                value = await work(driver)
                if not result.done():
                    result.set_result(value)
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                if not result.done():
                    result.set_exception(error)
                elif not isinstance(error, RunExists):  # A repeated start harms no run.
                    logger.warning("Run %s stopped: %s", run_id, describe_exception(error))
            finally:
                leave()

        def leave() -> None:
            result.cancel()  # Unless it is settled already.
            if self.active.get(run_id) is driver:
                del self.active[run_id]
                self._subscriptions.drive_ended(run_id)

        driver.task = start_task(own(), leave)
        try:
            return await result
        except asyncio.CancelledError:
            if driver.spare is None:
                driver.stop(COSTLY_CALLS)
            raise

    async def acquire_and_drive(
        self,
        run_id: str,
        request: Request | None = None,
        by: Json = None,
        drive: bool = True,
        *,
        for_caller: bool = False,
    ) -> Run[Any] | None:
        """None if the run has a driver, here or elsewhere."""
        return await self.submit(
            run_id, lambda d: d.acquire_and_drive(request, by, drive, for_caller)
        )

    async def with_journal(self, run_id: str, act: Act, whole: bool = False) -> None:
        """Unless `whole`, `act` is given only the events that a replay needs."""
        await self.submit(run_id, lambda driver: driver.with_journal(act, whole))

    def is_active(self, run_id: str) -> bool:
        return run_id in self.active

    def is_stopping(self, run_id: str) -> bool:
        return self.active[run_id].spare is not None

    async def send(self, run_id: str, request: Request, by: Json, drive: bool) -> Run[Any]:
        """Record what a request asks for, through the mailbox if the run has a driver."""
        while (run := await self.acquire_and_drive(run_id, request, by, drive)) is None:
            row, seen = await self.reader.recent(run_id)
            if row.driven or run_id in self.active:
                # An owner that has committed nothing cannot be in the middle of a write.
                executing = Summary.of(row).epoch == row.epoch and row.driven
                events: Sequence[AnyEvent] = seen.log
                if reads_whole_log(request):
                    events = await read_log(self.store, row)
                view = View(events, seen.state, executing, self.clock.now(), driven=True)
                await self._post(run_id, commands_for(request, view, by), seen)
                return await (self.drive_or_wait(run_id) if drive else self.reader.get(run_id))
        return run

    async def recover(self, run_id: str, request: Request) -> Run[Any]:
        while (run := await self.acquire_and_drive(run_id, request)) is None:
            if (local := self.active.get(run_id)) is not None:
                await asyncio.wait([local.task])
            elif (await find_row(self.store, run_id)).driven:
                raise RunBusy(f"Run {run_id} is being driven by another process; it needs no help.")
        return run

    async def drive_or_wait(self, run_id: str) -> Run[Any]:
        """Wait for a run to end or park, and drive it if nobody else does."""
        with self._subscriptions.follow(run_id) as subscription:
            while True:
                row = await find_row(self.store, run_id)
                if self.reader.is_resting(row) and not await self.family.attend_children(row):
                    return await self.reader.get(run_id)
                if not row.driven and (
                    run := await self.acquire_and_drive(run_id, for_caller=True)
                ):
                    return run
                await subscription.pause()

    @contextmanager
    def waking(self, wake: Callable[[], None]) -> Iterator[None]:
        """Call `wake` whenever a run is released with work to do."""
        self.on_runnable.append(wake)
        try:
            yield
        finally:
            self.on_runnable.remove(wake)

    async def close(self, grace: float) -> None:
        """Stop every driver. Writes in flight get `grace` seconds to finish and be recorded."""
        self.closing = True
        for driver in self.active.values():
            driver.stop(EVERY_CALL if driver.spare == EVERY_CALL else EFFECTS_ONLY)
        try:
            await self._await_drivers(grace)
        finally:
            for driver in self.active.values():
                driver.stop(())
            await self._await_drivers(CANCEL_TIMEOUT)
            stuck = [driver.task for driver in self.active.values()]
            await end_tasks([*stuck, self._ticker] if self._ticker else stuck, CANCEL_TIMEOUT)
            await self._committer.close()

    async def _await_drivers(self, seconds: float) -> None:
        if self.active:
            await asyncio.wait([driver.task for driver in self.active.values()], timeout=seconds)

    async def _post(self, run_id: str, commands: Sequence[Command], seen: Loaded) -> None:
        """Mail commands to a run, and raise if something since `seen` got there first."""
        if not (commands := [replace(command, id=uuid.uuid4().hex) for command in commands]):
            return
        for command in commands:
            await self.store.post(run_id, command.to_bytes())
        give_up_at = monotonic() + _MAIL_TIMEOUT
        with self._subscriptions.follow(run_id) as subscription:
            while (row := await find_row(self.store, run_id)).unread and monotonic() < give_up_at:
                self.check_mail(run_id)
                if row.driven or not await self.acquire_and_drive(run_id, drive=False):
                    await subscription.pause()
        unread = [Command.from_bytes(each) for each in await self.store.mail(run_id)]
        confirm(commands, await self.reader.since(run_id, seen), unread, run_id)

    def check_mail(self, run_id: str) -> None:
        if (driver := self.active.get(run_id)) is not None:
            driver.check_mail()

    async def _tick(self) -> None:
        """Let mail and deadlines reach runs that are in the middle of slow calls."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._committer.retry_releases()
            for driver in list(self.active.values()):
                driver.tick()
            with suppress(StoreError):  # The runs' own commits will report it.
                for row in await self.store.runs(RunQuery(with_mail=True)) if self.active else ():
                    self.check_mail(row.run_id)
