"""One attempt at a tool: on the event loop or on a thread, within the tool's timeout."""

import asyncio
from collections.abc import Awaitable
from contextlib import nullcontext
from functools import partial
from inspect import isawaitable
from typing import Any, cast

from ..log import Event
from ..specs import Attempt, Tool, ToolCall
from .lane import Lane


def new_call(lane: Lane, intent: Event | None, attempt: int) -> ToolCall:
    session = lane.session
    assert session.head is not None
    key = (intent and intent.payload["idempotency_key"]) or ""
    labels = dict(session.head.payload.get("labels", ()))
    return ToolCall(key, session.run_id, attempt, labels, session.services.deps)


def make_attempt(
    lane: Lane, tool: Tool, intent: Event, attempt: Attempt, call: ToolCall
) -> Awaitable[object]:
    plain = not tool.threaded and tool.timeout is None
    make = partial(attempt, call) if plain else partial(_guarded, lane, tool, intent, attempt, call)
    return lane.session.services.around_call(tool.effect, intent, cast("Any", make))


async def within_timeout(tool: Tool, work: Awaitable[object]) -> object:
    limit = asyncio.timeout(tool.timeout)
    try:
        async with limit:
            return await work
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"timed out after {tool.timeout:g} s") from None
        raise


async def _guarded(
    lane: Lane, tool: Tool, intent: Event, attempt: Attempt, call: ToolCall
) -> object:
    threads = lane.session.services.threads

    async def work() -> object:
        if tool.threaded:
            output = await threads.run((intent.run_id, intent.seq), partial(attempt, call))
        else:
            output = attempt(call)
        # A plain decorator around an `async def` hides that it is one.
        return await output if isawaitable(output) else output

    async with threads.slots if tool.threaded else nullcontext():
        return await within_timeout(tool, work())
