"""A server as its tools see it: connected on demand, and again whenever that is needed."""

import asyncio

import anyio
import mcp_types as types

from salvor_core import Json

from .connection import Connection, SessionEnded
from .errors import McpUnavailable, Redactor
from .settings import ServerSettings, Target

_PROBE_SECONDS = 5.0


class Server:
    """Its coroutines run on the pool's event loop only."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self.redactor = Redactor()

    async def list_tools(self, settings: ServerSettings) -> list[types.Tool]:
        if self._connection and self._target.url:
            self._connection.suspect = True  # It may have been deployed anew with other tools.
        return (await self._ready(settings)).tools

    async def call(
        self, settings: ServerSettings, name: str, arguments: Json, key: str
    ) -> dict[str, Json]:
        try:
            return await (await self._ready(settings)).call(name, arguments, key, settings.timeout)
        except SessionEnded:
            return await (await self._ready(settings)).call(name, arguments, key, settings.timeout)

    async def close(self) -> None:
        if self._connection:
            await self._connection.close()

    async def _ready(self, settings: ServerSettings) -> Connection:
        with anyio.move_on_after(settings.startup_timeout):
            async with self._turn:
                current = self._connection
                if current and not await self._is_fit(current, settings):
                    # Let running calls finish, and stop the old process before starting another.
                    await current.idle.wait()
                    await current.close()
                    current = None
                self._connection = current = current or Connection(self._target, self.redactor)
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
        if not connection.usable or not connection.suspect:
            return connection.usable
        if await connection.answers(min(_PROBE_SECONDS, settings.timeout)):
            return True
        if connection.idle.is_set():
            return False
        # A server that does one thing at a time may only be busy.
        await connection.idle.wait()
        return await self._is_fit(connection, settings)
