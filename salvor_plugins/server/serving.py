"""Serving an application on a socket of its own, until it is told to stop."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from salvor_core.specs import ConfigError

from .errors import error_response
from .wire import Refused

_GRACE_SECONDS = 5


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        # Forwarded headers are ignored, because whether a caller is local must not rest on them.
        super().__init__(
            uvicorn.Config(
                _answer_when_cut_off(app),
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                ws="none",
                # Longer than clients and proxies keep an idle connection, so that none of them
                # sends a request on one just as it closes.
                timeout_keep_alive=75,
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals to us. uvicorn would raise them again, before the runtime has closed."""
        return nullcontext()


def _answer_when_cut_off(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels a request that outlasts the shutdown, then reports that as a crash."""

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def send_noted(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await app(scope, receive, send_noted)
        except asyncio.CancelledError:
            if scope["type"] != "http":
                raise
            if not begun:
                text = "The server stopped before it could answer. A change may have been recorded."
                await error_response(Refused(503, "unavailable", text))(scope, receive, send)

    return answer


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --bind."
        ) from None
    # asyncio does this only for sockets that name their protocol. Accepted ones inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_until_cancelled(app: FastAPI, listener: socket.socket) -> None:
    """Cancelling gives the requests under way a few seconds to finish."""
    server = _Server(app)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        server.should_exit = app.state.control.closing = True
        await serving
        if cut_off := server.server_state.tasks:  # They must let go of the store before it closes.
            await asyncio.wait(cut_off, timeout=_GRACE_SECONDS)
