"""Runs one server, and kills it and all that it started once it or the runtime is gone.

A script, run as `python -I -S guardian.py RUNTIME_PID COMMAND ARG...` in a new process group. The
server inherits the pipes, so no message passes through here.

If the runtime dies, the server is killed at once. Nobody could record a write that it finished
later, and by then a person may have marked that write as not performed.
"""

import contextlib
import os
import select
import signal
import sys
import threading
import time

# The SDK closes the input, sends SIGTERM after 2 s, and would kill this process too after 4 s.
_GRACE_SECONDS = 3.0
_GRACE_AFTER_SIGTERM = 1.0
_PR_SET_CHILD_SUBREAPER = 36


def main(runtime: int, command: list[str]) -> None:
    _adopt_orphans()
    terminated = threading.Event()  # The signal is meant for the server, which shares the group.
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        # Python ignores these, and children inherit that.
        restored = (signal.SIGPIPE, signal.SIGXFSZ)
        server = os.posix_spawnp(command[0], command, os.environ, setsigdef=restored)
    except OSError as error:
        sys.exit(f"the command cannot be run: {error.strerror}")
    ended = threading.Event()
    threading.Thread(target=_watch, args=(runtime, terminated, ended), daemon=True).start()
    threading.Thread(target=_reap, args=(server, ended), daemon=True).start()
    try:
        ended.wait()
        _kill_descendants()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _adopt_orphans() -> None:
    """On Linux, even a process that leaves the group or its parent stays our descendant."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _watch(runtime: int, terminated: threading.Event, ended: threading.Event) -> None:
    # The pipe closing is the usual sign to stop, but a fork of the runtime may keep it open. So we
    # also watch for a new parent id (the runtime died) and for SIGTERM (it asked us to stop).
    news = select.poll()
    news.register(0, select.POLLHUP)
    milliseconds = 20
    with contextlib.suppress(AttributeError, OSError):  # Only Linux can wait for another process.
        news.register(os.pidfd_open(runtime), select.POLLIN)
        milliseconds = 200
    while os.getppid() == runtime and not terminated.is_set() and not news.poll(milliseconds):
        pass
    deadline = time.monotonic() + (_GRACE_AFTER_SIGTERM if terminated.is_set() else _GRACE_SECONDS)
    while os.getppid() == runtime and time.monotonic() < deadline:
        time.sleep(0.002)
    ended.set()


def _reap(server: int, ended: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while (exited := os.wait())[0] != server:
            pass
        if status := os.waitstatus_to_exitcode(exited[1]):
            ending = f"exit status {status}" if status > 0 else f"killed by signal {-status}"
            os.write(2, f"({ending})\n".encode())
    ended.set()


def _kill_descendants() -> None:
    killed: set[int] = set()
    while fresh := [pid for pid in _descendants() if pid not in killed]:
        for pid in fresh:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed.update(fresh)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            parent = int(stat.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(pid))
    family = [os.getpid()]
    for member in family:
        family += children.pop(member, ())
    return family[1:]


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
