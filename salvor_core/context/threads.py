"""Threads for tools that are plain functions, and attempts that outlive their calls."""

import asyncio
import math
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

MAX_THREADS = 256

# A thread cannot be stopped, so an attempt may outlive its call, and even its runtime.
_RUNNING: set[Hashable] = set()
_GIVEN_UP: dict[Hashable, asyncio.Task[object]] = {}  # Tasks that have yet to heed a timeout.
_SUBMITTED: dict[Future[Any], Hashable] = {}  # Work that attempts have handed to thread pools.


def still_running(attempt: Hashable) -> bool:
    return attempt in _RUNNING or attempt in _GIVEN_UP or attempt in tuple(_SUBMITTED.values())


def track_future(attempt: Hashable, future: Future[Any]) -> None:
    _SUBMITTED[future] = attempt
    future.add_done_callback(_SUBMITTED.pop)


def track_task(attempt: Hashable, task: asyncio.Task[object]) -> None:
    def forget(_: object) -> None:
        if _GIVEN_UP.get(attempt) is task:
            del _GIVEN_UP[attempt]
        if not task.cancelled():
            task.exception()  # Its call has been given up, so nobody else will look.

    _GIVEN_UP[attempt] = task
    task.add_done_callback(forget)


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def is_another_live_process(process: str) -> bool:
    """True unless that is this process, or is known to have ended."""
    pid, _, host = process.partition("@")
    if process == this_process():
        return False
    if host == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True


class Threads:
    @cached_property
    def slots(self) -> asyncio.Semaphore:
        """Taken before a call's timeout starts, so that queueing never puts a write in doubt."""
        _ = self._run_sync  # Nor must the time that it takes to import anyio.
        return asyncio.Semaphore(MAX_THREADS)

    async def run(self, attempt: Hashable, function: Callable[[], object]) -> object:
        turn, abandoned = threading.Lock(), False

        def tracked() -> object:
            with turn:
                if abandoned:  # It was not seen running, so the call may have been made again.
                    return None
                _RUNNING.add(attempt)
            try:
                return function()
            finally:
                _RUNNING.discard(attempt)

        try:
            return await self._run_sync(tracked)
        finally:
            with turn:
                abandoned = True

    @cached_property
    def _run_sync(self) -> Callable[[Callable[[], object]], Awaitable[object]]:
        from anyio import CapacityLimiter, to_thread

        unlimited = CapacityLimiter(math.inf)
        return partial(to_thread.run_sync, abandon_on_cancel=True, limiter=unlimited)
