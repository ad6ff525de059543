"""Where database work runs: on the event loop while it is sure to be brief, else on a thread.

There is one writer, shared in turn by the loop and its thread, and a reader for each side.
A cancelled caller's work either never starts or runs to its end.
"""

import asyncio
import random
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from time import monotonic, sleep
from typing import Any, TypeVar

from .files import connect, explain, is_busy, open_writer, transaction

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

BRIEF = 0.002  # Seconds for which the event loop may be held.
SMALL = 128 * 1024  # Bytes that may be moved in that time.
_FAILURES = (sqlite3.Error, OSError, OverflowError, ValueError)


class Connections:
    _writer: sqlite3.Connection
    _loop_reader: sqlite3.Connection
    _thread_reader: sqlite3.Connection

    def __init__(self, path: Path, patience: float) -> None:
        self._path, self._patience = path, patience
        self._write_thread = ThreadPoolExecutor(1, "salvor-sqlite-write")
        self._read_thread = ThreadPoolExecutor(1, "salvor-sqlite-read")
        self._writes: set[Future[Any]] = set()
        self._commit_time = BRIEF  # A moving average. The disk has yet to show that it is quick.
        self._read_deadline = 0.0
        self._opened = ExitStack()
        self.ready = self._write_thread.submit(self._patiently, self._open)

    async def close(self, finally_: Callable[[], None]) -> None:
        def close() -> None:
            self._read_thread.shutdown()
            try:
                self._opened.close()
            finally:
                finally_()

        closed = self._write_thread.submit(close)
        self._write_thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def write_now(self, work: Work[T], *, sync: bool = True) -> tuple[T] | None:
        """Make a small transaction in place, unless that could stall the event loop."""
        if self._writes or self._commit_time >= BRIEF:
            return None
        try:
            return (self._transact(work, sync, small=True),)
        except _FAILURES as error:
            if is_busy(error):
                return None
            raise explain(error, self._path) from error

    def write_later(self, work: Work[T], *, sync: bool = True, small: bool = False) -> Future[T]:
        """Queue a transaction for the writer's thread. They are made in order."""
        return self.on_writer(lambda _: self._transact(work, sync, small))

    def on_writer(self, work: Work[T]) -> Future[T]:
        future = self._write_thread.submit(self._patiently, lambda: work(self._writer))
        self._writes.add(future)
        future.add_done_callback(self._writes.discard)
        return future

    async def write(self, work: Work[T], *, sync: bool = True, small: bool = False) -> T:
        if small and (done := self.write_now(work, sync=sync)):
            return done[0]
        return await asyncio.wrap_future(self.write_later(work, sync=sync, small=small))

    async def read(self, work: Work[T]) -> T:
        """Try in place. SQLite stops a slow or large read, which starts again on a thread."""
        self._read_deadline = monotonic() + BRIEF
        try:
            return work(self._loop_reader)
        except _FAILURES:
            future = self._read_thread.submit(self._patiently, lambda: work(self._thread_reader))
        return await asyncio.wrap_future(future)

    def _open(self) -> None:
        self._writer = self._opened.enter_context(closing(open_writer(self._path)))
        self._thread_reader = self._opened.enter_context(closing(connect(self._path)))
        self._loop_reader = self._opened.enter_context(closing(connect(self._path)))
        self._loop_reader.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, SMALL)
        self._loop_reader.set_progress_handler(lambda: monotonic() > self._read_deadline, 200)

    def _transact(self, work: Work[T], sync: bool, small: bool) -> T:
        db, started = self._writer, monotonic()
        try:
            if not sync:
                db.execute("PRAGMA synchronous = NORMAL")
            with transaction(db):
                result = work(db)
        finally:
            if not sync:
                db.execute("PRAGMA synchronous = FULL")
        if sync and small:  # The cap lets a few quick commits make up for one very slow one.
            self._commit_time += (min(monotonic() - started, 16 * BRIEF) - self._commit_time) / 8
        return result

    def _patiently(self, attempt: Callable[[], T]) -> T:
        """SQLite's own waiting backs off so far that a busy neighbour could starve this writer."""
        started = monotonic()
        while True:
            try:
                return attempt()
            except _FAILURES as error:
                waited = monotonic() - started
                if not is_busy(error) or waited >= self._patience:
                    raise explain(error, self._path) from error
            sleep(random.uniform(0, 0.002 if waited < 1 else 0.01))
