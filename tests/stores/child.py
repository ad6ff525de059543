"""What the SQLite tests do in other processes: `child.py SCENE PATH [NAME]`."""

import asyncio
import os
import resource
import sys
import urllib.parse  # noqa: F401 - pathlib loads it late, when it may no longer be readable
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
