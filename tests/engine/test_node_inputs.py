"""A node's `input`: its names, its order, and reading it back as it was approved."""

import pytest
from documents import call, document, each, gate

from salvor_core import Graph, GraphBuilder, InvalidValue, flow, tool
from salvor_core.graph import InvalidGraph


@pytest.fixture
def refund(world):
    @tool(approval=True, editable=["cents"])
    async def refund(order: str, cents: int = 0):
        world.paid.append((order, cents))
        return {"input": "its own"}

    return refund


async def test_an_unknown_argument_is_refused_before_any_write(world, refund):
    slip = call("refund", "refund", input={"order": "input.order", "amount": "input.cents"})
    graph = Graph.parse(document(call("pay", "pay"), slip, edges="pay>refund"), attached=[refund])

    @flow
    async def outer(ctx, input):
        await ctx.run(graph, input)

    for program in (outer, graph):
        with pytest.raises(InvalidValue, match=r"node `refund`.*amount"):
            await world.runtime.start(program, {"order": "A", "cents": 5})
    assert world.paid == []


async def test_an_unknown_argument_takes_an_error_edge(world, refund):
    slip = call("refund", "refund", input={"order": "input.order", "amount": "input.order"})
    written = document(slip, call("oops"), edges="refund>oops:error")
    run = await world.start(written, {"order": "A"}, [refund])
    assert (run.output["kind"], world.paid) == ("invalid_input", [])


async def test_a_whole_object_may_have_other_keys(world, refund):
    run = await world.start(document(call("r", "refund")), {"order": "A", "shop": 1}, [refund])
    await world.answer(run, {"approved": True})
    assert world.paid == [("A", 0)]


async def test_arguments_are_built_in_sorted_order(world):
    run = await world.start(document(call("a", input={"z": "input", "b": "input"})), 1)
    assert list(run.output) == ["b", "z"]


async def test_later_nodes_read_a_tools_input_as_it_was_approved(world, refund):
    g = GraphBuilder()
    paid = g.tool(refund, "step 1")
    later = g.gate("later", after=paid)
    read = {"cents": paid.input["cents"], "all": paid.input, "output": paid["input"]}
    g.tool("echo", after=later, input=read)
    run = await world.runtime.start(g.build(), {"order": "A", "cents": 900})
    run = await world.answer(run, {"approved": True, "input": {"cents": 5}})
    run = await world.answer(run, {"approved": True})
    assert run.output == {"all": {"order": "A", "cents": 5}, "cents": 5, "output": "its own"}
    assert world.paid == [("A", 5)]


async def test_a_map_can_run_over_a_part_of_a_tools_input(world):
    nodes = call("a", "pay"), each("m", "w", "a@input.lines"), call("w")
    assert (await world.start(document(*nodes, edges="a>m"), {"lines": [1, 2]})).output == [1, 2]


@pytest.mark.parametrize("reference", ["ok@input", "nobody@input.cents", "input@input"])
def test_only_a_tool_node_has_an_input_to_read(reference):
    with pytest.raises(InvalidGraph, match="must follow the id of a tool node"):
        Graph.parse(document(gate("ok"), call("a", input={"x": reference}), edges="ok>a"))
