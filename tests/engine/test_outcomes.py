"""Refusals, deadlines and failures: what they skip, and where they lead."""

import pytest
from documents import branch, call, document, each, fold, gate

YES, NO = {"approved": True}, {"approved": False}
PAY = call("pay", "pay")


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("refusal", [NO, False])
async def test_a_refusal_skips_all_that_the_gate_guards(world, refusal, concurrency):
    nodes = call("fetch"), gate("ok"), PAY, call("receipt"), call("tell")
    edges = "fetch>ok ok>pay fetch>pay pay>receipt fetch>receipt pay>tell ok>tell:rejected"
    run = await world.start(document(*nodes, edges=edges, concurrency=concurrency), {"cents": 5})
    assert (run.waits[0].value, run.waits[0].reason) == (
        {"cents": 5},
        "approval required at gate `ok`",
    )
    run = await world.answer(run, refusal)
    assert (run.state, run.output, world.paid) == ("completed", refusal, [])
    assert await world.nodes(run, "NodeSkipped") == ["pay", "receipt"]
    assert await world.outcomes(run) == {"ok": "rejected"}


async def test_an_approval_leaves_the_outcome_edges_dead(world):
    nodes = gate("ok"), PAY, call("sorry")
    run = await world.answer(
        await world.start(document(*nodes, edges="ok>pay ok>sorry:rejected")), YES
    )
    assert (run.output, await world.nodes(run, "NodeSkipped")) == ({"paid": YES}, ["sorry"])


@pytest.mark.parametrize(("appeal", "paid"), [(YES, 1), (NO, 0)])
async def test_a_guarded_node_runs_only_if_the_outcome_really_gets_there(world, appeal, paid):
    nodes = call("fetch"), gate("ok"), gate("appeal"), PAY
    edges = "fetch>ok fetch>pay ok>pay ok>appeal:rejected appeal>pay"
    run = await world.answer(await world.start(document(*nodes, edges=edges)), NO)
    await world.answer(run, appeal)
    assert len(world.paid) == paid


@pytest.mark.parametrize(
    ("test", "on"), [("approved", None), ("approved", "ok.approved"), ("$", "approved")]
)
async def test_a_branch_that_tests_the_answer_decides_for_itself(world, test, on):
    nodes = gate("ok"), branch("b", {"yes": test, "no": "true"}, on=on), PAY, call("sorry")
    run = await world.start(document(*nodes, edges="ok>b b>pay:yes b>sorry:no"))
    run = await world.answer(run, NO)
    assert await world.nodes(run, "NodeEntered") == ["ok", "b", "sorry"]
    assert await world.outcomes(run) == {}


async def test_a_branch_that_tests_something_else_is_guarded(world):
    nodes = gate("ok"), branch("b", {"any": "true"}), PAY
    await world.answer(await world.start(document(*nodes, edges="ok>b b>pay:any")), NO)

    nodes = gate("first"), gate("second"), branch("b", {"yes": "approved", "no": "true"}), PAY
    run = await world.start(document(*nodes, edges="first>b second>b b>pay:yes"))
    run = await world.answer(await world.answer(run, YES), NO)
    assert (run.state, world.paid) == ("completed", [])


async def test_a_gate_that_expires_is_not_refused(world):
    nodes = gate("ok", timeout_seconds=60), PAY, call("late"), call("sorry")
    run = await world.start(document(*nodes, edges="ok>pay ok>late:expired ok>sorry:rejected"), 5)
    world.clock.advance(61)
    run = await world.runtime.recover(run.id)
    assert (run.output, world.paid) == ({"expired": True, "value": 5}, [])
    assert await world.nodes(run, "NodeEntered") == ["ok", "late"]


async def test_a_refused_tool_call_is_rejected_and_no_error(world):
    nodes = call("wire", "wire"), PAY, call("oops"), call("sorry")
    run = await world.start(document(*nodes, edges="wire>pay wire>oops:error wire>sorry:rejected"))
    run = await world.answer(run, NO)
    assert (await world.nodes(run, "NodeEntered"), world.paid) == (["wire", "sorry"], [])


async def test_an_error_edge_carries_the_failure(world):
    world.broken = {"5"}
    nodes = PAY, call("next"), call("oops")
    run = await world.start(document(*nodes, edges="pay>next pay>oops:error"), 5)
    assert run.output["kind"] == "handler" and "cannot pay 5" in run.output["message"]
    assert await world.nodes(run, "NodeSkipped") == ["next"]


async def test_an_error_edge_takes_a_value_that_does_not_fit(world):
    nodes = call("pay", "pay", input_schema={"type": "string"}), call("oops")
    run = await world.start(document(*nodes, edges="pay>oops:error"), 5)
    assert "input_schema" in run.output["message"]
    assert (await world.outcomes(run), world.paid) == ({"pay": "error"}, [])


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_failed_node_parks_and_resume_makes_only_its_call_afresh(world, concurrency):
    world.broken = {"{'paid': 5}"}
    nodes = call("first", "pay"), PAY
    run = await world.start(document(*nodes, edges="first>pay", concurrency=concurrency), 5)
    assert (run.state, run.waits[0].kind) == ("suspended", "failure")
    world.broken = set()
    run = await world.runtime.resume(run.id)
    assert (run.state, world.paid) == ("completed", [5, {"paid": 5}])


async def test_a_write_that_happened_never_takes_an_error_edge(world):
    nodes = call("pay", "pay", output_schema={"type": "string"}), call("oops")
    run = await world.start(document(*nodes, edges="pay>oops:error"), 5)
    assert (run.state, world.paid) == ("suspended", [5])
    assert await world.nodes(run, "NodeEntered") == ["pay"]


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_refusal_that_guards_nothing_in_a_body_is_the_outcome_of_the_map(
    world, concurrency
):
    review = each("m", document(each("inner", document(gate("ok")))), concurrency=concurrency)
    run = await world.start(document(review, PAY, edges="m>pay"), [[1], [2]])
    run = await world.answer(await world.answer(run, NO), YES)
    assert (run.output, world.paid) == ([[NO], [YES]], [])
    assert (await world.outcomes(run))["m"] == "rejected"


async def test_a_refusal_that_guards_something_in_a_body_stays_there(world):
    body = document(gate("ok"), call("pay", "pay", input={"n": "item"}), edges="ok>pay")
    run = await world.start(document(each("m", body), call("report"), edges="m>report"), [1, 2])
    run = await world.answer(await world.answer(run, NO), YES)
    assert run.output == [NO, {"paid": {"n": 2}}]
    assert (await world.nodes(run, "NodeEntered"))[-1] == "report"


async def test_a_refusal_ends_a_fold_unless_the_fold_waits_for_approval(world):
    async def answered(stop_when, *answers):
        loop = fold("f", document(gate("ok")), stop_when, 2)
        run = await world.start(document(loop, PAY, edges="f>pay"))
        for answer in answers:
            run = await world.answer(run, answer)
        return run.output

    assert await answered("done", NO) == NO
    assert await answered("approved", NO, NO) == NO
    assert await answered("approved", NO, YES) == {"paid": YES}
