"""Descriptors of our own on SQLite's files, for reading them and for locking ranges of bytes.

The locks belong to the open file description. They follow the file through any rename or link,
need no file of their own, hold between the stores of one process, and end with the process.

SQLite's locks are the older kind: closing *any* descriptor of a file drops all that the process
has on it. So a descriptor is closed only once nobody holds a lock on its file. Until then it is
kept as a spare, for the next handle on that file.
"""

import os
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

RANGE_LOCKS = sys.platform in ("linux", "darwin")  # Elsewhere, locking a range does nothing.
if RANGE_LOCKS:
    import fcntl

mutex = threading.RLock()
_in_use: dict[int, tuple[int, int]] = {}  # Each descriptor's device and inode.
_spare: dict[int, tuple[int, int]] = {}


class Handle:
    def __init__(self, path: str | Path) -> None:
        with mutex:
            wanted = identity(os.stat(path))
            spares = [descriptor for descriptor, file in _spare.items() if file == wanted]
            flags = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._descriptor = spares[0] if spares else os.open(path, flags)
            _spare.pop(self._descriptor, None)
            self.identity = _in_use[self._descriptor] = identity(os.fstat(self._descriptor))

    def lock(self, start: int, length: int = 1, *, shared: bool = False) -> None:
        """Lock a range of bytes. Raises `BlockingIOError` if somebody else holds it."""
        if RANGE_LOCKS:
            _request(self._descriptor, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, start, length)

    def unlock(self, start: int = 0, length: int = 0) -> None:
        """Unlock a range of bytes. A length of 0 means all the rest."""
        if RANGE_LOCKS:
            _request(self._descriptor, fcntl.F_UNLCK, start, length)

    def is_locked(self, start: int, length: int = 1) -> bool:
        """Whether anybody but this handle has a lock in the range."""
        return _is_locked(self._descriptor, start, length)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, start: int, length: int) -> bytes:
        os.lseek(self._descriptor, start, os.SEEK_SET)
        return os.read(self._descriptor, length)

    def append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._descriptor, data) :]
        os.fsync(self._descriptor)

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def close(self) -> None:
        self.unlock()
        with mutex:
            _spare[self._descriptor] = _in_use.pop(self._descriptor)
            for descriptor, file in list(_spare.items()):
                if file not in _in_use.values() and not _is_locked(descriptor, 0, 0):
                    del _spare[descriptor]
                    os.close(descriptor)


def identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def create_private(path: Path) -> None:
    """Make an empty file for its owner alone. SQLite gives its side files the same mode."""
    # An existing file is never opened here, and no other thread gets a new one until it is closed.
    with mutex, suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def drop_inherited() -> None:
    """Close the descriptors in a forked child. Unlocking them would end the parent's locks too."""
    for descriptors in (_in_use, _spare):
        while descriptors:
            with suppress(OSError):
                os.close(descriptors.popitem()[0])


def _is_locked(descriptor: int, start: int, length: int) -> bool:
    if not RANGE_LOCKS:
        return False
    return _request(descriptor, fcntl.F_WRLCK, start, length, only_ask=True) != fcntl.F_UNLCK


def _request(descriptor: int, kind: int, start: int, length: int, only_ask: bool = False) -> int:
    """Each system lays out `struct flock` its own way. Returns the kind of lock in the reply."""
    if sys.platform == "darwin":
        command = 92 if only_ask else 90  # F_OFD_GETLK and F_OFD_SETLK, which Python may not name.
        reply = fcntl.fcntl(descriptor, command, struct.pack("qqihh", start, length, 0, kind, 0))
        return int(struct.unpack("qqihh", reply)[3])
    command = 36 if only_ask else 37
    reply = fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", kind, 0, start, length, 0))
    return int(struct.unpack("hhqqi4x", reply)[0])
