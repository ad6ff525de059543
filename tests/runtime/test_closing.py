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
