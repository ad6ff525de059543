"""Running users' code: on the event loop or on a thread, within the tool's timeout.

Python cannot stop a thread, or a coroutine that ignores cancellation. So a timeout gives the code
up rather than waiting for it, and `threads` keeps track of what is still running.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import nullcontext
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any

from ...journal import Stop, awaits_thread
from ...log import Event
from ...specs import Attempt, Tool, ToolCall
from ..direct_calls import CALLER, InCall
from ..journal import Journal
from ..scheduling.lane import Lane
from ..threads import track_task

_UNWINDING = 0.25  # Seconds that cancelled code gets to clean up before the run goes on.


class Escaped(Exception):
    """Carries, as its cause, what users' code raised that is no `Exception`."""


def new_call(journal: Journal, intent: Event | None, attempt: int) -> ToolCall:
    head = journal.state.head
    assert head is not None
    key = (intent and intent.payload["idempotency_key"]) or ""
    labels = dict(head.payload.get("labels", ()))
    return ToolCall(key, journal.run_id, attempt, labels, journal.services.deps)


def cause_of(error: Exception) -> BaseException:
    """What users' code raised, given what was caught."""
    return (error.__cause__ or error) if isinstance(error, Escaped) else error


def make_attempt(
    lane: Lane, caller: InCall, intent: Event, attempt: Attempt, call: ToolCall
) -> Awaitable[object]:
    tool = caller.tool
    work: Any = partial(attempt, call)
    if tool.threaded or tool.timeout is not None:
        make = partial(_guarded, lane, tool, intent, caller, work)
    else:
        make = partial(_run_as, caller, work)
    return lane.session.services.around_call(tool.effect, intent, make)


def consult(tool: Tool, role: str, ask: Callable[[], Awaitable[object]]) -> Awaitable[object]:
    """Run a tool's approval rule or `reconcile` function, which may be asked many times."""
    caller = InCall(tool, object(), role)
    return _within_timeout(tool, _run_as(caller, ask), caller.attempt)


async def _run_as(caller: InCall, work: Callable[[], Awaitable[object]]) -> object:
    outer = CALLER.get()
    CALLER.set(caller)
    try:
        output = await work()
        while type(output) is CoroutineType:  # It left out an `await`, so has done nothing yet.
            output = await output
        return output
    except BaseException as error:
        if isinstance(error, Exception | Stop) or _is_from_outside(error):
            raise
        raise Escaped from error
    finally:
        CALLER.set(outer)


def _is_from_outside(error: BaseException) -> bool:
    """Whether the code is being cancelled or closed, and did not raise this by itself."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    frames = error.__traceback__
    return isinstance(error, GeneratorExit) and (frames is None or frames.tb_next is None)


async def _guarded(
    lane: Lane, tool: Tool, intent: Event, caller: InCall, attempt: Callable[[], object]
) -> object:
    threads, name = lane.session.services.threads, caller.attempt

    async def work() -> object:
        output = await threads.run(name, attempt) if tool.threaded else attempt()
        # A lambda, or a plain decorator around an `async def`, may hand back something to await.
        return await output if isawaitable(output) else output

    queued = tool.threaded and threads.slots.locked()
    async with threads.slots if tool.threaded else nullcontext():
        if queued:
            await _confirm_start(lane, tool, intent)
        return await _within_timeout(tool, _run_as(caller, work), name)


async def _confirm_start(lane: Lane, tool: Tool, intent: Event) -> None:
    """While a call waited for a thread, its run may have been abandoned, stopped or lost."""
    await lane.commit_intent()
    if lane.session.halted:
        if tool.effect == "write":
            lane.close_call(intent, "ToolCallNotPerformed", {"settled_by": "driver"})
        raise lane.session.halt()


async def _within_timeout(
    tool: Tool, work: Coroutine[Any, Any, object], attempt: Hashable
) -> object:
    if tool.timeout is None:
        return await work
    task = asyncio.create_task(work)
    try:
        finished, _ = await asyncio.wait([task], timeout=tool.timeout)
    finally:
        if not task.done():
            track_task(attempt, task)
            await _give_up(task)
        elif not task.cancelled():
            task.exception()  # Seen, even if this is being cancelled just now.
    if not finished:
        raise TimeoutError(f"timed out after {tool.timeout:g} s")
    return task.result()


async def _give_up(task: asyncio.Task[object]) -> None:
    def cancel_after_thread() -> None:
        if awaits_thread(task):  # Cancelling would hide the thread without stopping it.
            asyncio.get_running_loop().call_later(0.02, cancel_after_thread)
        else:
            task.cancel()

    cancel_after_thread()
    if task.cancelling():
        await asyncio.wait([task], timeout=_UNWINDING)
