"""Reaching the server. Every statement is a transaction of its own and leaves no session state.

So any connection will do, also through a transaction-mode pooler, and a client that freezes
holds no lock.
"""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from salvor_core.specs import ConfigError, StoreError, StoreUnavailable

from .forks import keep_from_children

T = TypeVar("T")
Connection = psycopg.AsyncConnection[Any]

# A peer that vanishes is noticed in about 15 seconds, where the system alone would take hours.
_DEFAULTS = {
    "connect_timeout": "10",
    "fallback_application_name": "salvor",
    "keepalives_idle": "6",
    "keepalives_interval": "3",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_BAD_URL = (
    "The Postgres URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with"
    " any of @ / ? % and spaces in the password percent-encoded, and only libpq's parameters."
)


class Address:
    """Where the server is. Its `str` shows no credentials."""

    def __init__(self, url: str) -> None:
        # libpq would take the rest of such a password for the host or database, and quote it.
        misplaced_at = re.match(r"\w+://([^/@]*@[^/?@]*@|[^/@]*(@[^/?]*)?/[^?]*@)", url)
        try:
            parts = None if misplaced_at or "\0" in url else conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):  # Its message quotes the URL.
            parts = None
        if parts is None or not re.fullmatch("[0-9,]*", str(parts.get("port", ""))):
            raise ConfigError(_BAD_URL)
        self.conninfo = make_conninfo("", **{**_DEFAULTS, **parts, "client_encoding": "utf8"})
        host = parts.get("host") or os.environ.get("PGHOST") or "localhost"
        port = f":{parts['port']}" if "port" in parts else ""
        self._shown = f"{host}{port}/{parts.get('dbname', '')}"

    def __str__(self) -> str:
        return self._shown

    async def connect(self) -> Connection:
        connection = await psycopg.AsyncConnection.connect(
            self.conninfo, autocommit=True, prepare_threshold=None
        )
        keep_from_children(connection)
        return connection

    def failure(self, error: psycopg.Error) -> StoreError:
        detail = " ".join((error.diag.message_primary or str(error)).split())
        if _may_pass(error):
            return StoreUnavailable(f"Postgres at {self} is unavailable: {detail}")
        return StoreError(f"Postgres at {self} refused a request: {detail}")


def _may_pass(error: psycopg.Error) -> bool:
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):  # A primary that was demoted.
        return True
    past_a_limit = (error.sqlstate or "").startswith("54")
    return isinstance(error, psycopg.OperationalError) and not past_a_limit


class Connections:
    """A pool that connects on demand, so the first request after an outage finds it over."""

    def __init__(self, address: Address, size: int) -> None:
        self.address = address
        self.closed = False
        self._idle: list[Connection] = []
        self._slots = asyncio.Semaphore(size)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def fetch(self, query: str, values: Sequence[object] = ()) -> list[Any]:
        """The rows of one statement, whose parameters are `$1`, `$2` and so on."""

        async def fetch(connection: Connection) -> list[Any]:
            cursor = psycopg.AsyncRawCursor(connection)
            await cursor.execute(query, values, binary=True)
            return await cursor.fetchall()

        return await self.use(fetch)

    async def use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        """A cancelled caller leaves at once, and the statement is cancelled behind it.

        Psycopg takes a while to tell the server, and gives up if it is cancelled a second time.
        """
        task = asyncio.create_task(self.use_in_place(work))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        return task.result()

    async def use_in_place(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async with self._slots:
            if self.closed:
                raise StoreError(f"The store at {self.address} is closed.")
            connection, reusable = None, False
            try:
                connection = self._idle.pop() if self._idle else await self.address.connect()
                result = await work(connection)
                reusable = not self.closed
                return result
            except psycopg.Error as error:
                if connection is not None and connection.broken:
                    await self._close_idle()  # The idle connections are probably lost too.
                raise self.address.failure(error) from error
            finally:
                if connection is not None and reusable:
                    self._idle.append(connection)
                elif connection is not None:
                    await connection.close()

    async def close(self) -> None:
        self.closed = True
        await self._close_idle()
        if cancelled := [task for task in self._tasks if task.cancelling()]:
            await asyncio.wait(cancelled)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Mark it as seen, or asyncio logs it when the caller has gone.

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()


async def retry_while_unavailable(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Repeat an attempt for up to `seconds` while the server is away. It must be safe to repeat."""
    give_up_at, pause = monotonic() + seconds, 0.01
    while True:
        try:
            return await attempt()
        except StoreUnavailable:
            if monotonic() >= give_up_at:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.5)
