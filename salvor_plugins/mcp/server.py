"""A server as its tools see it: connected on demand, and again whenever that is needed."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import anyio
import mcp_types as types
from mcp.client.oauth import OAuthError

from salvor_core import Json, Suspend, ToolCall
from salvor_core.specs import ConfigError

from .connection import Connection, Reply, Request, SessionEnded, WantsElicitation
from .elicitation import Exchange
from .errors import ErrorAnswer, McpCallError, McpUnavailable, Redactor
from .listing import Listing
from .oauth import Authorizer, explain
from .settings import ServerSettings, Target

_PROBE_SECONDS = 5.0
_POLL_SECONDS = 0.25
_RESULT_FIELDS = {"content", "structured_content", "is_error", "meta"}


class Server:
    """Its coroutines run on the pool's event loop only."""

    def __init__(self, target: Target) -> None:
        self._target, self._mode = target, target.mode
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        # Other clients' JSON has OAuth on by default, but a password in the URL comes first.
        oauth = None if urlsplit(target.url).username else target.oauth
        self._authorizer = Authorizer(target, oauth) if oauth else None
        self.redactor = Redactor()
        for secret in target.secrets:
            self.redactor.hide(secret)

    async def list_tools(self, settings: ServerSettings) -> Listing:
        if self._connection and self._target.url:
            self._connection.suspect = True  # It may have been deployed anew with other tools.
        return (await self._ready(settings)).listing

    async def call(
        self, settings: ServerSettings, name: str, arguments: Json, call: ToolCall
    ) -> dict[str, Json] | Suspend:
        """One attempt: requests until the server gives a result, or has a question for a person."""
        exchange = Exchange(call, str(self._target), self.redactor.clean)
        if exchange.needs_modern and not await self._reach_modern(settings):
            raise McpUnavailable(
                f"{self._target} asked its question in protocol 2026-07-28, and no longer speaks it"
            )
        limits, give_up_at = (settings.timeout, settings.max_timeout), None
        while True:
            request = Request(name, arguments, call.idempotency_key, exchange.round, *limits)
            try:
                reply = await self._send(settings, request)
            except McpUnavailable as error:
                if give_up_at is None:
                    raise
                raise McpCallError(f"the call was under way, but then {error}") from None
            except ErrorAnswer as error:
                if exchange.starts_over(error):
                    continue
                if isinstance(error, WantsElicitation) and await self._reach_modern(settings):
                    continue
                if wait := exchange.wait_for_visits(error):
                    return wait
                raise
            if isinstance(reply, types.CallToolResult):
                return reply.model_dump(by_alias=True, exclude_unset=True, include=_RESULT_FIELDS)
            if wait := exchange.go_on(reply):
                return wait
            if not reply.input_requests:  # It is still at work, and wants to be asked again.
                longest = settings.max_timeout or settings.timeout
                give_up_at = give_up_at or anyio.current_time() + longest
                if anyio.current_time() >= give_up_at:
                    raise McpCallError(f"{self._target} was still at work after {longest:g} s")
                await anyio.sleep(_POLL_SECONDS)

    async def sign_in(self, settings: ServerSettings) -> bool:
        if self._authorizer is None:
            return False
        # A refusal says where to sign in, and for which scopes.
        with contextlib.suppress(McpUnavailable):
            await self.list_tools(settings)
            if not await self._authorizer.is_offered():
                return False
        await self._authorize(Authorizer.sign_in, "sign in to")
        return True

    async def sign_out(self) -> None:
        await self._authorize(Authorizer.sign_out, "sign out of")

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def _authorize(self, step: Callable[[Authorizer], Awaitable[None]], verb: str) -> None:
        try:
            if self._authorizer:
                await step(self._authorizer)
        except (OAuthError, ConfigError) as error:
            cause = self.redactor.clean(explain(error))
            raise McpUnavailable(f"could not {verb} {self._target}: {cause}") from None

    async def _send(self, settings: ServerSettings, request: Request) -> Reply:
        try:
            return await (await self._ready(settings)).call(request)
        except SessionEnded:
            return await (await self._ready(settings)).call(request)

    async def _reach_modern(self, settings: ServerSettings) -> bool:
        if self._mode == "auto" and not (await self._ready(settings)).is_modern:
            self._mode = "modern"
        return (await self._ready(settings)).is_modern

    async def _ready(self, settings: ServerSettings) -> Connection:
        with anyio.move_on_after(settings.startup_timeout):
            async with self._turn:
                current = self._connection
                if current and not await self._is_fit(current, settings):
                    # Let running calls finish, and stop the old process before starting another.
                    await current.idle.wait()
                    await current.close()
                    current = None
                self._connection = current = current or Connection(
                    self._target, self._mode, self.redactor, self._authorizer
                )
                await current.wait_until_open()
                return current
        stderr_tail = ""
        if stuck := self._connection:
            stderr_tail = stuck.stderr_tail()
            stuck.give_up_opening()
        raise McpUnavailable(
            f"{self._target} was not ready within {settings.startup_timeout:g} s"
            f" (`startup_timeout_seconds`){stderr_tail}"
        )

    async def _is_fit(self, connection: Connection, settings: ServerSettings) -> bool:
        """A server that failed a call is kept, with its state, as long as it still answers."""
        if not connection.usable or connection.mode != self._mode:
            return False
        # Over the old transport, a call into a lost session looks like a call with a lost reply.
        if not (connection.suspect or self._target.transport == "sse"):
            return True
        if await connection.answers(min(_PROBE_SECONDS, settings.timeout)):
            return True
        if connection.idle.is_set():
            return False
        # A server that does one thing at a time may only be busy.
        await connection.idle.wait()
        return await self._is_fit(connection, settings)
