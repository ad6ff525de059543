import asyncio

import anyio
import pytest
from documents import call, document
from world import kinds, until

from salvor_core import Graph, OwnershipLost, RunBusy, Runtime, WrongState, flow, tool
from salvor_plugins.memory import MemoryStore


class Slow:
    """Five writes, of which the second waits to be let go."""

    def __init__(self):
        self.started, self.ledger, self.release = [], [], asyncio.Event()

        @tool
        async def write(n: int):
            self.started.append(n)
            if n == 2:
                await self.release.wait()
            self.ledger.append(n)
            return {"n": n + 1}

        @flow
        async def five(ctx, input):
            for _ in range(5):
                input = (await ctx.tool_call(write, input)).output

        self.flow = five
        nodes = [call(f"s{n}", "write") for n in range(5)]
        self.graph = Graph.parse(
            document(*nodes, edges="s0>s1 s1>s2 s2>s3 s3>s4"), attached=[write]
        )

    async def begin(self, runtime, program=None):
        task = asyncio.create_task(runtime.start(program or self.flow, {"n": 1}, run_id="r"))
        await until(lambda: 2 in self.started)
        return task


@pytest.fixture
def slow():
    return Slow()


@pytest.mark.parametrize("shape", ["flow", "graph"])
async def test_abandon_reaches_a_driven_run_and_its_write_is_still_recorded(
    runtime, reopen, slow, shape
):
    driving = await slow.begin(runtime, getattr(slow, shape))
    async with reopen() as other:
        assert (await other.get("r")).state == (await other.list())[0].state == "awaiting_tool"
        with pytest.raises(RunBusy):
            await other.recover("r")
        with pytest.raises(WrongState):
            await other.resolve("r", performed=False)
        run = await other.abandon("r", "changed my mind")
    assert (run.state, run.status["unresolved_write"]["tool"]) == ("abandoned", "write")
    slow.release.set()
    run = await driving
    assert (run.status, slow.started) == (
        {"state": "abandoned", "reason": "changed my mind"},
        [1, 2],
    )
    assert (await kinds(runtime, run))[-2:] == ["RunAbandoned", "WriteResolved"]
    assert (await runtime.recover("r")).state == "abandoned"


async def test_no_intent_commits_once_abandonment_is_in_the_mailbox(runtime, slow):
    driving = await slow.begin(runtime, slow.graph)
    run_id = (await runtime.get("r")).id
    await runtime.store.post(run_id, b'{"verb": "abandon", "at": 0}')
    slow.release.set()
    run = await driving
    assert (run.status, slow.started) == ({"state": "abandoned"}, [1, 2])
    assert (await kinds(runtime, run)).count("ToolCallRequested") == 2


async def test_a_cancelled_caller_lets_the_write_finish_and_a_worker_goes_on(runtime, slow):
    (await slow.begin(runtime)).cancel()
    await asyncio.sleep(0.01)
    slow.release.set()
    await until(lambda: 2 in slow.ledger)
    worker = asyncio.create_task(runtime.work())
    assert (await runtime.wait("r", timeout=30)).state == "completed"
    worker.cancel()
    assert slow.ledger == [1, 2, 3, 4, 5]


async def test_closing_under_a_cancel_scope_still_records_the_write_in_flight(reopen, slow):
    with anyio.CancelScope() as scope:
        async with reopen() as runtime:
            driving = await slow.begin(runtime)
            scope.cancel()
            asyncio.get_running_loop().call_later(0.05, slow.release.set)
    assert ((await driving).state, slow.ledger) == ("running", [1, 2])
    async with reopen(flows=[slow.flow]) as runtime:
        assert (await runtime.recover("r")).state == "completed"


async def test_a_write_that_outlasts_the_grace_is_in_doubt(reopen, slow):
    async with reopen(shutdown_grace=0.01) as runtime:
        driving = await slow.begin(runtime)
    assert (await driving).state == "needs_reconciliation"


async def test_cancelling_the_work_loop_lets_calls_in_flight_be_recorded(runtime, slow):
    await runtime.start(slow.flow, {"n": 1}, run_id="r", detach=True)
    worker = asyncio.create_task(runtime.work())
    await until(lambda: 2 in slow.started)
    worker.cancel()
    await asyncio.sleep(0.01)
    slow.release.set()
    await asyncio.wait([worker])
    run = await runtime.get("r")
    assert (run.state, run.driven, slow.ledger) == ("running", False, [1, 2])


async def test_a_driver_that_lost_its_run_starts_nothing_and_hands_over_its_result(slow):
    store = MemoryStore()
    async with Runtime.open(store) as old, Runtime.open(store.another_driver()) as new:
        new.catalog.add(slow.flow)
        driving = await slow.begin(old)
        store.crash()
        assert (await new.recover("r")).state == "needs_reconciliation"
        slow.release.set()
        with pytest.raises(OwnershipLost):
            await driving
        assert slow.started == [1, 2]
        await new.work(once=True)
        assert ((await new.get("r")).state, slow.ledger) == ("completed", [1, 2, 3, 4, 5])


async def test_workers_share_runs_and_leave_what_they_lack(runtime, reopen, world):
    @flow
    async def main(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})

    for n in range(40):
        await runtime.start(main, n, detach=True)
    async with reopen() as lacking, reopen(flows=[main]) as able:
        await lacking.work(once=True)
        assert all('no flow "main"' in run.held for run in await lacking.list())
        await asyncio.gather(able.work(4, once=True), runtime.work(4, once=True))
    assert sorted(world.ledger) == list(range(40))
    assert {(run.state, run.held) for run in await runtime.list()} == {("completed", None)}


async def test_a_run_that_keeps_killing_its_workers_is_set_aside(world):
    first, attempts = MemoryStore(), []

    @tool(effect="read")
    async def poison():
        attempts.append(1)
        store.crash()

    @flow
    async def main(ctx):
        await ctx.tool_call(poison)

    async with Runtime.open(first.another_driver()) as runtime:
        await runtime.start(main, run_id="r", detach=True)
        for _ in range(8):
            async with Runtime.open(store := first.another_driver(), flows=[main]) as worker:
                await worker.work(once=True)
        assert (len(attempts), "set aside" in (await runtime.get("r")).held) == (4, True)


async def test_a_graph_step_costs_one_commit_and_a_flows_write_two(runtime, slow):
    slow.release.set()
    for program, commits in ((slow.graph, 6), (slow.flow, 12)):
        run = await runtime.start(program, {"n": 1})
        assert len(await runtime.store.read(run.id)) == commits


async def test_working_once_leaves_no_run_even_if_runs_end_while_it_looks():
    class Unhurried(MemoryStore):
        async def runs(self, query):
            if query.due_by:
                await asyncio.sleep(0.02)
            return await super().runs(query)

    @flow
    async def brief(ctx):
        pass

    config = {"queues": {name: {"concurrency": 1} for name in ("a", "b", "c")}}
    async with Runtime.open(Unhurried(), flows=[brief], config=config) as runtime:
        for _ in range(6):
            await runtime.start(brief, labels={"queue": "a"}, detach=True)
        await runtime.work(once=True)
        assert len(await runtime.list(state="completed")) == 6
