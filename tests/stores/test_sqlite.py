import asyncio
import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
from stores.child import append, commit

from salvor_core.specs import ConfigError, Listing, RunQuery, StoreError, StoreUnavailable
from salvor_plugins.sqlite import SqliteStore, connections, salvor_open_store


def contents(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mode) for file in folder.iterdir()}


def outsider(path):
    return closing(sqlite3.connect(path, isolation_level=None))


@contextmanager
def write_lock(path):
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def disk(monkeypatch):
    """A clock for the store, on which each commit takes `disk.seconds`."""

    class Disk:
        seconds = now = 0.0

        def monotonic(self):
            self.now += self.seconds
            return self.now

    monkeypatch.setattr(connections, "monotonic", (disk := Disk()).monotonic)
    return disk


@pytest.mark.parametrize("name", ["plain.db", "what?mode=ro#1 %41 é.db", "file:x.db"])
async def test_a_url_names_its_file_literally(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for url in (f"sqlite:///{name}", f"sqlite:///{tmp_path / name}"):
        store = salvor_open_store(url)
        await store.open()
        await store.close()
        assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("url", ["sqlite:///", "sqlite://salvor.db", "sqlite:salvor.db"])
def test_a_url_without_a_file_is_explained(url):
    with pytest.raises(ConfigError, match="sqlite:///relative"):
        salvor_open_store(url)


@pytest.mark.parametrize("touched", [False, True])
async def test_every_file_is_private(tmp_path, path, open_sqlite, touched):
    if touched:
        path.touch()
        path.chmod(0o644)
    await append(await open_sqlite(), commit("r", 0))
    assert [file.stat().st_mode & 0o077 for file in tmp_path.rglob("*")] == [0] * 3


async def test_a_link_to_the_file_leads_to_the_same_owners(tmp_path, path, open_sqlite):
    (tmp_path / "link.db").symlink_to(path)
    await append(await open_sqlite(tmp_path / "link.db"), commit("r", 0))
    assert await (await open_sqlite()).acquire("r") is None


@pytest.mark.parametrize("text", ["\n", "{}", "notes\n" * 2000], ids=len)
async def test_a_file_that_is_no_database_is_left_alone(tmp_path, path, open_sqlite, text):
    path.write_text(text)
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="not a SQLite database"):
        await open_sqlite()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
async def test_another_programs_database_is_left_alone(tmp_path, path, open_sqlite, journal):
    with outsider(path) as db:
        db.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE events (run_id, seq)")
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="another program"):
        await open_sqlite()
    assert contents(tmp_path) == before


async def test_another_programs_unfinished_log_is_left_alone(tmp_path, path, open_sqlite):
    with outsider(tmp_path / "live.db") as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE events (run_id, seq)")
        for suffix in ("", "-wal"):
            shutil.copy(tmp_path / f"live.db{suffix}", f"{path}{suffix}")
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="another program"):
        await open_sqlite()
    assert contents(tmp_path).items() >= before.items()


async def test_a_newer_format_is_refused_by_name(tmp_path, path, open_sqlite):
    await (await open_sqlite()).close()
    with outsider(path) as db:
        db.execute("PRAGMA user_version = 7")
    before = contents(tmp_path)
    with pytest.raises(StoreError, match=r"has format 7.*up to 2"):
        await open_sqlite()
    assert contents(tmp_path) == before


async def test_a_cut_off_file_is_called_damaged(path, open_sqlite):
    await (await open_sqlite()).close()
    os.truncate(path, 8192)
    with pytest.raises(StoreError, match="is damaged"):
        await open_sqlite()


@pytest.mark.parametrize(("name", "cause"), [("no/salvor.db", "no folder"), (".", "not a file")])
async def test_a_path_that_cannot_be_a_store_is_explained(tmp_path, open_sqlite, name, cause):
    with pytest.raises(StoreError, match=cause):
        await open_sqlite(tmp_path / name)
    assert os.listdir(tmp_path) == []


async def test_an_unopened_store_says_so(path):
    with pytest.raises(StoreError, match="not open"):
        await SqliteStore(path).read("r")


async def test_a_busy_database_is_waited_for_while_reads_go_on(path, open_sqlite):
    store = await open_sqlite()
    await append(store, commit("r", 0))
    with write_lock(path):
        assert store.append_now([commit("r", 1)]) is None
        waiting = asyncio.create_task(store.append([commit("r", 1)]))
        await asyncio.sleep(0.05)
        assert len(await store.read("r")) == 1
        assert not waiting.done()
    assert await waiting == [None]


async def test_a_database_that_stays_busy_is_unavailable(path, open_sqlite):
    store = await open_sqlite(busy_timeout=0.05)
    with write_lock(path), pytest.raises(StoreUnavailable, match="locked by another process"):
        await store.append([commit("r", 0)])
    assert await store.append([commit("r", 0)]) == [None]


async def test_a_cancelled_acquisition_leaves_the_run_free(path, open_sqlite):
    store = await open_sqlite()
    await append(store, commit("r", 0, release=True))
    with write_lock(path), pytest.raises(TimeoutError):
        await asyncio.wait_for(store.acquire("r"), 0.05)
    assert await store.acquire("r") is not None


async def test_only_small_commits_on_a_quick_disk_are_made_in_place(disk, open_sqlite):
    store, seqs = await open_sqlite(), iter(range(1000))

    async def in_place(seconds, record=b"small"):
        disk.seconds, group = seconds, [commit("r", next(seqs), record)]
        results = store.append_now(group)
        assert (results or await store.append(group)) == [None]
        return results is not None

    assert [await in_place(0.0002) for _ in range(3)] == [False, True, True]
    assert not await in_place(0.0002, bytes(1_000_000))
    await in_place(5)
    assert [await in_place(0.0002) for _ in range(12)][::11] == [False, True]
    assert not any([await in_place(0.01) for _ in range(30)][3:])


async def test_a_slow_read_gives_the_same_answer_from_a_thread(disk, open_sqlite):
    store = await open_sqlite()
    await append(store, *(commit(f"run {n}", 0) for n in range(500)))
    in_place = await store.runs(RunQuery())
    disk.seconds, turns = 1, []
    asyncio.get_running_loop().call_soon(turns.append, "the loop ran")
    assert await store.runs(RunQuery()) == in_place
    assert turns


async def test_a_time_past_sqlites_integers_is_still_far_off(open_sqlite):
    store, far = await open_sqlite(), Listing("sleeping", 10**20, False)
    await append(store, replace(commit("r", 0, release=True), listing=far))
    assert await store.runs(RunQuery(due_by=2 * 10**18)) == []
    assert len(await store.runs(RunQuery(due_by=10**20))) == 1


async def test_deletion_gives_the_space_back_while_the_store_is_open(tmp_path, open_sqlite):
    store = await open_sqlite()
    for seq in range(50):
        await append(store, commit("large", seq, os.urandom(100_000)), commit("kept", seq))
    assert await store.delete("large", 1)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 200_000
    assert len(await store.read("kept")) == 50
