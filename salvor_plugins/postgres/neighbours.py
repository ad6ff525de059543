"""The drivers on this machine. Each locks an empty file, which the system unlocks as it ends.

An unlocked file proves at once that its driver is gone, and a locked one that it is not. Neither a
pooler nor a restart of Postgres affects that. A file that is missing proves nothing.
"""

import fcntl
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


class Neighbours:
    def __init__(self, store_identity: str, me: int) -> None:
        self._prefix, self._me = f"{store_identity}-", me
        self._folder = _private_folder()
        self._lock: int | None = None

    def join(self) -> None:
        if self._folder is None or self._lock is not None:
            return
        with suppress(OSError):  # Without the file, the others go by the lease.
            self._lock, unnamed = tempfile.mkstemp(dir=self._folder)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.rename(unnamed, self._file(self._me))  # So it is never seen before it is locked.

    def leave(self) -> None:
        """The file stays until `forget`, in case the server could not be told."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def forget(self, driver: int) -> None:
        with suppress(OSError):
            os.unlink(self._file(driver))

    def census(self) -> tuple[list[int], list[int]]:
        """The other drivers that are running here, and those that have ended."""
        running: list[int] = []
        ended: list[int] = []
        with suppress(OSError):
            for name in os.listdir(self._folder) if self._folder else ():
                number = name.removeprefix(self._prefix)
                if number != name and number.isdecimal() and (driver := int(number)) != self._me:
                    with suppress(OSError):
                        (running if self._is_locked(driver) else ended).append(driver)
        return running, ended

    def _is_locked(self, driver: int) -> bool:
        file = os.open(self._file(driver), os.O_RDONLY)
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(file)
        return False

    def _file(self, driver: int) -> str:
        return f"{self._folder}/{self._prefix}{driver}"


def _private_folder() -> Path | None:
    """None if there is none that only this user can write to."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"salvor-drivers-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_mode & ~0o7700 == stat.S_IFDIR and found.st_uid == os.getuid():
            return folder
    return None
