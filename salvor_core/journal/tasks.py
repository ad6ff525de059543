"""Starting and ending tasks so that they always get to clean up, and seeing what they await."""

import asyncio
import gc
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextvars import Context
from inspect import iscoroutine
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(
    work: Coroutine[Any, Any, T], if_cancelled: Callable[[], object], context: Context | None = None
) -> asyncio.Task[T]:
    """Start a task, and call `if_cancelled` if it ends by being cancelled.

    A task that is cancelled before it starts, as when a loop shuts down, runs no `finally`.
    """
    task = asyncio.create_task(work, context=context)
    task.add_done_callback(lambda done: done.cancelled() and if_cancelled())
    return task


async def end_tasks(tasks: Collection[asyncio.Task[Any]], patience: float | None = None) -> None:
    """Cancel tasks, and wait for them to unwind before what they use is closed."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=patience)


def awaited_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of the coroutines in which a task is suspended, outermost first."""
    awaited: Any = task.get_coro()
    while awaited is not None:
        if not iscoroutine(awaited):  # What `__await__` returns does not name its coroutine.
            awaited = next(filter(iscoroutine, gc.get_referents(awaited)), None)
        elif awaited.cr_frame is None:
            return
        else:
            yield awaited.cr_frame
            awaited = awaited.cr_await


def awaits_thread(task: asyncio.Task[Any]) -> bool:
    """Whether a task is inside the `to_thread` of asyncio or of anyio, by its own choice."""
    modules = [frame.f_globals.get("__name__") for frame in awaited_frames(task)]
    ours = "salvor_core.context.threads" in modules
    return not ours and ("asyncio.threads" in modules or "anyio.to_thread" in modules)
