"""The process's servers, and the one background event loop that holds their sessions.

Hooks are synchronous and an agent's hash needs its tools, so sessions cannot live on a caller's
loop. Here they serve any thread and any loop, and last as long as the process.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from .server import Server
from .settings import Target

T = TypeVar("T")

_THREAD_NAME = "salvor-mcp"
_STOP_SECONDS = 10


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.servers: dict[Target, Server] = {}


_pool = _Pool()


def server_for(target: Target) -> Server:
    with _pool.lock:
        if target not in _pool.servers:
            _pool.servers[target] = Server(target)
        return _pool.servers[target]


def submit(work: Callable[..., Coroutine[Any, Any, T]], *args: object) -> Future[T]:
    """Run `work(*args)` on the background loop. Cancelling the future cancels it."""
    with _pool.lock:
        if _pool.loop is None:
            _pool.loop = asyncio.new_event_loop()
            threading.Thread(target=_pool.loop.run_forever, name=_THREAD_NAME, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(work(*args), _pool.loop)


@atexit.register
def stop() -> None:
    for closing in [submit(server.close) for server in list(_pool.servers.values())]:
        with contextlib.suppress(TimeoutError):  # The guardian ends whatever is left.
            closing.result(_STOP_SECONDS)


def _start_afresh() -> None:
    """A forked process has no background thread, and its parent's servers are not its own."""
    global _pool
    _inherited.append(_pool)  # If it were garbage collected, the parent's servers would stop.
    _pool = _Pool()


def _quiet(record: logging.LogRecord) -> bool:
    """Drop libraries' debug logs and tracebacks, which quote messages and URLs with credentials."""
    if record.threadName != _THREAD_NAME:
        return True
    # Failing to end a session is no news when the server has gone or restarted.
    if record.levelno < logging.WARNING or "Session termination" in str(record.msg):
        return False
    message = record.getMessage()
    for server in list(_pool.servers.values()):
        message = server.redactor.clean(message)
    record.msg, record.args, record.exc_info = message, None, None
    return True


_inherited: list[_Pool] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
_HTTP_LOGGERS = ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy")))
for _name in {*logging.root.manager.loggerDict, *_HTTP_LOGGERS}:
    if _name in ("client", *_HTTP_LOGGERS) or _name.startswith("mcp."):
        logging.getLogger(_name).addFilter(_quiet)
