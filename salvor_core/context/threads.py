"""Threads for tools that are plain functions."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable, Hashable
from functools import cached_property, partial

from ..journal import track, untrack

MAX_THREADS = 256


class Threads:
    """One runtime's threads. A thread counts as its attempt for as long as it runs."""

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
                track(turn, attempt)
            try:
                return function()
            finally:
                untrack(turn)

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
