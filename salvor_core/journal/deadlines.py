"""The deadlines of a run's open waits, soonest first."""

import heapq
from collections.abc import Iterable, Mapping

from ..log import Opening, parse_time


def deadline_of(wait: Opening) -> int | None:
    deadline = wait.payload.get("deadline") if wait.kind == "Suspended" else None
    return None if deadline is None else parse_time(deadline)


class DeadlineQueue:
    """A wait that has closed stays in the heap until it comes to the front."""

    def __init__(self, waits: Iterable[Opening] = ()) -> None:
        self._heap: list[tuple[int, int]] = []
        for wait in waits:
            self.add(wait)

    def copy(self) -> "DeadlineQueue":
        twin = DeadlineQueue()
        twin._heap = self._heap.copy()
        return twin

    def add(self, wait: Opening) -> None:
        if (deadline := deadline_of(wait)) is not None:
            heapq.heappush(self._heap, (deadline, wait.seq))

    def first(self, open_waits: Mapping[int, Opening]) -> tuple[int, int] | None:
        """The soonest deadline of a wait that is still open, and that wait's id."""
        while self._heap and self._heap[0][1] not in open_waits:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None
