"""The store's methods, each one statement and so one round trip.

`append` reports a lost connection, because only the core can tell from the log whether its commit
landed. Every other method is safe to repeat, and repeats itself until the outage is over.
"""

import asyncio
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from salvor_core.specs import Commit, Refusal, RunQuery, RunRow, Store, StoreError

from .commits import Group, clamp
from .connections import Address, Connections, retry_while_unavailable
from .driver import Driver, new_ticket
from .listing import COLUMNS, select, to_row
from .migrations import identify, migrate
from .steps import append_step
from .text import PostgresText

_KEY = "(SELECT key FROM salvor.runs WHERE id = $1)"
_APPEND = "SELECT salvor.append($1, $2, $3::jsonb, $4, $5::integer[])"
_ACQUIRE = f"SELECT {COLUMNS}, true FROM salvor.acquire($1, $2, $3, $4)"
_RELEASE = "SELECT salvor.release($1, $2, $3, $4)"
_LINGERING = f"""SELECT FROM salvor.lingerers JOIN salvor.drivers ON id = driver
    WHERE run = {_KEY} AND (next_seq IS NULL OR next_seq > $2) LIMIT 1"""
_PUT = """WITH kept AS (
    INSERT INTO salvor.documents SELECT * FROM unnest($1::bytea[], $2::bytea[])
    ON CONFLICT DO NOTHING
) SELECT salvor.insist_on_sync()"""


class PostgresStore(Store):
    """A store in the schema `salvor` of a database. For options, see docs/reference/stores.md."""

    leases = True

    def __init__(
        self,
        url: str,
        *,
        direct_url: str | None = None,
        connections: int = 8,
        lease_seconds: float = 10.0,
        presume_dead_after_seconds: float | None = None,
        retry_seconds: float = 30.0,
    ) -> None:
        self.address = Address(url)
        self.direct_address = self.address if direct_url is None else Address(direct_url)
        self._size, self._retry_seconds = connections, retry_seconds
        self.lease_seconds, self._presumption = lease_seconds, presume_dead_after_seconds
        self._open: tuple[Connections, Driver] | None = None
        self._errands: set[asyncio.Task[None]] = set()
        self._opened_by = 0  # A process id.

    async def exists(self) -> bool:
        return bool(await identify(self.address))

    async def open(self) -> None:
        if self._is_open_here:
            return
        connections = Connections(self.address, self._size)
        try:
            identity = await migrate(connections)
            if self.direct_address is not self.address:
                await self._check_direct(identity)
        except BaseException:
            await connections.close()
            raise
        driver = Driver(
            connections, self.direct_address, identity, self.lease_seconds, self._presumption
        )
        self._open, self._opened_by, self._errands = (connections, driver), os.getpid(), set()

    async def close(self) -> None:
        if not self._is_open_here:
            return
        (connections, driver), self._open = self._opened, None
        try:
            for errand in self._errands:
                errand.cancel()
            await asyncio.gather(*self._errands, return_exceptions=True)
            await driver.leave()
        finally:
            await connections.close()

    async def append(self, commits: Sequence[Commit]) -> Sequence[Refusal | None]:
        if len(commits) == 1 and commits[0].is_step:
            step = partial(append_step, commit=commits[0], driver=self.driver.id)
            if await self.connections.use_in_place(step):
                return [None]
        group = Group(commits)
        ((verdicts,),) = await self.driver.write(_APPEND, *group.arguments)
        return group.refusals(verdicts)

    def open_text(self) -> PostgresText:
        return PostgresText(self.address)

    async def read(self, run_id: str, from_seq: int = 0) -> Sequence[tuple[int, bytes]]:
        query = f"SELECT seq, body FROM salvor.records WHERE run = {_KEY} AND seq >= $2 ORDER BY 1"
        return await self._fetch(query, run_id, clamp(from_seq))

    async def runs(self, query: RunQuery) -> Sequence[RunRow]:
        driver = self.driver
        statement, values = select(query, driver.id)

        async def find() -> list[Any]:
            rows = await self.connections.fetch(statement, values)
            others_matter = query.due_by is not None or any(
                driven and owner != driver.id for *_, owner, driven in rows
            )
            return await find() if others_matter and await driver.bury_local_dead() else rows

        return list(map(to_row, await retry_while_unavailable(find, self._retry_seconds)))

    async def acquire(self, run_id: str) -> RunRow | None:
        driver, ticket = self.driver, new_ticket()

        async def take() -> RunRow | None:
            rows = await driver.write(_ACQUIRE, run_id, ticket)
            if not rows and await driver.bury_local_dead():
                return await take()
            return to_row(rows[0]) if rows else None

        try:
            return await retry_while_unavailable(take, self._retry_seconds)
        except BaseException:
            if self._is_open_here:  # The run may have been taken, and its caller has gone.
                errand = asyncio.create_task(_give_back(driver, run_id, ticket))
                self._errands.add(errand)
                errand.add_done_callback(self._errands.discard)
            raise

    async def release(self, run_id: str, epoch: int) -> None:
        await self._write(_RELEASE, run_id, epoch)

    async def lingering(self, run_id: str) -> bool:
        return await self.lingering_at(run_id, -1)

    async def lingering_at(self, run_id: str, seq: int) -> bool:
        if not await self._fetch(_LINGERING, run_id, seq):
            return False
        await retry_while_unavailable(self.driver.bury_all_known_dead, self._retry_seconds)
        return bool(await self._fetch(_LINGERING, run_id, seq))

    async def post(self, run_id: str, message: bytes) -> bool:
        rows = await self._fetch("SELECT salvor.post($1, $2, $3)", run_id, message, new_ticket())
        return bool(rows[0][0])

    async def mail(self, run_id: str) -> Sequence[bytes]:
        query = f"SELECT body FROM salvor.mail WHERE run = {_KEY} ORDER BY place"
        return [body for (body,) in await self._fetch(query, run_id)]

    async def claim(self, key: str) -> bytes | None:
        rows = await self._fetch("SELECT value FROM salvor.claims WHERE key = $1", key.encode())
        return rows[0][0] if rows else None

    async def claims(self, after: str, limit: int) -> Sequence[tuple[str, bytes]]:
        query = "SELECT key, value FROM salvor.claims WHERE key > $1 ORDER BY key LIMIT $2"
        rows = await self._fetch(query, after.encode(), limit)
        return [(key.decode(), value) for key, value in rows]

    async def put_documents(self, documents: Mapping[str, bytes]) -> None:
        if keys := sorted(documents):  # In one order, so that two writers cannot deadlock.
            await self._fetch(_PUT, [key.encode() for key in keys], [documents[k] for k in keys])

    async def documents(self, prefix: str) -> Mapping[str, bytes]:
        query = "SELECT key, body FROM salvor.documents WHERE key >= $1 AND key < $2"
        first = prefix.encode()
        rows = await self._fetch(query, first, first + b"\xff")  # No UTF-8 text holds that byte.
        return {key.decode(): body for key, body in rows}

    async def delete(self, run_id: str, epoch: int) -> bool:
        query = "SELECT salvor.delete($1, $2, $3, $4, $5)"
        return bool((await self._write(query, run_id, epoch, new_ticket()))[0][0])

    @property
    def connections(self) -> Connections:
        return self._opened[0]

    @property
    def driver(self) -> Driver:
        return self._opened[1]

    @property
    def _opened(self) -> tuple[Connections, Driver]:
        if self._open is None:
            raise StoreError(f"The store at {self.address} is not open. Await its open() first.")
        if not self._is_open_here:
            raise StoreError(
                f"The store at {self.address} was opened before this process was forked, and"
                " belongs to the parent. Open it again in this process."
            )
        return self._open

    @property
    def _is_open_here(self) -> bool:
        return self._open is not None and self._opened_by == os.getpid()

    async def _fetch(self, query: str, *values: object) -> list[Any]:
        return await retry_while_unavailable(
            lambda: self.connections.fetch(query, values), self._retry_seconds
        )

    async def _write(self, query: str, *values: object) -> list[Any]:
        return await retry_while_unavailable(
            lambda: self.driver.write(query, *values), self._retry_seconds
        )

    async def _check_direct(self, identity: str) -> None:
        """Refuse a `direct_url` that leads to another database, where a lease would be useless."""
        if await identify(self.direct_address) != identity:
            raise StoreError(
                f"The direct URL leads to {self.direct_address}, which is not the database behind"
                f" {self.address}. Point both at the same one."
            )


async def _give_back(driver: Driver, run_id: str, ticket: int) -> None:
    query = (
        "SELECT salvor.release($1, $2, id, epoch) FROM salvor.runs WHERE id = $3 AND ticket = $4"
    )
    with suppress(StoreError):
        await retry_while_unavailable(lambda: driver.write(query, run_id, ticket), math.inf)
