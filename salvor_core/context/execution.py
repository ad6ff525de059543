"""How a drive ends: what becomes of an uncaught error, and how the run is released."""

import asyncio
from contextlib import suppress

from ..journal import Stop
from ..values import brief, describe_exception, to_json
from .errors import CallFailed, Expired, OperationCancelled
from .scheduling.scheduler import EVERY_CALL, Session
from .waits import can_retry, park_on_failure


async def conclude(session: Session, error: BaseException | None) -> None:
    """Deal with how the root lane's code ended, and wait for the calls that are still in flight."""
    root = session.root
    try:
        if isinstance(error, asyncio.CancelledError):
            _cancelled(session)
        elif session.halted or isinstance(error, Stop):
            pass
        elif root.busy:
            root.misuse("the flow ended while one of its operations was still going on")
        elif isinstance(error, CallFailed) and can_retry(root, error):
            await park_on_failure(root, error)
        elif isinstance(error, CallFailed | Expired) and session.head is not None:
            # It is recorded and cannot be made again in place, so every drive would end here.
            await root.record("RunFailed", {"error": to_json(str(error))}, {})
        else:
            session.halt(error)
    except (Stop, asyncio.CancelledError):
        pass
    session.halt()
    while root.task is not None and root.task.cancelling():
        root.task.uncancel()  # What is left to do is to record, which must not be cut short.
    root.task = None
    while root.busy or len(session.lanes) > 1:
        with suppress(asyncio.CancelledError):  # Whoever cancels this has cancelled them too.
            await asyncio.sleep(0.002)


def _cancelled(session: Session) -> None:
    """Only a cancellation from outside the run is no fault of its own."""
    task = asyncio.current_task()
    if task is None or task.cancelling() <= session.root.interruptions:
        session.halt(OperationCancelled(session.run_id))
        return
    if isinstance(session.error, OperationCancelled):
        session.error = None
        session.leave_runnable()
    session.stop(spare=EVERY_CALL)


async def close_session(session: Session) -> None:
    """Commit and release. Raises what stopped the run, unless that was only a rest."""
    journal, error = session.journal, session.error
    if isinstance(error, Exception):
        journal.held = brief(describe_exception(error), 600)
    elif error is not None:
        journal.runnable = True  # The process is going down, which is not the run's fault.
    await journal.close()
    if error is not None:
        raise error
