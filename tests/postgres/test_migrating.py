from pathlib import Path

import psycopg
import pytest
from postgres_server import execute
from world import until

from salvor_core.specs import StoreError
from salvor_core.testing.contract.steps import accept, creation, step

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1" / "store.sql"
OLD_DRIVER_JOINS = "SELECT salvor.fence(7, 'old-host:42', '1 hour', NULL, 1)"


@pytest.fixture
def old(postgres_url):
    execute(postgres_url, FORMAT_1.read_text(encoding="utf-8"))
    return postgres_url


def version(url):
    return execute(url, "SELECT version FROM salvor.format")[0][0]


async def test_format_1_is_migrated_without_rewriting_a_record(old, open_store):
    records = "SELECT xmin::text, * FROM salvor.records ORDER BY run, seq"
    before = execute(old, records)
    await open_store()
    assert (version(old), execute(old, records)) == (2, before)


async def test_format_1_is_not_migrated_under_a_live_driver(old, open_store):
    execute(old, OLD_DRIVER_JOINS)
    with pytest.raises(StoreError, match=r"format 1.*old-host:42.*Stop those processes"):
        await open_store()
    assert version(old) == 1
    execute(old, "SELECT salvor.bury(7)")
    await open_store()
    assert version(old) == 2


async def test_an_old_driver_that_went_unseen_takes_no_run_and_still_lingers(old, open_store):
    execute(old, OLD_DRIVER_JOINS)
    (held,), (free,) = execute(old, "SELECT id FROM salvor.runs WHERE owner IS NULL LIMIT 2")
    assert execute(old, "SELECT salvor.acquire(7, 1, %s, 1)", held)
    execute(old, "UPDATE salvor.drivers SET lease = '0' WHERE id = 7")
    store = await open_store()
    with pytest.raises(psycopg.errors.SerializationFailure):
        execute(old, "SELECT salvor.acquire(7, 1, %s, 2)", free)
    with pytest.raises(psycopg.Error, match=r"has format 2.*Upgrade"):
        execute(old, OLD_DRIVER_JOINS)
    await until(lambda: store.acquire(held))
    assert await store.lingering(held)


async def test_a_silent_driver_lingers_only_over_what_it_could_have_begun(postgres_url, open_store):
    silent, store = await open_store(lease_seconds=3600), await open_store()
    await accept(silent, creation())
    await accept(silent, step())
    execute(postgres_url, "UPDATE salvor.drivers SET lease = '0'")
    await until(lambda: store.acquire("r"))
    assert [await store.lingering_at("r", seq) for seq in range(3)] == [True, True, False]
