"""Threads for tools that are plain functions."""

import asyncio
import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

MAX_THREADS = 256

# A thread cannot be stopped, so an attempt may outlive its call, and even its runtime.
_RUNNING: set[Hashable] = set()


def still_running(attempt: Hashable) -> bool:
    return attempt in _RUNNING


class Threads:
    def __init__(self) -> None:
        # Taken before a call's timeout starts, so that queueing never puts a write in doubt.
        self.slots = asyncio.Semaphore(MAX_THREADS)

    async def run(self, attempt: Hashable, function: Callable[[], object]) -> object:
        from anyio.to_thread import run_sync

        def tracked() -> object:
            _RUNNING.add(attempt)
            try:
                return function()
            finally:
                _RUNNING.discard(attempt)

        return await run_sync(tracked, abandon_on_cancel=True, limiter=self._unlimited)

    @cached_property
    def _unlimited(self) -> Any:
        from anyio import CapacityLimiter

        return CapacityLimiter(math.inf)
