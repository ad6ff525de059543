"""What an observer is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..log import AnyEvent


@dataclass(eq=False)
class Tenure:
    """One process's hold on one run. Keep state under a weak reference to it, and none leaks."""

    # The log as it was found, or as a fork copied it. In a long run, finished passes of a loop are
    # left out, and so is all before a `ContinuedAsNew` but the head.
    earlier: Sequence[AnyEvent] = ()
    length: int = 0  # Of that log, with nothing left out.
    open_calls: Sequence[AnyEvent] = ()  # The intents that it leaves open.


class Committed(list[AnyEvent]):
    """The events of one commit. A fork's first commit holds those that it copied as well."""

    __slots__ = ("tenure",)

    def __init__(self, events: Sequence[AnyEvent], tenure: Tenure) -> None:
        super().__init__(events)
        self.tenure = tenure


Observer: TypeAlias = Callable[[Committed], None]
