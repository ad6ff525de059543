"""Stores that are published for change capture, and servers that are standbys."""

import subprocess
import sys
from contextlib import aclosing, contextmanager

from postgres_server import execute
from puppet import Puppet
from world import World, until

from salvor_core import Runtime, flow
from salvor_core.specs import TextKey, TextPiece
from salvor_plugins.postgres import PostgresStore

DIES_IN_A_RUN = """if True:
    import os, sys
    from salvor_core import Agent
    from salvor_core.testing import ScriptedModel

    model = ScriptedModel(lambda request: os._exit(0))
    Agent("scripted", client=model).run_sync("Go", store=sys.argv[1])"""


@contextmanager
def standby(server):
    signal = server.folder / "data" / "standby.signal"
    signal.touch()
    server.restart()
    try:
        yield
    finally:
        signal.unlink()
        server.restart()


async def test_a_database_may_publish_all_its_tables(start_worker, postgres_url):
    execute(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
    world = World()

    @flow
    async def paying(ctx):
        await ctx.tool_call(world.pay, {"n": 1})

    often = {"often": {"cron": "* * * * * *", "run": "paying"}}
    await start_worker(flows=[paying], config={"schedules": often})
    await until(lambda: world.ledger)
    without_a_key = """SELECT relname FROM pg_class AS each
        WHERE relnamespace::regnamespace::text LIKE 'salvor%' AND relkind = 'r'
            AND relpersistence = 'p'
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = each.oid AND indisprimary)"""
    assert execute(postgres_url, without_a_key) == []


async def test_a_standby_shows_a_run_that_is_owned(own_server):
    url = own_server.create_database()
    subprocess.run([sys.executable, "-c", DIES_IN_A_RUN, url], check=True)
    with standby(own_server):
        async with Runtime.open(url) as runtime:
            (run,) = await runtime.list()
            assert (await runtime.get(run.id)).state == run.state
            assert (await runtime.history(run.id))[0].kind == "RunStarted"


async def test_a_worker_waits_quietly_while_its_server_is_a_standby(
    own_server, start_worker, caplog
):
    @flow
    async def greet(ctx):
        return "Hello"

    url = own_server.create_database()
    runtime = await start_worker(url, flows=[greet], work={"poll_seconds": 3600})
    listeners = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
    await until(lambda: execute(url, listeners))
    with standby(own_server):
        await until(lambda: own_server.log().count("cannot execute LISTEN") >= 2)
    async with Runtime.open(url) as client:
        run = await client.start(greet, detach=True)
        assert (await client.wait(run.id, timeout=60, until_ended=True)).output == "Hello"
    await runtime.stop_working()
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_standby_has_no_text_and_gives_recorded_replies(own_server):
    puppet, url, key = Puppet(), own_server.create_database(), TextKey("r", 1)
    puppet.end("Recorded.")
    async with Runtime.open(url) as runtime:
        await runtime.start(puppet.agent, "hi", run_id="r")
    async with aclosing(PostgresStore(url).open_text()) as buffer:
        await buffer.write([TextPiece(key, 0, b"text")])
    with standby(own_server):
        async with Runtime.open(url) as runtime, aclosing(runtime.store.open_text()) as buffer:
            assert (await buffer.read({key: 0}), await buffer.keys()) == ({}, [])
            assert [item.text async for item in runtime.stream_text("r")] == ["Recorded."]
