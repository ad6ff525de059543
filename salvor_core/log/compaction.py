"""A log with its finished stretches left out, so that a replay does not grow with a run's age.

A loop whose state is data, such as a fold or an agent, takes a *snapshot* between two of its
passes. That stands for all that its lane, and the lanes under it, recorded since the loop began. A
replay runs the code from the top as ever, and compares every event that is kept; a loop that finds
its snapshot goes on from there. `ContinuedAsNew` stands for all that came before it.

    head  NodeEntered  pass 0 ... pass 999  pass 1000  Suspended      the log
    head  NodeEntered  [snapshot]           pass 1000  Suspended      compacted

What the events left out have added up to is kept beside the rest: the fold's `totals`, and what
the drive had `carried`, such as spending. A *checkpoint* is all of this, stored in a record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

from ..values import Json
from .events import CUSTODY_NOTES, NOTES, AnyEvent, event_of, row_of
from .state import RunState, parent_lane

VERSION = 1  # Of a checkpoint and the snapshots in it. One of another version is passed over.

_ALWAYS_KEPT = CUSTODY_NOTES | {"FormatChanged"}
UNASKED = NOTES | {"RunAbandoned"}  # No operation takes these in a replay.

SnapshotKey = tuple[str, int, str]  # A lane, its last event before the loop, and the loop's name.


class Snapshot:
    """A loop's state, and the events that it stands for.

    Those are the events after `anchor` and up to `through`. For a map it is instead the lanes of
    `group` whose items have finished: its `state` lists each one's index and result.
    """

    __slots__ = ("_state", "anchor", "group", "lane", "meters", "name", "through")

    def __init__(
        self,
        lane: str,
        anchor: int,
        name: str,
        meters: list[str],  # The budgets that its loop ran under.
        state: Json | Callable[[], Json],
        through: int = 0,
        group: str | None = None,
    ) -> None:
        self.lane, self.anchor, self.name, self.meters = lane, anchor, name, meters
        self.through, self.group, self._state = through, group, state

    @property
    def key(self) -> SnapshotKey:
        return self.lane, self.anchor, self.name

    @property
    def state(self) -> Json:
        """Few snapshots are ever read, so one may be given as a function that makes it."""
        if callable(self._state):
            self._state = self._state()
        return self._state

    def to_row(self) -> Json:
        return [
            self.lane,
            self.anchor,
            self.name,
            self.meters,
            self.state,
            self.through,
            self.group,
        ]


class CompactLog(list[AnyEvent]):
    """A run's events in order: all from `folded` on, and those before it that are needed."""

    def __init__(self, events: Iterable[AnyEvent] = ()) -> None:
        super().__init__(events)
        self.snapshots: dict[SnapshotKey, Snapshot] = {}
        self.folded, self.totals = 0, dict[str, Json]()  # `totals` count the events before it.
        self.base, self.carried = 0, dict[str, Json]()  # So does `carried`, for `base`.
        self.restart = 0  # The position of the `ContinuedAsNew` that a replay begins at.
        self.old_ends: dict[str, int] | None = None

    @property
    def length(self) -> int:
        return max(self.folded, self[-1].seq + 1 if self else 0)

    @property
    def skips(self) -> bool:
        """Whether a replay of it rests on snapshots."""
        return bool(self.snapshots)

    def is_whole_from(self, seq: int) -> bool:
        count = self.length - seq
        return count <= 0 or (count <= len(self) and self[-count].seq == seq)

    def plus(self, events: Iterable[AnyEvent] = ()) -> CompactLog:
        twin = CompactLog(self)
        vars(twin).update(vars(self))
        twin += events
        return twin

    def fold(self) -> RunState:
        state = RunState(takewhile(lambda event: event.seq < self.folded, self))
        if self.folded:
            state.restore(self.totals)
        for event in self[len(self) - (self.length - self.folded) :]:
            state.apply(event)
        return state

    def since_restart(self, state: RunState) -> CompactLog:
        """Without what came before the last `ContinuedAsNew`. `state` is the fold of this log."""
        if (restart := state.restart) is None or restart.seq <= self.restart:
            return self
        kept = (e for e in self if e.seq >= restart.seq or not e.seq or e.kind in _ALWAYS_KEPT)
        log = self._with(kept, state)
        log.snapshots = {
            k: each for k, each in self.snapshots.items() if each.anchor >= restart.seq
        }
        log.restart = restart.seq
        log.base, log.carried = restart.seq + 1, restart.payload.get("carried", {})
        return log

    def compact(
        self, state: RunState, taken: Iterable[Snapshot], carried: Callable[[CompactLog], Json]
    ) -> CompactLog:
        """Without what the snapshots stand for. `carried` is asked what the rest must be told."""
        log = self.since_restart(state)
        fresh = {
            each.key: each
            for each in taken
            if each.anchor >= log.restart
            and log.snapshots.get(each.key, each).through <= each.through
        }
        cuts = _Cuts(fresh.values())
        kept = (e for e in log if not cuts.cover(e.lane, e.seq) or e.kind in _ALWAYS_KEPT)
        compact = log._with(kept, state)
        snapshots = (log.snapshots | fresh).items()
        compact.snapshots = {key: each for key, each in snapshots if not cuts.enclose(each)}
        compact.base, compact.carried = state.next_seq, carried(compact)
        return compact

    def essentials(self) -> CompactLog:
        """What is still needed if the run is restarted."""
        log = CompactLog(event for event in self if not event.seq or event.kind in _ALWAYS_KEPT)
        log.old_ends = old_ends_of(self)
        return log

    def to_json(self) -> Json:
        rows = {"events": list(map(row_of, self))}
        rows["snapshots"] = [each.to_row() for each in self.snapshots.values()]
        return {**vars(self), **rows, "version": VERSION}

    @classmethod
    def from_json(cls, run_id: str, data: Json) -> CompactLog | None:
        if data["version"] != VERSION:
            return None
        log = cls(event_of(run_id, row) for row in data["events"])
        vars(log).update({name: data[name] for name in vars(log)})
        log.snapshots = {each.key: each for each in (Snapshot(*row) for row in data["snapshots"])}
        return log

    def _with(self, events: Iterable[AnyEvent], state: RunState) -> CompactLog:
        log = CompactLog(events)
        vars(log).update(vars(self), folded=state.next_seq, totals=state.totals())
        log.old_ends = old_ends_of(self)
        return log


class _Cuts:
    """What some snapshots stand for."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        self._own: dict[str, list[Snapshot]] = {}
        self._finished: set[str] = set()
        self._around: dict[str, list[Snapshot] | None] = {}  # By lane. None if it has finished.
        for each in snapshots:
            if each.group is None:
                self._own.setdefault(each.lane, []).append(each)
            else:
                self._finished.update(f"{each.group}.{index}" for index, _ in each.state)
        for lane, own in self._own.items():
            self._own[lane] = list(_outermost(own))

    def cover(self, lane: str, seq: int) -> bool:
        around = self._around[lane] if lane in self._around else self._find(lane)
        if around is None:
            return True
        for each in around:  # noqa: SIM110 (It runs for every event, and `any` is slower.)
            if each.anchor < seq <= each.through:
                return True
        return False

    def enclose(self, inner: Snapshot) -> bool:
        """Whether a replay will never reach this snapshot's loop."""
        return self.cover(inner.lane, inner.anchor)

    def _find(self, lane: str) -> list[Snapshot] | None:
        if lane not in self._around:
            outer = self._find(parent_lane(lane)) if lane else []
            finished = outer is None or lane in self._finished
            self._around[lane] = None if finished else [*(outer or ()), *self._own.get(lane, ())]
        return self._around[lane]


def _outermost(snapshots: list[Snapshot]) -> Iterator[Snapshot]:
    reached = -1
    for each in sorted(snapshots, key=lambda each: (each.anchor, -each.through)):
        if each.through > reached:
            reached = each.through
            yield each


def old_ends_of(events: Sequence[AnyEvent]) -> dict[str, int]:
    """Each lane's last event from before the run passed to today's format."""
    if isinstance(events, CompactLog) and events.old_ends is not None:
        return events.old_ends
    if not events or "format" in events[0].payload:
        return {}
    old = list(takewhile(lambda event: event.kind != "FormatChanged", events))
    # A deploy may still fix a lane's error, unless the whole run has failed because of it.
    passed_over = UNASKED - {"LaneFailed"} if old[-1].kind == "RunFailed" else UNASKED
    return {event.lane: event.seq for event in old if event.kind not in passed_over}
