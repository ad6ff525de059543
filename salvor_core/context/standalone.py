"""A `RunCtx` for people who drive a run by hand, without a `Runtime`."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from ..journal import RunBusy
from ..log import Event
from ..specs import Clock, RunQuery, Store
from .custody import load_to_drive
from .direct_calls import FlowCode
from .execution import close_session, conclude
from .journal import Journal
from .scheduling.lane import Lane
from .scheduling.scheduler import Session
from .services import Services
from .writer import Writer

Ctx = TypeVar("Ctx")


@asynccontextmanager
async def open_context(
    make: Callable[[Lane], Ctx],
    store: Store,
    run_id: str,
    clock: Clock | None,
    random: Callable[[], int] | None,
) -> AsyncIterator[Ctx]:
    services, writer = Services(clock or Clock()), Writer(store)
    services.random = random or services.random
    events: list[Event] = []
    if row := await store.acquire(run_id):
        journal, events = await load_to_drive(writer, services, row)
    elif await store.runs(RunQuery(run_id=run_id)):
        raise RunBusy(f"Run {run_id} has a driver already.")
    else:
        journal = Journal(writer, services, run_id)
    session = Session(run_id, events, services, journal)
    error: BaseException | None = None
    try:
        with FlowCode(session.root):
            yield make(session.root)
        session.root.raise_overlooked()
    except BaseException as raised:
        error = raised
    try:
        await conclude(session, error)
        await close_session(session)
    finally:
        await writer.close()
    if isinstance(error, asyncio.CancelledError):
        raise error
