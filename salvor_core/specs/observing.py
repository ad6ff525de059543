"""What an observer is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ..log import Event


@dataclass(eq=False)
class Tenure:
    """One process's hold on one run. Keep state under a weak reference to it, and none leaks."""

    earlier: Sequence[Event] = ()  # The log as it was found, or as a fork copied it.


class Committed(list[Event]):
    """The events of one commit. A fork's first commit holds those that it copied as well."""

    __slots__ = ("tenure",)

    def __init__(self, events: Sequence[Event], tenure: Tenure) -> None:
        super().__init__(events)
        self.tenure = tenure


Observer: TypeAlias = Callable[[Committed], None]
