"""Where database work runs: on the event loop while it is sure to be brief, else on a thread.

One connection writes, and the event loop and the writer thread take turns with it. Two more read,
one for the loop and one for the reader thread. If a caller is cancelled, its work either never
starts or runs to its end.

A connection must not live on in a forked child. SQLite would believe that it has the parent's
locks there, also for a store that the child opens itself. So a fork waits until no connection is
at work, and the child closes them all at once.
"""

import asyncio
import os
import random
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any, TypeVar

from salvor_core.specs import StoreError

from . import handles
from .database import FAILURES, Database, InUse, explain, is_busy
from .drivers import Drivers
from .files import Files

T = TypeVar("T")
Work = Callable[[Database], T]

BRIEF = 0.002  # Seconds for which the event loop may be held.
SMALL = 128 * 1024  # Bytes that may be moved in that time.
_SLOW = 16 * BRIEF  # No commit counts as slower than this in the moving average.
_MOMENT = 1.0  # Seconds to wait for another process where waiting longer is unlikely to help.


class Connections:
    """The open connections of one store, and the threads that use them."""

    _files: Files
    drivers: Drivers

    def __init__(self, path: Path, busy_timeout: float) -> None:
        self.inherited = False  # True in a forked child, where nothing here may be used.
        self._path, self._busy_timeout = path, busy_timeout
        self._write_thread = ThreadPoolExecutor(1, "salvor-sqlite-write")
        self._read_thread = ThreadPoolExecutor(1, "salvor-sqlite-read")
        self._writes: set[Future[Any]] = set()
        self._commit_time = BRIEF  # A moving average. The disk has yet to show that it is quick.
        self._read_deadline = 0.0
        self.is_open = False
        # Held while the writer, the thread's reader and the loop's reader are at work.
        self._writing, self._reading, self._reading_in_place = (threading.RLock() for _ in range(3))
        with _registry:
            _all.add(self)
        self.ready = self._write_thread.submit(self._retry_while_busy, self._writing, self._open)

    async def close(self) -> None:
        closed = self._write_thread.submit(self._close)
        self._write_thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))

    def write_now(self, work: Work[T], *, sync: bool = True) -> tuple[T] | None:
        """Make a small transaction on the event loop. None if that could stall the loop."""
        if self._writes or self._commit_time >= BRIEF:
            return None
        try:
            with self._writing:
                return (self._transact(work, sync, True),)
        except FAILURES as error:
            if is_busy(error):
                return None
            raise explain(error, self._path) from error

    def write_later(self, work: Work[T], *, sync: bool = True, small: bool = False) -> Future[T]:
        """Queue a transaction for the writer's thread. They are made in order."""
        return self._on_writer(lambda: self._transact(work, sync, small))

    async def write(self, work: Work[T], *, sync: bool = True, small: bool = False) -> T:
        if small and (done := self.write_now(work, sync=sync)):
            return done[0]
        return await asyncio.wrap_future(self.write_later(work, sync=sync, small=small))

    async def shrink(self) -> None:
        await asyncio.wrap_future(self._on_writer(self._files.shrink))

    async def read(self, work: Work[T]) -> T:
        """Try on the event loop. SQLite stops a slow or large read, and a thread then redoes it."""
        self._read_deadline = monotonic() + BRIEF
        try:
            with self._reading_in_place:
                return work(self._files.loop_reader)
        except FAILURES:
            future = self._read_thread.submit(
                self._retry_while_busy, self._reading, lambda: work(self._files.thread_reader)
            )
        return await asyncio.wrap_future(future)

    def check_in_place(self) -> None:
        try:
            self._files.check_in_place()
        except OSError as error:
            raise explain(error, self._path) from error

    def pause(self, until_closed: ExitStack) -> None:
        for lock in (self._writing, self._reading, self._reading_in_place):
            until_closed.enter_context(lock)

    def disown(self) -> None:
        """Close in a forked child. The parent's file lock keeps SQLite from touching the log."""
        self.inherited = True
        if self.is_open:
            self._files.close_databases()

    def _open(self) -> None:
        self._files = Files(self._path)
        self.drivers = self._files.drivers
        self._files.loop_reader.keep_brief(SMALL, lambda: monotonic() > self._read_deadline)
        self.is_open = True

    def _close(self) -> None:
        self._read_thread.shutdown()
        try:
            if self.is_open:
                with suppress(StoreError):  # The commits are safe in the log.
                    self._retry_while_busy(self._writing, self._files.make_whole, _MOMENT)
                with ExitStack() as paused:
                    self.pause(paused)
                    self.is_open = False
                    self._files.close()
        finally:
            with _registry:
                _all.discard(self)

    def _on_writer(self, attempt: Callable[[], T]) -> Future[T]:
        future = self._write_thread.submit(self._retry_while_busy, self._writing, attempt)
        self._writes.add(future)
        future.add_done_callback(self._writes.discard)
        return future

    def _transact(self, work: Work[T], sync: bool, small: bool) -> T:
        files = self._files
        if not sync:
            try:
                files.writer.run("PRAGMA synchronous = NORMAL")
                return files.transact(work, small)
            finally:
                files.writer.run("PRAGMA synchronous = FULL")
        started = monotonic()
        result = files.transact(work, small)
        if small:
            took = monotonic() - started
            # The cap lets a few quick commits make up for one very slow one.
            self._commit_time += ((took if took < _SLOW else _SLOW) - self._commit_time) / 8
        return result

    def _retry_while_busy(
        self, lock: "threading.RLock", attempt: Callable[[], T], at_most: float = float("inf")
    ) -> T:
        """Used in place of SQLite's busy handler, whose long pauses let others starve us."""
        started, timeout = monotonic(), min(self._busy_timeout, at_most)
        while True:
            try:
                with lock:
                    return attempt()
            except InUse:
                if (waited := monotonic() - started) >= min(timeout, _MOMENT):
                    raise
            except FAILURES as error:
                waited = monotonic() - started
                if not is_busy(error) or waited >= timeout:
                    raise explain(error, self._path) from error
            sleep(random.uniform(0, 0.002 if waited < 1 else 0.01))


_all: set[Connections] = set()
_registry = threading.RLock()
_forking = ExitStack()


def _before_fork() -> None:
    _registry.acquire()
    for connections in _all:
        connections.pause(_forking)
    _forking.enter_context(handles.mutex)


def _after_fork() -> None:
    _forking.close()
    _registry.release()


def _after_fork_in_child() -> None:
    try:
        while _all:
            _all.pop().disown()
    finally:
        handles.drop_inherited()
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
