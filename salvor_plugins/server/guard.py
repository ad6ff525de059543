"""Who may call: checks of Host, Origin and the login, and the headers that confine the page."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from hmac import compare_digest
from ipaddress import ip_address
from typing import TypeAlias

from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from salvor_core.specs import ConfigError
from salvor_core.toolkit import brief

from .errors import error_response
from .wire import Refused, own_path

Verdict: TypeAlias = str | bool | None
Login: TypeAlias = Callable[[Request], Verdict | Awaitable[Verdict]]

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_address(host: str) -> bool:
    try:
        return ip_address(host) is not None
    except ValueError:
        return False


def _name_of(authority: str) -> str:
    return re.sub(r":\d*$", "", authority.lower()).strip("[]")


class Policy:
    def __init__(self, auth: str | Login | None, hosts: Iterable[str]) -> None:
        if not (auth is None or callable(auth) or isinstance(auth, str)):
            raise ConfigError("`auth` is a token, a function of the request, or None.")
        if isinstance(auth, str) and not re.fullmatch(r"[!-~]+", auth):
            raise ConfigError("The token must be printable ASCII, not empty and without spaces.")
        self._auth = auth
        self._hosts = {_name_of(host) for host in ([hosts] if isinstance(hosts, str) else hosts)}

    async def admit(self, request: Request) -> str | None:
        """The caller's name, if the login knows it. Raises to turn the request away."""
        path = own_path(request)
        is_page = path == "/" or path.startswith("/static/")
        self._check_host(request.headers.get("host", ""))
        if not is_page:  # Any site may link to the page, which holds no data itself.
            self._check_origin(request)
        if path == "/health":
            return None
        if callable(self._auth):
            return await self._log_in(self._auth, request)
        if self._auth is None:
            if request.client is not None and not is_loopback(request.client.host):
                raise Refused(403, "forbidden", "Without a token, only this machine may call.")
        elif not is_page and path != "/openapi.json":
            given = request.headers.get("authorization", "")
            if not compare_digest(given.encode(), f"Bearer {self._auth}".encode()):
                raise Refused(401, "unauthorized", "Send `Authorization: Bearer <token>`.")
        return None

    def _check_host(self, authority: str) -> None:
        """Refuse unknown host names, since another site can point its own name at this server."""
        name = _name_of(authority)
        left_to_the_application = callable(self._auth) and not self._hosts
        if left_to_the_application or name in (*self._hosts, "localhost") or _is_address(name):
            return
        raise Refused(
            403,
            "forbidden",
            f"This server does not answer to the name `{brief(name)}`. Allow it with --allow-host.",
        )

    def _check_origin(self, request: Request) -> None:
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        if site is not None:  # The browser's own verdict, which holds behind a proxy too.
            is_ours = site in ("same-origin", "none")
        else:
            authority = (origin or "").partition("://")[2].lower()
            is_ours = origin is None or authority in (request.headers.get("host"), *self._hosts)
        if not is_ours:
            raise Refused(403, "forbidden", "Pages of other sites may not call this server.")

    async def _log_in(self, login: Login, request: Request) -> str | None:
        is_async = inspect.iscoroutinefunction(login)
        result = login(request) if is_async else await run_in_threadpool(login, request)
        user = await result if inspect.isawaitable(result) else result
        if not user:
            raise Refused(401, "login_required", "Sign in to the application first.")
        return None if user is True else str(user)


class Guard:
    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["Cache-Control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        try:
            scope["salvor.user"] = await self._policy.admit(Request(scope))
        except (Refused, HTTPException) as error:
            await error_response(error)(scope, receive, send_confined)
        else:
            await self._app(scope, receive, send_confined)
