import fcntl
import json
import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from salvor_jsonl_store.store import JsonlStore

from salvor_core.specs import ClaimChange, Commit, Listing, RunQuery, StoreError
from salvor_core.testing import StoreContract


def commit(run_id, seq, record=b"record", **changes):
    listing = Listing("active", 0, False)
    return Commit(run_id, min(seq, 1), seq, seq + 1, record, b"summary", listing, **changes)


class TestJsonlStore(StoreContract):
    """Inherits the contract's tests, and adds those that depend on this store's files."""

    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: JsonlStore(tmp_path / "runs")

    @pytest.fixture
    async def log(self, store):
        """The file of a closed store that holds three commits."""
        for seq in range(3):
            await store.append([commit("r", seq)])
        await store.close()
        return store.folder / "log.jsonl"

    def test_the_installed_plugin_serves_its_scheme(self, tmp_path):
        plugin = entry_points(group="salvor")["jsonl_store"].load()
        assert plugin.salvor_open_store(f"jsonl://{tmp_path}").folder == tmp_path
        assert plugin.salvor_open_store("memory://") is None

    async def test_files_are_private(self, store):
        paths = [store.folder, *store.folder.iterdir()]
        assert [path.stat().st_mode & 0o077 for path in paths] == [0, 0]

    async def test_a_torn_last_line_is_dropped(self, log, connect):
        log.write_bytes(log.read_bytes()[:-20])
        store = await connect()
        assert (await store.acquire("r")).next_seq == 2
        assert len([json.loads(line) for line in log.read_bytes().splitlines()]) == 5

    @pytest.mark.parametrize("damage", [b"{oops\n", b"{}\n", b""])
    async def test_damage_in_the_middle_is_reported(self, log, connect, damage):
        lines = log.read_bytes().splitlines(keepends=True)
        lines[3] = damage
        log.write_bytes(b"".join(lines))
        with pytest.raises(StoreError, match="damaged at line 4"):
            await connect()
        assert log.read_bytes() == b"".join(lines)

    async def test_a_newer_format_is_refused(self, log, connect):
        log.write_bytes(log.read_bytes().replace(b'"format":2', b'"format":3'))
        with pytest.raises(StoreError, match="has format 3"):
            await connect()

    async def test_format_1_is_migrated_once_its_drivers_are_gone(self, log, connect):
        log.write_bytes(log.read_bytes().replace(b'"format":2', b'"format":1'))
        with open(log.with_name("old.driver"), "w") as old_driver:
            fcntl.flock(old_driver, fcntl.LOCK_EX)
            with pytest.raises(StoreError, match="Stop that process"):
                await connect()
        assert (await (await connect()).acquire("r")).next_seq == 3
        assert b'"format":2' in log.read_bytes() and os.listdir(log.parent) == [log.name]

    async def test_a_driver_whose_log_is_gone_starts_no_other(self, store):
        (store.folder / "log.jsonl").unlink()
        for _ in range(2):
            with pytest.raises(StoreError, match="cannot be used"):
                await store.append([commit("r", 0)])

    async def test_deletion_frees_space_and_keeps_the_rest(self, store, other, connect):
        await other.append([commit("kept", 0, b"\xff", claims=[ClaimChange("k", b"\xfe")])])
        await store.append([commit("large", 0, os.urandom(100_000))])
        await store.post("kept", b"\xfd")
        before = await store.runs(RunQuery(run_id="kept"))
        assert await store.delete("large", 1)
        assert (store.folder / "log.jsonl").stat().st_size < 1000
        later = await connect()
        assert await later.runs(RunQuery()) == before
        assert (await later.claim("k"), await later.mail("kept")) == (b"\xfe", [b"\xfd"])
        assert await other.append([commit("kept", 1, mail=1)]) == [None]
        assert await later.read("kept") == [(0, b"\xff"), (1, b"record")]

    async def test_a_killed_process_loses_its_run_at_once(self, log, connect):
        store = await connect()
        command = [sys.executable, "-c", HOLD_A_RUN, store.folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            assert child.stdout.readline() == b"2\n"
            assert await store.acquire("r") is None
            child.kill()
            child.wait()
            assert (await store.acquire("r")).epoch == 3


HOLD_A_RUN = """
import asyncio, os, sys
from salvor_core.specs import StoreError
from salvor_jsonl_store.store import JsonlStore

store = JsonlStore(sys.argv[1])
asyncio.run(store.open())
epoch = asyncio.run(store.acquire("r")).epoch
if os.fork() == 0:  # This child outlives its parent, and must not keep the run.
    try:
        asyncio.run(store.read("r"))
    except StoreError:
        asyncio.run(store.close())  # Nor may it give the run up while its parent lives.
        os.write(1, b"%d\\n" % epoch)
sys.stdin.read()
os._exit(0)
"""
