"""The walk, branches, folds and what is resolved before a run starts."""

import asyncio

import pytest
from documents import branch, call, document, each, fold, gate, node

from salvor_core import Agent, Graph, ToolCall, flow, tool
from salvor_core.engine import (
    AgentHashMismatch,
    UnknownAgent,
    UnknownTool,
    resolve_graph,
    run_graph,
)
from salvor_core.testing import ScriptedModel, calls


def scripted(*turns, name="helper", **options):
    return Agent("scripted", name, name=name, client=ScriptedModel(turns), **options)


async def test_logs_have_the_events_of_the_reference(world, graph_vectors):
    chain, branched, mapped, dispute = (vector["kinds"] for vector in graph_vectors["event_kinds"])
    agent = scripted("hello")
    a, b = (node("agent", id, agent_hash=agent.hash) for id in "ab")

    run = await world.start(document(a, b, call("c"), edges="a>b b>c"), "hi", [agent])
    assert (run.output, await world.kinds(run)) == ("hello", chain)

    nodes = a, call("b"), branch("c", {"x": "true", "y": "false"}), gate("d"), call("e"), call("z")
    run = await world.start(document(*nodes, edges="a>b b>c c>d:x d>e c>z:y"), "hi", [agent])
    assert await world.kinds(await world.answer(run, {"approved": True})) == branched

    run = await world.start(document(each("m", "w"), call("w")), [1, 2, 3])
    assert (run.output, await world.kinds(run)) == ([1, 2, 3], mapped)

    @tool(effect="idempotent")
    async def settle(): ...

    agent = scripted(calls("echo", x=1), calls("settle"), "done", tools=[world.tools[0], settle])
    written = Graph.parse(graph_vectors["documents"]["dispute_clients"]).to_dict()
    for agent_node in written["nodes"][2:]:
        agent_node["payload"]["agent_hash"] = agent.hash
    run = await world.start(written, {"amount_usd": 47.25}, [agent])
    # Keys derive from the call's position here, so none is drawn at random.
    assert await world.kinds(run) == [kind for kind in dispute if kind != "RandomObserved"]


async def test_folds_converge_as_in_the_reference(world, graph_vectors):
    for vector in graph_vectors["fold"]:

        @tool(effect="read")
        async def attempt(value, /, outputs=vector["pass_outputs"]):
            result = outputs[value["pass"]]
            return {"content": [], "structuredContent": result}

        loop = fold("f", "w", vector["stop_when"], vector["max_iterations"], join=vector["join"])
        run = await world.start(document(loop, call("w", "attempt")), {"pass": 0}, [attempt])
        if "error" in vector:
            assert run.state == "failed" and "node `f`: no pass has a number" in run.error
            continue
        [converged] = await world.events(run, "FoldConverged")
        outputs, winner = vector["pass_outputs"], vector["winner_index"]
        assert converged["winner_index"] == winner
        assert converged["reason"] == vector.get("reason", converged["reason"])
        assert run.output == (outputs if vector["join"]["kind"] == "all" else outputs[winner])


async def test_a_graph_with_no_nodes_returns_its_input(world):
    assert (await world.start(document(), {"a": 1})).output == {"a": 1}


@pytest.mark.parametrize(
    ("nodes", "message", "entered"),
    [
        ([branch("n", {"x": "false"})], "no case holds", []),
        ([each("n", "w", over="a"), call("w")], "`over` needs a list, but `a` is 1", []),
        ([fold("n", "w", "false", on_bound="fail"), call("w")], "did not hold", ["n"]),
        ([fold("n", "w", "a", accumulator_schema=False), call("w")], "accumulator_schema", ["n"]),
        ([each("n", "w", "b", output_schema={"maxItems": 0}), call("w")], "output_schema", ["n"]),
        ([call("n", input={"x": "$.c"})], "`$.c` is not in the value that reached the node", []),
    ],
)
async def test_values_that_do_not_fit_a_node_fail_the_run(world, nodes, message, entered):
    run = await world.start(document(*nodes), {"a": 1, "b": [1]})
    assert run.state == "failed"
    assert run.error.startswith("node `n`: ") and message in run.error
    assert await world.nodes(run, "NodeEntered") == entered


def routed(agent):
    cases = {"big": "cents > 100", "refund": None, "other": None}
    route = branch("route", cases, agent=agent.name)
    return document(route, call("pay", "pay"), edges="route>pay:refund")


async def test_a_model_is_not_asked_when_an_expression_holds(world):
    agent = scripted()
    run = await world.start(routed(agent), {"cents": 500}, [agent])
    assert (run.state, agent.client.requests, world.paid) == ("completed", [], [])


async def test_a_model_is_told_its_cases_and_asked_again_once(world):
    agent = scripted("big", " refund\n")
    await world.start(routed(agent), {"cents": 5}, [agent])
    assert world.paid == [{"cents": 5}]
    assert "refund\\nother" in str(agent.client.requests[0]["messages"])

    agent = scripted("Refund", "Refund", "refund")
    run = await world.start(routed(agent), {"cents": 5}, [agent])
    assert (run.state, len(agent.client.requests)) == ("failed", 2)


async def test_an_agent_answers_in_the_schema_of_its_node(world):
    agent = scripted(calls("salvor_answer", score="high"), calls("salvor_answer", score=3))
    schema = {"type": "object", "properties": {"score": {"type": "integer"}}}
    written = document(node("agent", "a", agent="helper", output_schema=schema))
    assert (await world.start(written, "rate it", [agent])).output == {"score": 3}


async def test_nothing_is_recorded_unless_every_arm_resolves(world):
    never = branch("b", {"x": "true", "y": "false"})
    with pytest.raises(UnknownTool, match="`absent`"):
        await world.start(document(never, each("m", document(call("w", "absent"))), edges="b>m:y"))
    assert await world.runtime.list() == []


def test_resolvers_are_mappings_or_functions_and_hashes_are_checked():
    agent, other = scripted(), scripted(name="other")
    by_hash = Graph.parse(document(node("agent", "a", agent_hash=agent.hash)))
    by_name = Graph.parse(document(node("agent", "a", agent="helper")))
    for agents in ({agent.hash: agent}, {"helper": agent}, lambda key: agent):
        for graph in (by_hash, by_name):
            assert resolve_graph(graph, agents, {}) == (by_hash, {agent.hash: agent}, {})
    with pytest.raises(UnknownAgent, match=rf"Known agents: other \({other.hash}\)"):
        resolve_graph(by_hash, {"other": other}, {})
    with pytest.raises(AgentHashMismatch):
        resolve_graph(by_hash, {agent.hash: other}, {})


async def test_every_call_of_every_run_has_its_own_key(world):
    @tool(effect="idempotent")
    async def key(value, /, call: ToolCall):
        return call.idempotency_key

    inner = document(each("inner", "w", concurrency=2), call("w", "key"))
    runs = [await world.start(document(each("m", inner)), [[0, 0], [0, 0]], [key]) for _ in "ab"]
    assert len({key for run in runs for row in run.output for key in row}) == 8


async def test_a_graph_runs_inside_a_flow_with_scoped_markers(world):
    graph = Graph.parse(document(gate("g"), call("pay", "pay"), edges="g>pay"))

    @flow
    async def twice(ctx, input):
        return [await ctx.run(graph, input), await ctx.run(graph, input)]

    run = await world.runtime.start(twice, None)
    run = await world.answer(await world.answer(run, 1), 2)
    assert run.output == [{"paid": 1}, {"paid": 2}]
    assert all("scope" in entered for entered in await world.events(run, "NodeEntered"))


async def test_run_graph_looks_in_its_resolvers_then_the_graph_then_the_runtime(world):
    echo, pay, _ = world.tools
    agent = scripted("hello")
    nodes = node("agent", "a", agent="helper"), call("b", "echo")
    graph = Graph.parse(document(*nodes, edges="a>b"), attached=[agent])

    @flow
    async def both(ctx, input):
        plain = await run_graph(ctx, graph, input)
        swapped = await run_graph(ctx, graph, input, tools={echo.name: pay})
        return [plain.output, swapped.output]

    assert (await world.runtime.start(both, "hi")).output == ["hello", {"paid": "hello"}]


async def test_independent_nodes_run_together_and_the_output_follows_walk_order(world):
    last_done = asyncio.Event()

    @tool(effect="read")
    async def slow():
        await last_done.wait()
        return "slow"

    @tool(effect="read")
    async def quick():
        last_done.set()
        return "quick"

    nodes = call("a", "slow"), call("b", input={"a": "a"}), call("z", "quick")
    run = await world.start(document(*nodes, edges="a>b", concurrency=2), {}, [slow, quick])
    assert run.output == "quick"
    assert (await world.events(run, "ToolCallRequested"))[-1]["input"] == {"a": "slow"}


async def test_concurrent_gates_are_answered_in_any_order(world):
    nodes = gate("a"), gate("b"), call("pay", "pay", input={"a": "a", "b": "b"})
    run = await world.start(document(*nodes, edges="a>pay b>pay", concurrency=2))
    assert len(run.waits) == 2
    run = await world.answer(await world.answer(run, "second", wait=1), "first")
    assert run.output == {"paid": {"a": "first", "b": "second"}}


async def test_a_delay_parks_until_it_is_due(world):
    nodes = node("delay", "d", seconds=3600), call("pay", "pay")
    run = await world.start(document(*nodes, edges="d>pay"), 7)
    world.clock.advance(3000)
    assert (await world.runtime.recover(run.id)).state == "sleeping"
    world.clock.advance(600)
    assert (await world.runtime.recover(run.id)).output == {"paid": 7}
