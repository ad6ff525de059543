"""Attempts at calls whose code is still running in this process.

Python cannot stop a thread, so an attempt may outlive its call, and even its runtime. While it
does, its write may yet happen. An attempt is known by its run's id and its intent's position.
"""

import os
import socket
from collections.abc import Hashable

_RUNNING: dict[object, Hashable] = {}  # Each thread, task or future, and the attempt it is for.


def still_running(attempt: Hashable) -> bool:
    return attempt in tuple(_RUNNING.values())  # A copy, since other threads change it.


def track(work: object, attempt: Hashable) -> None:
    _RUNNING[work] = attempt


def untrack(work: object) -> None:
    del _RUNNING[work]


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def is_another_live_process(process: str) -> bool:
    """True unless that is this process, or is known to have ended."""
    pid, _, host = process.partition("@")
    if process == this_process():
        return False
    if host == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
    return True
