"""A refusal stops what it guards, through folds, maps, branches and nested graphs."""

import itertools

import pytest
from documents import branch, call, document, each, fold, gate

from salvor_core import Graph, flow, tool

YES, NO = {"approved": True}, {"approved": False}
PAY = call("pay", "pay")
KEEP = call("keep", input={"approved": "ok.approved", "item": "item"})
DECIDE = branch("b", {"yes": "approved", "no": "true"})


async def answered(world, run, *answers):
    """Answer each wait in turn, repeating the last answer."""
    given = itertools.chain(answers, itertools.repeat(answers[-1]))
    while run.waits:
        run = await world.answer(run, next(given))
    return run


GUARDED = document(gate("ok"), KEEP, edges="ok>keep")
BODIES = {
    "gate alone": document(gate("ok")),
    "node after": GUARDED,
    "side node": document(gate("ok"), KEEP, call("z"), edges="ok>keep", concurrency=2),
    "rejected edge": document(gate("ok"), KEEP, call("fix"), edges="ok>keep ok>fix:rejected"),
    "try again": document(gate("ok"), KEEP, gate("again"), edges="ok>keep ok>again:rejected"),
    "branch": document(gate("ok"), DECIDE, KEEP, call("fix"), edges="ok>b b>keep:yes b>fix:no"),
    "tool approval": document(call("wire", "wire"), call("x"), edges="wire>x"),
    "inner fold": document(fold("g", GUARDED, "approved", 2), call("x"), edges="g>x"),
    "inner fold that fails": document(
        fold("g", GUARDED, "approved", 1, on_bound="fail"), call("x"), edges="g>x:error"
    ),
    "inner map": document(
        each("m", document(gate("ok"), call("w", "pay"), edges="ok>w"), "input.items"),
        call("x"),
        edges="m>x",
    ),
}
JOINS = [{"kind": "last"}, {"kind": "all"}, {"kind": "best_by", "value": "score"}]


@pytest.mark.parametrize("body", BODIES)
async def test_a_loop_whose_every_pass_was_refused_does_not_pay(world, body):
    for join, stop_when in itertools.product(JOINS, ["approved == true", "score > 5", "true"]):
        loop = fold("f", BODIES[body], stop_when, 2, join=join)
        written = document(loop, PAY, call("sorry"), edges="f>pay f>sorry:rejected")
        run = await answered(world, await world.start(written, {"score": 1, "items": [1]}), NO)
        assert (run.state, world.paid) == ("completed", []), (join, stop_when)
        assert (await world.nodes(run, "NodeEntered"))[-1] == "sorry"


@pytest.mark.parametrize("body", ["gate alone", "node after", "rejected edge", "branch"])
async def test_a_loop_pays_once_a_pass_is_approved(world, body):
    written = document(fold("f", BODIES[body], "approved == true"), PAY, edges="f>pay")
    await answered(world, await world.start(written, {}), NO, YES)
    assert [each["approved"] for each in world.paid] == [True]


async def test_a_loop_whose_every_pass_expired_does_not_pay(world):
    body = document(gate("ok", timeout_seconds=60), KEEP, edges="ok>keep")
    run = await world.start(document(fold("f", body, "approved", 2), PAY, edges="f>pay"), {})
    while run.waits:
        world.clock.advance(61)
        run = await world.runtime.recover(run.id)
    assert ((await world.outcomes(run))["f"], world.paid) == ("expired", [])


@pytest.mark.parametrize(
    ("join", "scores", "answers", "paid"),
    [
        (JOINS[2], [9, 5, 7], [NO, YES, NO], [5]),
        (JOINS[0], [9, 5, 7], [NO, YES, NO], []),
        (JOINS[0], [9, 5, 7], [NO, NO, YES], [7]),
        (JOINS[2], [9, 1, 1], [NO], []),  # The low scores are never shown to anyone.
        (JOINS[0], [9, 1, 1], [NO], []),
        (JOINS[2], [1, 2, 1], [NO], [2]),
    ],
)
async def test_after_a_refusal_only_an_approved_pass_goes_on(world, join, scores, answers, paid):
    @tool(effect="read")
    async def draft(n: int):
        return {"n": n + 1, "score": scores[n]}

    nodes = (
        call("draft", "draft"),
        branch("good", {"yes": "score > 2", "no": "true"}),
        gate("ok"),
        call("out", input={"n": "draft.n", "score": "draft.score"}),
    )
    body = document(*nodes, edges="draft>good good>ok:yes good>out:no ok>out ok>out:rejected")
    written = document(fold("f", body, "false", join=join), PAY, edges="f>pay")
    await answered(world, await world.start(written, {"n": 0}, [draft]), *answers)
    assert [each["score"] for each in world.paid] == paid


@pytest.mark.parametrize(("stop_when", "paid"), [("approved", 1), ("false", 0)])
async def test_a_yes_on_appeal_counts_if_stop_when_accepts_the_pass(world, stop_when, paid):
    written = document(fold("f", BODIES["try again"], stop_when, 1), PAY, edges="f>pay")
    await answered(world, await world.start(written, {}), NO, YES)
    assert len(world.paid) == paid


async def test_a_branch_after_a_refused_loop_still_decides(world):
    nodes = fold("f", GUARDED, "approved", 2), DECIDE, PAY, call("sorry")
    run = await world.start(document(*nodes, edges="f>b b>pay:yes b>sorry:no"), {})
    run = await answered(world, run, NO)
    assert ((await world.nodes(run, "NodeEntered"))[-1], world.paid) == ("sorry", [])


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize(("answer", "paid"), [(NO, []), (YES, [5])])
async def test_a_branch_that_routes_a_refusal_blocks_a_merge(world, concurrency, answer, paid):
    nodes = call("a"), gate("ok"), DECIDE, PAY, call("sorry")
    edges = "a>ok ok>b b>pay:yes b>sorry:no a>pay"
    await world.answer(
        await world.start(document(*nodes, edges=edges, concurrency=concurrency), 5), answer
    )
    assert world.paid == paid


@pytest.mark.parametrize(
    ("cases", "state"),
    [
        ({"yes": "urgent", "no": "!approved"}, "failed"),
        ({"no": '!approved && reason == "fraud"', "yes": "true"}, "failed"),
        ({"yes": "approved != null", "no": "true"}, "failed"),
        ({"no": 'approved == "false"', "yes": "true"}, "failed"),
        ({"yes": "approved && !urgent", "no": "true"}, "completed"),
        ({"no": "!approved || urgent", "yes": "true"}, "completed"),
    ],
)
async def test_cases_that_take_a_no_for_a_yes_are_an_error(world, cases, state):
    nodes = gate("ok"), branch("b", cases), PAY, call("sorry")
    run = await world.start(document(*nodes, edges="ok>b b>pay:yes b>sorry:no"))
    run = await world.answer(run, {**NO, "urgent": True, "reason": "too much"})
    assert (run.state, world.paid) == (state, [])


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (GUARDED, {}),
        (document(fold("g", GUARDED, "approved", 1)), {}),
        (document(fold("g", GUARDED, "approved", 1, on_bound="fail")), {"on_error": "collect"}),
    ],
)
async def test_a_map_whose_every_item_was_refused_does_not_pay(world, body, fields, concurrency):
    written = document(each("m", body, concurrency=concurrency, **fields), PAY, edges="m>pay")
    run = await answered(world, await world.start(written, [1, 2]), NO)
    assert (run.state, world.paid) == ("completed", [])


async def test_a_map_that_wrote_nothing_because_of_refusals_is_still_reported(world):
    body = document(gate("ok"), PAY, edges="ok>pay")
    run = await world.start(document(each("m", body), call("report"), edges="m>report"), [1])
    run = await answered(world, run, NO)
    assert ((await world.nodes(run, "NodeEntered"))[-1], world.paid) == ("report", [])


# When `ok` is refused, the last node to run is `log`, whose output looks like an approved one.
LOGGED = document(
    call("draft"),
    gate("gate"),
    call("log"),
    call("out", input={"cents": "draft.cents"}),
    edges="draft>gate draft>log gate>out",
)


async def test_a_refused_item_yields_the_refusal(world):
    run = await world.start(document(each("m", LOGGED)), [{"cents": 1}, {"cents": 2}])
    assert (await answered(world, run, NO, YES)).output == [NO, {"cents": 2}]


REVISE = document(
    gate("ok"), KEEP, call("fix", input={"cents": "input.cents"}), edges="ok>keep ok>fix:rejected"
)


@pytest.mark.parametrize("written", [LOGGED, document(fold("f", REVISE, "approved", 2))])
async def test_a_flow_is_given_the_refusal_of_a_graph_that_it_runs(world, written):
    @flow
    async def outer(ctx):
        return await ctx.run(Graph.parse(written), {"cents": 1})

    assert (await answered(world, await world.runtime.start(outer), NO)).output == NO
