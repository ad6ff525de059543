"""Who is alive. A driver holds an exclusive SQLite lock on an empty file named for its number.

The system drops that lock as the process ends, so no timeout is needed. SQLite's locks are
portable, are not inherited by a forked child, and hold between connections of one process.
A number is used once, so a driver that is found dead stays dead.
"""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from .files import connect, create_private, is_busy, transaction

NOBODY = 0


class Drivers:
    def __init__(self, database: Path) -> None:
        self.me: int | None = None  # Until this driver first wants a run.
        self.dead = {NOBODY}
        self._folder = Path(f"{database}-drivers")
        self._lock: sqlite3.Connection | None = None

    def join(self) -> int:
        """This driver's number, with its lock held."""
        if self.me is None:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            for name in os.listdir(self._folder):
                if re.fullmatch("[0-9a-f]{16}", name):
                    self._probe(self._folder / name)
        while self.me is None:
            self._try_to_join(int.from_bytes(os.urandom(7)) + 1)
        return self.me

    def leave(self) -> None:
        if self._lock is not None and self.me is not None:
            self._lock.close()
            with suppress(OSError):
                self._file(self.me).unlink()
            self._lock = self.me = None

    def alive(self, driver: int) -> bool:
        if driver in self.dead:
            return False
        if driver == self.me or self._probe(self._file(driver)):
            return True
        self.dead.add(driver)
        return False

    def _file(self, driver: int) -> Path:
        return self._folder / f"{driver:016x}"

    def _try_to_join(self, number: int) -> None:
        """A probe may remove the file before it is locked, and then another number is tried."""
        file = self._file(number)
        create_private(file)
        lock = None
        try:
            lock = connect(file)
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            if file.exists():
                self.me, self._lock = number, lock
        except sqlite3.Error as error:
            if not is_busy(error) and file.exists():
                raise
        finally:
            if lock is not None and lock is not self._lock:
                lock.close()

    def _probe(self, file: Path) -> bool:
        """Whether the file is locked. If not, remove it under a lock that keeps a joiner out."""
        try:
            with closing(connect(file, "ro")) as db, transaction(db, "DEFERRED"):
                db.execute("PRAGMA user_version")
                with suppress(OSError):
                    file.unlink()
        except sqlite3.Error as error:
            if is_busy(error):
                return True
            if file.exists():
                raise
        return False
