"""What people do to a store's files: move, link, copy, back up, restore and upgrade them."""

import gc
import os
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from stores.child import append, commit

from salvor_core.specs import RunQuery, StoreError
from salvor_core.testing import StoreContract
from salvor_plugins.sqlite import SqliteStore, files, handles

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1" / "store.db"


def query(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def back_up(path, copy):
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)


def vacuum_into(path, copy):
    query(path, f"VACUUM INTO '{copy}'")


@pytest.fixture
def other(tmp_path):
    return tmp_path / "other.db"


@pytest.fixture
def crash(spawn, path):
    def crash(commits=3):
        child = spawn("hold", path, str(commits))
        assert child.stdout.readline() == "holding\n"
        child.kill()
        child.wait()

    return crash


@pytest.fixture
def watch_driver(monkeypatch):
    """Makes every connection an instance of the given class."""
    connect = sqlite3.connect
    return lambda factory: monkeypatch.setattr(
        sqlite3, "connect", lambda *args, **options: connect(*args, factory=factory, **options)
    )


@pytest.mark.parametrize("commits", [1, 1000])
@pytest.mark.parametrize("part", [os.rename, os.link, shutil.copy])
async def test_a_file_without_its_log_is_refused_until_the_log_follows(
    path, other, crash, open_sqlite, part, commits
):
    crash(commits)
    part(path, other)
    query(other, "SELECT count(*) FROM sqlite_master")  # Looking at it hides nothing.
    with pytest.raises(StoreError, match=f"latest commits, which were in '{path}-wal'"):
        await open_sqlite(other)
    os.rename(f"{path}-wal", f"{other}-wal")
    assert (await (await open_sqlite(other)).acquire("r")).next_seq == commits


async def test_a_log_that_is_gone_for_good_can_be_given_up_once(path, crash, open_sqlite):
    crash(1000)
    os.unlink(f"{path}-wal")
    with pytest.raises(StoreError, match=f"create an empty file {path}-wal-lost"):
        await open_sqlite()
    Path(f"{path}-wal-lost").touch()
    store = await open_sqlite()
    row = await store.acquire("r")
    assert await append(store, commit("r", row.next_seq, epoch=2)) == [None]
    await store.close()
    assert os.listdir(path.parent) == [path.name]
    assert query(path, "PRAGMA integrity_check") == [("ok",)]


async def test_a_new_store_does_not_destroy_the_log_of_one_that_was_moved(
    path, other, crash, open_sqlite
):
    crash()
    path.rename(other)
    with pytest.raises(StoreError, match="still holds its latest commits"):
        await open_sqlite()
    other.rename(path)
    assert len(await (await open_sqlite()).read("r")) == 3


@pytest.mark.parametrize("move", [os.rename, shutil.copytree])
async def test_a_folder_that_was_moved_after_a_crash_opens(
    tmp_path, tmp_path_factory, crash, open_sqlite, move
):
    crash(1000)
    move(tmp_path, moved := tmp_path_factory.mktemp("new") / "place")
    assert (await (await open_sqlite(moved / "salvor.db")).acquire("r")).next_seq == 1000


@pytest.mark.parametrize("carry", [os.rename, os.link, shutil.copy, back_up, vacuum_into])
@pytest.mark.parametrize("closed_by", ["salvor", "another program"])
async def test_a_closed_file_opens_anywhere(path, other, crash, open_sqlite, carry, closed_by):
    crash()
    if closed_by == "salvor":
        await (await open_sqlite()).close()
    else:
        query(path, "SELECT count(*) FROM runs")
    carry(path, other)
    store = await open_sqlite(other)
    assert (await store.acquire("r")).next_seq == 3
    assert await append(store, commit("r", 3, epoch=2)) == [None]


async def test_a_file_is_whole_after_closing_beside_a_reader(path, other, open_sqlite):
    store = await open_sqlite()
    await append(store, commit("r", 0))
    with closing(sqlite3.connect(path)) as reader:
        reader.execute("SELECT count(*) FROM runs").fetchall()
        await store.close()
        shutil.copy(path, other)
    assert len(await (await open_sqlite(other)).read("r")) == 1


@pytest.mark.parametrize("carry", [back_up, vacuum_into])
async def test_a_backup_of_a_store_in_use_opens(path, other, open_sqlite, carry):
    await append(await open_sqlite(), commit("r", 0))
    carry(path, other)
    assert (await (await open_sqlite(other)).acquire("r")).next_seq == 1


async def test_a_checkpoint_by_another_program_hides_no_later_commit(path, other, open_sqlite):
    store = await open_sqlite()
    await append(store, commit("r", 0))
    query(path, "PRAGMA wal_checkpoint(TRUNCATE)")
    await append(store, commit("r", 1))
    shutil.copy(path, other)
    with pytest.raises(StoreError, match="lacks its latest commits"):
        await open_sqlite(other)


async def test_a_backup_is_not_mixed_with_the_log_of_a_crash(path, other, crash, open_sqlite):
    await (await open_sqlite()).close()
    shutil.copy(path, other)
    crash(1000)
    shutil.copy(other, path)
    with pytest.raises(StoreError, match="move the -wal file away"):
        await open_sqlite()
    os.unlink(f"{path}-wal")
    assert await (await open_sqlite()).runs(RunQuery()) == []


async def test_a_second_name_is_refused_while_the_first_is_open(path, other, open_sqlite):
    first = await open_sqlite()
    os.link(path, other)
    with pytest.raises(StoreError, match="Stop it first"):
        await open_sqlite(other, busy_timeout=0)
    assert await append(first, commit("r", 0)) == [None]
    await first.close()
    assert len(await (await open_sqlite(other)).read("r")) == 1


async def test_a_second_machine_is_refused_while_the_first_is_open(open_sqlite, monkeypatch):
    first = await open_sqlite()
    monkeypatch.setattr(files, "_machine", lambda: b"another")
    with pytest.raises(StoreError, match="on another machine"):
        await open_sqlite(busy_timeout=0)
    await first.close()
    await open_sqlite()


async def test_a_second_index_is_refused_while_the_first_is_in_use(path, open_sqlite):
    await append(await open_sqlite(), commit("r", 0))
    os.unlink(f"{path}-shm")
    with pytest.raises(StoreError, match="those files were removed"):
        await open_sqlite(busy_timeout=0)


@pytest.mark.parametrize("gone", ["", "-wal"])
async def test_a_driver_whose_file_went_away_stops_and_loses_nothing(
    path, other, open_sqlite, gone
):
    store = await open_sqlite()
    await append(store, commit("r", 0))
    os.rename(f"{path}{gone}", other)
    for call in (append(store, commit("r", 1)), store.post("r", b"hi"), store.runs(RunQuery())):
        with pytest.raises(StoreError, match="moved, removed or replaced"):
            await call
    await store.close()
    assert len(await (await open_sqlite(path if gone else other)).read("r")) == 1
    await open_sqlite()


@pytest.mark.parametrize("restore", [os.replace, shutil.copy])
async def test_a_driver_whose_file_was_replaced_stops_and_spares_the_new_one(
    path, other, open_sqlite, restore
):
    backup = await open_sqlite(other)
    await append(backup, commit("old", 0))
    await backup.close()
    store, expected = await open_sqlite(), other.read_bytes()
    await append(store, commit("r", 0))
    restore(other, path)
    with pytest.raises(StoreError, match="moved, removed or replaced"):
        await append(store, commit("r", 1))
    await store.close()
    assert path.read_bytes() == expected


async def test_a_replacement_is_refused_while_the_old_file_is_open(path, other, open_sqlite):
    await (await open_sqlite(other)).close()
    await open_sqlite()
    os.replace(other, path)
    with pytest.raises(StoreError, match="was replaced while a process had it open"):
        await open_sqlite(busy_timeout=0)


async def test_no_commit_can_overlap_a_checkpoint(path, open_sqlite, watch_driver):
    attempts, connect = [], sqlite3.connect

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            if "wal_checkpoint" in statement:
                with closing(connect(path, timeout=0)) as rival:
                    try:
                        rival.execute("BEGIN IMMEDIATE")
                        attempts.append("got in")
                    except sqlite3.OperationalError as error:
                        attempts.append(str(error))
            if statement == "COMMIT":
                automatic.append(super().execute("PRAGMA wal_autocheckpoint").fetchall())
            return super().execute(statement, *values)

    automatic = []
    watch_driver(Watched)
    stores = [await open_sqlite(), await open_sqlite()]
    automatic.clear()
    for seq in range(600):
        for n, store in enumerate(stores):
            await append(store, commit(f"run {n}", seq, bytes(3000)))
    assert os.path.getsize(f"{path}-wal") < 2_500_000
    await stores[0].delete("run 0", 1)
    assert len(attempts) > 5 and set(attempts) == {"database is locked"}
    assert automatic and all(setting == [(0,)] for setting in automatic)


async def test_every_cursor_is_freed_by_the_thread_that_made_it(open_sqlite, watch_driver):
    living, strayed = set(), []

    class Cursor(sqlite3.Cursor):
        def __init__(self, connection):
            super().__init__(connection)
            self.thread = threading.get_ident()
            living.add(id(self))

        def __del__(self):
            living.discard(id(self))
            strayed.extend({self.thread} - {threading.get_ident()})

    class Watched(sqlite3.Connection):
        def execute(self, *arguments):
            return Cursor(self).execute(*arguments)

        def executemany(self, *arguments):
            return Cursor(self).executemany(*arguments)

    watch_driver(Watched)
    store = await open_sqlite()
    for n in range(20):
        await store.put_documents({f"large {n}": bytes(200_000)})
        await store.documents("large 1")
    with pytest.raises(StoreError) as kept:
        await store.put_documents({"neither bytes nor text": [0] * 200_000})
    gc.collect()
    assert kept.value.__cause__ and (living, strayed) == (set(), [])


async def test_format_1_is_migrated_without_rewriting_a_record(path, open_sqlite):
    shutil.copy(FORMAT_1, path)
    tables = ("runs", "records", "mail", "claims", "documents", "labels")
    before = [query(path, f"SELECT * FROM {table}") for table in tables]
    await open_sqlite()
    assert [query(path, f"SELECT * FROM {table}") for table in tables] == before
    assert query(path, "PRAGMA user_version") == [(2,)]
    with pytest.raises(sqlite3.OperationalError):  # How 0.1.0 takes a run.
        query(path, "UPDATE runs SET owner = 1, epoch = epoch + 1")


@pytest.mark.parametrize("holding", ["the store", "a driver's lock"])
async def test_format_1_is_not_migrated_under_a_process_that_uses_it(path, open_sqlite, holding):
    shutil.copy(FORMAT_1, path)
    Path(f"{path}-drivers").mkdir()
    held = path if holding == "the store" else f"{path}-drivers/{1:016x}"
    with closing(sqlite3.connect(held, isolation_level=None)) as old:
        old.execute("PRAGMA user_version" if held == path else "BEGIN EXCLUSIVE").fetchall()
        with pytest.raises(StoreError, match=r"has format 1.*Stop that process"):
            await open_sqlite(busy_timeout=0)
        assert query(path, "PRAGMA user_version") == [(1,)]
    await (await open_sqlite()).close()
    assert os.listdir(path.parent) == [path.name]


class TestWithoutRangeLocks(StoreContract):
    @pytest.fixture
    def make_store(self, path, monkeypatch):
        monkeypatch.setattr(handles, "RANGE_LOCKS", False)
        return lambda: SqliteStore(path)
