import asyncio
import subprocess
import sys
from contextlib import contextmanager

from postgres_server import execute
from world import until

PARENT = """
import asyncio, os, sys
from concurrent.futures import ThreadPoolExecutor
from salvor_core.specs import StoreError
from salvor_core.testing.contract.steps import accept, creation, step
from salvor_plugins.postgres import PostgresStore

url, child_does = sys.argv[1:]
store = PostgresStore(f"{url}?application_name=parent", lease_seconds=3600)

async def use():
    try:
        await store.read("r")
    except StoreError as error:
        print(error, flush=True)
    await store.close()
    await store.open()
    await accept(store, creation("the child's"))
    await store.close()

async def main():
    await store.open()
    await accept(store, creation())
    sys.stdin.readline()
    if (child := os.fork()) == 0:
        if child_does == "use":
            ThreadPoolExecutor(1).submit(asyncio.run, use()).result()
        else:
            print("forked", flush=True)
            sys.stdin.read()
        os._exit(0)
    os.waitpid(child, 0)
    await accept(store, step())
    print("committed", flush=True)
    sys.stdin.read()

asyncio.run(main())
"""
SESSIONS = """SELECT state FROM pg_stat_activity
    WHERE application_name = 'parent' AND datname = current_database() AND query <> ''"""


@contextmanager
def start_parent(url, child_does):
    command = [sys.executable, "-c", PARENT, url, child_does]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            yield parent
        finally:
            parent.kill()


async def fork(parent, url):
    """Returns the first line that the child prints."""
    await until(lambda: execute(url, SESSIONS) == [("idle",)] * 2)  # Queries, and the heartbeat.
    parent.stdin.write(b"\n")
    parent.stdin.flush()
    return await asyncio.to_thread(parent.stdout.readline)


async def test_an_orphan_keeps_neither_its_parents_runs_nor_its_sessions(postgres_url, open_store):
    store = await open_store()
    with start_parent(postgres_url, "wait") as parent:
        assert await fork(parent, postgres_url) == b"forked\n"
        assert await store.acquire("r") is None
        parent.kill()
        parent.wait()
        assert (await store.acquire("r")).epoch == 2
        assert not await store.lingering("r")
        await until(lambda: not execute(postgres_url, SESSIONS))


async def test_a_child_that_uses_or_closes_the_store_leaves_its_parent_alone(
    postgres_url, open_store
):
    store = await open_store()
    with start_parent(postgres_url, "use") as parent:
        assert b"Open it again in this process" in await fork(parent, postgres_url)
        assert parent.stdout.readline() == b"committed\n"
        assert await store.acquire("r") is None
        assert await store.acquire("the child's")
