"""Connections to one server.

httpx's pool scans all its connections for each request, so it either gets slow or keeps few alive
when a hundred streams are open. Each call here borrows a client with one connection instead.
"""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from urllib.parse import urlsplit

import httpx

from .loops import PerLoop

MAX_IDLE = 256
CONNECT_SECONDS = 10


@cache
def _tls() -> ssl.SSLContext:
    """Trusts the system's certificates as well as certifi's, for a company's own authority."""
    context = httpx.create_ssl_context()
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_default_certs()
    return context


class Pool:
    def __init__(self, url: str, idle_seconds: float) -> None:
        self._timeout = httpx.Timeout(idle_seconds, connect=min(idle_seconds, CONNECT_SECONDS))
        self._use_proxies = urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1")
        self._idle: PerLoop[list[httpx.AsyncClient]] = PerLoop(list)

    @asynccontextmanager
    async def send(
        self, url: str, body: bytes | None, headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        """Post the body, or get the URL if there is none."""
        method = "GET" if body is None else "POST"
        idle = self._idle.get()
        client = idle.pop() if idle else self._connect()
        try:
            async with client.stream(method, url, content=body, headers=headers) as response:
                yield response
        except BaseException:
            await client.aclose()
            raise
        if len(idle) < MAX_IDLE:
            idle.append(client)
        else:
            await client.aclose()

    async def close(self) -> None:
        idle = self._idle.get()
        while idle:
            await idle.pop().aclose()

    def _connect(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(verify=_tls(), timeout=self._timeout, trust_env=self._use_proxies)
