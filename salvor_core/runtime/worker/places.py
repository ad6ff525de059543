"""A worker's places: how many runs are at work, in all and in each queue.

A place that comes free goes to the resting run that has waited longest for one. So that busy
pollers cannot keep new runs out, it is *offered* to the work loop first if the loop has had no
offer for a while. Nobody else gets a place until the loop has looked.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic

from ...context import Place

_OFFER_EVERY = 0.05  # Seconds.


class Places:
    """It is the `Pool` of each place that it opens."""

    def __init__(
        self,
        concurrency: int,
        limits: Mapping[str, int | None],
        most_resting: float,
        wake: Callable[[], None],
    ) -> None:
        self._concurrency, self._limits = concurrency, limits
        self._most_resting, self._wake = most_resting, wake
        self._open = 0
        self._held: Counter[str] = Counter()
        self._waiting: dict[Place, None] = {}  # In order of arrival.
        self._offering = False
        self._offered_at: dict[str, float] = {}

    @property
    def full(self) -> bool:
        return self._held.total() >= self._concurrency

    @property
    def crowded(self) -> bool:
        return self._open - self._held.total() >= self._most_resting

    def room(self, queue: str) -> int:
        free, limit = self._concurrency - self._held.total(), self._limits[queue]
        return free if limit is None else min(free, limit - self._held[queue])

    def open(self, run_id: str, queue: str) -> Place:
        self._open += 1
        self._held[queue] += 1
        return Place(self, run_id, queue)

    def close(self, place: Place) -> None:
        place.close()
        self._open -= 1
        self._waiting.pop(place, None)
        if place.held:
            self.free(place)

    def request(self, place: Place) -> None:
        self._waiting[place] = None
        self._hand_out()

    def free(self, place: Place) -> None:
        queue = place.queue
        was_full = self.room(queue) <= 0
        self._held[queue] -= 1
        if was_full and monotonic() >= self._offered_at.get(queue, 0) + _OFFER_EVERY:
            self._offering, self._offered_at[queue] = True, monotonic()
        self._hand_out()
        if was_full and self.room(queue) > 0:
            self._wake()

    @contextmanager
    def looking(self) -> Iterator[None]:
        """Around each look of the work loop. An offer made during one lasts for the next."""
        offered = self._offering
        try:
            yield
        finally:
            if offered:
                self._offering = False
                self._hand_out()

    def _hand_out(self) -> None:
        if self._offering or self.full:
            return
        for place in list(self._waiting):
            if self.room(place.queue) > 0:
                del self._waiting[place]
                self._held[place.queue] += 1
                place.grant()
                if self.full:
                    return
