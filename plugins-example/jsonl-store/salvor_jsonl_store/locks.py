"""File locks. The system drops them when a process ends, which is how a crash frees its runs."""

import fcntl
import os
from contextlib import suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

_held: WeakSet[FileIO] = WeakSet()


def _drop_inherited_locks() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    for file in _held:
        file.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


def private(path: str, flags: int) -> int:
    """An `opener` that makes files for their owner alone."""
    return os.open(path, flags, 0o600)


def lock(path: Path) -> FileIO:
    """Wait for the lock. Closing the file that is returned gives it up."""
    file = FileIO(path, "a", opener=private)
    _held.add(file)
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
