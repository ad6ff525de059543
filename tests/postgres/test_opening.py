import asyncio
import subprocess
import sys
import traceback

import pytest
from postgres_server import PASSWORD, execute, reserved_port

from salvor_core import Runtime, SalvorError
from salvor_core.specs import ConfigError, RunQuery, StoreError
from salvor_core.testing.contract.steps import accept, creation, ids
from salvor_plugins.postgres import PostgresStore


async def test_many_drivers_can_create_the_store_at_once(open_store, postgres_url):
    stores = await asyncio.gather(*(open_store() for _ in range(16)))
    await asyncio.gather(*(accept(store, creation(f"run {n}")) for n, store in enumerate(stores)))
    assert len(await ids(stores[0])) == 16
    assert execute(postgres_url, "SELECT version FROM salvor.format") == [(2,)]


async def test_a_newer_format_is_refused_by_name(open_store, postgres_url):
    await open_store()
    execute(postgres_url, "UPDATE salvor.format SET version = 7")
    with pytest.raises(StoreError, match=r"has format 7.*up to 2\. Upgrade"):
        await open_store()


async def test_asking_whether_a_store_exists_makes_none(open_store, postgres_url):
    assert not await PostgresStore(postgres_url).exists()
    assert execute(postgres_url, "SELECT to_regnamespace('salvor')") == [(None,)]
    await open_store()
    assert await PostgresStore(postgres_url).exists()


async def test_reading_needs_no_right_to_write(open_store, postgres_url):
    await accept(await open_store(), creation())
    reader = await open_store(f"{postgres_url}?options=-cdefault_transaction_read_only%3Don")
    assert [row.driven for row in await reader.runs(RunQuery())] == [True]
    assert await reader.read("r") == [(0, b"record 0")]


async def test_another_isolation_level_is_refused(open_store, postgres_url):
    with pytest.raises(StoreError, match="serializable, and Salvor needs read committed"):
        await open_store(f"{postgres_url}?options=-cdefault_transaction_isolation%3Dserializable")


async def test_commits_are_synced_where_the_default_is_not_to(open_store, postgres_url):
    store = await open_store(f"{postgres_url}?options=-csynchronous_commit%3Doff")
    execute(
        postgres_url,
        """CREATE TABLE seen (setting text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL;
        END $$""",
    )
    for table in ("records", "mail", "documents"):
        execute(
            postgres_url,
            f"CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON salvor.{table}"
            " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()",
        )
    await accept(store, creation())
    await store.post("r", b"hello")
    await store.put_documents({"d": b"text"})
    assert execute(postgres_url, "SELECT * FROM seen") == [("on",)] * 3


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://salvor:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://salvor:hunter2@127.0.0.1:{closed}/postgres",
        "postgresql://salvor@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://salvor:hunter2@127.0.0.1:{port}/postgres?colour=red",
        "postgresql://salvor:hunter2%zz@127.0.0.1:{port}/postgres",
        "postgresql://salvor:hunter2 x@127.0.0.1:{port}/postgres",
        "postgresql://salvor:x@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://salvor:12/hunter2@127.0.0.1:{port}/postgres",
        "postgresql://salvor:x@y/hunter2@127.0.0.1:{port}/postgres",
        "postgresql://salvor:hunter2@[::1/postgres",
        "postgres://127.0.0.1:hunter2/postgres",
    ],
)
async def test_no_error_shows_a_password(postgres_server, stack, url, caplog):
    url = url.format(port=postgres_server.port, closed=stack.enter_context(reserved_port()))
    with pytest.raises(SalvorError, match="Postgres") as raised:
        async with Runtime.open(url):
            pass
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_the_password_is_not_stored(open_store, postgres_url):
    await accept(await open_store(), creation())
    assert PASSWORD not in str(execute(postgres_url, "SELECT d::text FROM salvor.drivers d"))


async def test_a_direct_url_must_lead_to_the_same_database(open_store, postgres_server):
    with pytest.raises(StoreError, match="not the database behind"):
        await open_store(direct_url=postgres_server.url())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lease_second": 5}, "did you mean `lease_seconds`"),
        ({"lease_seconds": 0}, "`postgres.lease_seconds` must be a number of seconds above 0"),
        ({"direct_url_env": "SALVOR_UNSET"}, "SALVOR_UNSET, which is not set"),
    ],
)
async def test_bad_settings_are_named(postgres_url, settings, message):
    with pytest.raises(ConfigError, match=message):
        async with Runtime.open(postgres_url, config={"postgres": settings}):
            pass


def test_the_extra_is_needed_for_postgres_only(postgres_url):
    program = """if True:
        import asyncio, sys
        sys.modules["psycopg"] = None
        from salvor_core import Runtime

        async def main():
            async with Runtime.open("memory://") as runtime:
                await asyncio.wait([asyncio.create_task(runtime.work())], timeout=0.01)
            async with Runtime.open(sys.argv[1]):
                pass

        asyncio.run(main())"""
    done = subprocess.run([sys.executable, "-c", program, postgres_url], capture_output=True)
    assert done.stderr.decode().splitlines()[-1].endswith("pip install 'salvor-core[postgres]'")
