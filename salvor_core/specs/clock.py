"""Where a run gets the time."""

import asyncio
import time


class Clock:
    """The system's clock. Subclass it, or use `salvor_core.testing.ManualClock`."""

    def now(self) -> int:
        """Unix nanoseconds."""
        return time.time_ns()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def settling_time(self, settle_after: float) -> float:
        """The seconds that a lost request is given to arrive. A simulated world may need none."""
        return settle_after
