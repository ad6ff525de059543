"""A test that cannot be trusted stops the run before it reaches a write."""

from decimal import Decimal

import pytest
from documents import branch, call, document, fold, gate

from salvor_core import Graph, tool
from salvor_core.graph import InvalidGraph

PAY = call("pay", "pay")


async def route(world, test, value):
    """Where a branch sends the value: `review`, `pay`, or else the run's error."""
    nodes = branch("size", {"large": test, "small": "true"}), gate("review"), PAY
    run = await world.start(document(*nodes, edges="size>review:large size>pay:small"), value)
    assert bool(world.paid) == (run.state == "completed")
    return run.error or ("review" if run.waits else "pay")


@pytest.mark.parametrize(
    ("test", "value", "said"),
    [
        ("cents >= 100", {"cents": Decimal(900)}, '`cents >= 100`, because `cents` is "900"'),
        ("100 <= cents", {"cents": Decimal(900)}, "return an int or a float"),
        ("cents > 100", {}, "`cents != null && cents > 100`"),
        ("cents > 100", {"cents": None}, "`cents` is null"),
        ("!(cents < 100)", {"cents": [5]}, "only two numbers or two strings"),
        ("cents > 100 && cents != null", {}, "`cents` is missing"),
        ("cents > 100 || true", {}, "`cents` is missing"),
        ("cents != null && cents > 100", {"cents": "900"}, "text with a number"),
        ("order != null && order.cents > 100", {"order": {}}, "`order.cents` is missing"),
        ("cents > limit", {"cents": Decimal(10000), "limit": Decimal(900)}, '`limit` is "900"'),
        ("cents == 0", {"cents": Decimal(0)}, "text with a number"),
        ('cents == "0"', {"cents": 0}, "a number with text"),
        ("flagged == true", {"flagged": "true"}, "text with a boolean"),
        ("flagged == true", {"flagged": 1}, "a number with a boolean"),
        ("flagged", {"flagged": "true"}, "a path alone tests a boolean"),
        ("!flagged", {"flagged": 1}, "a path alone tests a boolean"),
        ("flaged", {"flagged": True}, "did you mean `flagged`"),
        ("o.cnets != null && o.cnets > 1", {"o": {"cents": 5}}, "did you mean `o.cents`"),
        ("risky", {"content": [], "structuredContent": {"risky": True}}, "structuredContent.risky"),
        ('country != "US"', {}, "skip a gate"),
        ("country == null", {}, "skip a gate"),
    ],
)
async def test_an_unclear_test_fails_the_run_and_says_why(world, test, value, said):
    error = await route(world, test, value)
    assert error.startswith("node `size`: case `large` cannot test") and said in error


@pytest.mark.parametrize(
    ("test", "value", "way"),
    [
        ("cents != null && cents > 100", {}, "pay"),
        ("cents != null && cents > 100", {"cents": None}, "pay"),
        ("cents != null && cents > 100", {"cents": 100.5}, "review"),
        ("cents == null || cents > 100", {}, "review"),
        ("cents == null || cents > 100", {"cents": None}, "review"),
        ("cents == null || cents > 100", {"cents": 100}, "pay"),
        ("!(cents == null) && cents > 100", {}, "pay"),
        ("vip || cents > 100", {"vip": True}, "review"),
        ("cents? > 100", {}, "pay"),
        ("error? != null", {"errors": []}, "pay"),
        ('country? != "US"', {}, "pay"),
        ('country == "FR"', {}, "pay"),
        ("flagged", {"flagged": None}, "pay"),
        ("!flagged", {}, "review"),
        ("line2 || date", {"line1": True, "data": True}, "pay"),
        ('limit == "none" || limit > 5', {"limit": 7}, "review"),
        ('day >= "2024-02-01"', {"day": "2024-10-01"}, "review"),
        ('day >= "20240201"', {"day": "20240101"}, "pay"),
    ],
)
async def test_a_clear_or_guarded_test_decides(world, test, value, way):
    assert await route(world, test, value) == way


async def test_equality_with_a_missing_value_stays_false_where_it_skips_no_gate(world):
    nodes = branch("b", {"x": 'a != "US" || a == null', "y": "true"}), PAY, call("other")
    run = await world.start(document(*nodes, edges="b>pay:x b>other:y"), {})
    assert (run.state, world.paid) == ("completed", [])


@pytest.mark.parametrize(
    ("scores", "stop_when", "outcome"),
    [
        (["9", "9"], "score >= 5", "stop_when cannot test `score >= 5`"),
        ([None, 9], "score >= 5", 9),
        ([1, 2], "absent >= 5", 2),
        ([1, "5"], "false", 'is 1 in pass 0 and "5" in pass 1'),
        ([Decimal(900), Decimal(10000)], "false", "one way as text and another as numbers"),
        (["b", "a"], "false", "b"),
    ],
)
async def test_a_fold_compares_only_what_has_an_order(world, scores, stop_when, outcome):
    @tool(effect="read")
    async def attempt(n: int):
        return {"n": n + 1, "score": scores[n]}

    loop = fold("f", "w", stop_when, 2, join={"kind": "best_by", "value": "score"})
    written = document(loop, call("w", "attempt"), PAY, edges="f>pay")
    run = await world.start(written, {"n": 0}, [attempt])
    if outcome in scores:
        assert [each["score"] for each in world.paid] == [outcome]
    else:
        assert outcome in run.error and world.paid == []


def looked_up(test, edges="lookup>size", **fields):
    nodes = call("lookup", **fields), call("other", input={"n": "input.n"}), gate("review"), PAY
    size = branch("size", {"large": test, "small": "true"})
    return document(*nodes, size, edges=f"{edges} size>review:large size>pay:small")


@pytest.mark.parametrize(
    ("test", "edges", "said"),
    [
        ("lookup.amount >= 100", "lookup>size", "node; write `amount`"),
        ("lookup.amount != null && lookup.amount >= 100", "lookup>size", "node; write `amount`"),
        ("lookup != null && lookup.amount? >= 100", "lookup>size", "node; write `amount`"),
        ("lookup.amount == 900", "lookup>other other>size", "`on` to `lookup` and write `amount`"),
        ("input.amount == 900", "lookup>other other>size", "`on` to `input` and write `amount`"),
    ],
)
async def test_a_case_that_names_a_node_is_told_what_to_write(world, test, edges, said):
    run = await world.start(looked_up(test, edges), {"amount": 900, "n": 1})
    assert said in run.error and world.paid == []
    warned = [each["message"] for each in Graph.parse(looked_up(test, edges)).warnings]
    assert test.startswith("input") or said in warned[0]


async def test_a_key_that_is_named_like_a_node_is_read(world):
    run = await world.start(looked_up("lookup.amount >= 100"), {"lookup": {"amount": 900}, "n": 1})
    assert run.waits[0].node == "review"
    assert Graph.parse(looked_up("$.lookup.amount >= 100")).warnings == []


def test_validation_refuses_a_node_as_a_prefix_where_the_schema_tells():
    with pytest.raises(InvalidGraph, match="write `amount`"):
        Graph.parse(looked_up("lookup.amount > 1", output_schema={"properties": {"amount": {}}}))
    listed = looked_up("lookup.amount > 1", output_schema={"properties": {"lookup": {}}})
    assert Graph.parse(listed).warnings == []


async def test_stop_when_that_names_a_node_is_told_what_to_write(world):
    run = await world.start(document(fold("f", "w", "w.done"), call("w")), {"done": True})
    assert "write `done`" in run.error


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(("cents", "way"), [("900", "review"), (5, "pay")])
async def test_an_error_edge_takes_a_branchs_unclear_test(world, cents, way, concurrency):
    nodes = call("a"), branch("size", {"small": "cents < 100"}), gate("review"), PAY
    edges = "a>size size>pay:small a>pay size>review:error"
    written = document(*nodes, edges=edges, concurrency=concurrency)
    run = await world.start(written, {"cents": cents})
    if way == "review":
        assert "cannot test" in run.waits[0].value["message"]
        run = await world.answer(run, {"approved": False})
        assert (await world.outcomes(run))["size"] == "error"
    assert (run.state, bool(world.paid)) == ("completed", way == "pay")


async def test_a_case_named_error_keeps_its_edges(world):
    written = document(branch("b", {"error": "code > 0"}), PAY, edges="b>pay:error")
    assert (await world.start(written, {"code": "1"})).state == "failed"
    await world.start(written, {"code": 1})
    assert world.paid == [{"code": 1}]


async def test_a_run_that_failed_on_a_value_goes_on_as_the_fork_that_its_error_names(world):
    prices = iter([Decimal(5), 5])

    @tool(effect="read")
    async def price():
        return {"cents": next(prices)}

    nodes = call("first", "pay"), call("price", "price"), branch("b", {"x": "cents < 9"}), PAY
    written = document(*nodes, edges="first>price price>b b>pay:x")
    run = await world.start(written, {}, [price])
    assert "`fork` the run at `price`" in run.error
    assert (await world.runtime.fork(run.id, "price")).state == "completed"
    assert world.paid == [{}, {"cents": 5}]
