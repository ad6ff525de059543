import asyncio
import os
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest
from postgres_proxy import Proxy
from postgres_server import PostgresServer, find_pgbouncer

from salvor_core import Runtime
from salvor_plugins.postgres import PostgresStore


@pytest.fixture(scope="session")
def pooled(postgres_server):
    """Turns a URL into one that goes through PgBouncer in transaction mode."""
    if find_pgbouncer() is None:
        refuse = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        refuse("PgBouncer is not installed (apt-get install pgbouncer)")
    with postgres_server.pooler() as pooled:
        yield pooled


@pytest.fixture(scope="session")
def own_server(postgres_server):
    """A cluster that a test may stop, if it starts it again."""
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def proxy(postgres_url, stack):
    return await stack.enter_async_context(Proxy(postgres_url))


@pytest.fixture
def open_store(postgres_url, stack):
    async def open_store(url=postgres_url, **options):
        store = PostgresStore(url, **options)
        await store.open()
        stack.push_async_callback(store.close)
        return store

    return open_store


@pytest.fixture
def start_worker(postgres_url, stack):
    """Opens a runtime whose work loop runs until the test ends. Returns the runtime."""

    async def stop(task):
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def start_worker(url=postgres_url, work=None, **options):
        runtime = await stack.enter_async_context(Runtime.open(url, **options))
        task = asyncio.create_task(runtime.work(**work or {}))
        runtime.stop_working = stack.push_async_callback(partial(stop, task))
        return runtime

    return start_worker
