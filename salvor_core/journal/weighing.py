"""About how much memory events take. Their stored size is no guide, since records are deflated."""

from collections.abc import Sequence

from ..log import AnyEvent, CompactLog
from ..values import Json, serialize_recorded

MOST_WEIGHT = 128 * 2**20  # For the cache as a whole, and for the log of one run that is driven.

_EVENT, _OBJECT, _MEMBER = 150, 180, 50  # What Python adds to the text of each, in bytes.
_AT_ONCE = 250


def weight_of_events(events: Sequence[AnyEvent]) -> int:
    """It stops counting past `MOST_WEIGHT`."""
    weight = len(events) * _EVENT
    for start in range(0, len(events), _AT_ONCE):
        if weight <= MOST_WEIGHT:
            weight += _weight_of([event.payload for event in events[start : start + _AT_ONCE]])
    return weight


def weight_of_log(log: CompactLog) -> int:
    return weight_of_events(log) + _weight_of([each.state for each in log.snapshots.values()])


def _weight_of(value: Json) -> int:
    text = serialize_recorded(value)
    return len(text) + text.count(b"{") * _OBJECT + text.count(b",") * _MEMBER
