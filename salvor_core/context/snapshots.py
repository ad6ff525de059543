"""How a loop whose state is data takes snapshots, and goes on from one. See `log.compaction`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ..log import AnyEvent, Snapshot
from ..values import Json
from .carried import name_of
from .scheduling.lane import Lane

EVENTS_BETWEEN = 32  # So many are replayed after a snapshot, at most.

_EVENTS_PER_PASS = 4  # Assumed of a branch, whose events are mixed with those of others.
_ITEMS_PER_EVENT = 16  # What a snapshot may copy, for each event that it stands for.


class _Taken(NamedTuple):
    """A snapshot that has not been asked for yet."""

    through: int
    state: Callable[[], Json]


class Loop:
    """Make one where the loop begins. `saved` is the state to go on from, if there is one.

    The loop must record an event of its own straight after each `save`.
    """

    __slots__ = (
        "_anchor",
        "_at",
        "_earlier",
        "_lane",
        "_latest",
        "_meters",
        "_name",
        "_passes",
        "saved",
    )

    def __init__(self, lane: Lane, name: str) -> None:
        assert lane.last is not None
        self._lane, self._anchor, self._name = lane, lane.last, name
        self._latest: _Taken | None = None
        self._earlier: _Taken | None = None  # The last whose events were committed.
        self.saved: Json = None
        self._meters = lane.scope.meters
        if lane.cursor.snapshots and (found := lane.find_snapshot(lane.last, name)):
            lane.skip_to(found.state["lane"])
            self.saved = found.state["loop"]
        self._at, self._passes = lane.last.seq, 0

    def due(self, items: int = 0) -> bool:
        """Ask before each pass. `items` is how much a snapshot would have to copy."""
        lane = self._lane
        assert lane.last is not None
        self._passes += 1
        if lane.last.seq - self._at < EVENTS_BETWEEN + items // _ITEMS_PER_EVENT:
            return False
        return not lane.name or self._passes * _EVENTS_PER_PASS > EVENTS_BETWEEN

    def save(self, state: Callable[[], Json], scopes: bool = False) -> None:
        """`state` is called later or never, so it must not read what the loop goes on to change.

        Set `scopes` if the loop may enter a scope whose name it has entered before.
        """
        lane, journal = self._lane, self._lane.scheduler.journal
        assert lane.last is not None
        self._at, self._passes = lane.last.seq, 0
        if journal is None or lane.catching_up:
            return
        if self._latest is not None and self._latest.through < journal.committed:
            self._earlier = self._latest
        progress = lane.progress(scopes)
        self._latest = _Taken(lane.scheduler.reached, lambda: {"lane": progress(), "loop": state()})
        lane.scheduler.carried.keep(self._meters)
        journal.checkpointer.offer(self)

    def snapshot(self) -> Snapshot | None:
        if self._latest is None:
            return None
        through, state = self._latest
        meters = list(map(name_of, self._meters))
        return Snapshot(self._lane.name, self._anchor.seq, self._name, meters, state, through)

    def take_back(self, committed: int) -> None:
        if self._latest is not None and self._latest.through >= committed:
            self._latest = self._earlier


class Items(Protocol):
    """The items of a map whose work changes nothing but what `dump` returns."""

    def dump(self, index: int, output: Any) -> Json:
        """The state of an item that has finished."""

    def load(self, index: int, state: Json) -> Any:
        """Take a finished item as done, and return its output."""


class FinishedItems:
    """The snapshot of one map. It stands for the lanes that have finished without a failure."""

    def __init__(self, lane: Lane, group: str, opened: AnyEvent, items: Items) -> None:
        self._lane, self._group, self._opened, self._items = lane, group, opened, items
        found = lane.find_snapshot(opened, "items")
        self._states: list[Json] = list(found.state) if found else []
        self._outputs: list[tuple[int, Any]] = []
        self._meters = lane.scope.meters
        lane.scheduler.carried.keep(self._meters)

    def restore(self) -> Iterable[tuple[int, Any]]:
        return [(index, self._items.load(index, state)) for index, state in self._states]

    def add(self, index: int, output: Any) -> None:
        lane = self._lane
        if (journal := lane.scheduler.journal) is not None:
            self._outputs.append((index, output))
            journal.checkpointer.offer(self)

    def snapshot(self) -> Snapshot:
        self._states += [[index, self._items.dump(index, out)] for index, out in self._outputs]
        self._outputs = []
        name, anchor = self._lane.name, self._opened.seq
        meters = list(map(name_of, self._meters))
        return Snapshot(name, anchor, "items", meters, [*self._states], group=self._group)

    def take_back(self, committed: int) -> None:
        """A lane that has finished stays so, wherever its events go."""
