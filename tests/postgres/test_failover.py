"""Process `a` is killed or frozen, and this process, `b`, is the worker that takes over."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import postgres_worker
import pytest
from postgres_server import execute
from world import until

from salvor_core import Runtime
from salvor_core.testing import ManualClock

LEASE = 1.0


class Scene:
    def __init__(self, folder, url, stack, start_worker):
        self.folder, self.url = folder, url
        self.admin_url = url
        self.settings = {"lease_seconds": LEASE}
        self.clock = ManualClock()  # So that a run in doubt can be looked at again at once.
        self._stack, self._start_worker = stack, start_worker
        (folder / "ledger").touch()

    async def start_a(self, hold, same_machine=False):
        """Start the run in a process of its own, and wait until it is held at this point."""
        (self.folder / f"hold-{hold}").touch()
        settings = json.dumps({"postgres": self.settings})
        self.a = subprocess.Popen(
            [sys.executable, postgres_worker.__file__, self.url, self.folder, "a", settings, "r"],
            env=os.environ if same_machine else {**os.environ, "TMPDIR": str(self.folder)},
            stderr=subprocess.PIPE,
            text=True,
        )
        self._stack.enter_context(self.a)
        self._stack.callback(self.a.kill)
        await until((self.folder / f"at-{hold}").exists)
        await self.let_beat()

    async def let_beat(self):
        """Wait until `a` has renewed its lease once more."""
        query = "SELECT renewed_at FROM salvor.drivers WHERE name LIKE %s"
        before = execute(self.admin_url, query, f"%:{self.a.pid}")
        await until(lambda: execute(self.admin_url, query, f"%:{self.a.pid}") != before)

    async def start_b(self, poll_seconds=0.05):
        self.b = await self._start_worker(
            self.url,
            work={"poll_seconds": poll_seconds},
            flows=[postgres_worker.make_flow(self.folder, "b")],
            config={"postgres": self.settings},
            clock=self.clock,
        )

    def freeze_a(self):
        self.a.send_signal(signal.SIGSTOP)
        os.waitpid(self.a.pid, os.WUNTRACED)

    def kill_a(self):
        self.a.kill()
        self.a.wait()

    async def let_a_finish(self):
        for hold in self.folder.glob("hold-*"):
            hold.unlink()
        self.a.send_signal(signal.SIGCONT)
        return (await asyncio.to_thread(self.a.communicate))[1]

    async def finished(self):
        async def ended():
            self.clock.advance(5)
            return (await self.b.get("r")).state.terminal

        await until(ended)
        return await self.b.get("r")

    async def stays_in_doubt(self):
        """Have `b` look at the write again and again for two leases, and find no verdict."""

        async def undecided():
            self.clock.advance(5)
            run = await self.b.get("r")
            assert self.ledger == "1a"
            return "may still be running" in (run.error or "")

        await until(undecided)
        for _ in range(10):
            await asyncio.sleep(LEASE / 5)
            await until(undecided)

    @property
    def ledger(self):
        return (self.folder / "ledger").read_text().strip()


@pytest.fixture
def scene(tmp_path, postgres_url, stack, start_worker):
    return Scene(tmp_path, postgres_url, stack, start_worker)


@pytest.fixture
def restartable(scene, own_server):
    scene.url = scene.admin_url = own_server.create_database()
    return own_server


@pytest.mark.parametrize("hold", ["before-2", "blocking-2"])
async def test_a_slow_tool_keeps_its_run_even_if_it_blocks_the_loop(scene, hold):
    await scene.start_a(hold)
    await scene.start_b()
    await asyncio.sleep(5 * LEASE)
    assert await scene.let_a_finish() == ""
    assert ((await scene.finished()).output, scene.ledger) == (["a"] * 5, "1a 2a 3a 4a 5a")


async def test_a_worker_sees_a_death_on_its_machine_without_a_poll_or_a_lease(scene):
    await scene.start_a("between-3", same_machine=True)
    scene.freeze_a()
    execute(scene.url, "UPDATE salvor.drivers SET lease = '1 hour'")
    await scene.start_b(poll_seconds=3600)
    await asyncio.sleep(1)  # For the worker to settle, after the looks that it starts with.
    scene.kill_a()
    await until(lambda: "5b" in scene.ledger)


async def test_a_frozen_driver_that_wakes_starts_no_further_call(scene):
    await scene.start_a("between-3")
    scene.freeze_a()
    await scene.start_b()
    await scene.finished()
    assert "This process lost run" in await scene.let_a_finish()
    assert scene.ledger == "1a 2a 3b 4b 5b"


async def test_a_write_that_a_frozen_driver_may_yet_make_is_left_to_it(scene):
    await scene.start_a("before-2")
    scene.freeze_a()
    await scene.start_b()
    await scene.stays_in_doubt()
    await scene.b.stop_working()  # Or its probe could find the write before the result arrives.
    await scene.let_a_finish()
    await scene.start_b()
    assert (await scene.finished()).output == ["a", "a", "b", "b", "b"]
    assert scene.ledger == "1a 2a 3b 4b 5b"


async def test_a_write_that_a_frozen_driver_made_is_found_without_it(scene):
    await scene.start_a("after-2")
    scene.freeze_a()
    await scene.start_b()
    assert (await scene.finished()).output == ["a", "found", "b", "b", "b"]
    await scene.let_a_finish()
    assert scene.ledger == "1a 2a 3b 4b 5b"


@pytest.mark.parametrize("way_on", ["resolve", "bury"])
async def test_a_write_whose_driver_vanished_waits_for_a_person(scene, way_on):
    await scene.start_a("before-2")
    scene.kill_a()
    await scene.start_b()
    await scene.stays_in_doubt()
    if way_on == "resolve":
        await scene.b.resolve("r", performed=False)
    else:
        bury = "SELECT salvor.bury(id) FROM salvor.drivers WHERE name LIKE %s"
        execute(scene.url, bury, f"%:{scene.a.pid}")
    await scene.finished()
    assert scene.ledger == "1a 2b 3b 4b 5b"


@pytest.mark.parametrize("hold", ["between-3", "after-2"])
async def test_a_driver_killed_on_another_machine_is_replaced(scene, hold):
    await scene.start_a(hold)
    scene.kill_a()
    await scene.start_b()
    await scene.finished()
    assert scene.ledger == "1a 2a 3b 4b 5b"


async def test_a_driver_that_is_cut_off_is_not_taken_for_dead(scene, proxy):
    scene.url = proxy.url
    await scene.start_a("before-2")
    proxy.down = True
    proxy.cut()
    scene.url = scene.admin_url
    await scene.start_b()
    await scene.stays_in_doubt()
    (scene.folder / "hold-before-2").unlink()
    await until(lambda: "2a" in scene.ledger)
    await scene.finished()
    assert scene.ledger == "1a 2a 3b 4b 5b"


async def test_a_lock_file_that_is_removed_proves_nothing_and_blocks_nothing(scene, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scene.folder))  # So `b` is on `a`'s machine.
    await scene.start_a("before-2")
    (folder,) = scene.folder.glob("salvor-drivers-*")
    shutil.rmtree(folder)
    await until(lambda: any(folder.glob("*-*")))
    scene.freeze_a()
    shutil.rmtree(folder)
    await scene.start_b()
    await scene.stays_in_doubt()
    if sys.platform == "linux":
        scene.kill_a()
        await scene.finished()
        assert scene.ledger == "1a 2b 3b 4b 5b"


@pytest.mark.parametrize("through_pooler", [False, True])
async def test_on_one_machine_recovery_waits_for_no_lease(scene, request, through_pooler):
    if through_pooler:
        scene.url = request.getfixturevalue("pooled")(scene.url)
    scene.settings["lease_seconds"] = 3600
    scene.let_beat = lambda: asyncio.sleep(0)
    await scene.start_a("before-2", same_machine=True)
    scene.kill_a()
    async with Runtime.open(scene.url, flows=[postgres_worker.make_flow(scene.folder, "b")]) as b:
        assert (await b.recover("r")).state == "completed"
    assert scene.ledger == "1a 2b 3b 4b 5b"


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_an_outage_longer_than_a_lease_costs_no_run(scene, restartable, how):
    await scene.start_a("before-2")
    await scene.start_b()
    getattr(restartable, how)()
    await asyncio.sleep(1.2 * LEASE)
    await asyncio.to_thread(restartable.start)
    await scene.let_beat()
    await scene.let_a_finish()
    assert ((await scene.finished()).output, scene.ledger) == (["a"] * 5, "1a 2a 3a 4a 5a")


@pytest.mark.parametrize("how", ["stop", "kill"])
async def test_a_restart_does_not_make_a_frozen_driver_look_dead(scene, restartable, how):
    await scene.start_a("before-2")
    scene.freeze_a()
    await scene.start_b()
    getattr(restartable, how)()
    await asyncio.to_thread(restartable.start)
    await scene.stays_in_doubt()
    await scene.let_a_finish()
    await scene.finished()
    assert scene.ledger == "1a 2a 3b 4b 5b"


async def test_a_neighbour_sees_a_frozen_driver_whose_connection_is_gone(scene):
    await scene.start_a("before-2", same_machine=True)
    scene.freeze_a()
    execute(
        scene.url,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND application_name = 'salvor'",
    )
    await scene.start_b()
    await scene.stays_in_doubt()


async def test_a_setting_makes_a_long_silence_count_as_death(scene):
    scene.settings["presume_dead_after_seconds"] = 1.2
    await scene.start_a("before-2")
    scene.kill_a()
    await scene.start_b()
    await scene.finished()
    assert scene.ledger == "1a 2b 3b 4b 5b"


@pytest.mark.parametrize("killed", [False, True])
async def test_abandoning_from_another_process_outlasts_the_driver(scene, killed):
    await scene.start_a("after-2", same_machine=True)
    async with Runtime.open(scene.url) as other:
        await other.abandon("r")
    if killed:
        scene.kill_a()
    else:
        await scene.let_a_finish()
    five = postgres_worker.make_flow(scene.folder, "b")
    async with Runtime.open(scene.url, flows=[five]) as restarted:
        await restarted.work(once=True)
        run = await restarted.get("r")
    assert (run.state, scene.ledger) == ("abandoned", "1a 2a")
    assert [doubt.tool for doubt in run.doubts] == (["write"] if killed else [])
