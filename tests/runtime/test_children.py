"""Child runs: each starts once, ends once for its parent, and stays within its parent's means."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import pytest
from world import until

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Budgets,
    ChildFailed,
    ContextError,
    ForkError,
    Pricing,
    Runtime,
    ToolCall,
    WrongState,
    flow,
    tool,
)
from salvor_core.log import Children, RunState
from salvor_core.testing import ScriptedModel, calls, crash_sweep_async
from salvor_plugins.memory import MemoryStore

LEDGER = []


@pytest.fixture(autouse=True)
def ledger():
    LEDGER.clear()
    return LEDGER


@dataclass
class Receipt:
    n: int


@tool
async def pay(n: int) -> int:
    LEDGER.append(n)
    return n


@pay.reconcile
async def find(n: int):
    return n if n in LEDGER else NOT_PERFORMED


@tool(effect="read")
async def look() -> int:
    return 0


@flow
async def paying(ctx, n: int) -> Receipt:
    return Receipt(await ctx.call(pay, n))


@flow
async def asking(ctx, n: int) -> Receipt:
    await ctx.ask("Pay?")
    return Receipt(await ctx.call(pay, n))


@flow
async def failing(ctx):
    await ctx.fail_run("no stock")


@flow
async def many(ctx, count: int):
    children = [await ctx.start(paying, n) for n in range(count)]
    return [(await ctx.join(child)).n for child in children]


@flow
async def middle(ctx, n: int):
    return (await ctx.join(await ctx.start(asking, n))).n


@flow
async def top(ctx):
    return await ctx.join(await ctx.start(middle, 7, labels={"role": "middle"}))


FLOWS = [paying, asking, failing, many, middle, top]


async def states(runtime):
    return [run.state for run in await runtime.list()]


async def position(runtime, run, kind):
    return next(e.seq for e in await runtime.history(run.id) if e.kind == kind)


async def test_a_caller_drives_children_that_no_worker_takes(runtime, ledger):
    run = await runtime.start(many, 3, labels={"tenant": "acme"})
    assert run.output == sorted(ledger) == [0, 1, 2]
    children = await runtime.list(parent=run.id)
    assert [(c.parent, c.labels, c.state) for c in children] == [
        (run.id, {"tenant": "acme"}, "completed")
    ] * 3
    assert (run.child_count, run.open_children) == (3, 0)
    log = await runtime.history(run.id)
    assert [e.payload["child"] for e in log if e.kind == "ChildRunJoined"] == [
        child.id for child in children
    ]
    assert (await runtime.recover(run.id)).event_count == len(log)
    kept = RunState(log).children.to_json()
    assert not kept["open"] and not kept["ended"]
    for length in range(1, len(log)):
        folded = RunState(log[:length])
        folded.children = Children.from_json(folded.children.to_json())
        for event in log[length:]:
            folded.apply(event)
        assert folded.children.to_json() == kept


async def test_waits_of_descendants_are_in_the_inbox_and_an_answer_reaches_the_top(runtime):
    run = await runtime.start(top, labels={"tenant": "acme"})
    assert [wait.kind for wait in run.waits] == ["child"]
    [wait] = await runtime.waits(labels={"tenant": "acme", "role": "middle"}, limit=1)
    assert await runtime.waits() == [wait]
    with pytest.raises(WrongState):
        await runtime.resume(run.id, "forged", wait=run.waits[0].id)
    await runtime.resume(wait.run_id, "yes")
    assert (await runtime.get(run.id)).output == 7


async def test_a_new_process_finds_passed_code_through_the_parent(reopen):
    async with reopen(flows=[top]) as first:
        run = await first.start(top)
        [wait] = await first.waits()
    async with reopen(flows=[top]) as second:
        await second.resume(wait.run_id, "yes", detach=True)
        await second.work(once=True)
        assert (await second.get(run.id)).output == 7


async def test_waiting_for_a_parent_lasts_while_workers_drive_its_children(reopen):
    async with reopen(flows=FLOWS) as worker, reopen(flows=FLOWS) as client:
        worker.work_in_background()
        run = await client.start(many, 5, detach=True)
        assert (await client.wait(run.id, timeout=30)).output == [*range(5)]


@pytest.mark.parametrize("concurrency", [1, 16, None])
async def test_a_parent_is_not_replayed_for_each_child(concurrency, ledger):
    drives = []

    @flow
    async def counted(ctx):
        drives.append(1)
        return await many(ctx, 200)

    async with Runtime.open("memory://", flows=[counted, paying]) as runtime:
        run = await runtime.start(counted, detach=bool(concurrency))
        await runtime.work(concurrency or 1, once=True)
        assert (await runtime.get(run.id)).output == sorted(ledger) == [*range(200)]
    assert len(drives) <= 3


async def test_an_end_that_no_lane_waits_for_costs_no_replay(runtime):
    drives = []

    @flow
    async def main(ctx):
        drives.append(1)
        for n in range(3):
            await ctx.start(asking, n)
        return "done"

    run = await runtime.start(main)
    assert run.state == "suspended" and run.open_children == 3
    for wait in await runtime.waits():
        assert (await runtime.get(run.id)).state == "suspended"
        await runtime.resume(wait.run_id, "yes", detach=True)
        await runtime.work(once=True)
    assert (await runtime.get(run.id)).output == "done" and len(drives) == 2


async def test_join_raises_for_a_child_that_failed_or_was_abandoned(runtime):
    @flow
    async def main(ctx):
        seen = []
        for child in [await ctx.start(failing), await ctx.start(asking, 1)] * 2:
            try:
                await ctx.join(child.id)
            except ChildFailed as error:
                seen.append([error.state, str(error).rpartition(": ")[2]])
        return seen

    run = await runtime.start(main)
    await runtime.abandon(run.open_child_ids[0], "too late")
    assert (await runtime.recover(run.id)).output == [
        ["failed", "no stock"],
        ["abandoned", "too late"],
    ] * 2


async def test_joining_a_stranger_stops_the_run(runtime):
    other = await runtime.start(paying, 1)

    @flow
    async def main(ctx):
        return await ctx.join(other.id)

    with pytest.raises(ContextError, match="not one of its children"):
        await runtime.start(main)


async def test_abandoning_a_run_abandons_its_descendants(runtime):
    await runtime.abandon((await runtime.start(top)).id)
    assert await states(runtime) == ["abandoned"] * 3
    assert await runtime.waits() == []


async def test_abandoning_stops_children_though_the_parent_is_in_a_write(runtime):
    entered, done = asyncio.Event(), asyncio.Event()

    @tool
    async def slow():
        entered.set()
        await done.wait()

    @flow
    async def main(ctx):
        await ctx.start(asking, 1)
        await ctx.call(slow)

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await entered.wait()
    await runtime.abandon("r")
    assert await states(runtime) == ["abandoned"] * 2
    done.set()
    await driving


@flow
async def doomed(ctx):
    await ctx.start(middle, 1)
    await ctx.join(await ctx.start(failing))


async def test_a_parent_that_fails_abandons_the_rest(runtime):
    run = await runtime.start(doomed)
    assert run.state == "failed" and "no stock" in run.error
    assert set(await states(runtime)) == {"failed", "abandoned"}


@pytest.mark.parametrize("program, input", [(many, 2), (top, None), (doomed, None)])
async def test_no_crash_repeats_or_loses_a_child(program, input, ledger):
    report = await crash_sweep_async(
        program, input, answers=["yes"] * (program is top), reset=ledger.clear, observe=ledger.copy
    )
    assert not report.faults, report
    assert any("message" in trial.point for trial in report.trials)
    assert all(trial.run.state.terminal for trial in report.trials)


@flow
async def generations(ctx, state: dict):
    total = state["total"] + ((await ctx.join(state["child"]))["n"] if state["child"] else 0)
    if state["n"] == 4:
        return total
    child = await ctx.start(asking, state["n"])
    return await ctx.continue_as_new({"n": state["n"] + 1, "total": total, "child": child.id})


FIRST = {"n": 1, "total": 0, "child": None}


async def test_children_outlast_continue_as_new_and_checkpoints(reopen, eager, ledger):
    async with reopen(flows=[generations]) as runtime:
        await runtime.start(generations, FIRST, run_id="r")
    for _ in range(3):
        async with reopen(flows=[generations]) as runtime:  # Its children's code is not registered.
            [wait] = await runtime.waits()
            await runtime.resume(wait.run_id, "yes")
            run = await runtime.get("r")
            assert not await runtime.check(full=True)
    assert (run.output, run.child_count, ledger) == (6, 3, [1, 2, 3])


async def test_no_crash_loses_a_child_between_generations(eager, ledger):
    report = await crash_sweep_async(
        generations, FIRST, answers={"ask": 1}, reset=ledger.clear, observe=ledger.copy, sample=30
    )
    assert not report.faults and report.clean.run.output == 6, report


# Budgets. A reply costs $1, and the worst case is $2.


def spender(turns=1):
    async def reply(request):
        await asyncio.sleep(0.002)
        return calls("look") if len(request["messages"]) < 2 * turns - 1 else "ok"

    model = ScriptedModel(reply, usage={"input_tokens": 10, "output_tokens": 1})
    options = {"pricing": Pricing(0, 1_000_000), "max_response_tokens": 2}
    return Agent("m", name="a", tools=[look], client=model, **options)


def fan_out(program, count, **options):
    async def main(ctx, _=None):
        children = [await ctx.start(program, "Go.", **options) for _ in range(count)]
        return [await ctx.join(child) for child in children]

    return flow(name=f"fan_{program.name}")(main)


async def cost(runtime):
    return round(sum(run.cost_usd for run in await runtime.list()), 6)


@pytest.mark.parametrize("nested", [False, True])
async def test_children_share_all_of_a_budget_and_no_more(runtime, nested):
    agent = spender(turns=2)
    main = fan_out(fan_out(agent, 2), 2) if nested else fan_out(agent, 4)
    run = await runtime.start(main, budgets=Budgets(max_cost_usd=6))
    assert await cost(runtime) == len(agent.client.requests) == 5
    while waits := await runtime.waits():
        assert {wait.kind for wait in waits} == {"budget"}
        await runtime.resume(waits[0].run_id, {"extend": {"cost_usd": 3}}, wait=waits[0].id)
    assert (await runtime.get(run.id)).state == "completed" and await cost(runtime) == 8


async def test_a_budget_that_is_just_enough_parks_nobody(runtime):
    run = await runtime.start(fan_out(spender(2), 4), budgets=Budgets(max_cost_usd=9, max_steps=8))
    assert run.output == ["ok"] * 4


async def test_a_cost_limit_holds_across_workers(reopen):
    agent = spender(turns=3)
    code = {"agents": [agent], "flows": [main := fan_out(agent, 6)]}
    async with reopen(**code) as one, reopen(**code) as two:
        one.work_in_background(2)
        two.work_in_background(2)
        run = await one.start(main, budgets=Budgets(max_cost_usd=8), detach=True)
        await one.wait(run.id, timeout=60)
        await until(lambda: len(agent.client.requests) >= 7)
        await one.wait(run.id, timeout=60)
        assert await cost(one) == len(agent.client.requests) == 7


async def test_what_children_spent_counts_against_the_parent_and_its_blocks(runtime):
    agent = spender()

    @flow
    async def main(ctx):
        with ctx.limit(Budgets(max_steps=2), on_budget="fail"):
            children = [await ctx.start(agent, "Go.") for _ in range(3)]
        ends = await ctx.map(lambda c, child: c.join(child), children, on_error="collect")
        assert sum(end.failure is not None for end in ends) == 1
        return await ctx.run(agent, "Go.")

    run = await runtime.start(main, budgets=Budgets(max_cost_usd=3.5))
    assert run.state == "budget_exceeded" and await cost(runtime) == 2
    assert (await runtime.resume(run.id, {"extend": {"cost_usd": 1}})).output == "ok"


async def test_a_parked_child_holds_none_of_the_budget(runtime):
    agent = spender()

    @flow
    async def pausing(ctx):
        await ctx.run(agent, "Go.")
        await ctx.ask("Done?")

    @flow
    async def main(ctx):
        await ctx.start(pausing)
        await ctx.ask("Next?")
        return await ctx.join(await ctx.start(agent, "Go."))

    run = await runtime.start(main, budgets=Budgets(max_cost_usd=3))
    await runtime.resume(run.id, "yes")
    assert await states(runtime) == ["suspended", "suspended", "completed"]


async def test_spending_and_extensions_of_children_outlast_continue_as_new(reopen, eager):
    agent = spender(turns=3)

    @flow
    async def main(ctx, left):
        with ctx.limit(Budgets(max_steps=10)):
            await ctx.join(await ctx.start(agent, "Go."))
        return await ctx.continue_as_new(left - 1) if left else "done"

    async with reopen(flows=[main]) as runtime:
        await runtime.start(main, 2, run_id="r", budgets=Budgets(max_cost_usd=8))
    for spent in (7, 8):
        async with reopen(flows=[main], agents=[agent]) as runtime:
            [wait] = await runtime.waits()
            assert await cost(runtime) == spent
            await runtime.resume(wait.run_id, {"extend": {"cost_usd": 1}}, wait=wait.id)
            run, log = await runtime.get("r"), await runtime.history("r")
    assert run.output == "done" and len(RunState(log).children.accounts) == 2


@pytest.mark.parametrize("on_budget", ["park", "fail"])
@pytest.mark.parametrize("limit", [4, 3])
async def test_children_keep_the_budget_of_a_block_after_continue_as_new(reopen, on_budget, limit):
    agent = spender(turns=3)

    @flow
    async def later(ctx):
        await ctx.ask("Now?")
        return await ctx.run(agent, "Go.")

    @flow
    async def main(ctx, state: dict):
        if not state:
            with ctx.limit(Budgets(max_steps=limit), on_budget=on_budget):
                await ctx.run(once, "Go.")
                state = {"child": (await ctx.start(later)).id, "left": 2}
        elif not state["left"]:
            return await ctx.join(state["child"])
        else:
            await ctx.ask("Next?")
        return await ctx.continue_as_new(state | {"left": state["left"] - 1})

    once = spender()
    async with reopen(flows=[main, later]) as runtime:
        await runtime.start(main, {}, run_id="r")
    async with reopen(flows=[main, later]) as runtime:
        await runtime.resume("r", "yes")
    async with reopen(flows=[main, later]) as runtime:
        [wait] = await runtime.waits()
        child = await runtime.resume(wait.run_id, "yes")
        assert await cost(runtime) == limit
        short = "budget_exceeded" if on_budget == "park" else "failed"
        assert child.state == ("completed" if limit == 4 else short)


@pytest.mark.parametrize("limit, state", [(5, "suspended"), (40, "completed")])
async def test_no_crash_overshoots_a_shared_limit_or_strands_a_child(limit, state):
    agent = spender(turns=2)

    @flow
    async def busy(ctx, task):
        child = await ctx.start(agent, task)
        await ctx.gather(lambda c: c.run(agent, task), lambda c: c.run(agent, task))
        return await ctx.join(child)

    report = await crash_sweep_async(
        fan_out(busy, 2),
        budgets=Budgets(max_cost_usd=limit),
        reset=lambda: agent.client.requests.clear(),
        check=lambda run: run.state == state and 0 < len(agent.client.requests) < limit,
        compare=lambda run: run.state,
        sample=20,
    )
    assert not report.faults, report


# Forks


async def test_a_fork_needs_consent_for_the_writes_of_descendants(runtime, ledger):
    run = await runtime.start(top)
    await runtime.resume((await runtime.waits())[0].run_id, "yes")
    at = await position(runtime, run, "ChildRunRequested")
    [write] = (await runtime.fork(run.id, at, dry_run=True)).writes
    assert (write.seq, write.tool, write.run_id) == (at, "pay", (await runtime.list())[2].id)
    with pytest.raises(ForkError, match="pay"):
        await runtime.fork(run.id, at)
    fork = await runtime.fork(run.id, at, acknowledge_writes=[at])
    await runtime.resume((await runtime.waits())[0].run_id, "yes")
    assert (await runtime.get(fork.id)).output == 7 and ledger == [7, 7]
    [other] = (await runtime.fork(run.id, at, dry_run=True)).other_runs
    assert (other.run_id, [each.tool for each in other.writes]) == (fork.id, ["pay"])


async def test_a_fork_copies_the_end_of_an_earlier_child_and_never_shares_one(runtime, ledger):
    @flow
    async def main(ctx):
        child = await ctx.start(asking, 1)
        joined, _ = await ctx.gather(lambda c: c.join(child), lambda c: c.call(look))
        return joined.n

    run = await runtime.start(main)
    at = await position(runtime, run, "ToolCallRequested")
    with pytest.raises(ForkError, match="cannot share"):
        await runtime.fork(run.id, at, replace=True)
    await runtime.resume(run.open_child_ids[0], "yes")
    assert (await runtime.fork(run.id, at)).output == 1
    assert ledger == [1] and len(await runtime.list()) == 3


async def test_replacing_a_parent_abandons_its_children_and_keeps_their_keys(runtime):
    keys = []

    @tool(effect="idempotent")
    async def put(call: ToolCall):
        keys.append(call.idempotency_key)

    @flow
    async def child(ctx):
        await ctx.call(put)
        await ctx.ask("Done?")

    @flow
    async def main(ctx):
        await ctx.start(child)
        await ctx.start(child)

    run = await runtime.start(main)
    await runtime.fork(run.id, 1, replace=True)
    assert await states(runtime) == ["abandoned"] * 3 + ["suspended"] * 3
    assert [*Counter(keys).values()] == [2, 2]


async def test_a_fork_of_a_child_is_nobodys_child(runtime):
    await runtime.start(many, 1)
    child = (await runtime.list())[1]
    assert (await runtime.fork(child.id, 1, acknowledge_writes="all")).parent is None


# Maintenance


async def test_a_child_is_kept_until_its_parent_has_ended(runtime):
    @flow
    async def main(ctx):
        await ctx.join(await ctx.start(paying, 1))
        await ctx.ask("Done?")

    run = await runtime.start(main)
    [child] = await runtime.list(parent=run.id)
    assert list((await runtime.prune(older_than=0)).kept) == [child.id]
    await runtime.resume(run.id, "yes")
    await runtime.delete(child.id)
    assert [w.tool for w in (await runtime.fork(run.id, 1, dry_run=True)).writes] == ["unknown"]
    assert (await runtime.prune(older_than=0)).deleted == [run.id]


async def test_a_family_moves_together_and_goes_on(runtime, tmp_path, ledger):
    run = await runtime.start(top)
    everyone = [each.id for each in await runtime.list()]
    assert (await runtime.export_runs(tmp_path / "copy", everyone[1])).runs == everyone[1:]
    assert (await runtime.export_runs(tmp_path / "move", everyone[2], move=True)).runs == everyone
    async with Runtime.open("memory://", flows=FLOWS) as there:
        await there.import_runs(tmp_path / "move")
        await there.resume(everyone[2], "yes")
        assert (await there.get(run.id)).output == 7 and ledger == [7]
        assert (await there.verify()).ok


async def test_a_child_that_is_set_aside_frees_the_budget_that_it_was_granted():
    first = MemoryStore()

    def answer(request):
        if "poison" in str(request["messages"]):
            return calls("poison")
        return "done"

    @tool(effect="read")
    async def poison():
        store.crash()

    model = ScriptedModel(answer, usage={"input_tokens": 10, "output_tokens": 10})
    options = {"client": model, "pricing": Pricing(1, 1000), "max_response_tokens": 1000}
    agent = Agent("m", name="helper", tools=[poison], **options)

    @flow
    async def main(ctx):
        await ctx.start(agent, "poison")
        await ctx.signal("go")
        return await ctx.join(await ctx.start(agent, "hello"))

    async with Runtime.open(first.another_driver(), flows=[main], agents=[agent]) as runtime:
        await runtime.start(main, run_id="r", budgets=Budgets(max_cost_usd=1.5), detach=True)
        for number in range(14):
            store = first.another_driver()
            async with Runtime.open(store, flows=[main], agents=[agent]) as worker:
                await worker.work(once=True)
            if number == 10:
                await runtime.signal("r", "go", detach=True)
        poisoned, sibling = await runtime.list(parent="r")
        assert "set aside" in poisoned.held and sibling.state == "completed"
