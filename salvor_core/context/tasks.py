"""Starting and ending tasks so that they always get to clean up."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(work: Coroutine[Any, Any, T], if_cancelled: Callable[[], object]) -> asyncio.Task[T]:
    """A task that never starts runs no `finally`, and shutting a loop down cancels every task."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() and if_cancelled())
    return task


async def end_tasks(tasks: Collection[asyncio.Task[Any]], patience: float | None = None) -> None:
    """Cancel tasks, and wait for them to unwind before what they use is closed."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=patience)
