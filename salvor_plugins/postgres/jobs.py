"""Procrastinate's tables and queries, kept in the schema `salvor_jobs`.

There they cannot meet an application's own procrastinate jobs. They hold only hints, so a newer
procrastinate replaces them rather than migrating them.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from typing import Any, LiteralString

import procrastinate
import psycopg
from procrastinate.connector import BaseAsyncConnector, Notify
from procrastinate.schema import SchemaManager
from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from salvor_core.specs import StoreUnavailable

from .connections import Connection
from .migrations import FORMAT, SCHEMA_LOCK, run_block
from .store import PostgresStore

_RETRY_SECONDS = 0.2

# The schema itself stays, since an administrator may have made it for a role that could not.
_INSTALL = f"""
DECLARE
    home oid;
    removal text;
BEGIN
    PERFORM {SCHEMA_LOCK};
    SELECT oid INTO home FROM pg_namespace WHERE nspname = 'salvor_jobs';
    IF home IS NULL THEN
        CREATE SCHEMA salvor_jobs;
    ELSIF EXISTS (
        SELECT FROM pg_class WHERE relnamespace = home AND relname = 'procrastinate_jobs'
            AND string_to_array(obj_description(oid, 'pg_class'), '.')::integer[]
                >= string_to_array({{version}}, '.')::integer[]
    ) THEN
        RETURN;
    END IF;
    FOREACH removal IN ARRAY ARRAY(
        SELECT format('DROP %s IF EXISTS %s CASCADE', kind, name) FROM (
            SELECT 'ROUTINE', oid::regprocedure::text FROM pg_proc WHERE pronamespace = home
            UNION ALL
            SELECT 'TABLE', oid::regclass::text FROM pg_class
            WHERE relnamespace = home AND relkind = 'r'
            UNION ALL
            SELECT 'TYPE', oid::regtype::text FROM pg_type WHERE typnamespace = home AND typelem = 0
        ) AS old (kind, name) ORDER BY kind
    ) LOOP
        EXECUTE removal;
    END LOOP;
    SET LOCAL search_path = salvor_jobs;
    EXECUTE {{script}};
    COMMENT ON TABLE procrastinate_jobs IS {{version}};
END"""


async def install(store: PostgresStore) -> None:
    script = SchemaManager.get_schema() + (files(__package__) / "sql" / "jobs.sql").read_text()
    version = ".".join([str(FORMAT), *procrastinate.__version__.split(".")[:2]])
    block = sql.SQL(_INSTALL).format(version=version, script=script)
    await store.connections.use(lambda connection: run_block(connection, block))


class Connector(BaseAsyncConnector):
    """Runs procrastinate's queries as the store runs its own, and waits outages out."""

    def __init__(self, store: PostgresStore) -> None:
        self._patient = True
        self.news = asyncio.Event()  # Set when a job is added, or may have been added unheard.
        self._store = store
        self._hears: dict[Notify, bool] = {}  # For each procrastinate worker.

    @property
    def hears_of_jobs(self) -> bool:
        return bool(self._hears) and all(self._hears.values())

    def stop_waiting(self) -> None:
        """Let requests fail during an outage from now on, so that the workers can stop."""
        self._patient = False

    async def announce_job(self) -> None:
        """Have procrastinate's workers fetch, as they do when a job is added."""
        for notify in list(self._hears):
            await notify(channel="", payload='{"type": "job_inserted"}')

    def get_sync_connector(self) -> BaseAsyncConnector:
        return self

    async def execute_query_all_async(
        self, query: LiteralString, **arguments: Any
    ) -> list[dict[str, Any]]:
        values = {k: Jsonb(v) if isinstance(v, dict) else v for k, v in arguments.items()}

        async def run(connection: Connection) -> list[dict[str, Any]]:
            # Sent as one message, the two share a transaction, which is all a pooler promises.
            cursor = psycopg.AsyncClientCursor(connection, row_factory=dict_row)
            with suppress(psycopg.errors.RaiseException):  # The job was cleared away meanwhile.
                await cursor.execute(f"SET LOCAL search_path = salvor_jobs;\n{query}", values)
                cursor.nextset()
                return await cursor.fetchall() if cursor.description else []
            return []

        while True:
            try:
                return await self._store.connections.use(run)
            except StoreUnavailable:
                if not self._patient:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def execute_query_one_async(
        self, query: LiteralString, **arguments: Any
    ) -> dict[str, Any]:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_async(self, query: LiteralString, **arguments: Any) -> None:
        with suppress(StoreUnavailable):  # The worker is stopping, and `tidy` clears up after it.
            await self.execute_query_all_async(query, **arguments)

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        listens = [sql.SQL("LISTEN {}").format(sql.Identifier(channel)) for channel in channels]
        self._set_hearing(on_notification, False)
        while True:
            # A standby refuses LISTEN, and may be the primary again in a moment.
            with suppress(psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
                async with await self._store.direct_address.connect() as connection:
                    cursor = await connection.execute("SELECT pg_backend_pid()")
                    if await cursor.fetchone() != (connection.info.backend_pid,):
                        break
                    await connection.execute(sql.SQL(";").join(listens))
                    self._set_hearing(on_notification, True)
                    async for notice in connection.notifies():
                        self.news.set()
                        await on_notification(channel=notice.channel, payload=notice.payload)
            self._set_hearing(on_notification, False)
            await asyncio.sleep(_RETRY_SECONDS)
        await asyncio.Future()  # A pooler passes on no notices, so polling is all there is.

    def _set_hearing(self, worker: Notify, hears: bool) -> None:
        self._hears[worker] = hears
        self.news.set()
