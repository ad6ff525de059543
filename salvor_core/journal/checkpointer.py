"""Keeps an owned log compact in memory, and says when a commit should carry a checkpoint.

A checkpoint is stored only if it at least halves what a resume reads, and is at most a quarter of
the bytes recorded since the last. One is tried soon if the run is about to rest, since that is when
the next resume begins, and otherwise seldom.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from ..log import INTENTS, AnyEvent, CompactLog, RunState, Snapshot, pack
from ..values import Json
from .loading import Backlog
from .weighing import MOST_WEIGHT, weight_of_events

BEFORE_A_REST, WHILE_BUSY = 64, 4096  # Events between two tries.
GAIN, SHARE = 2, 4  # The half and the quarter.

_MOST_EVENTS, _MOST_BYTES = 20_000, 32 * 2**20  # A log that compacts to more is not kept.
_EVENTS_PER_WAIT = 8
_HEADER_BYTES = 48

Carried = Callable[[CompactLog], Json]


class SnapshotSource(Protocol):
    """A loop that has taken a snapshot, or several."""

    def snapshot(self) -> Snapshot | None:
        """Its latest."""

    def take_back(self, committed: int) -> None:
        """Forget any that rests on events from this position on."""


class _Attempt(NamedTuple):
    """What a commit in flight will change if it lands."""

    log: CompactLog
    sources: dict[Hashable, SnapshotSource]
    size: int  # Of the checkpoint that was made, or 0.
    stored: bool


class Checkpointer:
    """`log` has the events that are committed, unless it has been `given_up` as too large."""

    def __init__(self, log: CompactLog, backlog: Backlog, latest: int | None) -> None:
        self.log, self.latest, self.given_up = log, latest, False
        self._events, self._bytes, self._next_try, self._last_size = backlog
        self._held, self._most_held = backlog.bytes, _MOST_BYTES  # Stored bytes that `log` keeps.
        self._sources: dict[Hashable, SnapshotSource] = {}
        self._attempt: _Attempt | None = None

    @property
    def backlog(self) -> Backlog:
        return Backlog(self._events, self._bytes, self._next_try, self._last_size)

    def inherit(self, earlier: Backlog) -> None:
        self._events, self._bytes, self._next_try, self._last_size = self.backlog.plus(earlier)

    def offer(self, source: SnapshotSource) -> None:
        if not self.given_up:
            self._sources[id(source)] = source

    def prepare(
        self, events: Sequence[AnyEvent], state: RunState, carried: Carried
    ) -> bytes | None:
        """The checkpoint for the commit of these events, if it should have one."""
        behind = self._events + len(events)
        gap = BEFORE_A_REST if state.waits or state.terminal else WHILE_BUSY
        if self.given_up:  # Nothing before a restart is needed, so the log can begin again.
            if state.restart is None or state.restart.seq < events[0].seq:
                return None
        elif behind < self._next_try + gap and self._held < self._most_held:
            return None
        sources, self._sources = self._sources, {}
        log, data = self.log.plus(events), None
        if sources or log.snapshots or state.restart:
            log = log.compact(state, _snapshots_of(sources), carried)
            if GAIN * len(log) <= behind and SHARE * self._last_size <= self._bytes:
                data = pack(log.to_json())
        stored = data is not None and SHARE * (len(data) + _HEADER_BYTES) <= self._bytes
        self._attempt = _Attempt(log, sources, len(data or b""), stored)
        return data if stored else None

    def committed(self, events: Sequence[AnyEvent], size: int) -> None:
        self._events, self._bytes = self._events + len(events), self._bytes + size
        if self._attempt is not None:
            self._adopt(self._attempt, events, size)
        elif not self.given_up:
            self.log += events
            self._held += size

    def refused(self) -> None:
        if (attempt := self._attempt) is not None:
            self._sources, self._attempt = attempt.sources | self._sources, None

    def take_back(self, committed: int) -> None:
        """The events from this position on are being renumbered or dropped."""
        for source in self._sources.values():
            source.take_back(committed)

    def give_up(self) -> None:
        self.given_up, self._sources = True, {}
        self.log = self.log.essentials()

    def final(self, state: RunState, carried: Carried | None) -> CompactLog | None:
        """The log to cache. Its snapshots are made now, so that it keeps no code alive."""
        if self.given_up or state.terminal is not None:
            return None
        log = self.log.since_restart(state)
        if carried is not None and (self._sources or self._has_uncounted_calls(state)):
            log = log.compact(state, _snapshots_of(self._sources), carried)
        for snapshot in log.snapshots.values():
            _ = snapshot.state
        return log

    def _has_uncounted_calls(self, state: RunState) -> bool:
        """Branches that wait can be passed over only once their calls have been `carried`."""
        later = takewhile(lambda event: event.seq >= self.log.base, reversed(self.log))
        has_branches = len(state.waits) > 1 and self.log[0].kind == "GraphRunStarted"
        return has_branches and any(event.kind in INTENTS for event in later)

    def _adopt(self, attempt: _Attempt, events: Sequence[AnyEvent], size: int) -> None:
        log, self._attempt, self.given_up = attempt.log, None, False
        self._held = (self._held + size) * len(log) // (len(self.log) + len(events))
        self._most_held = max(_MOST_BYTES // 2, self._held) * 2
        self.log, self._last_size = log, attempt.size or self._last_size
        if attempt.stored:
            self.latest, self._events, self._bytes = events[0].seq, len(log), 0
        self._next_try = self._events + max(len(log), 0 if attempt.stored else self._events // 4)
        waits = sum(event.kind == "Suspended" for event in log)
        too_many = len(log) > _MOST_EVENTS + _EVENTS_PER_WAIT * waits
        if too_many or self._held > _MOST_BYTES or weight_of_events(log) > MOST_WEIGHT:
            self.give_up()


def _snapshots_of(sources: dict[Hashable, SnapshotSource]) -> list[Snapshot]:
    return [snapshot for each in sources.values() if (snapshot := each.snapshot()) is not None]
