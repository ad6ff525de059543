import asyncio

import pytest
from documents import call, document, gate
from world import kinds, until

from salvor_core import Agent, ForkError, Graph, ToolCall, flow, tool
from salvor_core.testing import ScriptedModel, calls


@pytest.fixture
def made():
    return []


@pytest.fixture
def tools(made):
    def named(name, effect):
        @tool(name=name, effect=effect)
        async def function(call: ToolCall):
            made.append((name, call.idempotency_key))

        return function

    return [named("look", "read"), named("draft", "idempotent"), named("publish", "write")]


async def test_a_fork_asks_again_and_needs_consent_for_the_write(runtime, tools, made):
    nodes = call("a", "look"), call("draft", "draft"), gate("ok"), call("publish", "publish")
    graph = Graph.parse(document(*nodes, edges="a>draft draft>ok ok>publish"), attached=tools)
    origin = await runtime.resume((await runtime.start(graph)).id, {"approved": True})
    log = await runtime.history(origin.id)
    plan = await runtime.fork(origin.id, "draft", dry_run=True)
    (write,) = plan.writes
    assert (write.tool, plan.idempotent_calls[0].tool) == ("publish", "draft")
    with pytest.raises(ForkError) as refused:
        await runtime.fork(origin.id, "draft", acknowledge_writes=[1])
    assert (refused.value.code, refused.value.writes) == ("write_replay_hazard", [write])
    assert len(await runtime.list()) == 1
    child = await runtime.fork(origin.id, "draft", acknowledge_writes=[write.seq])
    assert (child.state, child.forked_from) == ("suspended", origin.id)
    await runtime.resume(child.id, {"approved": True})
    grandchild = await runtime.fork(child.id, "publish", acknowledge_writes="all")
    assert made[3:] == [*made[1:3], made[2]]  # The same keys, and `look` did not run again.
    assert (grandchild.state, await runtime.history(origin.id)) == ("completed", log)
    with pytest.raises(ForkError, match="It entered: a, draft, ok, publish"):
        await runtime.fork(origin.id, "pubish")


async def test_a_call_that_straddles_the_fork_point_is_copied_with_its_outcome(runtime, made):
    @tool
    async def slow():
        await until(lambda: made)
        made.append("slow")

    quick = tool(name="quick", effect="read")(lambda: None)
    last = tool(name="last", effect="read")(lambda: made.append("last"))
    nodes = call("a", "slow"), call("b", "quick"), call("c", "last")
    graph = Graph.parse(document(*nodes, edges="b>c", concurrency=2), attached=[slow, quick, last])
    child = await runtime.fork((await runtime.start(graph)).id, "c")
    assert (child.state, made) == ("completed", ["last", "slow", "last"])


async def test_agent_and_flow_runs_fork_at_a_call(runtime, world):
    answers = iter("ab")
    turns = [calls("pay", n=1), lambda _: next(answers)]
    run = await runtime.start(Agent("m", tools=[world.pay], client=ScriptedModel(turns)), "go")
    first, second = (e.seq for e in await runtime.history(run.id) if e.kind == "ModelCallRequested")
    assert ((await runtime.fork(run.id, second)).output, world.ledger) == ("b", [1])
    for at, code in (
        (first, "write_replay_hazard"),
        (0, "invalid_fork_point"),
        ("n", "not_a_graph_run"),
    ):
        with pytest.raises(ForkError) as refused:
            await runtime.fork(run.id, at)
        assert refused.value.code == code


async def test_a_write_with_no_outcome_refuses_the_fork(runtime, world):
    @tool(timeout=0.01)
    async def hang():
        await asyncio.Event().wait()

    @flow
    async def main(ctx):
        await ctx.tool_call(world.look, {"n": 1})
        await ctx.tool_call(hang)

    run = await runtime.start(main)
    with pytest.raises(ForkError, match="has no outcome"):
        await runtime.fork(run.id, 1, acknowledge_writes="all")
    await runtime.abandon(run.id)
    await runtime.resolve(run.id, performed=False)
    child = await runtime.fork(run.id, 1, acknowledge_writes="all")
    assert (child.state, world.reads) == ("needs_reconciliation", [1, 1])


async def test_a_fork_can_answer_a_gate_that_was_open_at_the_cut(runtime, clock, world):
    nodes = (
        gate("a", timeout_seconds=3600),
        call("b", "look"),
        call("c", "look", input={"n": "input.n"}),
    )
    graph = Graph.parse(document(*nodes, edges="b>c", concurrency=2), attached=[world.look])
    run = await runtime.start(graph, {"n": 1})
    assert (await runtime.resume(run.id, {"approved": True})).state == "completed"
    clock.advance(86400)
    child = await runtime.fork(run.id, "c")
    child = await runtime.resume(child.id, {"approved": True})
    assert child.state == "completed" and "WaitExpired" not in await kinds(runtime, child)
