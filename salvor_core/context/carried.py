"""What a drive has added up from events, beside the fold: spending, and two notes about calls.

A compact log lacks some of those events, so it holds the sums as they were at its `base`. A replay
starts from them, and counts only the events from there on.
"""

from collections.abc import Iterable

from ..log import AnyEvent, CompactLog, RunState
from ..values import Json, canonical_json
from .meters import BudgetMeter


class Carried:
    """One for each drive, shared by all its lanes."""

    def __init__(self, log: CompactLog | None) -> None:
        self.base, saved = (log.base, log.carried) if log else (0, {})
        self.withheld: set[str] = set(saved.get("withheld", ()))  # Fields that outputs left out.
        # The keys of failed calls that may have happened.
        self.open_keys: dict[str, str] = dict(saved.get("open_keys", {}))
        self._saved: dict[str, Json] = dict(saved.get("meters", {}))  # Not yet made again.
        self._meters: set[BudgetMeter] = set()  # Those that snapshots leave events out of.

    def begin(self, meter: BudgetMeter, lane: str, after: AnyEvent, number: int) -> None:
        """Name a new meter by its place and its limits, and give it what it had counted."""
        meter.made_at = lane, after, f"{number} {canonical_json(meter.limits)}"
        if self._saved and (saved := self._saved.pop(name_of(meter), None)) is not None:
            meter.restore(saved, self.base)
            self._meters.add(meter)
        elif meter.whole_run:
            self._meters.add(meter)

    def keep(self, meters: Iterable[BudgetMeter]) -> None:
        self._meters.update(meters)

    def to_json(self, state: RunState, log: CompactLog | None = None) -> Json:
        """For this compact log. With none it is for a restart, which keeps only the run's meter."""
        places = {0} if log is None or not (self._meters or self._saved) else _places_in(log)
        meters = [
            meter for meter in self._meters if meter.made_at and meter.made_at[1].seq in places
        ]
        if log is not None:
            self._meters = set(meters)
        dormant = {name: each for name, each in self._saved.items() if _place(name) in places}
        calling_since = min((call.at for call in state.calls.values()), default=state.updated_at)
        parts: dict[str, Json] = {
            "withheld": sorted(self.withheld),
            "open_keys": dict(self.open_keys),
            "meters": dormant | {name_of(meter): meter.to_json(calling_since) for meter in meters},
        }
        return {name: part for name, part in parts.items() if part}


def name_of(meter: BudgetMeter) -> str:
    assert meter.made_at is not None
    lane, after, which = meter.made_at
    return f"{lane}@{after.seq}/{which}"


def _place(name: str) -> int:
    return int(name.rpartition("@")[2].partition("/")[0])


def _places_in(log: CompactLog) -> set[int]:
    """The events after which a replay of this log may make a meter."""
    skips = (each for each in log.snapshots.values() if each.group is None)
    return {event.seq for event in log} | {each.state["lane"]["last"][0] for each in skips}
