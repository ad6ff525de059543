"""The collaborators behind an open runtime."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

from ..journal import end_tasks
from ..specs import Store
from .create import Starts
from .drives import UNWINDING, Drives
from .offline_replay import Replays
from .programs.loader import Programs
from .queries import Reader


@dataclass
class Parts:
    """What exists only while the runtime is open."""

    store: Store
    programs: Programs
    reader: Reader
    replays: Replays
    drives: Drives
    starts: Starts
    stack: AsyncExitStack
    worker: asyncio.Task[None] | None = None

    async def close(self, grace: float) -> None:
        async with self.stack:
            if self.worker is not None:
                await end_tasks([self.worker], 0.01)  # Time for it to spare its calls in flight.
                self.stack.push_async_callback(asyncio.wait, [self.worker], timeout=UNWINDING)
            await self.drives.close(grace)
