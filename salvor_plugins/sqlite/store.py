"""The store's methods, each one transaction or one query."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from salvor_core.specs import Commit, Refusal, RunQuery, RunRow, Store, StoreError, TextFolder

from .commits import SPAN, apply, span_of
from .connections import SMALL, Connections
from .database import Database
from .drivers import NOBODY, Drivers
from .listing import COLUMNS, find, read_labels, to_row
from .pairing import log_is_left

_FEW = 32  # The most commits in a group that may be written on the event loop.
_BODY = "CAST(body AS BLOB)"  # A body that someone edited with SQL has become text.
_HELD = "id = ? AND epoch = ? AND driver = ?"


class SqliteStore(Store):
    """A store in one file. `busy_timeout` is the seconds to wait for another process's write."""

    def __init__(self, path: str | os.PathLike[str], *, busy_timeout: float = 30.0) -> None:
        if os.fspath(path) == ":memory:":
            raise StoreError("A SQLite store needs a file. For a store in memory, use memory://.")
        try:
            # SQLite keeps its side files beside the file itself, and not beside a link to it.
            self.path = Path(os.path.realpath(os.path.expanduser(path)))
        except ValueError as error:
            raise StoreError(f"{path!r} cannot name a store: {error}.") from error
        self._busy_timeout = busy_timeout
        self._connections: Connections | None = None

    async def exists(self) -> bool:
        # A -wal file without its database counts, so that `open` can report the missing file.
        return os.path.exists(self.path) or log_is_left(os.path.realpath(self.path))

    async def open(self) -> None:
        if self._connections is None or self._connections.inherited:
            self._connections = Connections(self.path, self._busy_timeout)
        try:
            await asyncio.wrap_future(self._connections.ready)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        connections, self._connections = self._connections, None
        if connections is not None and not connections.inherited:
            await connections.close()

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        drivers = self._drivers
        return await asyncio.wrap_future(
            self._db.write_later(
                lambda db: apply(commits, drivers.join(), db), small=_is_small(commits)
            )
        )

    def append_now(self, commits: Sequence[Commit]) -> Sequence[Refusal | None] | None:
        connections = self._db
        me = connections.drivers.me
        if me is None or not _is_small(commits):
            return None
        done = connections.write_now(partial(apply, commits, me))
        return done[0] if done else None

    def open_text(self) -> TextFolder:
        return TextFolder(Path(f"{self.path}-text"), like=self.path)

    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        return await self._numbered("records", run_id, max(0, min(from_seq, SPAN)))

    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        drivers = self._drivers
        self._db.check_in_place()  # A worker must not go on polling a file that has been moved.
        return await self._db.read(lambda db: find(db, query, drivers))

    async def acquire(self, run_id: str) -> RunRow | None:
        connections, drivers = self._db, self._drivers
        taken: RunRow | None = None

        def take(db: Database) -> RunRow | None:
            nonlocal taken
            rows = db.rows(f"SELECT {COLUMNS} FROM runs WHERE id = ?", (run_id,))
            if not rows or (run := to_row(rows[0], drivers.alive)).driven:
                return None
            db.run(
                "UPDATE runs SET driver = ?, epoch = epoch + 1 WHERE id = ?",
                (drivers.join(), run_id),
            )
            taken = run._replace(epoch=run.epoch + 1, driven=True)
            return taken

        def give_back(db: Database) -> None:
            if taken is not None:
                _release(db, run_id, taken.epoch, drivers)

        try:
            # No sync is needed: only a power cut could undo this, and that ends the owner too.
            return await connections.write(take, sync=False, small=True)
        except asyncio.CancelledError:
            # The write may have happened, and the run must not stay with a caller that has gone.
            if connections is self._connections and not connections.inherited:
                connections.write_later(give_back, sync=False)
            raise

    async def release(self, run_id: str, epoch: int) -> None:
        drivers = self._drivers
        await self._db.write(
            lambda db: _release(db, run_id, epoch, drivers), sync=False, small=True
        )

    async def post(self, run_id: str, message: bytes) -> bool:
        def post(db: Database) -> bool:
            db.run(
                f"INSERT INTO mail SELECT key * {SPAN} + unread, ? FROM runs WHERE id = ?",
                (message, run_id),
            )
            update = "UPDATE runs SET unread = unread + 1, due_at = 0 WHERE id = ?"
            return db.run(update, (run_id,)) > 0

        return await self._db.write(post, small=len(message) <= SMALL)

    async def mail(self, run_id: str) -> Sequence[bytes]:
        return [message for _, message in await self._numbered("mail", run_id, 0)]

    async def claim(self, key: str) -> bytes | None:
        rows = await self._rows("SELECT key, value FROM claims WHERE key = ?", key)
        return rows[0][1] if rows else None

    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        query = "SELECT key, value FROM claims WHERE key > ? ORDER BY key LIMIT ?"
        return await self._rows(query, after, limit)

    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        known = "SELECT 1 FROM documents WHERE key = ?"
        new = await self._db.read(
            lambda db: [item for item in documents.items() if not db.rows(known, item[:1])]
        )
        if new:
            await self._db.write(
                lambda db: db.run_each("INSERT OR IGNORE INTO documents VALUES (?, ?)", new),
                small=len(new) <= _FEW and sum(len(body) for _, body in new) <= SMALL,
            )

    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        # No UTF-8 text holds the byte FF, so that ends the range.
        query = f"SELECT key, {_BODY} FROM documents WHERE key >= ?1 AND key < ?1 || x'FF'"
        return dict(await self._rows(query, prefix))

    async def delete(self, run_id: str, epoch: int) -> bool:
        connections, held = self._db, (run_id, epoch, self._drivers.me)

        def delete(db: Database) -> bool:
            rows = db.rows(f"SELECT key, labels FROM runs WHERE {_HELD}", held)
            if not rows:
                return False
            key, labels = rows[0][0], read_labels(rows[0][1])
            db.run("DELETE FROM runs WHERE key = ?", (key,))
            db.run("DELETE FROM records WHERE id BETWEEN ? AND ?", span_of(key))
            db.run("DELETE FROM mail WHERE id BETWEEN ? AND ?", span_of(key))
            db.run_each(
                "DELETE FROM labels WHERE name = ? AND value = ? AND run = ?",
                [(*label, key) for label in labels.items()],
            )
            db.run("UPDATE deleted SET highest_key = max(highest_key, ?)", (key,))
            return True

        deleted = await connections.write(delete)
        if deleted and connections is self._connections:
            await connections.shrink()
        return deleted

    @property
    def _db(self) -> Connections:
        connections = self._connections
        if connections is None or not connections.is_open:
            raise StoreError(f"The store {self.path} is not open. Await its open() first.")
        if connections.inherited:
            raise StoreError(
                f"The store {self.path} was opened before this process was forked, and belongs to"
                " the parent. Open it again in this process."
            )
        return connections

    @property
    def _drivers(self) -> Drivers:
        return self._db.drivers

    async def _rows(self, query: str, *values: object) -> list[tuple[Any, bytes]]:
        return await self._db.read(lambda db: db.rows(query, values))

    async def _numbered(self, table: str, run_id: str, first: int) -> list[tuple[int, bytes]]:
        return await self._rows(
            f"SELECT item.id % {SPAN}, {_BODY} FROM runs CROSS JOIN {table} AS item"
            f" WHERE runs.id = ? AND item.id >= key * {SPAN} + ? AND item.id < (key + 1) * {SPAN}"
            " ORDER BY item.id",
            run_id,
            first,
        )


def _release(db: Database, run_id: str, epoch: int, drivers: Drivers) -> None:
    db.run(f"UPDATE runs SET driver = {NOBODY} WHERE {_HELD}", (run_id, epoch, drivers.me))


def _is_small(commits: Sequence[Commit]) -> bool:
    if len(commits) > _FEW:
        return False
    size = 0
    for commit in commits:
        size += len(commit.record or b"") + len(commit.summary)
        for change in commit.claims:  # Each lands on a page of its own.
            size += 4096 + len(change.value or b"")
    return size <= SMALL
