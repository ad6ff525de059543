"""No run, and no failure of its own, keeps a worker from the other runs."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from world import until

from salvor_core import Agent, InvalidValue, Runtime, ToolError, flow, tool
from salvor_core.runtime.worker import loop, suspects
from salvor_core.specs import Clock, ModelError
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.memory import MemoryStore


@flow
async def hello(ctx):
    return "hi"


class Stuck(Clock):
    """Time passes, but no sleep ends."""

    async def sleep(self, seconds):
        await asyncio.Future()


async def completes(runtime, program=hello, input=None):
    run = await runtime.start(program, input, detach=True)
    return await runtime.wait(run.id, until_ended=True, timeout=20)


@pytest.mark.parametrize("seconds", [0, 0.001, 2])
async def test_pollers_leave_room_for_a_new_run(store_url, seconds):
    @flow
    async def poller(ctx):
        while True:
            await ctx.sleep(seconds)

    async with Runtime.open(store_url, flows=[poller, hello]) as runtime:
        for _ in range(5):
            await runtime.start(poller, detach=True)
        runtime.work_in_background(2)
        assert (await completes(runtime)).output == "hi"


async def test_runs_that_back_off_or_wait_for_a_key_leave_room():
    began = asyncio.Event()

    @tool(effect="read", retries=3)
    async def flaky():
        raise ToolError("busy")

    @tool(idempotency_key=lambda n: str(n))
    async def slow(n: int):
        began.set()
        await asyncio.Future()

    @flow
    async def retrying(ctx):
        await ctx.gather(lambda c: c.call(flaky), lambda c: c.call(flaky))

    @flow
    async def paying(ctx):
        await ctx.call(slow, 1)

    flows = [retrying, paying, hello]
    async with Runtime.open("memory://", flows=flows, clock=Stuck(), shutdown_grace=0) as runtime:
        for program in (paying, paying, paying, retrying, retrying):
            await runtime.start(program, detach=True)
        runtime.work_in_background(2)
        await began.wait()
        assert (await completes(runtime)).output == "hi"


async def test_a_model_back_off_and_a_follow_up_behind_a_write_leave_room():
    began = asyncio.Event()

    @tool
    async def refund():
        began.set()
        await asyncio.Future()

    down = ScriptedModel(lambda _: ModelError("overloaded", retryable=True))
    outage = Agent("m", name="outage", client=down)
    desk = Agent("m", name="desk", tools=[refund], client=ScriptedModel([calls("refund")]))
    options = {"agents": [outage, desk], "flows": [hello], "shutdown_grace": 0}
    async with Runtime.open("memory://", clock=Stuck(), **options) as runtime:
        runtime.work_in_background(2)
        first = await runtime.start(desk, "Refund it", detach=True)
        await began.wait()
        await runtime.abandon(first.id)
        waiting = [
            await runtime.start(desk, "Well?", after=first.id, detach=True),
            await runtime.start(outage, "Hi", detach=True),
        ]
        assert (await completes(runtime)).output == "hi"
        assert [(await runtime.info(run.id)).driven for run in waiting] == [True, True]


@pytest.mark.parametrize(("concurrency", "queue_limit"), [(2, 64), (64, 2)])
async def test_runs_that_wake_keep_to_the_limit(concurrency, queue_limit):
    count = Counter()

    @tool(effect="read")
    async def work():
        count["now"] += 1
        count["most"] = max(count["most"], count["now"])
        await asyncio.sleep(0.005)
        count["now"] -= 1

    @flow
    async def napper(ctx):
        for _ in range(3):
            await ctx.gather(lambda c: c.call(work), lambda c: c.sleep(0.001))
            await ctx.sleep(0.02)

    config = {"queues": {"default": {"concurrency": queue_limit}}}
    async with Runtime.open("memory://", flows=[napper], config=config) as runtime:
        for _ in range(12):
            await runtime.start(napper, detach=True)
        await runtime.work(concurrency, once=True)
        assert (len(await runtime.list(state="completed")), count["most"]) == (12, 2)


async def test_a_crowded_worker_parks_short_sleeps(monkeypatch):
    monkeypatch.setattr(loop, "_MOST_RESTING", 2)

    @flow
    async def napper(ctx):
        await ctx.sleep(1)

    async with Runtime.open("memory://", flows=[napper, hello]) as runtime:
        runs = [await runtime.start(napper, detach=True) for _ in range(5)]
        runtime.work_in_background(1)
        await completes(runtime)
        assert sum(run.driven for run in await runtime.list()) <= 2
        for run in runs:
            assert (await runtime.wait(run.id, until_ended=True)).state == "completed"


@pytest.mark.parametrize("poison_first", [True, False])
@pytest.mark.parametrize("fuse", [0.01, 0.3])
async def test_only_the_run_that_kills_workers_is_set_aside(monkeypatch, poison_first, fuse):
    monkeypatch.setattr(suspects, "_TERM", 0.1)
    monkeypatch.setattr(suspects, "_CHECK_SECONDS", 0.01)
    first = MemoryStore()

    @tool(effect="read")
    async def parse(deadly: bool):
        if deadly:
            await asyncio.sleep(fuse)
            died.set()
        await asyncio.Future()

    @flow
    async def big(ctx, deadly):
        await ctx.call(parse, deadly)

    async with Runtime.open(first, flows=[big]) as client:
        for name in ["poison", "a", "b"][:: 1 if poison_first else -1]:
            await client.start(big, name == "poison", run_id=name, detach=True)

        async def died_or_settled():
            return died.is_set() or (await client.info("poison")).held

        for _ in range(12):
            died, store = asyncio.Event(), first.another_driver()
            async with Runtime.open(store, flows=[big, hello], shutdown_grace=0) as worker:
                worker.work_in_background()
                await until(died_or_settled)
                if not died.is_set():
                    assert (await completes(worker)).output == "hi"
                    break
                store.crash()
        assert "set aside" in (await client.info("poison")).held
        assert [(await client.info(name)).held for name in "ab"] == [None, None]


async def test_a_suspect_that_hangs_holds_up_neither_new_runs_nor_other_suspects(monkeypatch):
    monkeypatch.setattr(suspects, "_TERM", 0.1)

    @tool(effect="read")
    async def hang():
        await asyncio.Future()

    @flow
    async def hanging(ctx):
        await ctx.call(hang)

    async with Runtime.open("memory://", flows=[hanging, hello], shutdown_grace=0) as runtime:
        runs = [await runtime.start(program, detach=True) for program in (hanging, hello)]
        for run in runs * 3:
            await runtime.store.release(run.id, (await runtime.store.acquire(run.id)).epoch)
        runtime.work_in_background()
        assert (await completes(runtime)).output == "hi"
        assert (await runtime.wait(runs[1].id, until_ended=True, timeout=20)).output == "hi"


@pytest.mark.parametrize("once", [False, True])
async def test_runs_that_a_worker_cannot_drive_do_not_come_first(once):
    store = MemoryStore()

    @flow
    async def unknown(ctx): ...

    async with Runtime.open(store, flows=[unknown, hello]) as client:
        for program in [unknown] * 500 + [hello]:
            await client.start(program, detach=True)
        async with Runtime.open(store.another_driver(), flows=[hello]) as worker:
            order = []
            worker.observe(lambda events: order.append(len(acquired)))
            acquired, acquire = [], worker.store.acquire
            worker.store.acquire = lambda run_id: acquired.append(run_id) or acquire(run_id)
            working = asyncio.create_task(worker.work(4, once=once))
            await until(lambda: len(acquired) >= 501)
            if not once:
                working.cancel()
            with suppress(asyncio.CancelledError):
                await working
    assert order[0] < 20
    assert len(acquired) == len(set(acquired))


async def test_a_worker_that_cannot_start_says_so():
    async with Runtime.open("memory://") as runtime:
        with pytest.raises(InvalidValue, match="concurrency"):
            runtime.work_in_background(0)


async def test_a_work_loop_that_dies_is_reported_and_started_again(caplog):
    class Buggy(MemoryStore):
        bugs = 2

        async def runs(self, query):
            if query.due_by and self.bugs:
                self.bugs -= 1
                raise RuntimeError("a bug in the store")
            return await super().runs(query)

    async with Runtime.open(Buggy(), flows=[hello]) as runtime:
        runtime.work_in_background()
        assert (await completes(runtime)).output == "hi"
    assert caplog.text.count("The work loop has stopped, and starts again") == 2
