"""Drivers' locks where a range of bytes cannot be locked: a SQLite lock on an empty file each.

That suits Windows, where a file that is open cannot be removed. Format 1 used them everywhere.
"""

import re
from contextlib import closing, suppress
from pathlib import Path

from .database import FAILURES, Database, is_busy
from .handles import create_private


class LockFiles:
    def __init__(self, database: Path) -> None:
        self._folder = Path(f"{database}-drivers")
        self._held: tuple[Path, Database] | None = None

    def take(self, driver: int) -> bool:
        """Lock a new file. False if another process took it for a dead driver's and removed it."""
        self.sweep()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        file = self._file(driver)
        create_private(file)
        lock = None
        try:
            lock = Database(file)
            lock.run_script("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            if file.exists():
                self._held = file, lock
        except FAILURES as error:
            if not is_busy(error) and file.exists():
                raise
        finally:
            if lock is not None and self._held is None:
                lock.close()
        return self._held is not None

    def is_held(self, driver: int) -> bool:
        """Whether the driver is alive. A dead one's file is removed, while it is locked by us."""
        file = self._file(driver)
        try:
            with closing(Database(file, "ro")) as db, db.transaction("DEFERRED"):
                db.rows("PRAGMA user_version")
                with suppress(OSError):
                    file.unlink()
        except FAILURES as error:
            if is_busy(error):
                return True
            if file.exists():
                raise
        return False

    def sweep(self) -> bool:
        """Remove the files of dead drivers. Returns whether any driver lives."""
        names = [f.name for f in self._folder.glob("*") if re.fullmatch("[0-9a-f]{16}", f.name)]
        return sum(self.is_held(int(name, 16)) for name in names) > 0

    def remove_folder(self) -> None:
        with suppress(OSError):
            self._folder.rmdir()

    def close(self) -> None:
        if self._held is not None:
            (file, lock), self._held = self._held, None
            lock.close()
            with suppress(OSError):
                file.unlink()

    def _file(self, driver: int) -> Path:
        return self._folder / f"{driver:016x}"
