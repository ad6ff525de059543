"""Branches of a graph that wait for a person, and are not replayed until the answer comes.

A graph's branches share no variables, so a drive may pass over the events of one that has nothing
to do. When its wait closes, that lane *catches up*: it replays its own events while the others are
live. Its calls must have been counted already, in what the log has `carried`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ...log import INTENTS, OUTCOMES, AnyEvent, CompactLog, Cursor, Opening, wait_kind

MANY_WAITS = 16  # With fewer, replaying them all costs less than choosing.

_QUESTIONS = ("gate", "approval")
_CALLS = {*INTENTS, *OUTCOMES}
# Replaying these changes nothing outside their lane.
_PRIVATE = {
    *("LaneStarted", "NodeEntered", "NodeExited", "NodeSkipped", "BranchTaken", "Decided"),
    *("MapIterationStarted", "NowObserved", "Resumed", "WaitExpired", "HistoryShortened"),
}


class Dormant:
    """The lanes of one drive that may be passed over, and their events."""

    def __init__(
        self, log: CompactLog, cursor: Cursor, waits: Iterable[Opening], answered: Collection[int]
    ) -> None:
        self._cursor, ends = cursor, cursor.lane_ends
        self._events: dict[str, list[AnyEvent]] = {
            wait.lane: []
            for wait in waits
            if ends.get(wait.lane) == wait.seq and wait.seq not in answered
        }
        self._last_calls: dict[str, int] = {}
        for event in log:
            if (own := self._events.get(event.lane)) is not None:
                own.append(event)
                if event.kind in _PRIVATE:
                    continue
                if event.kind in _CALLS and event.seq < log.base:
                    self._last_calls[event.lane] = event.seq
                elif event.kind != "Suspended" or wait_kind(event) not in _QUESTIONS:
                    del self._events[event.lane]
        self._by_group: dict[str, list[str]] = {}
        for lane in self._events:
            self._by_group.setdefault(lane.rpartition(".")[0], []).append(lane)

    def pass_over(self, group: str, counted: float) -> set[int]:
        """Leave out a map's lanes whose calls came before `counted`, and return their indexes."""
        lanes = self._by_group.pop(group, ())
        lanes = [lane for lane in lanes if self._last_calls.get(lane, -1) < counted]
        self._cursor.pass_over(lanes)
        return {int(lane[len(group) + 1 :]) for lane in lanes}

    def events_of(self, lane: str) -> Sequence[AnyEvent]:
        return self._events.pop(lane)
