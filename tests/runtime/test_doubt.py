import asyncio
import subprocess
import sys
import threading

import pytest
from world import Crash, kinds, until

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Budgets,
    SalvorError,
    ToolCall,
    ToolError,
    WrongState,
    flow,
    tool,
)
from salvor_core.testing import ScriptedModel, calls


def calling(write):
    @flow
    async def main(ctx, input):
        return (await ctx.tool_call(write, input)).output

    return main


@pytest.mark.parametrize("trouble", [Crash, ConnectionError, "timeout"])
async def test_a_write_in_doubt_rests_until_it_is_resolved(runtime, world, trouble):
    @tool(timeout=0.05)
    async def pay():
        world.ledger.append(1)
        if trouble == "timeout":
            await asyncio.Event().wait()
        raise trouble("line dropped")

    try:
        await runtime.start(calling(pay), run_id="r")
    except Crash:
        assert trouble is Crash
    before = await runtime.history("r")
    run = await runtime.recover("r")
    assert (run.state, run.doubts[0].tool) == ("needs_reconciliation", "pay")
    assert {Crash: "stopped", ConnectionError: "dropped"}.get(trouble, "timed out") in run.error
    assert await runtime.history("r") == before
    await runtime.resolve("r", output={"by": "hand"})
    assert ((await runtime.recover("r")).output, world.ledger) == ({"by": "hand"}, [1])
    with pytest.raises(WrongState, match="no write to resolve"):
        await runtime.resolve("r", output=1)


async def test_resolving_as_not_performed_lets_the_write_run_under_the_same_key(runtime):
    keys = []

    @tool
    async def pay(call: ToolCall):
        keys.append(call.idempotency_key)
        if len(keys) < 5:
            raise ConnectionError
        return call.attempt

    run = await runtime.start(calling(pay))
    with pytest.raises(SalvorError, match="performed=False"):
        await runtime.resolve(run.id)
    while run.state == "needs_reconciliation":
        await runtime.resolve(run.id, performed=False, seq=run.doubts[0].seq)
        run = await runtime.recover(run.id)
    assert (run.output, len(set(keys))) == (5, 1)


async def test_reconcile_finds_a_write_that_went_out_before_a_crash(runtime, world):
    @tool
    async def pay(call: ToolCall):
        world.ledger.append(call.idempotency_key)
        raise Crash

    @pay.reconcile
    def find(call: ToolCall):
        return "found" if call.idempotency_key in world.ledger else NOT_PERFORMED

    with pytest.raises(Crash):
        await runtime.start(calling(pay), run_id="r")
    assert ((await runtime.recover("r")).output, len(world.ledger)) == ("found", 1)
    assert (await runtime.history("r"))[-2].payload["settled_by"] == "reconcile"


async def test_not_performed_counts_only_after_the_request_has_had_time_to_land(runtime, clock):
    sent = []

    @tool(settle_after=3)
    async def pay():
        sent.append(clock.now())
        raise ConnectionError

    @pay.reconcile
    async def find():
        return "landed late" if clock.now() - sent[0] >= 2.9e9 else NOT_PERFORMED

    assert ((await runtime.start(calling(pay))).output, len(sent)) == ("landed late", 1)


async def test_not_performed_counts_only_after_a_timed_out_thread_has_stopped(runtime, world):
    started, probed = threading.Event(), threading.Event()

    @tool(timeout=0.5, settle_after=0)
    def pay():
        started.set()
        probed.wait(30)
        threading.Event().wait(0.1)
        world.ledger.append(1)

    @pay.reconcile
    async def find():
        await until(started.is_set)
        probed.set()
        return "found" if world.ledger else NOT_PERFORMED

    assert ((await runtime.start(calling(pay))).output, world.ledger) == ("found", [1])


async def test_a_write_that_is_never_performed_gets_three_intents(runtime):
    @tool(settle_after=0)
    async def pay():
        raise ConnectionError

    pay.reconcile(lambda: NOT_PERFORMED)
    run = await runtime.start(calling(pay))
    assert (run.state, run.waits[0].kind) == ("suspended", "failure")
    assert (await kinds(runtime, run)).count("ToolCallRequested") == 3


async def test_a_reconcile_that_raises_leaves_the_doubt_and_is_asked_again(runtime):
    answers = [OSError("bank is down"), "found"]

    @tool
    async def pay():
        raise ConnectionError

    @pay.reconcile
    async def find():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    run = await runtime.start(calling(pay))
    assert (run.state, "bank is down" in run.error) == ("needs_reconciliation", True)
    assert (await runtime.recover(run.id)).output == "found"


async def test_a_write_with_unusable_output_is_finished_and_resolve_replaces_it(runtime, world):
    @tool
    async def pay():
        world.ledger.append(1)
        return object()

    run = await runtime.start(calling(pay))
    assert "could not be serialized" in run.error
    with pytest.raises(WrongState, match="not made again"):
        await runtime.resume(run.id)
    with pytest.raises(WrongState, match="did happen"):
        await runtime.resolve(run.id, performed=False)
    await runtime.resolve(run.id, output="receipt")
    assert ((await runtime.recover(run.id)).output, world.ledger) == ("receipt", [1])


def keyed(world, behaviour=None, effect="write"):
    @tool(effect=effect, idempotency_key="claim")
    async def pay(claim: str, cents: int = 1):
        if behaviour:
            await behaviour()
        world.ledger.append(claim)
        return len(world.ledger)

    return pay


async def test_a_declared_key_pays_once_across_racing_runs_and_lanes(runtime, reopen, world):
    pay = keyed(world, lambda: asyncio.sleep(0.02))

    @flow
    async def many(ctx):
        async def one(ctx, claim):
            await ctx.tool_call(world.look, {"n": 1})
            return (await ctx.tool_call(pay, {"claim": claim})).output

        return await ctx.map(one, "abab")

    async with reopen() as other:
        runs = await asyncio.gather(*(each.start(many) for each in (runtime, other) * 4))
    assert sorted(world.ledger) == ["a", "b"]
    assert all(run.output == runs[0].output for run in runs)
    for run in runs:
        assert (await runtime.recover(run.id)).state == "completed"
    clash = await runtime.start(calling(pay), {"claim": "a", "cents": 2})
    assert (clash.waits[0].value["kind"], len(world.ledger)) == ("key_collision", 2)


async def test_only_nothing_happened_releases_a_claim(runtime, clock, world):
    troubles = [ToolError("declined"), ConnectionError()]

    async def behave():
        if troubles:
            raise troubles.pop(0)

    main, input = calling(keyed(world, behave)), {"claim": "a"}
    assert (await runtime.start(main, input)).waits[0].kind == "failure"
    holder = await runtime.start(main, input)
    holder = await runtime.abandon(holder.id)
    assert holder.status["unresolved_write"]["tool"] == "pay"
    waiter = await runtime.start(main, input)
    assert (waiter.waits[0].kind, waiter.waits[0].value) == ("claim", {"run_id": holder.id})
    assert (await runtime.recover(waiter.id)).event_count == waiter.event_count
    holder = await runtime.resolve(holder.id, output="paid after all")
    assert holder.status == {"state": "abandoned"}
    clock.advance(10)
    await runtime.work(once=True)
    assert ((await runtime.recover(waiter.id)).output, world.ledger) == ("paid after all", [])


async def test_a_missing_declared_key_fails_the_call_without_running_it(runtime, world):
    run = await runtime.start(calling(keyed(world)), {"claim": ""})
    assert (run.waits[0].value["kind"], world.ledger) == ("invalid_input", [])


SECOND_WORKER = """
import asyncio, pathlib, sys
from salvor_core import NOT_PERFORMED, Runtime, flow, tool
ledger = pathlib.Path(sys.argv[1], "ledger")

@tool(timeout=1, settle_after=0.1)
def pay():
    with ledger.open("a") as file:
        file.write("paid\\n")

@pay.reconcile
def find():
    return "paid" if ledger.read_text() else NOT_PERFORMED

@flow
async def main(ctx):
    await ctx.tool_call(pay)

async def go():
    async with Runtime.open(sys.argv[2], flows=[main]) as runtime:
        print((await runtime.recover("r")).state)

asyncio.run(go())
"""


async def test_another_process_does_not_repeat_a_write_whose_thread_still_runs(
    runtime, tmp_path, store_url
):
    ledger, go = tmp_path / "ledger", threading.Event()
    ledger.touch()

    @tool(timeout=1)
    def pay():
        go.wait(60)
        ledger.write_text(ledger.read_text() + "paid\n")

    @flow
    async def main(ctx):
        await ctx.tool_call(pay)

    runtime.catalog.add(main)
    await runtime.start(main, run_id="r")
    other = [sys.executable, "-c", SECOND_WORKER, str(tmp_path), store_url]
    assert await asyncio.to_thread(subprocess.check_output, other) == b"needs_reconciliation\n"
    go.set()
    await until(ledger.read_text)
    assert await asyncio.to_thread(subprocess.check_output, other) == b"completed\n"
    assert ledger.read_text() == "paid\n"


async def test_a_bad_argument_to_a_keyed_tool_replays(runtime):
    @tool(idempotency_key="order", approval=True)
    async def refund(order: str, cents: int):
        return "ok"

    turns = [calls("refund", order="A", cents="lots"), calls("refund", order="A", cents=5), "done"]
    run = await runtime.start(Agent("m", tools=[refund], client=ScriptedModel(turns)), "go")
    assert (await runtime.resume(run.id, {"approved": True})).output == "done"


async def test_a_lane_waiting_for_a_claim_does_not_starve_its_holder(runtime, world):
    crash = True

    @tool(effect="idempotent", idempotency_key="key")
    async def upsert(key: str):
        if crash:
            raise Crash
        return key

    async def item(ctx, n):
        if n == 0:
            await ctx.ask("Go on?")
            await ctx.tool_call(world.look, {"n": n})
        return (await ctx.tool_call(upsert, {"key": "k"})).output

    @flow
    async def main(ctx):
        return await ctx.map(item, range(2), concurrency=1)

    with pytest.raises(Crash):
        await runtime.start(main, run_id="r")
    crash = False
    await runtime.resume("r", True, detach=True)
    async with asyncio.timeout(60):
        assert (await runtime.recover("r")).output == ["k", "k"]


async def test_a_claim_wait_and_a_time_budget_replay_together(runtime, clock):
    @tool(idempotency_key="key")
    async def pay(key: str):
        raise ConnectionError

    @tool(effect="read")
    async def slow():
        await asyncio.sleep(0.1)
        clock.advance(100)

    async def paying(ctx):
        return (await ctx.tool_call(pay, {"key": "k"})).output

    async def waiting(ctx):
        await ctx.tool_call(slow)

    @flow
    async def main(ctx):
        return await ctx.gather(paying, waiting)

    holder = await runtime.start(flow(paying))
    run = await runtime.start(main, budgets=Budgets(max_wall_time_seconds=50))
    await runtime.resolve(holder.id, output="paid")
    run = await runtime.recover(run.id)
    for wait in run.waits:
        run = await runtime.resume(run.id, {"extend": {"wall_time_seconds": 500}}, wait=wait.id)
    assert run.output == ["paid", None]


async def test_writes_in_doubt_can_be_resolved_at_the_same_time(reopen):
    started = []

    @tool
    async def pay(n: int):
        started.append(n)
        await asyncio.Event().wait()

    @flow
    async def main(ctx):
        await ctx.map(lambda c, n: c.tool_call(pay, {"n": n}), range(3))

    async with reopen(shutdown_grace=0.01) as runtime:
        task = asyncio.create_task(runtime.start(main, run_id="r"))
        await until(lambda: len(started) == 3)
    run = await task
    async with reopen() as runtime:
        results = await asyncio.gather(
            *(runtime.resolve("r", output=1, seq=d.seq) for d in run.doubts), return_exceptions=True
        )
        assert [r for r in results if isinstance(r, Exception)] == []


async def test_a_call_refused_while_it_waits_for_a_claim_can_be_resumed(runtime):
    limit, paid, lost = [100], [], [OSError("connection lost")]

    @tool(idempotency_key="order", approval=lambda cents: cents > limit[0])
    async def refund(order: str, cents: int):
        if lost:
            raise lost.pop()
        paid.append(order)

    @flow
    async def main(ctx):
        return (await ctx.tool_call(refund, {"order": "A1", "cents": 50})).output

    holder = await runtime.start(main)
    run = await runtime.start(main)
    assert (holder.state, run.waits[0].kind) == ("needs_reconciliation", "claim")
    limit[0] = 10  # Or a deploy adds approval=, or the predicate raises once.
    await runtime.resolve(holder.id, performed=False)
    run = await runtime.recover(run.id)
    assert "to ask for approval" in run.error
    run = await runtime.resume(run.id)
    assert ([wait.kind for wait in run.waits], paid) == (["approval"], [])
