"""What may feed the work loop besides its own polling.

A dispatcher only gives hints. The store says which runs are due and who drives them, so a hint
that is lost makes a run late by one poll, and one that is repeated costs one query.
"""

from collections.abc import Collection, Mapping
from typing import Protocol

QUEUE_LABEL = "queue"  # The label that puts a run in a named queue.
DEFAULT_QUEUE = "default"  # The queue of a run without that label.


class WorkLoop(Protocol):
    """A worker, as its dispatcher sees it."""

    @property
    def queues(self) -> Collection[str] | None:
        """The queues that it serves, or None for all."""

    @property
    def schedules(self) -> Mapping[str, str]:
        """The cron expression of each schedule, by name."""

    async def wake(self) -> None:
        """Have it look for due runs. Returns once it has had room to, so hints go to the idle."""

    async def tick(self, schedule: str, at: int) -> None:
        """Start a schedule's run for this Unix second, unless some worker has done so."""


class Dispatcher(Protocol):
    @property
    def poll_seconds(self) -> float:
        """How often a worker that has this dispatcher still needs to look for itself."""

    def check(self, loop: WorkLoop) -> None:
        """Raise `ConfigError` if the loop cannot be fed. Called before it drives anything."""

    async def feed(self, loop: WorkLoop) -> None:
        """Call `wake` and `tick` until cancelled. If this ends or raises, it is called again."""
