"""What the database holds: making the tables, recognising them, and bringing them up to date."""

import os
from contextlib import closing, nullcontext
from pathlib import Path

from salvor_core.specs import StoreError

from .database import FAILURES, NOT_A_DATABASE, Database, InUse, is_busy
from .lock_files import LockFiles
from .pairing import STAMP_TABLE

FORMAT = 2
BLANK = 0
_APPLICATION_ID = int.from_bytes(b"Salv")

# An ordinary commit touches two pages: its run's row and the end of that run's records. A
# record's id, and a message's, is `run key << 32 | number`. A `driver` of 0 is nobody.
_SCHEMA = f"""
CREATE TABLE runs (
    key INTEGER PRIMARY KEY, id TEXT UNIQUE, driver INTEGER, epoch INTEGER, next_seq INTEGER,
    unread INTEGER, phase TEXT, due_at INTEGER, waiting INTEGER, labels BLOB, summary BLOB
);
CREATE INDEX runs_by_phase ON runs (phase);
CREATE INDEX runs_due ON runs (driver, due_at) WHERE due_at IS NOT NULL;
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
{STAMP_TABLE};
PRAGMA user_version = {FORMAT}
"""

# A process that checked the format just before it changed would take every new driver for dead.
# With the column renamed, it can neither take a run nor commit to one.
_FROM_FORMAT_1 = f"""
ALTER TABLE runs RENAME COLUMN owner TO driver;
{STAMP_TABLE};
PRAGMA user_version = {FORMAT}
"""


def read_format(writer: Database, path: Path) -> int:
    """`BLANK`, or the format of a store that this version reads. Anything else is refused.

    Reading through a connection that stays open saves making the side files twice.
    """
    # On closing, a writable connection that has read would move another program's log into its
    # database.
    has_log = os.path.exists(f"{path}-wal")
    reader = closing(Database(path, "ro")) if has_log else nullcontext(writer)
    with reader as db, db.transaction("DEFERRED"):
        return _format_of(db, path)


def create(db: Database, path: Path) -> None:
    with db.transaction():
        if _format_of(db, path) == BLANK:
            db.run_script(_SCHEMA)


def migrate(path: Path) -> None:
    """Go from format 1 to 2, with the file to ourselves. No record is rewritten."""
    old_drivers = LockFiles(path)
    in_use = InUse(
        f"The store {path} has format 1 and is open in another process, such as one that runs"
        f" Salvor 0.1.0. Stop that process, and open the store again to reach format {FORMAT}."
    )
    if old_drivers.sweep():
        raise in_use
    try:
        with closing(Database(path)) as db:
            db.run_script("PRAGMA locking_mode = EXCLUSIVE; PRAGMA fullfsync = ON")
            with db.transaction("EXCLUSIVE"):
                if _format_of(db, path) == 1:
                    db.run_script(_FROM_FORMAT_1)
    except FAILURES as error:
        if is_busy(error):
            raise in_use from error
        raise
    old_drivers.remove_folder()


def _format_of(db: Database, path: Path) -> int:
    ((application, version, tables),) = db.rows(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    )
    if application != _APPLICATION_ID:
        if path.stat().st_size == 1:  # SQLite takes a file of one byte for an empty one.
            raise StoreError(f"The store {path} {NOT_A_DATABASE}")
        if application or version or tables:
            raise StoreError(
                f"{path} is the database of another program, such as Salvor (Rust), and was left"
                " as it is. Name another file for the store."
            )
        return BLANK
    if not 1 <= version <= FORMAT:
        raise StoreError(
            f"The store {path} has format {version}, and this version of Salvor reads formats up"
            f" to {FORMAT}. Upgrade salvor-core to open it."
        )
    return int(version)
