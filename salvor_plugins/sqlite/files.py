"""The database file: its format, making and checking it, and wording what goes wrong with it."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from salvor_core.specs import StoreError, StoreUnavailable

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"Salv")

# An ordinary commit touches two pages: its run's row and the end of that run's records. A
# record's id, and a message's, is `run key << 32 | number`. An `owner` of 0 is nobody.
_SCHEMA = f"""
CREATE TABLE runs (
    key INTEGER PRIMARY KEY, id TEXT UNIQUE, owner INTEGER, epoch INTEGER, next_seq INTEGER,
    unread INTEGER, phase TEXT, due_at INTEGER, waiting INTEGER, labels BLOB, summary BLOB
);
CREATE INDEX runs_by_phase ON runs (phase);
CREATE INDEX runs_due ON runs (owner, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX runs_waiting ON runs (waiting) WHERE waiting = 1;
CREATE INDEX runs_with_mail ON runs (key) WHERE unread > 0;
CREATE TABLE labels (name TEXT, value TEXT, run INTEGER, PRIMARY KEY (name, value, run))
    WITHOUT ROWID;
CREATE TABLE records (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE mail (id INTEGER PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE claims (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE documents (key TEXT PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE deleted (highest_key INTEGER NOT NULL);
INSERT INTO deleted VALUES (0);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT}
"""

# Syncing a log that is being overwritten is much quicker than syncing one that grows, so the
# log is checkpointed, and so reused, early.
_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 256;
PRAGMA journal_size_limit = 4194304;
"""

_ADVICE = {
    sqlite3.SQLITE_FULL: "cannot grow because the disk is full. Free some space.",
    sqlite3.SQLITE_READONLY: "is read-only. Make the file and its folder writable.",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that you may write to it and its folder.",
    sqlite3.SQLITE_NOTADB: "is not a SQLite database, and was left as it is. Name another file.",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup.",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check the disk and its free space.",
}

_creating = threading.Lock()


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    """A connection that never creates its file, and never waits for a lock."""
    return sqlite3.connect(
        f"{path.as_uri()}?mode={mode}",
        uri=True,
        timeout=0,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )


def create_private(path: Path) -> None:
    """Make an empty file for its owner alone. SQLite gives its side files the same mode."""
    # Closing a descriptor drops every lock that the process has on the file. So an existing file
    # is never opened here, and no other thread gets to a new one before it is closed.
    with _creating, suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


@contextmanager
def transaction(db: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    try:
        db.execute(f"BEGIN {kind}")
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.rollback()


def open_writer(path: Path) -> sqlite3.Connection:
    """Connect to a store, making it if the file is missing or empty."""
    if not path.parent.is_dir():
        raise StoreError(
            f"The store {path} cannot be opened: there is no folder {path.parent}. Create it first."
        )
    create_private(path)
    if not path.is_file():
        raise StoreError(f"The store {path} is not a file. Name a file, such as salvor.db.")
    if not os.access(path, os.W_OK):  # SQLite would leave side files that are read-only too.
        raise StoreError(f"The store {path} {_ADVICE[sqlite3.SQLITE_READONLY]}")
    # On closing, a writable connection would move another program's log into its database.
    mode = "ro" if os.path.exists(f"{path}-wal") else "rw"
    with closing(connect(path, mode)) as db, transaction(db, "DEFERRED"):
        blank = _is_blank(db, path)
    db = connect(path)
    try:
        if blank:
            path.chmod(0o600)
            db.execute("PRAGMA auto_vacuum = FULL")
        db.executescript(_SETTINGS)
        if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            raise StoreError(f"The store {path} cannot keep a write-ahead log. Use a local disk.")
        if blank:
            with transaction(db):
                if _is_blank(db, path):
                    for statement in _SCHEMA.split(";"):
                        db.execute(statement)
    except BaseException:
        db.close()
        raise
    return db


def _is_blank(db: sqlite3.Connection, path: Path) -> bool:
    """False for a store that this version reads. Anything else with contents is refused."""
    application, version, tables = db.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != _APPLICATION_ID:
        if path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty one.
            raise StoreError(f"The store {path} {_ADVICE[sqlite3.SQLITE_NOTADB]}")
        if application or version or tables:
            raise StoreError(
                f"{path} is the database of another program, such as Salvor (Rust), and was left"
                " as it is. Name another file for the store."
            )
        return True
    if version != FORMAT:
        raise StoreError(
            f"The store {path} has format {version}, and this version of Salvor reads format"
            f" {FORMAT}. Upgrade salvor-core to open it."
        )
    return False


def error_code(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for any other error."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_busy(error: BaseException) -> bool:
    return error_code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def explain(error: Exception, path: Path) -> StoreError:
    if is_busy(error):
        return StoreUnavailable(
            f"The store {path} is kept locked by another process. Try again, or stop that process."
        )
    cause = getattr(error, "strerror", None) or error
    advice = _ADVICE.get(error_code(error), f"cannot be used: {cause}.")
    return StoreError(f"The store {path} {advice}")
