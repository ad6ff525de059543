import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from stores.child import append, commit

from salvor_core.specs import RunQuery


async def test_a_kill_frees_the_run_at_once_and_loses_nothing(path, spawn, open_sqlite):
    store, child = await open_sqlite(), spawn("append_for_ever", path)
    acknowledged = [child.stdout.readline() for _ in range(300)]
    assert await store.acquire("r") is None
    assert await store.runs(RunQuery(due_by=0)) == []
    child.kill()
    child.wait()
    acknowledged += child.stdout.readlines()

    assert [row.driven for row in await store.runs(RunQuery(due_by=0))] == [False]
    row = await store.acquire("r")
    assert row.next_seq - len(acknowledged) in (0, 1)
    assert [seq for seq, _ in await store.read("r")] == list(range(row.next_seq))
    assert await append(store, commit("r", row.next_seq, epoch=2)) == [None]


async def test_a_forked_child_does_not_keep_its_parents_run(path, spawn, open_sqlite):
    store, parent = await open_sqlite(), spawn("hold_and_fork", path)
    assert parent.stdout.readline() == "forked\n"
    assert await store.acquire("r") is None
    parent.kill()
    parent.wait()
    assert (await store.acquire("r")).epoch == 2


async def test_a_cleaner_cannot_make_a_driver_look_dead_or_alive(
    tmp_path, path, spawn, open_sqlite
):
    child = spawn("hold", path)
    child.stdout.readline()
    for file in tmp_path.rglob("*"):
        if file.is_file() and not file.stat().st_size:
            file.unlink()
    store = await open_sqlite()
    assert await store.acquire("r") is None
    child.kill()
    child.wait()
    assert (await store.acquire("r")).epoch == 2


@pytest.mark.parametrize("ending", ["close", "exit"])
async def test_a_forked_child_that_ends_leaves_its_parents_store_alone(
    path, spawn, open_sqlite, ending
):
    parent = spawn("fork_and_use", path, ending)
    assert "Open it again in this process" in parent.stdout.readline()
    assert parent.stdout.readline() == "committed\n"
    store = await open_sqlite()
    assert await store.acquire("r") is None
    parent.kill()
    parent.wait()
    assert (await store.acquire("r")).next_seq == 2


async def test_children_forked_during_commits_can_open_the_store(path, spawn, open_sqlite):
    assert spawn("fork_while_writing", path).wait() == 0
    store = await open_sqlite()
    assert [len(await store.read(f"child {n}")) for n in range(10)] == [1] * 10


async def test_copying_the_files_within_a_driver_costs_it_nothing(path, spawn, open_sqlite):
    child = spawn("copy_own_files", path)
    child.stdout.readline()
    with closing(sqlite3.connect(path)) as db:  # The last to close would delete the log.
        db.execute("SELECT count(*) FROM runs").fetchall()
    child.stdin.write("\n")
    child.stdin.flush()
    assert child.stdout.readline() == "committed\n"
    store = await open_sqlite()
    assert (await store.acquire("r"), len(await store.read("r"))) == (None, 2)


async def test_many_processes_create_and_share_one_file(path, spawn, open_sqlite):
    children = [spawn("crowd", path, name) for name in "abcdef"]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 6
    for child in children:
        child.stdin.close()
    assert [child.wait() for child in children] == [0] * 6

    store = await open_sqlite()
    assert [len(await store.read(name)) for name in "abcdef"] == [25] * 6
    assert len(await store.read("counter")) == 61
    winners = {f"{(await store.claim(f'claim {n}')).decode()} claims {n}" for n in range(25)}
    assert {row.run_id for row in await store.runs(RunQuery())} == {*"abcdef", "counter", *winners}


async def test_a_full_disk_is_an_error_that_passes(path, spawn, open_sqlite):
    error, commits = spawn("fill_the_disk", path).communicate()[0].splitlines()
    assert str(path) in error and "space" in error
    assert len(await (await open_sqlite()).read("r")) == int(commits) > 1


@pytest.mark.parametrize("locked", ["salvor.db", "."])
async def test_a_read_only_file_or_folder_is_refused(spawn, open_sqlite, locked):
    with tempfile.TemporaryDirectory() as folder:  # Only its owner can reach pytest's folder.
        path = Path(folder, "salvor.db")
        await (await open_sqlite(path)).close()
        if os.getuid() == 0:
            for owned in (folder, path):
                os.chown(owned, 65534, -1)
        Path(folder, locked).chmod(0o500)
        error = spawn("open_without_privileges", path).communicate()[0]
        assert "is read-only. Make the file and its folder writable" in error
        assert os.listdir(folder) == ["salvor.db"]
