"""What the SQLite tests do in other processes: `child.py SCENE PATH [NAME]`."""

import asyncio
import gc
import os
import resource
import sys
import urllib.parse  # noqa: F401 - pathlib loads it late, when it may no longer be readable
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from salvor_core.specs import ClaimChange, Commit, Listing, StoreError
from salvor_plugins.sqlite import SqliteStore


def commit(run_id, seq, record=b"record", epoch=1, **changes):
    listing = None if seq else Listing("active", 0, False)
    return Commit(
        run_id, epoch if seq else 0, seq, seq + 1, record, b"%d" % seq, listing, **changes
    )


async def append(store, *commits):
    return list(store.append_now(commits) or await store.append(commits))


def say(text):
    os.write(1, f"{text}\n".encode())


async def append_for_ever(store):
    await store.open()
    for seq in count():
        assert await append(store, commit("r", seq)) == [None]
        say(seq)


async def hold_and_fork(store):
    await store.open()
    await append(store, commit("r", 0))
    if os.fork() == 0:
        say("forked")
    sys.stdin.read()
    os._exit(0)


async def hold(store, commits="3"):
    await store.open()
    for seq in range(int(commits)):
        assert await append(store, commit("r", seq)) == [None]
    say("holding")
    sys.stdin.readline()


async def copy_own_files(store):
    await store.open()
    await append(store, commit("r", 0))
    for file in store.path.parent.iterdir():
        file.read_bytes()
    say("copied")
    sys.stdin.readline()
    await go_on(store)


async def go_on(store):
    assert await append(store, commit("r", 1)) == [None]
    say("committed")
    sys.stdin.readline()


def in_a_child(work):
    """Returns its process id."""
    if (child := os.fork()) == 0:
        with ThreadPoolExecutor(1) as thread:  # This thread is still inside the parent's loop.
            thread.submit(asyncio.run, work()).result()
        gc.collect()
        os._exit(0)
    return child


async def fork_and_use(store, ending):
    async def use():
        try:
            await append(store, commit("r", 1))
        except StoreError as error:
            say(error)
        if ending == "close":
            await store.close()
        else:
            vars(store).clear()

    await store.open()
    await append(store, commit("r", 0))
    assert os.waitpid(in_a_child(use), 0)[1] == 0
    await go_on(store)


async def fork_while_writing(store):
    async def reopen():
        await store.open()
        assert await store.acquire("r") is None
        assert await append(store, commit(f"child {n}", 0)) == [None]
        await store.close()

    await store.open()
    await append(store, commit("r", 0))
    for n in range(10):
        writing = asyncio.create_task(store.append([commit("r", n + 1, bytes(2_000_000))]))
        await asyncio.sleep(0.001)
        child = in_a_child(reopen)
        assert await writing == [None]
        assert os.waitpid(child, 0)[1] == 0


async def crowd(store, name):
    say("ready")
    sys.stdin.readline()
    await store.open()
    for seq in range(25):
        assert await append(store, commit(name, seq)) == [None]
        claim = ClaimChange(f"claim {seq}", name.encode(), guarded=True)
        await append(store, commit(f"{name} claims {seq}", 0, claims=[claim], release=True))
    await append(store, commit("counter", 0, release=True))
    for _ in range(10):
        while not (row := await store.acquire("counter")):
            await asyncio.sleep(0.001)
        assert await append(store, commit("counter", row.next_seq, epoch=row.epoch)) == [None]
        await store.close()
        await store.open()


async def fill_the_disk(store):
    await store.open()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        for seq in count():
            await append(store, commit("r", seq, bytes(10_000)))
    except StoreError as error:
        say(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert await append(store, commit("r", seq)) == [None]
    say(seq + 1)


async def open_without_privileges(store):
    if os.getuid() == 0:  # File modes do not bind root.
        os.setuid(store.path.stat().st_uid)
    try:
        await store.open()
    except StoreError as error:
        say(error)


async def main(scene, path, *arguments):
    store = SqliteStore(path)
    await globals()[scene](store, *arguments)
    await store.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
