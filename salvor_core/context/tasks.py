"""Tasks that clean up even if they are cancelled before their first step."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(work: Coroutine[Any, Any, T], if_cancelled: Callable[[], object]) -> asyncio.Task[T]:
    """A task that never starts runs no `finally`, and shutting a loop down cancels every task."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() and if_cancelled())
    return task
