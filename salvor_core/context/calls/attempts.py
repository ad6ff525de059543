"""One attempt at a tool call: the user's code, on the event loop or a thread, within its timeout.

Python cannot stop a thread, or a coroutine that ignores cancellation. So a timeout gives the code
up rather than waiting for it, and `journal.running` knows what is still going.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any, TypeAlias

from ...journal import Stop, awaits_thread, track, untrack
from ...log import Event, Failure, Suspend, encode_failure, encode_output, encode_suspension, kinds
from ...specs import Attempt, Tool, ToolCall
from ...values import (
    InvalidValue,
    Json,
    SchemaViolation,
    clone,
    join_violations,
    require_schema,
    to_json,
)
from ..direct_calls import CALLER, InCall
from ..errors import ContextError
from ..scheduling.lane import Lane
from .interceptors import Work, intercept, live_call

ToolIntent: TypeAlias = Event[kinds.ToolCallRequested]

_BY_DRIVER = {"settled_by": "driver"}
_CANCEL_TIMEOUT = 0.25  # Seconds that cancelled code gets to clean up before the run goes on.
_JITTER = random.SystemRandom()


class Escaped(Exception):
    """Carries, as its cause, what users' code raised that is no `Exception`."""


def backoff(failures: int, first: float, longest: float) -> float:
    """Seconds to wait after this many failures: doubling, with jitter so that runs spread out."""
    return min(first * 2.0 ** min(failures - 1, 30), longest) * _JITTER.uniform(0.5, 1.0)


def input_of(intent: ToolIntent) -> Json:
    """What the tool was called with: the input, with any approved defaults spelt out."""
    return intent.payload.get("filled", intent.payload["input"])


def call_of(intent: ToolIntent, number: int, labels: Mapping[str, str], deps: object) -> ToolCall:
    call = ToolCall(intent.payload["idempotency_key"] or "", intent.run_id, number, labels, deps)
    if earlier := intent.payload.get("continues"):
        call.state, call.answer = clone(earlier["state"]), clone(earlier["answer"])
    return call


def cause_of(error: Exception) -> BaseException:
    """What users' code raised, given what was caught."""
    return (error.__cause__ or error) if isinstance(error, Escaped) else error


async def make_attempt(
    lane: Lane, caller: InCall, intent: ToolIntent, attempt: Attempt, number: int
) -> Json:
    """Run the tool, and return what to record as its output."""
    tool, services = caller.tool, lane.services
    call = call_of(intent, number, lane.labels, services.deps)
    work: Any = partial(attempt, call)
    if tool.threaded or tool.timeout is not None:
        work = partial(_guarded, lane, intent, caller, work)
    else:
        work = partial(_run_as, caller, work)
    if services.interceptors:
        work = partial(_intercepted, lane, caller, intent, call, work)
    return recorded_output(tool, await work())


def recorded_output(tool: Tool, output: object) -> Json:
    try:
        if isinstance(output, Suspend):
            require_schema(output.input_schema, "the schema of its Suspend")
            return to_json(encode_suspension(replace(output, reason=str(output.reason))))
        tool.check_output(recorded := to_json(output))
        return encode_output(recorded)
    except SchemaViolation as error:
        cause = f"does not match its schema: {join_violations(error.violations)}"
        return recorded_failure(unusable(tool, cause))
    except InvalidValue as error:
        return recorded_failure(unusable(tool, f"could not be serialized: {error}"))


def recorded_failure(failure: Failure) -> Json:
    return to_json(encode_failure(failure))


def unusable(tool: Tool, cause: str) -> Failure:
    performed = tool.effect == "write"
    message = f"tool `{tool.name}` produced output that {cause}"
    message += ". The write did happen, and must not be made again" if performed else ""
    return Failure("output_serialization", message, 1, performed)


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
    lane: Lane, intent: ToolIntent, caller: InCall, attempt: Callable[[], object]
) -> object:
    tool, threads, name = caller.tool, lane.services.threads, caller.attempt

    async def work() -> object:
        output = await threads.run(name, attempt) if tool.threaded else attempt()
        # A lambda, or a plain decorator around an `async def`, may hand back something to await.
        return await output if isawaitable(output) else output

    queued = tool.threaded and threads.slots.locked()
    async with threads.slots if tool.threaded else nullcontext():
        if queued:
            await _confirm_start(lane, tool, intent)
        return await _within_timeout(tool, _run_as(caller, work), name)


async def _intercepted(
    lane: Lane, caller: InCall, intent: ToolIntent, call: ToolCall, work: Work
) -> object:
    """An interceptor may wait before the attempt, or leave it running, so both are checked."""
    tool, started, over = caller.tool, False, False

    async def attempt() -> object:
        nonlocal started
        if over:
            raise ContextError("an interceptor went on with a call that had been given up")
        started = True
        track(attempt, caller.attempt)
        try:
            await _confirm_start(lane, tool, intent)
            return await work()
        finally:
            untrack(attempt)

    input = input_of(intent)
    try:
        return await intercept(
            lane.services, live_call(tool.effect, tool, input, intent.seq, call), attempt
        )
    except asyncio.CancelledError:
        if tool.effect == "write" and not started:
            lane.journal.record_outcome(intent, kinds.ToolCallNotPerformed, _BY_DRIVER)
        raise
    finally:
        over = True


async def _confirm_start(lane: Lane, tool: Tool, intent: ToolIntent) -> None:
    """While a call waited to start, its run may have been abandoned, stopped or lost."""
    if lane.journal.stale:
        await lane.journal.commit(force=True)
    if lane.scheduler.halted:
        if tool.effect == "write":
            lane.close_call(intent, kinds.ToolCallNotPerformed, _BY_DRIVER)
        raise lane.halt()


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
            track(task, attempt)
            task.add_done_callback(_forget)
            await _give_up(task)
        elif not task.cancelled():
            task.exception()  # Seen, even if this is being cancelled just now.
    if not finished:
        raise TimeoutError(f"timed out after {tool.timeout:g} s")
    return task.result()


def _forget(task: asyncio.Task[object]) -> None:
    untrack(task)
    if not task.cancelled():
        task.exception()  # Its call has been given up, so nobody else will look.


async def _give_up(task: asyncio.Task[object]) -> None:
    def cancel_after_thread() -> None:
        if awaits_thread(task):  # Cancelling would hide the thread without stopping it.
            asyncio.get_running_loop().call_later(0.02, cancel_after_thread)
        else:
            task.cancel()

    cancel_after_thread()
    if task.cancelling():
        await asyncio.wait([task], timeout=_CANCEL_TIMEOUT)
