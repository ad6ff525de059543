"""Serving an application on a socket of its own, until it is told to stop."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from fastapi import FastAPI

from salvor_core.specs import ConfigError


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        # Forwarded headers are ignored, because whether a caller is local must not rest on them.
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                ws="none",
                timeout_graceful_shutdown=5,
            )
        )

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would raise the signal again, and kill the process before the runtime closes."""
        return nullcontext()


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
    """Cancelling lets the requests under way finish."""
    server = _Server(app)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        server.should_exit = app.state.control.closing = True
        await serving
