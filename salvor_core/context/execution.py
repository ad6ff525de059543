"""Running a run's code once, from the top, until the run ends, parks or raises."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from ..journal import (
    GroupCommitter,
    Journal,
    Outcome,
    RunBusy,
    Stop,
    release_for,
    require_ours,
)
from ..log import AnyEvent, Cursor, kinds
from ..specs import RunQuery, Store
from ..values import to_json
from .direct_calls import FlowCode
from .errors import CallFailed, Expired, OperationCancelled
from .pools import follow_thread_pools
from .scheduling.lane import Lane
from .scheduling.scheduler import EVERY_CALL, Scheduler
from .services import Services
from .unawaited import notice_unawaited_helpers
from .waits import can_retry, park_on_failure

_MANY_EVENTS = 20_000


class Execution:
    """`async with Execution(...) as lane:` runs the block as the run's root lane.

    Nothing that the block raises leaves it. `outcome` then says how the drive ended. With no
    journal, this is a replay that stops where the log ends. `on_live` is called at that point if
    there is one. With `owns_task`, a stop may cancel the task that runs the block.
    """

    outcome: Outcome

    def __init__(
        self,
        run_id: str,
        events: Sequence[AnyEvent],
        services: Services,
        journal: Journal | None = None,
        on_live: Callable[[], None] | None = None,
        owns_task: bool = True,
        cursor: Cursor | None = None,
    ) -> None:
        follow_thread_pools()
        notice_unawaited_helpers()
        self.scheduler = Scheduler(run_id, events, services.clock, journal, on_live, cursor)
        self._root = Lane(self.scheduler, services)
        self._code, self._owns_task = FlowCode(self._root), owns_task

    async def __aenter__(self) -> Lane:
        if self._owns_task:
            self._root.run_in(asyncio.current_task())
        self._code.__enter__()
        return self._root

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._code.__exit__()
        root = self._root
        if isinstance(error, asyncio.CancelledError):
            self._cancelled()
        elif not (self.scheduler.halted or isinstance(error, Stop)):
            with suppress(Stop, asyncio.CancelledError):
                await self._conclude(error)
        while root.task is not None and root.task.cancelling():
            root.task.uncancel()  # What is left to do is to record, which must not be cut short.
        root.run_in(None)
        self.outcome = await self.scheduler.finish()
        return True

    async def _conclude(self, error: BaseException | None) -> None:
        """Deal with code that ended, or raised, before its run did."""
        root = self._root
        if root.busy:
            root.misuse("the flow ended while one of its operations was still going on")
        elif isinstance(error, CallFailed) and can_retry(root, error):
            await park_on_failure(root, error)
        elif isinstance(error, CallFailed | Expired) and root.head is not None:
            # It is recorded and cannot be made again in place, so every drive would end here.
            await root.record(kinds.RunFailed, {"error": to_json(str(error))}, {})
        else:
            root.halt(error)

    def _cancelled(self) -> None:
        """Only a cancellation from outside the run is no fault of its own."""
        task, root, halted = asyncio.current_task(), self._root, self.scheduler.halted
        if task is None or task.cancelling() <= root.interruptions:
            root.halt(OperationCancelled(root.run_id))
        else:
            blamed = halted is not None and isinstance(halted.error, OperationCancelled)
            self.scheduler.stop(EVERY_CALL, overrule=blamed)


async def cursor_over(events: Sequence[AnyEvent]) -> Cursor:
    """Going over a long log takes a while, so other work goes on meanwhile."""
    return await asyncio.to_thread(Cursor, events) if len(events) > _MANY_EVENTS else Cursor(events)


@asynccontextmanager
async def drive_by_hand(store: Store, run_id: str, services: Services) -> AsyncIterator[Lane]:
    """Own a run, new or not, for the length of a block. This is `RunCtx.open`."""
    committer, cancelled = GroupCommitter(store, services.clock), None
    events: list[AnyEvent] = []
    try:
        if row := await store.acquire(run_id):
            journal, events = await Journal.load(committer, row)
            if journal.state.custody:
                await journal.close()
                require_ours(journal.state)
        elif await store.runs(RunQuery(run_id=run_id)):
            raise RunBusy(f"Run {run_id} has a driver already.")
        else:
            journal = Journal(committer, run_id)
        async with (execution := Execution(run_id, events, services, journal, None, False)) as lane:
            try:
                yield lane
            except asyncio.CancelledError as error:
                cancelled = error
                raise
            lane.raise_overlooked()
        await journal.close(release_for(execution.outcome, journal.release))
    finally:
        await committer.close()
    for raised in (execution.outcome.error, cancelled):
        if raised is not None:
            raise raised
