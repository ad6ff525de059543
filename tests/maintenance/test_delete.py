import base64
import random
from datetime import timedelta

import pytest

from salvor_core import Agent, Budgets, InvalidValue, TamperEvident, UnknownRun, WrongState, tool
from salvor_core.runtime import RunDeleted
from salvor_core.specs import Commit
from salvor_core.testing import ScriptedModel, calls


async def test_only_a_run_that_has_ended_is_deleted(runtime, shop):
    run = await runtime.start(shop.steps, ["ask"])
    for damaged in (False, True):
        with pytest.raises(WrongState, match="is suspended"):
            await runtime.delete(run.id, damaged=damaged)
    await runtime.resume(run.id, 1)
    await runtime.delete(run.id)
    assert await runtime.list() == [] and not await runtime.store.read(run.id)
    with pytest.raises(UnknownRun):
        await runtime.delete(run.id)


async def test_a_deduplicated_write_stays_done(runtime, shop):
    await runtime.delete((await runtime.start(shop.steps, ["once a"])).id)
    assert (await runtime.start(shop.steps, ["once a"])).output == ["paid a"]
    assert shop.bank.lines() == ["a"]


async def test_a_deleted_id_is_not_used_again(runtime, shop):
    await runtime.start(shop.steps, ["pay a"], run_id="ticket-1")
    other = await runtime.start(shop.steps, ["pay b"])
    await runtime.delete("ticket-1")
    for detach in (False, True):
        with pytest.raises(RunDeleted, match="Choose another id"):
            await runtime.start(shop.steps, ["pay a"], run_id="ticket-1", detach=detach)
    with pytest.raises(RunDeleted):
        await runtime.fork(other.id, 1, acknowledge_writes="all", new_id="ticket-1")
    assert shop.bank.lines() == ["a", "b"] and len(await runtime.list()) == 1


async def test_a_fork_outlives_its_origin(runtime, shop):
    origin = await runtime.start(shop.steps, ["pay a", "pay b"])
    fork = await runtime.fork(origin.id, 3, acknowledge_writes="all", detach=True)
    await runtime.delete(origin.id)
    assert (await runtime.recover(fork.id)).output == origin.output
    assert shop.bank.lines() == [*"abb"] and await runtime.verify()


async def test_an_unresolved_write_keeps_its_abandoned_run(runtime, shop):
    run = await runtime.abandon((await runtime.start(shop.steps, ["once a?"])).id)
    assert "Resolve it" in (await runtime.prune(older_than=0)).kept[run.id]
    await runtime.resolve(run.id, "found it")
    await runtime.delete(run.id)
    assert (await runtime.start(shop.steps, ["once a?"])).output == ["found it"]


async def test_a_conversation_keeps_the_runs_that_it_continues(runtime, shop):
    first = await runtime.start(shop.chat, "one")
    second = await runtime.start(shop.chat, "two", after=first.id)
    fork = await runtime.fork(second.id, (await runtime.history(second.id))[-3].seq)
    with pytest.raises(WrongState, match="continues the conversation"):
        await runtime.delete(first.id)
    await runtime.delete(second.id)
    with pytest.raises(WrongState, match=fork.id):
        await runtime.delete(first.id)
    assert (await runtime.start(shop.chat, "two again", after=first.id)).output == "3 messages"
    planned = await runtime.prune(older_than=0, dry_run=True)
    assert len(planned.deleted) == len(await runtime.list()) == 3
    assert (await runtime.prune(older_than=0)).deleted == planned.deleted
    assert await runtime.list() == []


async def test_deleting_a_turn_that_wrote_does_not_reopen_the_one_before(local, shop):
    script = ScriptedModel(["hello", calls("once", what="a"), "paid"])
    agent = Agent("scripted", tools=[shop.tools["once"]], client=script)
    first = await local.start(agent, "one")
    await local.delete((await local.start(agent, "pay", after=first.id)).id)
    with pytest.raises(WrongState, match="start a new conversation"):
        await local.start(agent, "pay", after=first.id)
    await local.delete(first.id)


async def test_prune_takes_only_what_matches_everything(runtime, shop):
    async def start(steps, **labels):
        return (await runtime.start(shop.steps, steps, labels=labels)).id

    old, old_eu, parked, dropped = [
        await start(steps, desk=desk)
        for steps, desk in [([], "us"), ([], "eu"), (["ask"], "eu"), (["ask"], "eu")]
    ]
    await runtime.abandon(dropped)
    shop.clock.advance(timedelta(days=31))
    new = await start([], desk="eu")

    async def would(*ids, **filters):
        return (await runtime.prune(ids or None, dry_run=True, **filters)).deleted

    month = timedelta(days=30)
    assert await would(older_than=month) == [old, old_eu, dropped]
    assert await would(older_than=month, labels={"desk": "eu"}, state="completed") == [old_eu]
    assert await would(labels={"desk": "eu"}) == [old_eu, dropped, new]
    assert await would(new, old, older_than=month) == [old]
    assert (await runtime.prune([])).deleted == []
    for wrong in ({}, {"state": "suspended"}, {"older_than": -1}, {"labels": {}}):
        with pytest.raises(InvalidValue):
            await runtime.prune(**wrong)
    result = await runtime.prune([new, parked])
    assert (result.deleted, [*result.kept], len(await runtime.list())) == ([new], [parked], 4)


async def test_a_damaged_run_is_deleted_only_when_asked_and_can_be_restored(runtime, shop):
    run, store = await runtime.start(shop.steps, ["ask"]), runtime.store
    await runtime.export_runs(shop.file)
    row = await store.acquire(run.id)
    await store.append([Commit(run.id, row.epoch, 2, 2, None, b"scribble", release=True)])
    with pytest.raises(TamperEvident, match="--damaged"):
        await runtime.delete(run.id)
    await runtime.delete(run.id, damaged=True)
    await runtime.import_runs(shop.file, take_over=True)
    assert (await runtime.resume(run.id, 5)).output == [5]


async def test_bytes_grow_with_the_turns_and_deletion_frees_them(shop, tmp_path):
    def noise(size):
        return base64.b64encode(random.randbytes(size * 3 // 4)).decode()

    @tool(effect="read")
    async def read():
        return noise(5000)

    async def size_after(turns):
        path = tmp_path / f"{turns}.db"
        agent = Agent(
            "scripted",
            tools=[read],
            client=ScriptedModel([calls("read")] * turns + ["done"]),
            budgets=Budgets(max_steps=1000),
        )
        async with shop.open(path) as runtime:
            assert (await runtime.start(agent, noise(2_000_000))).output == "done"
        full = path.stat().st_size
        async with shop.open(path) as runtime:
            await runtime.prune(older_than=0)
            left = sum(file.stat().st_size for file in tmp_path.glob(f"{turns}.db*"))
        assert left < 200_000
        return full - 2_000_000

    hundred, two_hundred = await size_after(100), await size_after(200)
    assert 300_000 < hundred < 1_000_000  # A second copy of the attachment would not fit.
    assert two_hundred < hundred * 2.1
