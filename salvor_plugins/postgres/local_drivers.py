"""Telling at once whether another driver on this machine has died, without waiting for its lease.

Each driver locks an empty file, and the system unlocks it when the process ends. So an unlocked
file proves that its driver is gone, and a locked one that it is alive. Neither a pooler nor a
restart of Postgres affects that. A missing file proves nothing.
"""

import fcntl
import os
import socket
import stat
import tempfile
from contextlib import suppress
from hashlib import sha256
from io import FileIO
from pathlib import Path

from .forks import files, no_fork


class LocalDrivers:
    def __init__(self, store_identity: str, me: int) -> None:
        self._prefix, self._me = f"{store_identity}-", me
        self._folder = _private_folder()
        self._lock: FileIO | None = None
        self._left = False

    def join(self) -> None:
        """Lock this driver's file, or a new one if a cleaner has removed it."""
        with no_fork, suppress(OSError):  # Without the file, others wait for the lease instead.
            if self._left or self._folder is None:
                return
            if self._lock is not None and os.path.exists(self._file(self._me)):
                return
            if _private_folder() == self._folder:
                descriptor, unnamed = tempfile.mkstemp(dir=self._folder)
                if self._lock is not None:
                    self._lock.close()
                self._lock = FileIO(descriptor)
                files.add(self._lock)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                os.rename(unnamed, self._file(self._me))  # So it is never seen unlocked.

    def leave(self) -> None:
        """Unlock this driver's file.

        The file stays until `forget`, so that others can free its runs if the server was not told.
        """
        with no_fork:
            self._left = True
            if self._lock is not None:
                self._lock.close()

    def describe_process(self) -> str | None:
        """This process, in terms that `has_ended` can check without a lock file. Linux only."""
        with suppress(OSError):
            return f"{os.getpid()} {_start_time(os.getpid())} {self._place()}"
        return None

    def has_ended(self, process: str) -> bool:
        """Whether that process is certainly gone. False for one on another machine or namespace."""
        pid, started, place = process.split(" ", 2)
        with suppress(OSError):
            if place == self._place():
                try:
                    os.kill(int(pid), 0)
                except ProcessLookupError:
                    return True
                return _start_time(int(pid)) != started  # The id has been given out again.
        return False

    def forget(self, driver: int) -> None:
        with suppress(OSError):
            os.unlink(self._file(driver))

    def scan(self) -> tuple[list[int], list[int]]:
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

    def _place(self) -> str:
        """This boot of this machine, and the namespace in which process ids are given out."""
        if os.readlink("/proc/self") != str(os.getpid()):
            raise OSError("/proc shows the processes of another namespace")
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        place = (boot, os.readlink("/proc/self/ns/pid"), socket.gethostname(), str(self._folder))
        return sha256(ascii(place).encode()).hexdigest()[:32]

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


def _start_time(pid: int) -> str:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()


def _private_folder() -> Path | None:
    """The folder for the lock files, or None if there is none that only this user can write to."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"salvor-drivers-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_mode & ~0o7700 == stat.S_IFDIR and found.st_uid == os.getuid():
            return folder
    return None
