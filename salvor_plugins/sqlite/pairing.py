"""Keeping a database file and its write-ahead log (the `-wal` file) from being parted unnoticed.

SQLite finds the log by name and trusts whatever it finds. A file that is opened without its log
has silently lost commits, and one that is opened with another's is corrupted. So each of the two
carries evidence of the other.

The *mark* says that the file needs its log. It is a few bytes after the file's last page, which
hold the log's salt. SQLite ignores them, leaves them out of a backup, and cuts them off whenever a
checkpoint has moved the whole log into the file. So a file that is whole never has a mark, whoever
closed it. No commit is made without the mark in place.

The *stamp* says which file a log continues. It is a row with two random tokens, the last and the
present one, and changing it is the first commit in every log. So the log's own file holds a token
that the log names, and an older or a later copy does not.
"""

import os
from contextlib import suppress
from pathlib import Path

from salvor_core.specs import StoreError

from .database import Database
from .handles import Handle

_MARK_START = b"Salvor needs WAL"
_MARK_SIZE = 511  # Pages come in multiples of 512 bytes, so the file's size shows if it is marked.
_STAMP_START = b"Salvor WAL stamp"
_TOKEN = 16
_LOG_HEADER, _FRAME_HEADER = 32, 24  # As in sqlite.org/fileformat2.html.

STAMP_TABLE = f"""CREATE TABLE stamp (tokens BLOB NOT NULL);
INSERT INTO stamp VALUES (CAST(x'{_STAMP_START.hex()}' || randomblob({2 * _TOKEN}) AS BLOB))"""


def _is_marked(size: int) -> bool:
    return size % 512 == _MARK_SIZE


def mark(file: Handle, path: Path, salt: bytes) -> None:
    if _is_marked(file.size()):
        return
    _unmark(file)  # A full disk may have left part of one.
    file.append((_MARK_START + salt + os.fsencode(path)).ljust(_MARK_SIZE, b"\0")[:_MARK_SIZE])


def stamp(db: Database) -> None:
    with db.transaction():
        present = db.value("SELECT tokens FROM stamp")[-_TOKEN:]
        db.run("UPDATE stamp SET tokens = ?", (_STAMP_START + present + os.urandom(_TOKEN),))


def log_is_left(path: str | Path) -> bool:
    return _size(f"{path}-wal") > _LOG_HEADER and not _size(path)


def check_no_log_is_left(path: Path) -> None:
    """Refuse to create a database beside an old -wal file, which SQLite would delete."""
    if log_is_left(path):
        raise StoreError(
            f"The store {path} is gone, but {path}-wal still holds its latest commits. If the store"
            " was moved, move it back, or move the -wal file along and name it to match. To start"
            " an empty store here, delete the -wal file."
        )


def check_pair(file: Handle, path: Path) -> None:
    """Refuse a file and a log that do not go together. Nobody may be writing to them."""
    if log_is_foreign(file, path):
        raise StoreError(
            f"{path}-wal was left by another file than the one now at {path}, and would damage"
            " it. Put that other file back, or move the -wal file away to use this one."
        )
    consent = Path(f"{path}-wal-lost")
    size = file.size()
    found = file.read(size - _MARK_SIZE, _MARK_SIZE) if _is_marked(size) else b""
    if found.startswith(_MARK_START):
        details = found.removeprefix(_MARK_START)
        if details[:8] != _salt_of_log(path):
            if not consent.exists():
                raise _parted(path, os.fsdecode(details[8:].rstrip(b"\0")), consent)
            _unmark(file)
    consent.unlink(missing_ok=True)  # It counts for one opening only.


def log_is_foreign(file: Handle, path: Path) -> bool:
    """Whether the log belongs to another file: it has stamps, and none has this file's token."""
    with suppress(FileNotFoundError), open(f"{path}-wal", "rb") as log:
        header = log.read(_LOG_HEADER)
        page_size, salt = min(int.from_bytes(header[8:12]), 65536), header[16:24]
        frame = log.read(_FRAME_HEADER + page_size)
        page_number = frame[:4]
        if frame[8:16] != salt or not _tokens_in(frame):
            return False
        page = file.read(max(0, int.from_bytes(page_number) - 1) * page_size, page_size)
        token = _tokens_in(page)[_TOKEN:]
        while token and frame[8:16] == salt:
            if frame[:4] == page_number and token in _tokens_in(frame):
                return False
            frame = log.read(_FRAME_HEADER + page_size)
        return True
    return False


def _tokens_in(page: bytes) -> bytes:
    """The table's only row is at the very end of its page."""
    row = page[-len(_STAMP_START) - 2 * _TOKEN :]
    return row.removeprefix(_STAMP_START) if row.startswith(_STAMP_START) else b""


def _parted(path: Path, earlier: str, consent: Path) -> StoreError:
    advice = (
        f"Put that file back as {path}-wal."
        if earlier == str(path)
        else f"If the store was moved, move that file to {path}-wal. If this is a link or a copy,"
        " open and close the original first, and copy it again."
    )
    return StoreError(
        f"The store {path} lacks its latest commits, which were in {earlier + '-wal'!r}. {advice}"
        f" If they are gone for good, create an empty file {consent} and open the store again:"
        " it then goes on without them, and may repeat the writes that they recorded."
    )


def _unmark(file: Handle) -> None:
    size = file.size()
    if size % 512:
        file.truncate(size - size % 512)


def _salt_of_log(path: Path) -> bytes:
    with suppress(FileNotFoundError), open(f"{path}-wal", "rb") as log:
        return log.read(_LOG_HEADER)[16:24]
    return b""


def _size(path: str | Path) -> int:
    with suppress(FileNotFoundError):
        return os.path.getsize(path)
    return 0
