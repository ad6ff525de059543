"""A server that is reached by HTTP."""

import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import JSONRPCError
from pydantic import ValidationError

from salvor_core.specs import ConfigError
from salvor_core.toolkit import MAX_VALUE_BYTES, brief

from .errors import Redactor
from .oauth import Authorizer, explain
from .settings import Target, authorizes

_TURNED_AWAY = (401, 403, 413, 429)
_CONNECT_TIMEOUT = 10
_MAX_EVENT_BYTES = 2 * MAX_VALUE_BYTES
_CREDENTIAL = re.compile("auth|key|token|secret|pass|cookie|session|sign|cred", re.IGNORECASE)


class BadStatus(httpx2.RequestError):
    """An HTTP error status. The SDK would report it as if it were the server's MCP answer."""


class TurnedAway(BadStatus):
    """The request was refused before any tool saw it."""


class SessionLost(TurnedAway):
    """The server no longer knows the session, as after a restart."""


class NotSignedIn(TurnedAway):
    """The server wants a token that only a person can get."""


@asynccontextmanager
async def http_transport(
    target: Target, redactor: Redactor, authorizer: Authorizer | None
) -> AsyncIterator[Any]:
    client = _Client(target, redactor, authorizer)
    if target.transport == "sse":
        async with sse_client(
            target.url,
            httpx_client_factory=lambda *_, **__: client,
            max_sse_event_size=_MAX_EVENT_BYTES,
        ) as streams:
            yield streams
        return
    async with (
        client,
        streamable_http_client(
            target.url,
            http_client=client,
            max_sse_event_size=_MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


def never_arrived(cause: BaseException | None) -> bool:
    """Whether a request that failed for this reason certainly reached no tool."""
    # A failed GET is an attempt to resume the reply to a request that did arrive.
    unsent = (httpx2.ConnectError, httpx2.ConnectTimeout, TurnedAway)
    return isinstance(cause, unsent) and cause.request.method == "POST"


class _Client(httpx2.AsyncClient):
    """Adds credentials to each request, and judges the status that is left once OAuth is done."""

    def __init__(self, target: Target, redactor: Redactor, authorizer: Authorizer | None) -> None:
        super().__init__(
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._target, self._redactor, self._authorizer = target, redactor, authorizer

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            request.headers.update(headers := self._own_headers())
            if authorizes(headers):
                options["auth"] = httpx2.Auth()  # Otherwise a password in the URL would replace it.
            if self._authorizer:
                options["auth"] = await self._authorizer.auth()
            response = await super().send(request, **options)
        except ConfigError as error:
            raise TurnedAway(str(error), request=request) from None
        except OAuthError as error:
            if self._authorizer and self._authorizer.needs_person(error):
                advice = "sign in with `salvor mcp login`, or `salvor_plugins.mcp.sign_in`"
                advice += ", or check its `headers`" if self._target.headers else ""
                raise NotSignedIn(f"{explain(error)}; {advice}", request=request) from None
            raise TurnedAway(f"OAuth failed: {explain(error)}", request=request) from None
        self._hide_credential(request.headers.get("authorization", ""))
        try:
            await self._check_status(request, response)
        except BadStatus:
            await response.aclose()
            raise
        return response

    def _own_headers(self) -> dict[str, str]:
        """Read for each request, so that a token can be rotated."""
        target, headers = self._target, {}
        for name, template in target.headers:
            place = f"its header `{brief(name)}`"
            value = target.variables.expand(template, place, self._redactor.hide).strip()
            if _CREDENTIAL.search(name):
                self._hide_credential(value)
            headers[name] = _header_value(value, place)
        if token := self._token():
            headers["Authorization"] = f"Bearer {_header_value(token, target.bearer_token_env)}"
        return headers

    def _token(self) -> str:
        token = os.environ.get(self._target.bearer_token_env or "", "").strip()
        self._redactor.hide(token)
        return token

    def _hide_credential(self, header: str) -> None:
        """A scheme such as `Bearer` is no secret, and a server may repeat the token without it."""
        self._redactor.hide(header.partition(" ")[2] or header)

    async def _check_status(self, request: httpx2.Request, response: httpx2.Response) -> None:
        status, by_sse = response.status_code, self._target.transport == "sse"
        if status < 400 or (request.method != "POST" and not by_sse):
            return
        message = f"it answered HTTP {status}"
        if status in (401, 403):
            message += self._advice()
        if status in _TURNED_AWAY:
            raise TurnedAway(message, request=request)
        # The protocol says 404, but servers on the first SDKs say 400.
        if status in (400, 404) and "mcp-session-id" in request.headers:
            raise SessionLost(f"{message} and no longer knows the session", request=request)
        if status >= 500 or status == 408 or by_sse:
            raise BadStatus(message, request=request)
        # For a bare status the SDK makes up an error, which helps only in choosing a protocol.
        if json.loads(request.content).get("method") == "tools/call":
            try:
                JSONRPCError.model_validate_json(await response.aread())
            except ValidationError:
                raise BadStatus(message, request=request) from None
            if not response.headers.get("content-type", "").lower().startswith("application/json"):
                raise BadStatus(message, request=request)

    def _advice(self) -> str:
        target = self._target
        if target.bearer_token_env:
            return f"; {'check the token in' if self._token() else 'set'} {target.bearer_token_env}"
        if target.headers:
            return "; check its `headers`"
        return "" if target.oauth else "; it may need `bearer_token_env`, `headers` or `oauth`"


def _header_value(value: str, place: str | None) -> str:
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{place} holds characters that cannot be part of a header")
    return value
