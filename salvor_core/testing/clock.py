"""A clock that tests set, so that they never wait."""

import asyncio
from datetime import UTC, datetime, timedelta

from ..log import SECOND, from_datetime
from ..specs import Clock


class ManualClock(Clock):
    """Stands still until it is moved. A time with no zone is taken to be UTC."""

    def __init__(self, start: datetime = datetime(2030, 1, 1, tzinfo=UTC)) -> None:
        self.set(start)

    def now(self) -> int:
        return self._now

    def set(self, moment: datetime) -> None:
        self._now = from_datetime(moment if moment.tzinfo else moment.replace(tzinfo=UTC))

    def advance(self, seconds: float | timedelta) -> None:
        if isinstance(seconds, timedelta):
            self._now += seconds // timedelta(microseconds=1) * 1000
        else:
            self._now += round(seconds * SECOND)

    async def sleep(self, seconds: float) -> None:
        """Move the time on at once, and let other tasks run."""
        self.advance(max(seconds, 0))
        await asyncio.sleep(0)
