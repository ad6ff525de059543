"""`input`, `on`, `over` and schemas, in documents and through the builder."""

import pytest
from documents import branch, call, document, each, gate, node
from pydantic import BaseModel

from salvor_core import Agent, Graph, GraphBuilder, SalvorError, tool
from salvor_core.testing import ScriptedModel


async def test_a_mapping_reads_ancestors_the_item_and_the_input_at_any_depth(world):
    reads = {"a": "load-all.rows.0", "b": "row.0", "c": "item", "d": "input.desk", "e": "desk"}
    inner = document(call("row"), each("cells", "w"), call("w", input=reads), edges="row>cells")
    rows = each("m", inner, over="load-all.rows")
    written = document(call("load-all"), gate("ok"), rows, edges="load-all>ok ok>m")
    run = await world.start(written, {"desk": "eu", "rows": [[1], [2, 3]]})
    run = await world.answer(run, {"approved": True})
    assert run.output[1][1] == {"a": [1], "b": 2, "c": 3, "d": "eu", "e": "eu"}
    assert (await world.events(run, "NodeEntered"))[-1] == {"node": "cells", "scope": "m[1]"}


async def test_without_a_mapping_the_smallest_live_source_wins(world):
    nodes = call("b", input={"from": "y"}), call("a", input={"from": "x"}), call("join")
    run = await world.start(document(*nodes, edges="b>join a>join"), {"x": "a", "y": "b"})
    assert run.output == {"from": "a"}


async def test_what_may_be_absent_is_left_out_and_anything_else_is_an_error(world):
    async def joined(**reads):
        route = branch("b", {"l": "true", "r": "false"})
        ask = gate("l", approval_schema={"properties": {"note": {}}})
        nodes = route, ask, call("r"), call("j", input=reads)
        run = await world.start(document(*nodes, edges="b>l:l b>r:r l>j r>j"), {})
        return await world.answer(run, {"cents": 1})

    run = await joined(cents="l.cents", skipped="r.x", listed="l.note", marked="l.other?")
    assert run.output == {"cents": 1}
    assert "`l.cnets` is not in the output of node `l`" in (await joined(cents="l.cnets")).error


async def test_a_reference_that_the_input_cannot_meet_is_refused_before_the_run_starts(world):
    nodes = call("pay", "pay"), call("tell", input={"to": "email"})
    with pytest.raises(SalvorError, match="`email` is not in the run's input"):
        await world.start(document(*nodes, edges="pay>tell"), {"mail": "x"})
    assert (world.paid, await world.runtime.list()) == ([], [])


async def test_an_agent_joins_several_parents(world):
    agent = Agent("scripted", name="editor", client=ScriptedModel(["ok"]))
    editor = node("agent", "c", agent="editor", input={"left": "a.x", "right": "b.y"})
    await world.start(
        document(call("a"), call("b"), editor, edges="a>c b>c"), {"x": 1, "y": 2}, [agent]
    )
    assert agent.client.requests[0]["messages"][0]["content"] == '{"left":1,"right":2}'


@pytest.mark.parametrize(
    ("on", "test"),
    [
        ("assess.risk.score", "score > 5"),
        ("assess.risk", "score > 5"),
        ("risk.score", "$ > 5"),
        ("input.risk", "score > 5"),
    ],
)
async def test_on_selects_what_is_routed_on_and_not_what_is_passed_on(world, on, test):
    nodes = call("assess"), branch("b", {"high": test}, on=on), call("pay", "pay")
    run = await world.start(document(*nodes, edges="assess>b b>pay:high"), {"risk": {"score": 9}})
    assert run.output == {"paid": {"risk": {"score": 9}}}


async def test_a_tool_is_not_called_on_a_value_outside_its_schema(world):
    nodes = call("a"), call("pay", "pay", input_schema={"maximum": 100})
    run = await world.start(document(*nodes, edges="a>pay"), 900)
    assert (run.state, world.paid) == ("failed", [])


class Verdict(BaseModel):
    approved: bool
    note: str = ""


async def test_a_built_graph_brings_its_tools_and_agents(world):
    @tool(effect="read")
    def lookup(order_id: str) -> dict:
        return {"order id": order_id, "cents": 900, "lines": [1, 2]}

    @tool
    def refund(order: str, line: int, note: str = "none") -> str:
        return f"{order}/{line}/{note}"

    writer = Agent("scripted", name="writer", client=ScriptedModel(["Sorry."]))
    g = GraphBuilder()
    order = g.tool(lookup)
    size = g.branch("size", {"large": "cents > 100", "small": "true"}, after=order)
    review = g.gate("review", "Refund?", after=size.case("large"), schema=Verdict, timeout=60)
    body = g.subgraph()
    body.tool(refund, input={"order": order["order id"], "line": g.item, "note": review["note"]})
    g.map("lines", body, over=order["lines"], after=[review, size.case("small")], concurrency=2)
    g.agent(writer, after=[review.rejected, review.expired])
    graph = g.build()
    assert graph.warnings == [] and Graph.parse(graph.to_dict()) == graph

    for answer, output in ((True, ["A1/1/none", "A1/2/none"]), (False, "Sorry.")):
        run = await world.runtime.start(graph, {"order_id": "A1"})
        assert (await world.answer(run, {"approved": answer})).output == output


async def test_the_builder_names_repeated_steps_apart(world):
    @tool(effect="read")
    async def double(n: int, /) -> int:
        return 2 * n

    g = GraphBuilder()
    g.fold("grow", double, stop_when="$ > 20", max_iterations=9, after=g.chain(double, double))
    graph = g.build()
    assert list(graph.plan.steps) == ["double", "double_2", "grow", "double_3"]
    assert (await world.runtime.start(graph, 1)).output == 32


def test_the_builder_refuses_what_it_cannot_mean():
    g = GraphBuilder()
    with pytest.raises(SalvorError, match="decorate the function with @tool"):
        g.tool(len)
    with pytest.raises(SalvorError, match="takes nodes"):
        g.gate("ok", after="fetch")
    for effect in ("read", "write"):

        @tool(effect=effect)
        def twin(): ...

        g.tool(twin)
    with pytest.raises(SalvorError, match="two different tools named `twin`"):
        g.build()
