import asyncio

import pytest
from postgres_server import execute
from world import World, kinds, until

from salvor_core import Runtime, flow, tool
from salvor_core.specs import ClaimChange, ClaimTaken, StoreUnavailable
from salvor_core.testing.contract.steps import accept, creation, ids, row, step, take


@pytest.mark.parametrize("fault", ["during the tool", "before the reply", "outage"])
async def test_the_append_is_retried_and_not_the_tool(proxy, fault):
    ledger, lost = [], []

    @tool
    async def pay():
        ledger.append("paid")
        if fault == "before the reply":
            lost.append(proxy.lose_reply("salvor.append"))
            return
        proxy.cut()
        if fault == "outage":
            proxy.down = True
            asyncio.get_running_loop().call_later(0.3, setattr, proxy, "down", False)

    @flow
    async def paying(ctx):
        await ctx.tool_call(pay, {})

    async with Runtime.open(proxy.url) as runtime:
        run = await runtime.start(paying)
        assert (run.state, ledger) == ("completed", ["paid"])
        assert (await kinds(runtime, run)).count("ToolCallCompleted") == 1
    assert all(reply.done() for reply in lost)


@pytest.mark.parametrize("commit", range(4))
async def test_the_reply_to_any_commit_of_a_run_may_be_lost(proxy, commit):
    world, lost, seen = World(), [], []

    def set_trap(events=None):
        if len(seen) == commit:
            lost.append(proxy.lose_reply("salvor.append"))
        seen.append(events)

    @flow
    async def twice(ctx):
        for n in (1, 2):
            await ctx.tool_call(world.pay, {"n": n})

    async with Runtime.open(proxy.url) as runtime:
        set_trap()
        runtime.observe(set_trap)
        run = await runtime.start(twice)
        assert (run.state, world.ledger, lost[0].done()) == ("completed", [1, 2], True)
        assert not (await runtime.get(run.id)).driven


async def test_a_delayed_append_cannot_land_after_its_retry_was_refused(proxy, open_store):
    store, other, arrive = await open_store(proxy.url), await open_store(), asyncio.Event()
    await accept(store, creation())
    await accept(other, creation("holder", claims=[take("k", b"theirs")]))
    commit = step(claims=[take("k", b"mine")])
    reply = proxy.delay_request("salvor.append", until=arrive)
    with pytest.raises(StoreUnavailable):
        await store.append([commit])
    assert isinstance((await store.append([commit]))[0], ClaimTaken)

    await accept(other, step("holder", claims=[ClaimChange("k", None)]))
    arrive.set()
    await reply
    assert (len(await other.read("r")), await other.claim("k")) == (1, None)
    await accept(store, step())


async def test_an_acquisition_whose_reply_was_lost_counts_once(proxy, open_store):
    store = await open_store(proxy.url)
    await accept(store, creation(release=True))
    reply = proxy.lose_reply("salvor.acquire")
    assert ((await store.acquire("r")).epoch, reply.done()) == (2, True)
    assert await store.acquire("r") is None


async def test_an_acquisition_that_gave_up_leaves_the_run_free(proxy, open_store):
    store, other = await open_store(proxy.url, retry_seconds=0.05), await open_store()
    await accept(store, creation(release=True))
    proxy.lose_reply("salvor.acquire")
    proxy.down = True
    with pytest.raises(StoreUnavailable):
        await store.acquire("r")
    assert (await row(other)).driven
    proxy.down = False
    await until(lambda: ids(other, due_by=0))


async def test_mail_is_delivered_once_even_if_it_was_read_before_the_retry(proxy, open_store):
    sender, owner = await open_store(proxy.url), await open_store()
    await accept(owner, creation())
    reply = proxy.lose_reply("salvor.post")
    proxy.down = True
    posting = asyncio.create_task(sender.post("r", b"hello"))
    await reply
    await accept(owner, step(mail=1))
    proxy.down = False
    assert (await posting, await owner.mail("r")) == (True, [])


async def test_every_other_method_outlasts_a_lost_reply(proxy, open_store):
    store = await open_store(proxy.url)
    await accept(store, creation(), creation("doomed"))
    for marker, call, expected in [
        ("salvor.documents", lambda: store.put_documents({"d": b"text"}), None),
        ("salvor.documents", lambda: store.documents(""), {"d": b"text"}),
        ("salvor.records", lambda: store.read("r"), [(0, b"record 0")]),
        ("salvor.release", lambda: store.release("r", 1), None),
        ("salvor.delete", lambda: store.delete("doomed", 1), True),
        ("due_at <=", lambda: ids(store, due_by=0), ["r"]),
    ]:
        reply = proxy.lose_reply(marker)
        assert (await call(), reply.done()) == (expected, True)


async def test_a_group_of_commits_is_one_round_trip(proxy, open_store, postgres_url):
    store = await open_store(proxy.url, direct_url=postgres_url)
    await accept(store, creation())
    proxy.traffic.clear()
    new = [creation(f"run {n}", labels={"a": "b"}, claims=[take(f"{n}", b"")]) for n in range(20)]
    await accept(store, step(), *new)
    assert len(proxy.traffic) == 1


async def test_a_driver_that_was_given_up_for_dead_can_drive_again(open_store, postgres_url):
    store = await open_store()
    await accept(store, creation())
    execute(postgres_url, "SELECT salvor.bury(id) FROM salvor.drivers")
    assert (await store.acquire("r")).epoch == 2
    await accept(store, step(epoch=2))
