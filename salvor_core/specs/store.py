"""The contract of a store. It keeps bytes: encoding, chaining and every rule live in the core.

Each store object is one *driver*. It owns a run from creating or acquiring it until it releases
it, closes or dies. Every change of owner raises the run's *epoch*, and a commit names the epoch
it was made under, so a driver that has lost a run can write nothing more to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..values import SalvorError
from .text_buffer import TextBuffer


class StoreError(SalvorError):
    """The store failed. Raise this with the driver's own error as the cause."""

    code = "internal"


class StoreUnavailable(StoreError):
    """The store cannot be reached just now, and trying again may work."""


class Refusal(StoreError):
    """Why `append` turned one commit away. Refusals are returned, never raised."""


class RunExists(Refusal):
    """The commit creates a run whose id is taken."""


class Fenced(Refusal):
    """The run is gone or released, or its epoch or next position is not the commit's."""


class MailWaiting(Refusal):
    """The number of messages in the run's mailbox is not the number that the commit consumes."""


class ClaimTaken(Refusal):
    """A claim does not have the value that the commit expects."""

    def __init__(self, key: str) -> None:
        super().__init__(f"claim {key} has changed")
        self.key = key


class Listing(NamedTuple):
    """The fields that runs are searched by. They change rarely, so indexing them is cheap."""

    phase: str
    due_at: int | None  # Unix nanoseconds from which the run wants a driver; 0 is at once.
    waiting: bool  # Whether it has open waits or writes in doubt, or is held.


class ClaimChange(NamedTuple):
    """Set a claim to `value`, or remove it if that is None.

    With `guarded`, the claim must hold `expected` now, where None means that it does not exist.
    """

    key: str
    value: bytes | None
    guarded: bool = False
    expected: bytes | None = None


@dataclass(slots=True)
class Commit:
    """Everything that one append changes in one run: all of it happens, or none."""

    run_id: str
    epoch: int  # 0 creates the run, owned by this driver at epoch 1.
    seq: int  # The run's next position must be this, and the record is kept under it.
    next_seq: int  # The run's next position afterwards.
    record: bytes | None  # None if the commit holds no events.
    summary: bytes  # Replaces the run's summary.
    listing: Listing | None = None  # None leaves it as it is. Always given with epoch 0.
    labels: Mapping[str, str] | None = None  # Given with epoch 0 only; they never change.
    mail: int = 0  # The mailbox must hold exactly this many messages, and is emptied.
    claims: Sequence[ClaimChange] = ()  # Applied in order.
    release: bool = False  # Give the run up as well.

    @property
    def is_step(self) -> bool:
        """Whether it only adds a record, as most do. A store may have a quicker way for those."""
        return bool(self.record) and not (self.listing or self.mail or self.claims or self.release)


class RunRow(NamedTuple):
    run_id: str
    position: int  # Rises with each run that is created.
    epoch: int
    next_seq: int
    driven: bool  # Whether a driver that is still alive owns it.
    unread: int  # Messages in its mailbox.
    listing: Listing
    labels: Mapping[str, str]
    summary: bytes


@dataclass(slots=True)
class RunQuery:
    """A search for runs. A run must meet every condition that is set."""

    run_id: str | None = None
    phases: Sequence[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    without_labels: Sequence[tuple[str, str | None]] = ()  # None stands for any value.
    waiting: bool = False  # Only runs whose listing is `waiting`.
    with_mail: bool = False  # Only runs with unread mail.
    due_by: int | None = None  # Only runs with `due_at` at or before this, and no live driver.
    after: int | None = None  # Only runs beyond this position, in the order asked for.
    newest_first: bool = False
    limit: int | None = None


class RunHead(Protocol):
    """The fields of a stored run that a commit is checked against."""

    @property
    def owner(self) -> object: ...
    @property
    def epoch(self) -> int: ...
    @property
    def next_seq(self) -> int: ...
    @property
    def unread(self) -> int: ...


def refusal_for(
    commit: Commit, driver: object, run: RunHead | None, claims: Mapping[str, bytes | None]
) -> Refusal | None:
    """Why `driver` may not make this commit, given the stored run and claims. None if it may."""
    if commit.epoch == 0:
        if run is not None:
            return RunExists(f"run {commit.run_id} exists already")
    elif run is None or (run.owner, run.epoch, run.next_seq) != (driver, commit.epoch, commit.seq):
        return Fenced(f"run {commit.run_id} is not held at epoch {commit.epoch}, seq {commit.seq}")
    if commit.mail != (run.unread if run else 0):
        return MailWaiting(f"run {commit.run_id} has mail")
    changed: dict[str, bytes | None] = {}
    for key, value, guarded, expected in commit.claims:
        if guarded and changed.get(key, claims.get(key)) != expected:
            return ClaimTaken(key)
        changed[key] = value
    return None


class Store(ABC):
    """Subclass this, then check it with `salvor_core.testing.StoreContract`.

    Methods may be called concurrently, from one event loop. Failures raise `StoreError`.
    """

    async def exists(self) -> bool:
        """False if `open` would create the storage. Optional, and may be asked before `open`."""
        return True

    leases = False  # True if a run can be taken from a driver that is alive but has gone quiet.

    async def open(self) -> None:  # noqa: B027
        """Connect, and create or check the storage. Called before anything else."""

    async def close(self) -> None:  # noqa: B027
        """Give up every run that this driver owns. `open` may be called again afterwards."""

    @abstractmethod
    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        """Apply commits, each for a different run, and sync them to disk before returning.

        Returns None or a refusal for each; one refusal does not affect the others. Check in this
        order: `RunExists` or `Fenced`, then `MailWaiting`, then `ClaimTaken`. If this raises, the
        core reads the log to find out what landed.
        """

    def append_now(self, commits: Sequence[Commit]) -> Sequence[Refusal | None] | None:
        """`append` without leaving the event loop, or None if that could stall it. Optional."""
        return None

    def open_text(self) -> TextBuffer | None:
        """A new way to the store's buffer for streamed text, which the caller closes. Optional.

        Without one, other processes get each reply in one piece. It is asked for each time that a
        runtime opens, so connect only on first use.
        """
        return None

    @abstractmethod
    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        """`(seq, record)` for each record kept at or after `from_seq`, in order."""

    @abstractmethod
    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        """The runs that match, by position. This reads no records."""

    @abstractmethod
    async def acquire(self, run_id: str) -> RunRow | None:
        """Take the run and raise its epoch by one. Returns its row as it then stands.

        Returns None if there is no such run, or if a live driver owns it, even this one.
        """

    @abstractmethod
    async def release(self, run_id: str, epoch: int) -> None:
        """Give the run up as a crash would, changing nothing else. A stale epoch does nothing."""

    async def lingering(self, run_id: str) -> bool:
        """Whether a driver that this run was taken from may still be running.

        Only a store that takes runs from slow or frozen drivers needs to answer. Such a driver
        calls `release` with its stale epoch once it has stopped. Silence, or a lost
        connection, does not show that it has.
        """
        return False

    async def lingering_at(self, run_id: str, seq: int) -> bool:
        """`lingering`, counting only drivers that lost the run after event `seq` was committed.

        Optional. It keeps a driver that is never heard of again from holding up later writes.
        """
        return await self.lingering(run_id)

    @abstractmethod
    async def post(self, run_id: str, message: bytes) -> bool:
        """Durably add to a run's mailbox and set its `due_at` to 0. False if there is no run."""

    @abstractmethod
    async def mail(self, run_id: str) -> Sequence[bytes]:
        """The run's unread messages, oldest first."""

    @abstractmethod
    async def claim(self, key: str) -> bytes | None:
        """The value of a claim, if it exists."""

    @abstractmethod
    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        """The first `limit` claims whose keys come after `after`, in order of code point."""

    @abstractmethod
    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        """Durably keep each document whose key is new."""

    @abstractmethod
    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        """The documents whose keys start with `prefix`."""

    @abstractmethod
    async def delete(self, run_id: str, epoch: int) -> bool:
        """Remove a run held at this epoch, with its records and mail, and free their space.

        Claims and documents stay. Returns False, having changed nothing, on a stale epoch.
        """
