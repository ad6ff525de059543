"""A connection that hands out plain values only, and the wording of what goes wrong with one.

Freeing a cursor resets its statement, on whichever thread drops the last reference, while the
connection may be running that statement again. So no cursor is ever given a name here, and no
other module touches the driver. No return value, exception or traceback can then carry one off.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from salvor_core.specs import StoreError, StoreUnavailable

FAILURES = (sqlite3.Error, OSError, OverflowError, ValueError)
READ_ONLY = "is read-only. Make the file and its folder writable."
NOT_A_DATABASE = "is not a SQLite database, and was left as it is. Name another file."
_ADVICE = {
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full. Free some space.",
    sqlite3.SQLITE_READONLY: READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that you may write to it and its folder.",
    sqlite3.SQLITE_NOTADB: NOT_A_DATABASE,
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup.",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check the disk and its free space.",
}


class InUse(StoreError):
    """Another process has the store open in a way that rules this one out. It may be leaving."""


class Database:
    """One SQLite connection. It never creates its file, and never waits for a lock."""

    def __init__(self, path: Path, mode: str = "rw") -> None:
        self._connection = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}",
            uri=True,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )

    def rows(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def value(self, statement: str, values: Sequence[object] = ()) -> Any:
        return self.rows(statement, values)[0][0]

    def run(self, statement: str, values: Sequence[object] = ()) -> int:
        """Returns the number of rows that were changed."""
        return self._connection.execute(statement, values).rowcount

    def run_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(statement, rows)

    def run_script(self, script: str) -> None:
        """Unlike the driver's own method, this does not commit first."""
        for statement in script.split(";"):
            self.rows(statement)

    @contextmanager
    def transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        try:
            self.run(f"BEGIN {kind}")
            yield
            self.run("COMMIT")
        finally:
            self.roll_back()

    def roll_back(self) -> None:
        if self._connection.in_transaction:
            self._connection.rollback()

    def keep_brief(self, most_bytes: int, too_late: Callable[[], bool]) -> None:
        """Make a statement fail if it meets a larger value, or once it is too late."""
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, most_bytes)
        self._connection.set_progress_handler(too_late, 200)

    def close(self) -> None:
        self._connection.close()


def is_busy(error: BaseException) -> bool:
    busy = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
    return isinstance(error, BlockingIOError) or _code(error) in busy


def explain(error: Exception, path: Path) -> StoreError:
    if is_busy(error):
        return StoreUnavailable(
            f"The store {path} is kept locked by another process. Try again, or stop that process."
        )
    cause = getattr(error, "strerror", None) or error
    advice = _ADVICE.get(_code(error), f"cannot be used: {cause}.")
    return StoreError(f"The store {path} {advice}")


def _code(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for any other error."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
