"""A driver that lost a run lingers until its call has ended, even if the process lives on."""

import asyncio
import threading

import pytest
from world import until

from salvor_core import OwnershipLost, Runtime, flow, tool
from salvor_core.runtime import run_uuid


def skip_ahead(seconds):
    """Move the event loop's clock on, for good."""
    loop = asyncio.get_running_loop()
    now = loop.time
    loop.time = lambda: now() + seconds


@pytest.mark.parametrize("timeout", [None, 60])
async def test_a_displaced_driver_says_when_its_thread_has_stopped(proxy, open_store, timeout):
    entered, go_on, run_id = threading.Event(), threading.Event(), run_uuid("r")

    @tool(timeout=timeout)
    def slow():
        entered.set()
        go_on.wait()

    @flow
    async def once(ctx):
        await ctx.tool_call(slow, {})

    other = await open_store()
    async with Runtime.open(proxy.url, config={"postgres": {"lease_seconds": 0.3}}) as runtime:
        driving = asyncio.create_task(runtime.start(once, run_id=run_id))
        try:
            await until(entered.is_set)
            proxy.down = True
            proxy.cut()
            if timeout:  # Only now, or the call might time out before it has a thread.
                skip_ahead(timeout)
            await until(lambda: other.acquire(run_id))
            proxy.down = False
            if timeout:  # The drive ends, and leaves its thread behind.
                await asyncio.wait([driving])
                await asyncio.sleep(0.2)
            assert await other.lingering(run_id)
        finally:
            go_on.set()
        with pytest.raises(OwnershipLost):
            await driving

        async def acknowledged():
            return not await other.lingering(run_id)

        await until(acknowledged)
        assert len(await other.mail(run_id)) == (0 if timeout else 1)
