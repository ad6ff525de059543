import asyncio
import itertools
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, field_validator
from world import Crash, kinds

from salvor_core import (
    Agent,
    ContextError,
    Divergence,
    Graph,
    RunCtx,
    SalvorError,
    Suspend,
    ToolCall,
    ToolError,
    ToolFailed,
    UnknownRun,
    WrongState,
    drive_loop,
    flow,
    run_graph,
    tool,
)
from salvor_core.testing import ScriptedModel
from salvor_plugins.memory import MemoryStore


async def test_a_flow_parks_and_finishes_in_another_runtime(runtime, reopen, world):
    @flow
    async def handle(ctx, order):
        await ctx.tool_call(world.pay, {"n": 1})
        if await ctx.ask("Again?", {"type": "boolean"}, value=order):
            return (await ctx.tool_call(world.pay, {"n": 2})).output
        return None

    run = await runtime.start(handle, {"id": "A1"})
    (wait,) = run.waits
    assert (run.state, wait.kind, wait.value) == ("suspended", "ask", {"id": "A1"})
    async with reopen(flows=[handle]) as other:
        with pytest.raises(SalvorError, match="not of type 'boolean'"):
            await other.resume(run.id, "yes")
        run = await other.resume(run.id, True, by="desk")
        answer = next(e for e in await other.history(run.id) if e.kind == "Resumed")
        with pytest.raises(WrongState, match="answered already"):
            await other.resume(run.id, True, wait=wait.id)
    assert (run.output, world.ledger, answer.payload["by"]) == ({"paid": 2}, [1, 2], "desk")


async def test_time_and_randomness_are_injected_and_replayed(reopen):
    seen = []

    @flow
    async def observe(ctx):
        seen.append((await ctx.now(), await ctx.random()))
        await ctx.ask("Go on?")

    moment = datetime(2031, 5, 6, 7, 8, 9, tzinfo=UTC)
    async with reopen(clock=lambda: moment, random=itertools.count(2**64 - 5).__next__) as runtime:
        run = await runtime.start(observe)
    async with reopen(flows=[observe]) as runtime:
        await runtime.resume(run.id, None)
    assert seen == [(moment, 2**64 - 5)] * 2


async def test_the_same_id_and_input_give_the_same_run_even_in_a_race(runtime, reopen, world):
    @flow
    async def once(ctx, n):
        await ctx.tool_call(world.look, {"n": n})
        await asyncio.sleep(0.02)
        return (await ctx.tool_call(world.pay, {"n": n})).output

    async with reopen() as other:
        starts = [each.start(once, 5, run_id="ticket 7") for each in (runtime, other) * 3]
        runs = await asyncio.gather(*starts)
    assert {(run.id, run.state) for run in runs} == {(runs[0].id, "completed")}
    assert (world.ledger, world.reads) == ([5], [5])
    assert (await runtime.get("ticket 7")).output == {"paid": 5}
    for other_input in (6, 5.0):
        with pytest.raises(SalvorError, match="other input"):
            await runtime.start(once, other_input, run_id="ticket 7")
    with pytest.raises(UnknownRun):
        await runtime.get("ticket 8")


async def test_a_divergence_names_both_sides_and_changes_nothing(runtime, reopen, world):
    @flow(name="f")
    async def before(ctx):
        await ctx.tool_call(world.look, {"n": 1})
        await ctx.ask("Go on?")

    @flow(name="f")
    async def after(ctx):
        try:
            await ctx.tool_call(world.pay, {"n": 1})
        except Exception:
            return "swallowed"

    run = await runtime.start(before)
    log = await runtime.history(run.id)
    async with reopen(flows=[after]) as other:
        with pytest.raises(Divergence, match=r'event 1.*"look".*"pay"'):
            await other.resume(run.id, True)
        (problem,) = await other.check()
        assert "diverged" in (await other.list())[0].held
    assert (problem.code, problem.position) == ("divergence", 1)
    assert (await runtime.history(run.id), world.ledger) == (log, [])
    assert await runtime.check() == []
    assert (await runtime.resume(run.id, True)).state == "completed"


async def test_parking_cannot_be_swallowed_and_finally_cannot_act(runtime, world):
    @flow
    async def stubborn(ctx):
        try:
            try:
                await ctx.ask("Go on?")
            except BaseException:
                await ctx.tool_call(world.pay, {"n": 1})
        finally:
            await ctx.tool_call(world.pay, {"n": 2})

    assert ((await runtime.start(stubborn)).state, world.ledger) == ("suspended", [])


async def test_an_uncaught_bug_leaves_the_run_recoverable(runtime, world):
    broken = True

    @flow
    async def buggy(ctx):
        await ctx.tool_call(world.pay, {"n": 1})
        return {}["missing"] if broken else "fixed"

    with pytest.raises(KeyError):
        await runtime.start(buggy, run_id="r")
    run = await runtime.get("r")
    assert (run.state, run.error) == ("running", "KeyError: 'missing'")
    broken = False
    assert ((await runtime.recover("r")).output, world.ledger) == ("fixed", [1])


async def test_an_uncaught_failure_parks_and_resume_makes_the_call_afresh(runtime, world):
    keys = []

    @tool
    async def charge(call: ToolCall):
        keys.append(call.idempotency_key)
        if len(keys) < 3:
            raise ToolError("card declined")
        return "charged"

    @flow
    async def checkout(ctx):
        await ctx.tool_call(world.pay, {"n": 1})
        return (await ctx.tool_call(charge)).output

    run = await runtime.start(checkout)
    assert (run.state, run.waits[0].kind) == ("suspended", "failure")
    assert "card declined" in run.error
    assert (await runtime.recover(run.id)).event_count == run.event_count
    assert (await runtime.resume(run.id)).state == "suspended"
    assert (await runtime.resume(run.id)).output == "charged"
    assert (world.ledger, len(keys), len(set(keys))) == ([1], 3, 1)
    await runtime.start(checkout)
    assert keys[3] != keys[0]


async def test_reads_are_retried_with_back_off_and_failures_replay_as_data(runtime, clock):
    class Odd(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    times = []

    @tool(effect="read")
    def flaky(call: ToolCall):
        times.append((call.attempt, clock.now()))
        raise Odd(code=7)

    @flow
    async def careful(ctx):
        result = await ctx.tool_call(flaky)
        with pytest.raises(ToolFailed):
            _ = result.output
        await ctx.ask("Go on?")
        return result.failure.to_dict()

    run = await runtime.resume((await runtime.start(careful)).id, None)
    message = "tool `flaky` failed: Odd: code 7"
    assert run.output == {"attempts": 3, "kind": "handler", "message": message}
    assert [attempt for attempt, _ in times] == [1, 2, 3]
    assert times[0][1] < times[1][1] < times[2][1]


@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_an_unfinished_call_that_is_not_a_write_is_made_again(runtime, effect):
    keys = []

    @tool(effect=effect)
    async def fetch(call: ToolCall):
        keys.append(call.idempotency_key)
        if len(keys) == 1:
            raise Crash
        return "ok"

    @flow
    async def main(ctx):
        return (await ctx.tool_call(fetch)).output

    with pytest.raises(Crash):
        await runtime.start(main, run_id="r")
    run = await runtime.recover("r")
    assert (run.output, keys[0] == keys[1]) == ("ok", True)
    assert (await kinds(runtime, run)).count("ToolCallRequested") == 1


@pytest.mark.parametrize(
    ("returned", "recorded"),
    [
        ([float("nan"), float("inf"), -float("inf")], [None] * 3),
        ("half \ud83d pair", "half \ufffd pair"),
        (10**30, 10**30),
        ((1, 2), [1, 2]),
        ({"__salvor_suspend": {"reason": "r", "input_schema": {}}},) * 2,
        ({"__salvor_error": {"kind": "handler", "message": "m", "attempts": 1}},) * 2,
        ({"__salvor_output": 1},) * 2,
    ],
    ids=range(7),
)
async def test_a_flow_sees_the_same_value_live_and_on_replay(runtime, returned, recorded):
    seen, made = [], []

    @tool
    async def give():
        made.append(1)
        return returned

    @flow
    async def main(ctx):
        seen.append((await ctx.tool_call(give)).output)
        await ctx.ask("Go on?")

    run = await runtime.resume((await runtime.start(main)).id, None)
    assert (run.state, seen, made) == ("completed", [recorded] * 2, [1])


async def test_mutating_a_value_does_not_alter_the_record(runtime):
    @tool(effect="read")
    async def greedy(items: list):
        items.append("tool")
        return {"items": items}

    @flow
    async def main(ctx, input):
        result = await ctx.tool_call(greedy, input)
        input["items"].append("flow")
        result.output["items"].clear()

    run = await runtime.start(main, {"items": []})
    head, intent, completion, _ = await runtime.history(run.id)
    assert head.payload["input"] == intent.payload["input"] == run.input == {"items": []}
    assert completion.payload["output"] == {"items": ["tool"]}


async def test_a_tool_can_suspend_the_run_and_is_not_called_again(runtime, world):
    @tool
    async def confirm():
        world.ledger.append("asked")
        return Suspend("Enter the code", {"type": "string"})

    @flow
    async def main(ctx):
        return (await ctx.tool_call(confirm)).output

    run = await runtime.start(main)
    assert (run.waits[0].kind, run.waits[0].reason) == ("tool", "Enter the code")
    assert ((await runtime.resume(run.id, "1234")).output, world.ledger) == ("1234", ["asked"])


async def test_the_two_step_waits_of_the_reference_work(runtime):
    @flow
    async def main(ctx):
        await ctx.suspend("Name?", {"type": "string"})
        name = await ctx.await_resume()
        await ctx.budget_exceeded({"kind": "steps", "limit": 3}, 3)
        return [name, await ctx.await_resume()]

    run = await runtime.resume((await runtime.start(main)).id, "x")
    assert run.state == "budget_exceeded"
    assert (await runtime.resume(run.id, {"extend": {}})).output == ["x", {"extend": {}}]


async def test_sharing_a_context_or_cancelling_an_operation_is_a_clear_error(runtime, world):
    @tool(effect="read")
    async def hang():
        await asyncio.Event().wait()

    @flow
    async def shares(ctx):
        await asyncio.gather(*(ctx.tool_call(world.look, {"n": n}) for n in (1, 2)))

    @flow
    async def borrows(ctx):
        await ctx.map(lambda _, n: ctx.tool_call(world.look, {"n": n}), [1])

    @flow
    async def impatient(ctx):
        try:
            await asyncio.wait_for(ctx.tool_call(hang), 0.01)
        except TimeoutError:
            await ctx.tool_call(world.pay, {"n": 1})

    for program, cause in ((shares, "two tasks"), (borrows, "two tasks"), (impatient, "timeout=")):
        with pytest.raises(ContextError, match=cause):
            await runtime.start(program)
    assert world.ledger == []


async def test_patched_lets_a_flow_change_while_old_runs_are_open(runtime, reopen, world):
    def version(step):
        @flow(name="f")
        async def program(ctx):
            await step(ctx)
            await ctx.tool_call(world.pay, {"n": 1})
            await ctx.ask("Go on?")

        return program

    async def guarded(ctx):
        if await ctx.patched("look first"):
            await ctx.tool_call(world.look, {"n": 9})

    old = await runtime.start(version(lambda ctx: asyncio.sleep(0)))
    async with reopen(flows=[version(guarded)]) as deployed:
        new = await deployed.start("f")
        assert (await deployed.resume(old.id, None)).state == "completed"
    async with reopen(flows=[version(lambda c: c.tool_call(world.look, {"n": 9}))]) as tidied:
        assert (await tidied.resume(new.id, None)).state == "completed"
    assert (world.reads, world.ledger) == ([9], [1, 1])


class Order(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def positive(cls, cents):
        assert cents > 0, "must be positive"
        return cents


async def test_inputs_answers_and_outputs_take_types(runtime):
    @flow
    async def amend(ctx, order: Order) -> Order:
        return Order(cents=order.cents + (await ctx.ask("Add?", Order)).cents)

    with pytest.raises(SalvorError, match=r"\$\.cents"):
        await runtime.start(amend, {"cents": "many"})
    assert await runtime.list() == []
    run = await runtime.start(amend, Order(cents=5))
    run = await runtime.resume(run.id, {"cents": -1})
    assert "must be positive" in run.waits[0].reason
    assert (await runtime.resume(run.id, Order(cents=2), wait=run.waits[0].id)).output == Order(
        cents=7
    )


async def test_deps_and_labels_reach_tools_and_deps_are_not_stored(reopen, tmp_path):
    @tool(effect="read")
    async def peek(call: ToolCall[dict]):
        return [len(call.deps["secret"]), call.labels["desk"]]

    @flow
    async def main(ctx):
        return (await ctx.tool_call("peek")).output

    async with reopen(deps={"secret": "hunter2"}, tools=[peek]) as runtime:
        run = await runtime.start(main, labels={"desk": "eu"})
        await runtime.start(main, labels={"desk": "us"})
        assert [r.id for r in await runtime.list(labels={"desk": "eu"})] == [run.id]
        assert "hunter2" not in "".join(e.to_json() for e in await runtime.history(run.id))
    assert run.output == [7, "eu"]


async def test_the_engine_and_the_loop_run_inside_a_flow_and_on_a_bare_context(runtime, world):
    agent = Agent("m", client=ScriptedModel(["hello"]))
    nodes = [
        {"kind": "gate", "payload": {"id": "a", "approval_schema": {}}},
        {"kind": "tool", "payload": {"id": "b", "tool": "pay"}},
    ]
    graph = Graph.parse({"schema_version": 1, "nodes": nodes, "edges": [{"from": "a", "to": "b"}]})

    @flow
    async def main(ctx):
        outcome = await run_graph(ctx, graph, None, agents={}, tools={"pay": world.pay})
        return [outcome.output, await drive_loop(ctx, agent, "hi")]

    run = await runtime.resume((await runtime.start(main)).id, {"n": 3})
    assert run.output == [{"paid": 3}, "hello"]
    store = MemoryStore()
    for _ in range(2):
        async with RunCtx.open(store, "by hand") as ctx:
            assert await drive_loop(ctx, agent, "hi") == "hello"
    assert len(agent.client.requests) == 2


async def test_listing_filters_and_pages(runtime):
    @flow
    async def main(ctx, park):
        if park:
            await ctx.ask("?")

    runs = [(await runtime.start(main, n % 2)).id for n in range(6)]

    async def ids(**filters):
        return [run.id for run in await runtime.list(**filters)]

    assert await ids() == runs
    assert await ids(state="suspended") == await ids(waiting=True) == runs[1::2]
    assert await ids(state="completed", after=runs[0], limit=1) == [runs[2]]
    assert await ids(newest_first=True, limit=2) == [runs[5], runs[4]]
    assert [wait.run_id for wait in await runtime.waits()] == runs[1::2]
    with pytest.raises(SalvorError, match="the states are"):
        await runtime.list(state="done")


async def test_a_tools_credential_is_not_stored_and_can_be_rotated(reopen, tmp_path):
    @tool
    async def charge(call: ToolCall[str]):
        if call.deps != "key-two":
            raise ToolError("the key was refused")

    @flow
    async def main(ctx):
        return (await ctx.tool_call(charge)).output

    async with reopen(deps="key-one") as runtime:
        run = await runtime.start(main)
    async with reopen(deps="key-two", flows=[main]) as runtime:
        assert (await runtime.resume(run.id)).state == "completed"
        await runtime.export_runs(tmp_path / "runs.jsonl")
        log = "".join(event.to_json() for event in await runtime.history(run.id))
    assert "key-" not in log + (tmp_path / "runs.jsonl").read_text()


async def test_output_schemas_of_tools_and_of_calls_are_enforced(runtime):
    number = {"type": "number"}
    give = tool(name="give", effect="read")(lambda value, /: value)
    strict = tool(name="strict", effect="read", output_schema=number)(lambda value, /: value)
    mcp = {"content": [], "structuredContent": 1}

    @flow
    async def main(ctx):
        async def use(*call, **options):
            result = await ctx.tool_call(*call, **options)
            return result.failure.kind if result.failure else result.output

        found = [await use(strict, value) for value in (1, "one")]
        return found + [await use(give, value, output_schema=number) for value in (mcp, "one")]

    failed = "output_serialization"
    assert (await runtime.start(main)).output == [1, failed, mcp, failed]
