import asyncio
import threading

from salvor_core import NOT_PERFORMED, flow, tool
from salvor_core.context.threads import Threads


async def test_a_write_whose_thread_starts_after_its_timeout_is_not_made(
    runtime, world, monkeypatch
):
    go, late = threading.Event(), []

    async def start_late_at_first(function):
        if late:
            return function()
        late.append(threading.Thread(target=lambda: go.wait() and function(), daemon=True))
        late[0].start()
        return await asyncio.Future()

    monkeypatch.setattr(Threads, "_run_sync", staticmethod(start_late_at_first))

    @tool(timeout=0.01, settle_after=1)
    def pay():
        world.ledger.append(1)

    @pay.reconcile
    async def find():
        return "found" if world.ledger else NOT_PERFORMED

    @flow
    async def main(ctx):
        await ctx.tool_call(pay)

    run = await runtime.start(main)
    go.set()
    late[0].join()
    assert (run.state, world.ledger) == ("completed", [1])
