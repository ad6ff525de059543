"""Rate limits and `retry-after` pauses, shared by the clients of one account in this process."""

import asyncio
import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from salvor_core.specs import Clock, ModelError

from .loops import PerLoop

WINDOW_SECONDS = 60
LONGEST_PAUSE_SECONDS = 60  # A longer pause fails the call, so that it does not seem to hang.
_RECHECK_SECONDS = 0.25  # Room can appear early, when a call returns the tokens it did not use.


class _Monotonic(Clock):
    def now(self) -> int:
        return time.monotonic_ns()


class Load(NamedTuple):
    """What a call uses in each of the ways that providers limit, or the limits on them."""

    requests: float = 0
    tokens: float = 0
    input_tokens: float = 0
    output_tokens: float = 0

    @classmethod
    def of_call(cls, input_tokens: int, output_tokens: int) -> "Load":
        return cls(1, input_tokens + output_tokens, input_tokens, output_tokens)


@dataclass(slots=True)
class Ticket:
    """One admitted call, which counts against the limits for a minute."""

    started: float
    load: Load
    counted: bool = True


class Allowance:
    """Admits calls in order of arrival, so that no 60 seconds hold more than the limits."""

    def __init__(self, limiter: "RateLimiter", account: int) -> None:
        self._limiter, self._account = limiter, account
        self._window: deque[Ticket] = deque()
        self._used = Load()
        self._paused_until = -math.inf
        self._state = threading.Lock()
        self._queue = PerLoop(asyncio.Lock)

    def pause(self, seconds: float) -> None:
        with self._state:
            self._paused_until = max(self._paused_until, self._now() + seconds)

    async def admit(self, load: Load) -> Ticket:
        async with self._queue.get():
            while not isinstance(outcome := self._try(load), Ticket):
                await self._limiter.clock.sleep(outcome)
            return outcome

    def settle(self, ticket: Ticket, load: Load) -> None:
        """Replace a call's estimate with what it really used."""
        with self._state:
            if ticket.counted:
                self._count(added=load, removed=ticket.load)
            ticket.load = load

    def _try(self, load: Load) -> Ticket | float:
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
                self._count(added=Load(), removed=expired.load)
            limits = self._limiter.limits_of(self._account)
            # A call larger than the whole limit goes alone, since no wait would make room for it.
            for used, more, limit in zip(self._used, load, limits, strict=True):
                if limit and used and used + more > limit:
                    return _RECHECK_SECONDS
            window.append(Ticket(now, load))
            self._count(added=load, removed=Load())
            return window[-1]

    def _count(self, added: Load, removed: Load) -> None:
        self._used = Load(*(u + a - r for u, a, r in zip(self._used, added, removed, strict=True)))

    def _now(self) -> float:
        return self._limiter.clock.now() / 1e9


class RateLimiter:
    """One server's allowances. Providers give each account one for each model."""

    def __init__(self) -> None:
        self.clock: Clock = _Monotonic()
        self._limits: dict[int, Load] = {}
        self._allowances: dict[tuple[int, str], Allowance] = {}

    def limits_of(self, account: int) -> Load:
        return self._limits.get(account, Load())

    def allowance(self, account: int, model: str, limits: Load) -> Allowance:
        """A limit of 0 is not set. The latest that is set holds for every client of the account."""
        if any(limits):
            earlier = self.limits_of(account)
            self._limits[account] = Load(*(a or b for a, b in zip(limits, earlier, strict=True)))
        if (account, model) not in self._allowances:
            self._allowances.setdefault((account, model), Allowance(self, account))
        return self._allowances[account, model]


_LIMITERS: dict[str, RateLimiter] = {}


def limiter_for(base_url: str) -> RateLimiter:
    return _LIMITERS.setdefault(base_url, RateLimiter())
