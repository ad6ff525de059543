"""What may feed the work loop besides its own polling.

A dispatcher only gives hints. The store says which runs are due and who drives them, so a hint
that is lost makes a run late by one poll, and one that is repeated costs one query.
"""

from collections.abc import Collection
from typing import Protocol

QUEUE_LABEL = "queue"  # The label that puts a run in a named queue.
DEFAULT_QUEUE = "default"  # The queue of a run without that label.


class WorkLoop(Protocol):
    """A worker, as its dispatcher sees it."""

    @property
    def queues(self) -> Collection[str] | None:
        """The queues that it serves, or None for all."""

    async def wake(self) -> None:
        """Tell the worker to look for due runs.

        This returns only once the worker has had a free slot to look with. A busy worker so takes
        no further hints, and they go to idle ones.
        """


class Dispatcher(Protocol):
    @property
    def poll_seconds(self) -> float:
        """How often the worker must still poll the store, in case a hint is lost."""

    def check(self, loop: WorkLoop) -> None:
        """Raise `ConfigError` if this worker cannot be served. Called before it drives a run."""

    async def feed(self, loop: WorkLoop) -> None:
        """Call `wake` until cancelled. If this ends or raises, it is called again."""
