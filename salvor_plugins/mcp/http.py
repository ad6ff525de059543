"""A server that is reached by streamable HTTP."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from salvor_core.toolkit import MAX_VALUE_BYTES

from .errors import McpUnavailable, Redactor
from .settings import Target

_TURNED_AWAY = (401, 403, 413, 429)
_CONNECT_TIMEOUT = 10


class BadStatus(httpx2.RequestError):
    """An HTTP error status. The SDK would report it as if it were the server's MCP answer."""


class TurnedAway(BadStatus):
    """The request was refused before any tool saw it."""


class SessionLost(TurnedAway):
    """The server no longer knows the session, as after a restart."""


@asynccontextmanager
async def http_transport(target: Target, redactor: Redactor) -> AsyncIterator[Any]:
    variable = target.bearer_token_env

    def token() -> str:
        value = os.environ.get(variable, "").strip() if variable else ""
        redactor.hide(value)
        return value

    def is_usable(value: str) -> bool:
        return value.isascii() and value.isprintable()

    def authorize(request: httpx2.Request) -> httpx2.Request:
        # Read for each request, so that a token can be rotated.
        if (value := token()) and is_usable(value):
            request.headers["Authorization"] = f"Bearer {value}"
        return request

    async def check_status(response: httpx2.Response) -> None:
        status, request = response.status_code, response.request
        if request.method != "POST":
            return
        message = f"it answered HTTP {status}"
        if status in (401, 403):
            state = "check the token in" if token() else "set"
            message += f"; {state} {variable}" if variable else "; it may need `bearer_token_env`"
        if status in _TURNED_AWAY:
            raise TurnedAway(message, request=request)
        # The protocol says 404, but servers on the first SDKs say 400.
        if status in (400, 404) and "mcp-session-id" in request.headers:
            raise SessionLost(f"{message} and no longer knows the session", request=request)
        if status >= 500 or status == 408:
            raise BadStatus(message, request=request)

    if not is_usable(token()):
        raise McpUnavailable(f"{variable} holds characters that cannot be part of a token")
    async with (
        httpx2.AsyncClient(
            auth=authorize if variable else None,
            event_hooks={"response": [check_status]},
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        ) as client,
        streamable_http_client(
            target.url,
            http_client=client,
            max_sse_event_size=2 * MAX_VALUE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


def never_arrived(cause: BaseException | None) -> bool:
    """Whether a request that failed for this reason certainly reached no tool."""
    # A failed GET is an attempt to resume the reply to a request that did arrive.
    unsent = (httpx2.ConnectError, httpx2.ConnectTimeout, TurnedAway)
    return isinstance(cause, unsent) and cause.request.method == "POST"
