"""Leaving a forked child with none of its parent's locks or sockets.

A lock that the child kept would make a dead parent look alive. A connection that it used or
closed would be the parent's too.
"""

import os
import threading
from contextlib import suppress
from io import FileIO
from typing import Any
from weakref import WeakSet

import psycopg

no_fork = threading.RLock()  # Held from opening a file until it is in `files`.
files: WeakSet[FileIO] = WeakSet()
_connections: WeakSet[psycopg.BaseConnection[Any]] = WeakSet()


def keep_from_children(connection: psycopg.BaseConnection[Any]) -> None:
    with no_fork:
        _connections.add(connection)


def _drop_inherited() -> None:
    no_fork.release()
    for file in files:
        file.close()
    # Closing would end the parent's session too, so the child's socket is replaced instead.
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for connection in _connections:
            with suppress(psycopg.Error, OSError):
                os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
    _connections.clear()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_drop_inherited
)
