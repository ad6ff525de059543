import asyncio

import pytest
from world import until

from salvor_core import Runtime, flow, tool
from salvor_plugins.memory import MemoryStore


class Reluctant(MemoryStore):
    """Its listings hang, and like a database driver it needs a moment to cancel one."""

    hanging = 0
    hanging_at_close = None

    async def runs(self, query):
        if not (query.with_mail or query.due_by):
            return await super().runs(query)
        self.hanging += 1
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.05)
            self.hanging -= 1

    async def close(self):
        self.hanging_at_close = self.hanging
        await super().close()


@pytest.mark.parametrize("working", [False, True])
async def test_the_store_closes_only_once_nothing_uses_it(working):
    store = Reluctant()

    @tool
    async def slow():
        await until(lambda: store.hanging == 1 + working)

    @flow
    async def one_call(ctx):
        await ctx.tool_call(slow, {})

    async with Runtime.open(store) as runtime:
        if working:
            runtime.work_in_background()
        assert (await runtime.start(one_call)).state == "completed"
    assert store.hanging_at_close == 0


async def test_closing_leaves_no_task_behind(reopen, caplog):
    began = asyncio.Event()

    @tool(effect="read")
    async def endless():
        began.set()
        await asyncio.Future()

    @flow
    async def busy(ctx):
        await ctx.gather(lambda c: c.tool_call(endless, {}), lambda c: c.sleep(2))

    before = asyncio.all_tasks()
    async with reopen(flows=[busy], shutdown_grace=0.1) as runtime:
        runtime.work_in_background()
        await runtime.start(busy, detach=True)
        await began.wait()
    assert (asyncio.all_tasks() - before, caplog.text) == (set(), "")


@pytest.mark.parametrize("taker", ["start", "recover", "work"])
async def test_no_write_starts_once_the_runtime_is_closing(reopen, taker):
    started, may_end = [], {name: asyncio.Event() for name in ("first", "second", "other")}

    @tool
    async def pay(name: str):
        started.append(name)
        await may_end[name].wait()

    @flow
    async def main(ctx, names):
        for name in names:
            await ctx.tool_call(pay, {"name": name})

    async def let_the_writes_end():
        may_end["first"].set()
        await asyncio.wait(callers, timeout=30)  # Meanwhile the other write keeps the closing open.
        may_end["other"].set()

    async with reopen(flows=[main], shutdown_grace=60) as runtime:
        verbs = {
            "start": lambda: runtime.start(main, ["first", "second"], run_id="r"),
            "recover": lambda: runtime.recover("r"),
            "work": runtime.work,
        }
        other = asyncio.create_task(runtime.start(main, ["other"]))
        callers = [asyncio.create_task(verbs["start"]())]
        await until(lambda: len(started) == 2)
        callers.append(asyncio.create_task(verbs[taker]()))
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_later(0.1, asyncio.ensure_future, let_the_writes_end())
    await asyncio.gather(other, *callers)
    assert sorted(started) == ["first", "other"]
    async with reopen() as runtime:
        assert (await runtime.get("r")).state == "running"


async def test_a_driver_that_is_cancelled_after_parking_does_not_drive_again(runtime):
    paid, drivers, parked = [], [], asyncio.Event()

    @flow
    async def main(ctx):
        drivers.append(asyncio.current_task())
        try:
            await ctx.ask("Pay?")
        finally:
            if not parked.is_set():
                parked.set()
                await asyncio.Event().wait()
        await ctx.call(tool(lambda: paid.append(1), name="pay"))

    starting = asyncio.create_task(runtime.start(main, run_id="r"))
    await parked.wait()
    await runtime.resume("r", True, detach=True)
    drivers[0].cancel()
    assert ((await starting).state, paid) == ("running", [])
