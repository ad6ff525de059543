"""A test that cannot be trusted stops the run before it reaches a write."""

from decimal import Decimal

import pytest
from documents import branch, call, document, fold, gate

from salvor_core import tool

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
