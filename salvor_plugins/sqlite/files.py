"""One store's hold on its files: opening them, making transactions, checkpoints, and closing.

Everyone who has the database file open must use the same `-wal` and `-shm` files, which SQLite
finds by name. So each holds a lock on a byte of the database that stands for those two files, and
one who finds any other such byte locked is refused.

SQLite's automatic checkpoints are off. Before 3.51.3, a checkpoint that starts as another
connection's commit restarts the log can lose commits (sqlite.org/wal.html#walresetbug). Here a
second connection makes each checkpoint while the first holds the write lock, so that no commit can
overlap it. SQLite's own checkpoint on closing has the file to itself.
"""

import os
import struct
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple, TypeVar

from salvor_core.specs import StoreError

from . import formats, handles, pairing
from .database import FAILURES, READ_ONLY, Database, InUse
from .drivers import ByteLocks, Drivers, Locks
from .handles import Handle, identity
from .lock_files import LockFiles

T = TypeVar("T")

_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 0
"""
_LIMIT_LOG = "PRAGMA journal_size_limit = 4194304"

# Syncing a log that is being overwritten is much quicker than syncing one that grows, so the
# log is checkpointed, and so reused, early.
_FRAMES_PER_CHECKPOINT = 384
_COMMITS_PER_LOOK = 8  # Small commits between two looks at the length of the log.
_WORTH_SHRINKING = 256 * 1024

# SQLite locks these to say that a file is in use, but loses its locks if the application so much as
# copies the file. We hold them as well, so that nobody deletes the log or resets its index.
_DATABASE_IN_USE = (0x4000_0002, 510)
_INDEX_IN_USE = 128
# Bytes of our own.
_OPENING = 1 << 40
_SIDE_FILES = 1 << 56  # The first of as many again.
_INDEX_IS_OURS = 1 << 40


class _Log(NamedTuple):
    frames: int
    salt: bytes
    pending: bool  # Whether it holds commits that the database file lacks.


class Files:
    """The database and its side files. Only `check_in_place` is thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path, self._name, self._log_name = path, str(path), f"{path}-wal"
        self._seen: tuple[int, int] | None = None  # The file's size and time, when last marked.
        self._commits_until_look = 0
        self._databases: list[Database] = []
        _prepare(path)
        with ExitStack() as opened:
            self._file = opened.enter_context(closing(Handle(path)))
            self._file.lock(_OPENING)
            self._file.lock(*_DATABASE_IN_USE, shared=True)  # This keeps the side files there.
            self._check_side_files()
            self._file.unlock(*_DATABASE_IN_USE)
            opened.callback(self.close_databases)
            created = self._connect()
            self._index = opened.enter_context(closing(Handle(f"{path}-shm")))
            self._log_identity = identity(os.stat(self._log_name))
            if created:  # So that even the first log of commits begins with a stamp.
                self._checkpoint_alone()
            self._file.lock(*_DATABASE_IN_USE, shared=True)
            self._file.lock(self._side_files_byte(), shared=True)
            self._index.lock(_INDEX_IN_USE, shared=True)
            self._index.lock(_INDEX_IS_OURS, shared=True)
            self._file.unlock(_OPENING, 1)
            opened.pop_all()
        self._locks: Locks = ByteLocks(self._file) if handles.RANGE_LOCKS else LockFiles(path)
        self.drivers = Drivers(self._locks)

    def transact(self, work: Callable[[Database], T], small: bool) -> T:
        """Run `work` in a write transaction, once the files are known to be where they were."""
        db = self.writer
        try:
            db.run("BEGIN IMMEDIATE")
            try:
                found = self.check_in_place()
            except StoreError:
                self._save_moved_file()
                raise
            self._commits_until_look -= 1 if small else _COMMITS_PER_LOOK
            if (found.st_size, found.st_mtime_ns) != self._seen or (
                self._commits_until_look <= 0 and self._log_is_long()
            ):
                self._tend_log()
            result = work(db)
            db.run("COMMIT")
        except BaseException:
            db.roll_back()
            raise
        return result

    def check_in_place(self) -> os.stat_result:
        """Refuse to go on with files that the next process to open the store would not find."""
        try:
            # Only whether the log exists. Asking for its times would slow its next sync on Linux.
            found = os.stat(self._name)
            if identity(found) == self._file.identity and os.access(self._log_name, os.F_OK):
                return found
        except (FileNotFoundError, NotADirectoryError):
            pass
        raise self._displaced()

    def shrink(self) -> None:
        """Give free space back to the disk, which takes a checkpoint and a restart of the log."""
        needed = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        on_disk = self._file.size() + os.path.getsize(self._log_name)
        if on_disk - self.writer.value(needed) > _WORTH_SHRINKING and self._checkpoint_alone():
            try:
                self._keeper.rows("PRAGMA journal_size_limit = 0")
                pairing.stamp(self._keeper)
            finally:
                self._keeper.rows(_LIMIT_LOG)

    def make_whole(self) -> None:
        """Move the log into the file. SQLite skips that if the file moved or two close at once."""
        try:
            self.check_in_place()
        except StoreError:
            self._save_moved_file()
        else:
            if self._log().pending:
                self._checkpoint_alone()

    def close(self) -> None:
        with closing(self._file), closing(self._index), closing(self._locks):
            try:
                self._index.unlock()
                self._file.unlock(_SIDE_FILES, _SIDE_FILES)
                # While this lock is held, SQLite does not move the log into the file on closing.
                if not pairing.log_is_foreign(self._file, self._path):
                    self._file.unlock(*_DATABASE_IN_USE)
            finally:
                self.close_databases()

    def close_databases(self) -> None:
        while self._databases:
            self._databases.pop().close()

    def _check_side_files(self) -> None:
        with suppress(FileNotFoundError):
            if self._file.is_locked(self._side_files_byte()):
                return
        if self._file.is_locked(_SIDE_FILES, _SIDE_FILES):
            raise InUse(
                f"The store {self._path} is open in a process that keeps its latest commits in"
                " other -wal and -shm files: the store was moved, linked or mounted without its"
                " folder, those files were removed, or that process is on another machine. Stop it"
                " first, or reach the store by the same machine, folder and name as it does."
            )
        with suppress(FileNotFoundError), closing(Handle(f"{self._path}-shm")) as index:
            if index.is_locked(_INDEX_IS_OURS):
                raise InUse(
                    f"The store {self._path} was replaced while a process had it open, and that"
                    " process still uses its -wal and -shm files. Stop that process first."
                )
        pairing.check_pair(self._file, self._path)

    def _side_files_byte(self) -> int:
        inodes = [os.stat(f"{self._path}-{side}").st_ino for side in ("wal", "shm")]
        digest = blake2b(repr(inodes).encode() + _machine(), digest_size=7).digest()
        return _SIDE_FILES + int.from_bytes(digest)

    def _connect(self) -> bool:
        """Returns whether the store is new."""
        path = self._path
        self.writer = self._database()
        found = formats.read_format(self.writer, path)
        if found == 1:
            self.close_databases()
            formats.migrate(path)
            self.writer = self._database()
        self._keeper = self._database()
        if found == formats.BLANK:
            path.chmod(0o600)
            self.writer.run("PRAGMA auto_vacuum = FULL")
        if self.writer.value("PRAGMA journal_mode = WAL") != "wal":
            raise StoreError(f"The store {path} cannot keep a write-ahead log. Use a local disk.")
        for db in (self.writer, self._keeper):
            db.run_script(f"{_SETTINGS}; {_LIMIT_LOG}")
        if found == formats.BLANK:
            formats.create(self.writer, path)
        self.thread_reader, self.loop_reader = self._database(), self._database()
        for db in self._databases:  # Each opens the side files by name, as it first reads.
            db.rows("PRAGMA user_version")
        return found == formats.BLANK

    def _database(self) -> Database:
        self._databases.append(Database(self._path))
        return self._databases[-1]

    def _log(self) -> _Log:
        """From the log's index, as laid out in sqlite.org/walformat.html."""
        frames, salt, checkpointed = struct.unpack("=16xI12x8s56xI", self._index.read(0, 100))
        return _Log(frames, salt, checkpointed < frames)

    def _log_is_long(self) -> bool:
        self._commits_until_look = _COMMITS_PER_LOOK
        return self._log().frames >= _FRAMES_PER_CHECKPOINT

    def _tend_log(self) -> None:
        """Checkpoint if it is time, and see to the stamp and the mark. The writer has the lock."""
        self._seen = None
        if not self._log_is_ours():
            self._save_moved_file()
            raise self._displaced()
        self._check_not_overwritten()
        if self._log().frames >= _FRAMES_PER_CHECKPOINT:
            self._checkpoint()
        while not (log := self._log()).pending:  # The next commit may start a log with a new salt.
            self.writer.roll_back()
            pairing.stamp(self._keeper)
            self.writer.run("BEGIN IMMEDIATE")
        pairing.mark(self._file, self._path, log.salt)
        found = self.check_in_place()
        self._seen = found.st_size, found.st_mtime_ns

    def _checkpoint(self) -> bool:
        """The writer has the lock. Returns whether the file is now whole."""
        self._seen = None
        try:
            self._keeper.rows("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            # One that a reader held up, or that failed, may have written pages over the mark.
            if (log := self._log()).pending:
                pairing.mark(self._file, self._path, log.salt)
        return not log.pending

    def _checkpoint_alone(self) -> bool:
        with self.writer.transaction():
            self._check_not_overwritten()
            return self._checkpoint()

    def _save_moved_file(self) -> None:
        """Our descriptors still reach the file and its log, so the file can be made whole."""
        self.writer.roll_back()
        with suppress(StoreError, *FAILURES):
            if self._checkpoint_alone():  # And leave no commits behind under the old name.
                self._keeper.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def _check_not_overwritten(self) -> None:
        if self._log_is_ours() and pairing.log_is_foreign(self._file, self._path):
            raise self._displaced()

    def _log_is_ours(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return identity(os.stat(self._log_name)) == self._log_identity
        return False

    def _displaced(self) -> StoreError:
        return StoreError(
            f"The store {self._path}, or its -wal file, was moved, removed or replaced while it was"
            " open, so nothing more is written to it. Close it, and open it where it is now."
        )


@cache
def _machine() -> bytes:
    """The -shm file is shared memory, which two machines do not share even if they share a disk."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return b""


def _prepare(path: Path) -> None:
    """See that there is a file, even if an empty one, and that it can be a store."""
    if not path.parent.is_dir():
        raise StoreError(
            f"The store {path} cannot be opened: there is no folder {path.parent}. Create it first."
        )
    pairing.check_no_log_is_left(path)
    handles.create_private(path)
    if not path.is_file():
        raise StoreError(f"The store {path} is not a file. Name a file, such as salvor.db.")
    if not os.access(path, os.W_OK):  # SQLite would leave side files that are read-only too.
        raise StoreError(f"The store {path} {READ_ONLY}")
