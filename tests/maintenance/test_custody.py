"""A run acts in one store only, however it is copied, moved or raced."""

import asyncio
import shutil
from pathlib import Path

import pytest

from salvor_core import Agent, ForkError, ImportConflict, RunBusy, RunCtx, WrongState
from salvor_core.runtime import RunIdTaken, run_uuid
from salvor_core.specs import RunQuery
from salvor_core.testing import ScriptedModel, calls
from salvor_core.values import encode
from salvor_plugins.memory import MemoryStore

EVER = 2**62
OPEN = ("parked", "asleep", "doubt", "queued")


async def refused(runtime, shop, words):
    """Try every verb that could make the runs of `shop.fill` act."""
    for attempt in (
        lambda: runtime.resume("parked", 1),
        lambda: runtime.resume("parked", 1, detach=True),
        lambda: runtime.signal("parked", "s"),
        lambda: runtime.recover("queued"),
        lambda: runtime.recover("queued", detach=True),
        lambda: runtime.resolve("doubt", performed=False),
        lambda: runtime.resolve("doubt", "paid"),
        lambda: runtime.fork("parked", 1, acknowledge_writes="all", replace=True),
        lambda: runtime.fork("parked", 1, acknowledge_writes="all", alongside="all"),
    ):
        with pytest.raises(WrongState, match=words):
            await attempt()
    await runtime.start(shop.steps, ["pay f"], run_id="queued", labels={"id": "queued"})
    answer = {"verb": "answer", "wait": 3, "input": 1, "at": 0}
    await runtime.store.post(run_uuid("parked"), encode(answer))
    shop.clock.advance(7200)
    await runtime.work(once=True)
    assert not await runtime.store.runs(RunQuery(due_by=EVER))


async def test_nothing_makes_a_copy_act_until_it_is_taken_over(runtime, local, shop):
    await shop.fill(local)
    await local.export_runs(shop.file)
    copies = (await runtime.import_runs(shop.file)).copies
    assert copies == [run_uuid(name) for name in (*OPEN, "mail")]
    shop.bank.reset()
    before = [await runtime.history(run_id) for run_id in copies]
    await refused(runtime, shop, "imported copy.*take-over")
    assert [await runtime.history(run_id) for run_id in copies] == before
    assert shop.bank.lines() == [] and await runtime.verify() and await runtime.check() == []
    held = await runtime.list(waiting=True)
    assert [run.id for run in held] == copies[:4] and all("take-over" in r.held for r in held)

    for name in (*OPEN, "queued"):
        assert (await runtime.take_over(name)).held is None
    await runtime.work(once=True)
    assert sorted(shop.bank.lines()) == ["d", "f"]
    assert (await runtime.resume("parked", 1)).state == "completed"


async def test_nothing_makes_a_moved_run_act_at_its_source(runtime, shop):
    await shop.fill(runtime)
    await runtime.export_runs(shop.file, move=True)
    shop.bank.reset()
    await refused(runtime, shop, "was moved to another store")
    with pytest.raises(WrongState, match="was moved"):
        await runtime.start(shop.chat, "three", after="second")
    for name in OPEN:
        run = await runtime.get(name)
        assert (run.state, run.custody, run.waits, run.doubts) == ("abandoned", "moved", [], [])
    assert (await runtime.get("second")).output == "3 messages"
    assert shop.bank.lines() == [] and await runtime.list(waiting=True) == []


async def test_a_copy_cannot_be_driven_by_hand(local, shop):
    run = await local.start(shop.steps, ["pay a"], detach=True)
    await local.export_runs(shop.file)
    async with shop.open("memory://") as other:
        await other.import_runs(shop.file)
        with pytest.raises(WrongState, match="imported copy"):
            async with RunCtx.open(other.store, run.id):
                pass
        assert not (await other.get(run.id)).driven


async def test_a_copy_stays_one_when_it_is_abandoned_exported_or_moved(local, shop, tmp_path):
    script = ScriptedModel([calls("once", what="a?"), "done"])
    agent = Agent("scripted", tools=[shop.tools["once"]], client=script)
    run = await local.start(agent, "pay")
    await local.export_runs(shop.file)
    async with shop.open("memory://") as second, shop.open("memory://") as third:
        await second.import_runs(shop.file)
        assert (await second.export_runs(tmp_path / "on", move=True)).copies == [run.id]
        assert (await third.import_runs(tmp_path / "on")).copies == [run.id]
        await third.abandon(run.id)
        with pytest.raises(WrongState, match="imported copy"):
            await third.start(agent, "again", after=run.id)
        with pytest.raises(WrongState, match="imported copy"):
            await third.resolve(run.id, performed=False)
        for runtime in (second, third):
            await runtime.delete(run.id)
    assert not (await local.import_runs(tmp_path / "on")).runs
    assert (await local.get(run.id)).custody is None


async def test_a_file_of_the_first_format_imports_as_copies(shop):
    async with shop.open("memory://") as runtime:
        await runtime.import_runs(Path(__file__).parents[1] / "formats/1/store.jsonl")
        unfinished = [run for run in await runtime.list() if not run.state.terminal]
        assert unfinished and {run.custody for run in unfinished} == {"copy"}
        assert not await runtime.store.runs(RunQuery(due_by=EVER)) and await runtime.verify()


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_move_replaces_an_earlier_copy(runtime, local, shop, tmp_path, deleted):
    run = await local.start(shop.steps, ["ask", "pay a", "ask", "pay b"])
    await local.export_runs(shop.file)
    await runtime.import_runs(shop.file)
    await (runtime.delete if deleted else runtime.abandon)(run.id)
    await local.resume(run.id, 1)
    await local.export_runs(tmp_path / "moved", move=True)
    await runtime.import_runs(tmp_path / "moved")
    assert not (await runtime.import_runs(shop.file, take_over=True)).runs
    await runtime.resume(run.id, 2, wait=(await runtime.get(run.id)).waits[0].id)
    assert shop.bank.lines() == ["a", "b"] and await runtime.verify()


@pytest.mark.parametrize("deleted", [False, True])
async def test_a_run_moves_back_and_old_files_do_not_revive_it(runtime, local, shop, deleted):
    out, back, on = (shop.file.with_name(name) for name in ("out", "back", "on"))
    await runtime.start(shop.steps, ["once a?", "sleep", "pay b"], run_id="r")
    await runtime.start(shop.chat, "one", run_id="chat")
    await runtime.export_runs(out, move=True)
    for name in ("r", "chat") if deleted else ():
        await runtime.delete(name)
    await local.import_runs(out)
    await local.resolve("r", "paid a")
    await local.recover("r")
    await local.export_runs(back, move=True)
    unsigned = back.read_bytes()
    await runtime.import_runs(back)
    assert (await runtime.get("r")).state == "sleeping"
    assert (await runtime.start(shop.steps, ["once a?"])).output == ["paid a"]
    assert (await runtime.start(shop.chat, "two", after="chat")).output == "3 messages"

    await runtime.export_runs(on, move=True)
    back.write_bytes(unsigned)
    shop.clock.advance(3600)
    for each in (runtime, local):
        for file in (out, back):
            await each.import_runs(file)
        await each.work(once=True)
    assert shop.bank.lines() == ["a?"]
    await local.import_runs(on)
    await local.work(once=True)
    assert shop.bank.lines() == ["a?", "b"] and await local.verify()


async def test_the_source_takes_a_moved_run_back_only_when_told_to(local, shop):
    run = await local.start(shop.steps, ["pay a"], detach=True)
    await local.export_runs(shop.file, move=True)
    for _ in ("here", "deleted"):
        assert (await local.import_runs(shop.file)).moved_before == [run.id]
        await local.work(once=True)
        await local.delete(run.id)
    assert shop.bank.lines() == []
    assert (await local.import_runs(shop.file, take_over=True)).taken_over == [run.id]
    async with shop.open("memory://") as other:
        assert (await other.import_runs(shop.file)).copies == [run.id]
    await local.work(once=True)
    assert shop.bank.lines() == ["a"]


async def test_a_second_store_gets_only_copies_of_a_move(local, shop, tmp_path):
    run = await local.start(shop.steps, ["pay a"], detach=True)
    await local.export_runs(shop.file, move=True)
    async with shop.open("memory://") as first, shop.open("memory://") as second:
        await first.import_runs(shop.file)
        sent_on = shutil.copy(shop.file, tmp_path / "sent on")
        assert (await second.import_runs(sent_on)).copies == [run.id]
        assert (await local.export_runs(tmp_path / "again", move=True)).unfinished == 0
        async with shop.open("memory://") as third:
            await third.import_runs(tmp_path / "again")
            for runtime in (third, second, local, first):
                assert shop.bank.lines() == []
                await runtime.work(once=True)
    assert shop.bank.lines() == ["a"]


async def test_moving_again_makes_up_for_a_lost_file(runtime, local, shop):
    run = await runtime.start(shop.steps, ["sleep", "pay a"])
    await runtime.export_runs(shop.file, state="sleeping", move=True)
    shop.file.unlink()
    assert "delete it by its id" in (await runtime.prune(older_than=0)).kept[run.id]
    again = await runtime.export_runs(shop.file, state="sleeping", move=True)
    assert again.moved_before == [run.id]
    await local.import_runs(shop.file)
    shop.clock.advance(3600)
    await local.work(once=True)
    await local.delete(run.id)
    assert "has been deleted" in (await local.import_runs(shop.file)).skipped[run.id]
    assert shop.bank.lines() == ["a"]


async def test_prune_takes_a_moved_run_once_it_has_arrived(local, shop):
    run = await local.start(shop.steps, ["ask"])
    await local.export_runs(shop.file, move=True)
    async with shop.open("memory://") as other:
        await other.import_runs(shop.file)
    assert (await local.prune(older_than=0)).deleted == [run.id]


async def test_a_named_move_is_refused_before_any_run_ends(local, shop):
    parked, busy = [await local.start(shop.steps, ["ask"]) for _ in range(2)]
    await local.store.acquire(busy.id)
    with pytest.raises(RunBusy):
        await local.export_runs(shop.file, [parked.id, busy.id], move=True)
    assert (await local.get(parked.id)).state == "suspended" and not shop.file.exists()


async def test_a_move_that_cannot_be_imported_can_be_taken_back(local, shop):
    await local.start(shop.steps, ["ask", "pay a"], run_id="r")
    await local.export_runs(shop.file, move=True)
    async with shop.open("memory://") as other:
        await other.start(shop.steps, ["ask"], run_id="r")
        with pytest.raises(ImportConflict, match="--take-over"):
            await other.import_runs(shop.file)
    await local.import_runs(shop.file, take_over=True)
    assert (await local.resume("r", 1)).output == [1, "paid a"]


class Slow(MemoryStore):
    """It lets other tasks in around every call, as a server would."""

    def append_now(self, commits):
        return None

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("append", "runs", "read", "acquire", "post", "mail", "claim", "claims"):
            return method

        async def slowly(*arguments):
            await asyncio.sleep(0)
            return await method(*arguments)

        return slowly


@pytest.mark.parametrize("rival", ["answer", "mail", "worker", "follow-up", "fork"])
async def test_whatever_races_with_a_move_happens_in_one_store(shop, tmp_path, rival):
    async def after(turns, work):
        for _ in range(turns):
            await asyncio.sleep(0)
        try:
            return await work
        except (WrongState, RunBusy, RunIdTaken, ForkError):
            return None

    def follow_up(runtime):
        return runtime.start(shop.chat, "two", after="r")

    def fork(runtime):
        return runtime.fork("r", 1, acknowledge_writes=[1], replace=True, new_id="fork")

    acts = {
        "answer": lambda runtime: runtime.resume("r", 1),
        "mail": lambda runtime: runtime.resume("r", 1, detach=True),
        "worker": lambda runtime: runtime.work(once=True),
        "follow-up": follow_up,
        "fork": fork,
    }
    steps = {"worker": ["pay a"], "fork": ["once b", "ask"]}.get(rival, ["ask", "pay a"])
    winners = set()
    for lead in range(-25, 25):
        shop.bank.reset()
        file = tmp_path / f"{lead}.jsonl"
        async with shop.open(Slow()) as old, shop.open("memory://") as new:
            program, input = (shop.chat, "one") if rival == "follow-up" else (shop.steps, steps)
            await old.start(program, input, run_id="r", detach=rival == "worker")
            acted, _ = await asyncio.gather(
                after(lead, acts[rival](old)), after(-lead, old.export_runs(file, move=True))
            )
            await new.import_runs(file)
            arrived = await new.list()
            for runtime in (old, new):
                await runtime.work(once=True)
            if rival in ("follow-up", "fork") and run_uuid("r") in [run.id for run in arrived]:
                made = await after(0, acts[rival](new))
                assert bool(acted) != bool(made), lead
            elif rival in ("answer", "mail") and not acted:
                assert shop.bank.lines() == [], lead
                await new.resume("r", 1)
            if rival not in ("follow-up", "fork"):
                assert shop.bank.lines() == ["a"], lead
            winners.add(bool(arrived and (await old.get("r")).custody and not acted))
    assert winners == {True, False}


async def test_a_completed_run_that_was_moved_is_forked_in_one_store_only(runtime, local, shop):
    await local.start(shop.steps, ["pay a"], run_id="done")
    await local.export_runs(shop.file, move=True)
    await runtime.import_runs(shop.file)
    for dry_run in (True, False):
        with pytest.raises(WrongState, match="was moved"):
            await local.fork("done", 1, acknowledge_writes="all", dry_run=dry_run)
    assert (await local.get("done")).state == "completed"
    assert (await runtime.fork("done", 1, acknowledge_writes="all")).state == "completed"


async def test_a_move_that_has_arrived_is_taken_over_only_by_force(runtime, local, shop):
    await local.start(shop.steps, ["ask", "pay a"], run_id="r")
    await local.export_runs(shop.file, move=True)
    await runtime.import_runs(shop.file)
    await runtime.import_runs(shop.file, take_over=True)  # The receipt is its own.
    async with shop.open("memory://") as third:
        await third.import_runs(shop.file)
        for store in (local, third):
            with pytest.raises(WrongState, match=r"another store.*--force"):
                await store.take_over("r")
            with pytest.raises(WrongState, match=r"another store.*--force"):
                await store.import_runs(shop.file, take_over=True)
            assert (await store.get("r")).custody
        assert (await third.import_runs(shop.file, take_over=True, force=True)).taken_over
    assert (await local.take_over("r", force=True)).state == "suspended"
