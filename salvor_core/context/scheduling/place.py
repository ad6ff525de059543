"""A run's place in a worker, which it holds only while it has something to do.

A run *rests* when each of its lanes is blocked or in `rest`, and it stays in memory all the
same, as for a short sleep or a back-off. It then gives its place up, and the first lane to wake
waits for another. A run that its caller drives has no place, and none of this applies to it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextvars import ContextVar
from typing import Protocol


class Pool(Protocol):
    """A worker's places, as one of them sees it."""

    @property
    def crowded(self) -> bool:
        """Whether so many runs rest in memory that one which can park should."""

    def request(self, place: Place) -> None:
        """Call the place's `grant`, now or once there is room."""

    def free(self, place: Place) -> None: ...


class Lanes(Protocol):
    """The scheduler, as its run's place sees it."""

    running: int

    @property
    def halted(self) -> object: ...


class Place:
    """It begins as held. Others may read its public fields, and only it changes them."""

    def __init__(self, pool: Pool, run_id: str, queue: str) -> None:
        self.pool, self.run_id, self.queue = pool, run_id, queue
        self.held = True
        self._lanes: Lanes | None = None
        self._pausing = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._closed = False

    def enter(self) -> None:
        """Make this the place of its run, for the current task and those that it starts."""
        _current.set(self)

    def attach(self, lanes: Lanes) -> None:
        self._lanes = lanes

    def review(self) -> None:
        """Give the place up if the run turns out to be resting, once ready lanes have had a go."""
        if self._is_resting():
            asyncio.get_running_loop().call_soon(self._give_up_if_resting)

    async def rest(self, delay: Awaitable[None]) -> None:
        self._pausing += 1
        self.review()
        try:
            await delay
        finally:
            self._pausing -= 1
        await self.take()

    async def take(self) -> None:
        """Return once the run has a place, or needs none because it is stopping."""
        if not (self.held or self._is_stopping()):
            self.pool.request(self)
            if not self.held:
                self._waiters.append(waiter := asyncio.get_running_loop().create_future())
                await waiter

    def grant(self) -> None:
        self.held = True
        self.let_through()
        self.review()  # The lane that asked may have been cancelled since.

    def let_through(self) -> None:
        """Wake the lanes that wait for the place."""
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def close(self) -> None:
        """The run neither gives a place up nor waits for one from now on."""
        self._closed, self._lanes = True, None
        self.let_through()

    def _is_stopping(self) -> bool:
        return self._closed or bool(self._lanes and self._lanes.halted)

    def _is_resting(self) -> bool:
        running = self._lanes.running if self._lanes else 1
        return self.held and running <= self._pausing and not self._is_stopping()

    def _give_up_if_resting(self) -> None:
        if self._is_resting():
            self.held = False
            self.pool.free(self)


_current: ContextVar[Place | None] = ContextVar("salvor_place", default=None)


def place_of(run_id: str) -> Place | None:
    """A run that another run's code starts inherits the context, but not the place."""
    place = _current.get()
    return place if place is not None and place.run_id == run_id else None


def rest(run_id: str, delay: Awaitable[None]) -> Awaitable[None]:
    """Await `delay` in one of the run's lanes, while a worker uses its place for another run."""
    place = place_of(run_id)
    return delay if place is None else place.rest(delay)
