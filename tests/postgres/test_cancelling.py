import asyncio

import anyio
import psycopg
from postgres_server import execute
from world import until

_BLOCKED = """SELECT pid FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event_type = 'Lock'"""


async def test_a_query_that_is_cancelled_again_and_again_ends_quietly(
    open_store, postgres_url, caplog
):
    store = await open_store()
    with psycopg.connect(postgres_url) as locker:
        locker.execute("LOCK salvor.claims")
        async with anyio.create_task_group() as group:  # It cancels at every await, as in FastAPI.
            group.start_soon(store.claim, "k")
            await until(lambda: execute(postgres_url, _BLOCKED))
            group.cancel_scope.cancel()
        await until(lambda: not execute(postgres_url, _BLOCKED))
    assert (await store.claim("k"), caplog.text) == (None, "")


async def test_closing_waits_for_a_cancelled_query_to_end(open_store, postgres_url):
    before, store = asyncio.all_tasks(), await open_store()
    with psycopg.connect(postgres_url) as locker:
        locker.execute("LOCK salvor.claims")
        asking = asyncio.create_task(store.claim("k"))
        await until(lambda: execute(postgres_url, _BLOCKED))
        asking.cancel()
        await asyncio.wait([asking])
        await store.close()
        assert asyncio.all_tasks() == before
