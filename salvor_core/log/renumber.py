"""Moving events that are not committed yet to new positions."""

from collections.abc import Iterable

from ..values import Json
from .events import Event

_POSITION_FIELDS = ("seq", "wait", "after", "signal")


def renumber(events: Iterable[Event[Json]], start: int) -> None:
    """Number `events` from `start`, in place, keeping their references to one another."""
    moved: dict[int, int] = {}
    for seq, event in enumerate(events, start):
        moved[event.seq] = seq
        event.seq = seq
        changes = {
            name: moved[event.payload[name]]
            for name in _POSITION_FIELDS
            if event.payload.get(name) in moved
        }
        event.payload = event.payload | changes
