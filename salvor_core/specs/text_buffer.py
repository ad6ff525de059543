"""Where a store keeps the text of replies that are still being written, for other processes.

Each model call has one string of bytes, which only grows. Nothing here is synced or fenced, and any
of it may be lost at any time: the core checks what it reads, and the log has every reply anyway.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class TextKey(NamedTuple):
    """A model call, by the position of its intent."""

    run_id: str
    seq: int


class TextPiece(NamedTuple):
    key: TextKey
    position: int  # How many of the call's bytes come before `data`.
    data: bytes


class TextBuffer(ABC):
    """One driver's way to the text that all the drivers of a store share.

    Its methods are called many times a second, so they must not sync, block the event loop or
    hold up `Store.append`. They raise `StoreError` at once, and the core decides when to try again.
    """

    @abstractmethod
    async def write(self, pieces: Sequence[TextPiece]) -> None:
        """Add each piece to its call's bytes. After a failure, the same pieces are sent again."""

    @abstractmethod
    async def read(self, positions: Mapping[TextKey, int]) -> Mapping[TextKey, bytes]:
        """The bytes of each call from a position at which a piece ended, or from 0.

        Calls that have none are left out.
        """

    @abstractmethod
    async def keys(self, run_ids: Collection[str] | None = None) -> Collection[TextKey]:
        """The calls that have text, in these runs or in all."""

    @abstractmethod
    async def drop(self, keys: Collection[TextKey]) -> None:
        """Remove the text of these calls, if they have any."""

    async def aclose(self) -> None:  # noqa: B027
        """Let go of threads and connections. The text stays."""
