"""Rate limits and `retry-after` pauses, shared by every client of one server in this process."""

import asyncio
import math
import threading
import time
from collections import deque
from dataclasses import dataclass

from salvor_core.specs import Clock, ModelError

from .loops import PerLoop

WINDOW_SECONDS = 60
LONGEST_PAUSE_SECONDS = 60  # A longer pause fails the call, so that it does not seem to hang.
_RECHECK_SECONDS = 0.25  # Room can appear early, when a call returns the tokens it did not use.


class _Monotonic(Clock):
    def now(self) -> int:
        return time.monotonic_ns()


@dataclass(slots=True)
class Ticket:
    """One admitted call, which counts against the limits for a minute."""

    started: float
    tokens: int
    counted: bool = True


class RateLimiter:
    """Admits calls in order of arrival, so that no 60 seconds hold more than the limits."""

    def __init__(self) -> None:
        self.clock: Clock = _Monotonic()
        self._max_requests = self._max_tokens = math.inf
        self._window: deque[Ticket] = deque()
        self._tokens = 0
        self._paused_until = -math.inf
        self._state = threading.Lock()
        self._queue = PerLoop(asyncio.Lock)

    def limit(self, requests: int | None, tokens: int | None) -> None:
        """Set the limits that are given. The latest setting holds for every client."""
        self._max_requests = requests or self._max_requests
        self._max_tokens = tokens or self._max_tokens

    def pause(self, seconds: float) -> None:
        with self._state:
            self._paused_until = max(self._paused_until, self._now() + seconds)

    async def admit(self, tokens: int) -> Ticket:
        async with self._queue.get():
            while not isinstance(outcome := self._try(tokens), Ticket):
                await self.clock.sleep(outcome)
            return outcome

    def settle(self, ticket: Ticket, tokens: int) -> None:
        """Replace a call's estimate with what it really used."""
        with self._state:
            if ticket.counted:
                self._tokens += tokens - ticket.tokens
            ticket.tokens = tokens

    def _try(self, tokens: int) -> Ticket | float:
        """A ticket, or the seconds to wait before asking again."""
        with self._state:
            now, window = self._now(), self._window
            if (pause := self._paused_until - now) > LONGEST_PAUSE_SECONDS:
                raise ModelError(
                    f"the provider asked for no calls in the next {pause:.0f} s",
                    retryable=True,
                    billed=False,
                    retry_after=pause,
                )
            if pause > 0:
                return max(pause, 0.001)
            while window and window[0].started + WINDOW_SECONDS <= now:
                expired = window.popleft()
                expired.counted = False
                self._tokens -= expired.tokens
            # A call larger than the whole limit goes alone, since no wait would make room for it.
            crowded = self._tokens > 0 and self._tokens + tokens > self._max_tokens
            if crowded or len(window) >= self._max_requests:
                return _RECHECK_SECONDS
            window.append(Ticket(now, tokens))
            self._tokens += tokens
            return window[-1]

    def _now(self) -> float:
        return self.clock.now() / 1e9


_LIMITERS: dict[str, RateLimiter] = {}


def limiter_for(base_url: str) -> RateLimiter:
    return _LIMITERS.setdefault(base_url, RateLimiter())
