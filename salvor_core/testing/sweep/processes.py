"""Incarnations as real processes, which end by SIGKILL.

The caller forks one helper, and the helper forks each incarnation. So one starts in milliseconds
with the user's own objects, from a process that has one thread and has never run a tool. They all
write lines of JSON to one socket, one process at a time.
"""

from __future__ import annotations

import asyncio
import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from ...specs import ConfigError, Store
from ...values import SalvorError, decode, describe_exception, encode, to_json
from .incarnation import Incarnation, Note
from .subject import Subject

Live = Callable[[str | None], Awaitable[list[Note]]]

_PATIENCE = 15  # Seconds beyond the timeout, for an incarnation that blocks its own event loop.


@asynccontextmanager
async def processes(subject: Subject, store: Store) -> AsyncIterator[Live]:
    """Yields a function that spends one incarnation in a new process and returns its notes."""
    if not hasattr(os, "fork"):
        raise ConfigError("kill=True needs os.fork, which this system lacks. Leave it out.")
    ours, theirs = socket.socketpair()
    with theirs:
        helper = _fork(partial(_serve, subject, store, theirs, ours))
    os.setpgid(helper, helper)
    reader, writer = await asyncio.open_connection(sock=ours, limit=2**26)

    async def live(crash_at: str | None) -> list[Note]:
        writer.write(encode(crash_at) + b"\n")
        notes: list[Note] = []
        while line := await reader.readline():
            if "exit" not in (note := decode(line)):
                notes.append(note)
                continue
            killed = any(each.get("crashed") for each in notes)
            if note["exit"] != (-signal.SIGKILL if killed else 0):
                notes.append({"error": f"its process ended with status {note['exit']}"})
            return notes
        raise SalvorError(
            "The process that starts the sweep's incarnations has ended unexpectedly."
        )

    try:
        yield live
    finally:
        with suppress(ProcessLookupError):
            os.killpg(helper, signal.SIGKILL)
        os.waitpid(helper, 0)
        writer.close()


def _fork(work: Callable[[], object]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if pid := os.fork():
            return pid
    status = 1
    try:
        work()
        sys.stdout.flush()
        status = 0
    except BaseException as error:
        print(describe_exception(error), file=sys.stderr)
    finally:
        os._exit(status)  # The rest of the stack, and every exit handler, is the caller's.


def _serve(subject: Subject, store: Store, line: socket.socket, callers: socket.socket) -> None:
    callers.close()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    gc.freeze()  # What the caller has open must not be closed from here.

    def note(fields: Note) -> None:
        line.sendall(encode(to_json(fields)) + b"\n")

    warm = False
    for request in line.makefile("rb"):
        listing, tell = os.pipe()
        incarnation = _fork(
            partial(_live, subject, store, decode(request), note, None if warm else tell)
        )
        os.close(tell)
        with open(listing) as names:
            for name in () if warm else names.readline().split():
                with suppress(
                    Exception
                ):  # Whatever the first incarnation had to import, the rest get.
                    importlib.import_module(name)
        warm = True
        note({"exit": os.waitstatus_to_exitcode(os.waitpid(incarnation, 0)[1])})


def _live(
    subject: Subject,
    store: Store,
    crash_at: str | None,
    note: Callable[[Note], None],
    imports_to: int | None,
) -> None:
    signal.alarm(int(subject.timeout) + _PATIENCE)
    known = set(sys.modules)
    incarnation = Incarnation(subject, crash_at, note, lambda: os.kill(os.getpid(), signal.SIGKILL))
    asyncio.run(incarnation.live(store))
    if imports_to is not None:
        with open(imports_to, "w") as names:
            print(*(name for name in list(sys.modules) if name not in known), file=names)
