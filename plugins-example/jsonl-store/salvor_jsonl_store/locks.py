"""Locks on the store's folder. The system drops them when a process ends, which frees its runs.

They need no file of their own, which a cleaner could remove to make a live driver look dead.
"""

import fcntl
import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_descriptors: set[int] = set()
_no_fork = threading.RLock()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    while _descriptors:
        os.close(_descriptors.pop())
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_drop_inherited_locks
)


class Folder:
    """One driver's hold on the folder. Each driver locks the byte that its name spells in hex."""

    def __init__(self, path: Path, driver: str) -> None:
        self._path, self._driver = path, driver
        with _no_fork:
            self._descriptor = os.open(path, os.O_RDONLY)
            _descriptors.add(self._descriptor)
        self._request(fcntl.F_RDLCK, driver, only_ask=False)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait until no other driver is at work."""
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            if not os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                raise OSError("its folder was replaced while it was open. Open it again.")
            with _no_fork:  # A child must not inherit half a line in a buffer, and write it out.
                yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def is_alive(self, driver: str) -> bool:
        if driver == self._driver:
            return True
        return self._request(fcntl.F_WRLCK, driver, only_ask=True) != fcntl.F_UNLCK

    def close(self) -> None:
        with _no_fork:
            _descriptors.remove(self._descriptor)
            os.close(self._descriptor)

    def _request(self, kind: int, driver: str, only_ask: bool) -> int:
        """F_OFD_GETLK or F_OFD_SETLK, whose numbers and layout differ from system to system."""
        byte = int(driver[:15], 16)
        if sys.platform == "darwin":
            lock = struct.pack("qqihh", byte, 1, 0, kind, 0)
            reply = fcntl.fcntl(self._descriptor, 92 if only_ask else 90, lock)
            return int(struct.unpack("qqihh", reply)[3])
        lock = struct.pack("hhqqi4x", kind, 0, byte, 1, 0)
        reply = fcntl.fcntl(self._descriptor, 36 if only_ask else 37, lock)
        return int(struct.unpack("hhqqi4x", reply)[0])


def is_locked(path: Path) -> bool:
    """Whether a driver of format 1 holds this file of its own."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
