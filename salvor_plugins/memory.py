"""`memory://`: a store for tests, which lasts as long as its object."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence

from salvor_core.specs import (
    Commit,
    Refusal,
    RunQuery,
    RunRow,
    Store,
    TextBuffer,
    TextKey,
    TextPiece,
    hookimpl,
)

__all__ = ["MemoryStore"]


@hookimpl
def salvor_open_store(url: str) -> Store | None:
    return MemoryStore() if url.startswith("memory://") else None


class MemoryStore(Store):
    """Its data outlives `close`, and can still be read then. Use it from one thread at a time."""

    def __init__(self) -> None:
        from salvor_core.specs import Tables  # Here, since every start imports this module.

        self._tables = Tables()
        self._text = _MemoryText()
        self._closed: set[str] = set()
        self._name = os.urandom(8).hex()

    def another_driver(self) -> MemoryStore:
        """A store over the same data, as a second process would have."""
        other = MemoryStore()
        other._tables, other._text, other._closed = self._tables, self._text, self._closed
        return other

    def crash(self) -> None:
        """Lose every run at once, as a killed process would."""
        self._closed.add(self._name)
        self._name = os.urandom(8).hex()

    async def close(self) -> None:
        self.crash()

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        return self._tables.append(commits, self._name)

    def append_now(self, commits: Sequence[Commit]) -> Sequence[Refusal | None] | None:
        return self._tables.append(commits, self._name)

    def open_text(self) -> TextBuffer:
        return self._text

    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        return self._tables.read(run_id, from_seq)

    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        return self._tables.runs(query, self._alive)

    async def acquire(self, run_id: str) -> RunRow | None:
        return self._tables.acquire(run_id, self._name, self._alive)

    async def release(self, run_id: str, epoch: int) -> None:
        self._tables.release(run_id, epoch, self._name)

    async def post(self, run_id: str, message: bytes) -> bool:
        return self._tables.post(run_id, message)

    async def mail(self, run_id: str) -> Sequence[bytes]:
        return self._tables.mail(run_id)

    async def claim(self, key: str) -> bytes | None:
        return self._tables.claim(key)

    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        return self._tables.claims_after(after, limit)

    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        self._tables.put_documents(documents)

    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        return self._tables.documents(prefix)

    async def delete(self, run_id: str, epoch: int) -> bool:
        return self._tables.delete(run_id, epoch, self._name)

    def _alive(self, driver: str) -> bool:
        return driver not in self._closed


class _MemoryText(TextBuffer):
    def __init__(self) -> None:
        self._calls: dict[TextKey, bytearray] = {}

    async def write(self, pieces: Sequence[TextPiece]) -> None:
        for key, position, data in pieces:
            kept = self._calls.setdefault(key, bytearray())
            kept[position:] = bytes(max(position - len(kept), 0)) + data

    async def read(self, positions: Mapping[TextKey, int]) -> Mapping[TextKey, bytes]:
        found = {key: self._calls.get(key, b"")[start:] for key, start in positions.items()}
        return {key: bytes(data) for key, data in found.items() if data}

    async def keys(self, run_ids: Collection[str] | None = None) -> Collection[TextKey]:
        return [key for key in self._calls if run_ids is None or key.run_id in run_ids]

    async def drop(self, keys: Collection[TextKey]) -> None:
        for key in keys:
            self._calls.pop(key, None)
