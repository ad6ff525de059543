"""Only a yes goes on to a write, unless the graph reads the answer."""

import pytest
from documents import branch, call, document, each, fold, gate, node

from salvor_core import Agent, AnswerRejected, Graph, flow, tool
from salvor_core.testing import ScriptedModel

YES, NO = {"approved": True}, {"approved": False}
BOOLEAN, INTEGER, TEXT = ({"type": name} for name in ("boolean", "integer", "string"))
ORDER = {"amount": 900, "items": [1, 2]}
PAY = call("pay", "pay", input={"amount": "input.amount"})
PAID = [{"amount": 900}]


def asking(required=None, **properties):
    return {"type": "object", "properties": properties, "required": required or [*properties]}


def ok(schema, id="ok"):
    return gate(id, approval_schema=schema)


async def answers(world, written, *given, attached=()):
    """Give each answer in turn, and check that the log so far replays."""
    run = await world.start(written, ORDER, attached)
    for answer in given:
        run = await world.answer(run, answer)
        assert await world.runtime.check() == []
    return run


def refusal(run):
    return run.waits[0].reason.partition("The last answer was refused: ")[2]


# Loops

LOOPS = [
    (
        asking(decision={"enum": ["approve", "revise"]}),
        'decision == "approve"',
        "approve",
        "revise",
    ),
    (asking(decision={"enum": ["ship", "rework"]}), 'decision == "ship"', "ship", "rework"),
    (asking(decision=TEXT), 'decision == "gut"', "gut", "nochmal"),
    (asking(decision=BOOLEAN), "decision", True, False),
    (asking(decision=BOOLEAN), "decision == false", False, True),
    ({"enum": ["approve", "needs_changes"]}, '$ == "approve"', "approve", "needs_changes"),
    (TEXT, '$ == "LGTM"', "LGTM", "make it shorter"),
]


def revise_loop(schema, stop_when, shape, **fields):
    keyed = "properties" in schema
    keep = call("out", input={"decision": "ok.decision"}) if keyed else call("out")
    body = {
        "gate last": document(call("draft"), ok(schema), edges="draft>ok"),
        "node after": document(ok(schema), keep, edges="ok>out"),
        "write after": document(ok(schema), PAY, keep, edges="ok>pay pay>out ok>out"),
    }[shape]
    return fold("f", body, stop_when, 2, **fields), lambda v: {"decision": v} if keyed else v


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("shape", ["gate last", "node after"])
@pytest.mark.parametrize(("schema", "stop_when", "yes", "again"), LOOPS)
async def test_a_loop_that_runs_out_of_passes_without_a_yes_does_not_pay(
    world, schema, stop_when, yes, again, shape, concurrency
):
    loop, say = revise_loop(schema, stop_when, shape)
    edges = "f>pay f>sorry:rejected sorry>end"
    written = document(loop, PAY, call("sorry"), gate("end"), edges=edges, concurrency=concurrency)
    run = await answers(world, written, say(again), say(again), YES)
    assert (run.state, world.paid) == ("completed", [])
    await answers(world, written, say(again), say(yes))
    assert world.paid == PAID


@pytest.mark.parametrize(("schema", "stop_when", "yes", "again"), LOOPS)
async def test_a_write_after_a_loops_gate_is_made_only_in_the_accepted_pass(
    world, schema, stop_when, yes, again
):
    loop, say = revise_loop(schema, stop_when, "write after")
    run = await answers(world, document(loop), say(again), say(yes))
    assert (run.state, world.paid) == ("completed", PAID)


@pytest.mark.parametrize(("schema", "stop_when", "yes", "again"), LOOPS)
async def test_a_branch_after_a_loop_that_ran_out_still_decides(
    world, schema, stop_when, yes, again
):
    loop, say = revise_loop(schema, stop_when, "gate last")
    nodes = loop, branch("b", {"yes": stop_when, "no": "true"}), PAY, call("sorry")
    written = document(*nodes, edges="f>b b>pay:yes b>sorry:no")
    run = await answers(world, written, say(again), say(again))
    assert ((await world.nodes(run, "NodeEntered"))[-1], world.paid) == ("sorry", [])


@pytest.mark.parametrize(("edges", "warned"), [("pay>ok", [["pay"]]), ("ok>pay", [])])
def test_validation_names_the_tools_that_a_refused_pass_calls(edges, warned):
    loop = fold("f", document(gate("ok"), PAY, edges=edges), "approved")
    assert [each["tools"] for each in Graph.parse(document(loop)).warnings] == warned


async def test_best_by_does_not_pick_a_draft_that_was_sent_back(world):
    scores = iter([9, 5])

    @tool(effect="read")
    async def draft():
        return {"score": next(scores)}

    out = call("out", input={"score": "draft.score", "decision": "ok.decision"})
    nodes = call("draft", "draft", input={}), ok(asking(decision=TEXT)), out
    best = {"kind": "best_by", "value": "score"}
    loop = fold("f", document(*nodes, edges="draft>ok ok>out"), 'decision == "ship"', join=best)
    written = document(loop, call("pay", "pay"), edges="f>pay")
    await answers(world, written, {"decision": "rework"}, {"decision": "ship"}, attached=[draft])
    assert world.paid == [{"decision": "ship", "score": 5}]


@pytest.mark.parametrize(("stop_when", "last"), [("done", True), ("false", False)])
async def test_a_loop_that_collects_answers_goes_on(world, stop_when, last):
    body = document(ok(asking(bid=INTEGER, done=BOOLEAN)))
    loop = fold("f", body, stop_when, 2, join={"kind": "best_by", "value": "bid"})
    written = document(loop, call("pay", "pay"), edges="f>pay")
    await answers(world, written, {"bid": 7, "done": False}, {"bid": 3, "done": last})
    assert [each["bid"] for each in world.paid] == [7]


# Answers that nothing reads


@pytest.mark.parametrize("then", [PAY, call("pay", "pay")])
@pytest.mark.parametrize(
    "key",
    ["manager_approved", "payment_approved", "approve_payment", "signed_off", "pay", "zahlen"],
)
async def test_a_boolean_that_nothing_reads_is_the_verdict(world, key, then):
    written = document(ok(asking([key], **{key: BOOLEAN}, comment=TEXT)), then, edges="ok>pay")
    run = await answers(world, written, {key: False, "comment": "too much"})
    assert (await world.outcomes(run), world.paid) == ({"ok": "rejected"}, [])
    await answers(world, written, {key: True})
    assert len(world.paid) == 1


async def test_every_box_must_be_ticked(world):
    written = document(ok(asking(legal=BOOLEAN, finance=BOOLEAN)), PAY, edges="ok>pay")
    run = await answers(world, written, {"legal": True, "finance": False})
    assert (run.state, world.paid) == ("completed", [])
    await answers(world, written, {"legal": True, "finance": True})
    assert world.paid == PAID


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({}, {"reason": "too high"}),
        ({}, "rejcet"),
        ({}, "not now"),
        ({}, {"urgent": True}),
        ({}, {"approved": True, "rejected": True}),
        ({}, {"approved": True, "decision": "reject"}),
        ({}, {"approved": True, "manager_approved": False}),
        (TEXT, "No thanks"),
        ({"enum": ["ship", "hold"]}, "hold"),
        (asking(decision=TEXT, notify=BOOLEAN), {"decision": "hold", "notify": True}),
    ],
)
@pytest.mark.parametrize("edges", ["ok>pay", "ok>look look>pay"])
async def test_an_unclear_answer_that_nothing_reads_is_asked_for_again(
    world, schema, answer, edges
):
    look = [call("look", input={"n": "input.amount"})] * ("look" in edges)
    run = await answers(world, document(ok(schema), *look, PAY, edges=edges), answer)
    assert "approve" in refusal(run) and world.paid == []
    await world.answer(run, {**answer, **YES} if "notify" in answer else YES)
    assert world.paid == PAID


@pytest.mark.parametrize("schema", [{}, TEXT])
async def test_json_inside_a_string_is_refused(world, schema):
    run = await answers(world, document(ok(schema), call("pay", "pay"), edges="ok>pay"))
    with pytest.raises(AnswerRejected, match="send the object itself"):
        await world.answer(run, '{"approved": false}')


async def test_an_unread_false_in_a_form_is_asked_about(world):
    pay = call("pay", "pay", input={"amount": "ok.amount"})
    written = document(ok(asking(amount=INTEGER, signed_off=BOOLEAN)), pay, edges="ok>pay")
    run = await answers(world, written, {"amount": 5, "signed_off": False})
    assert "`signed_off` is false" in refusal(run) and world.paid == []


async def test_a_no_stops_a_write_beside_the_node_that_reads_it(world):
    nodes = ok({"enum": ["approve", "reject"]}), call("log", input={"said": "ok"}), PAY
    await answers(world, document(*nodes, edges="ok>log log>pay"), "reject")
    assert world.paid == []


# Gates that collect data

FORM = asking(address=TEXT, gift=BOOLEAN)
FILLED = {"address": "1 North St", "gift": False}


@pytest.mark.parametrize(
    ("schema", "answer", "input"),
    [
        (FORM, FILLED, {}),
        (FORM, FILLED, {"to": "ok.address", "wrap": "ok.gift"}),
        (FORM, FILLED, {"form": "ok"}),
        ({}, FILLED, {"to": "$.address", "wrap": "$.gift"}),
        ({}, {"order_id": "A1"}, {"order": "ok.order_id"}),
        ({}, "November", {}),
        ({"enum": ["renew", "cancel"]}, "cancel", {"wish": "ok"}),
        (asking(allow_parts=BOOLEAN), {"allow_parts": False}, {"parts": "ok.allow_parts"}),
        (TEXT, "No smoking", {"wish": "ok"}),
        (asking(note=TEXT), {"note": "Hello"}, {"text": "ok.note"}),
        (asking(gift=BOOLEAN), {"gift": False}, {"wrap": "ok.gift"}),
        (asking(to=TEXT, floor=INTEGER), {"to": "Ann", "floor": 3}, {"to": "ok.to"}),
    ],
)
async def test_an_answer_that_a_node_reads_is_data(world, schema, answer, input):
    nodes = ok(schema), call("charge", "pay", input={"amount": "input.amount"})
    if input:
        written = document(*nodes, call("ship", "pay", input=input), edges="ok>charge ok>ship")
    else:
        written = document(nodes[0], call("ship", "pay"), edges="ok>ship")
    run = await answers(world, written, answer)
    assert (run.state, len(world.paid)) == ("completed", len(written["nodes"]) - 1)


@pytest.mark.parametrize(
    ("schema", "test", "answer"),
    [
        (asking(express=BOOLEAN), "express", {"express": False}),
        (asking(by=TEXT), 'by == "air"', {"by": "sea"}),
        ({"enum": ["approve", "escalate"]}, '$ == "approve"', "escalate"),
        ({}, 'way == "air"', {"way": "sea"}),
    ],
)
async def test_a_choice_that_a_branch_reads_is_data(world, schema, test, answer):
    nodes = ok(schema), branch("b", {"x": test, "y": "true"}), call("other"), PAY
    await answers(world, document(*nodes, edges="ok>b b>other:x b>pay:y"), answer)
    assert world.paid == PAID


async def test_a_form_reaches_an_agent_or_a_flow(world):
    clerk = Agent("m", name="clerk", tools=world.tools[1:2], client=ScriptedModel(["done"]))
    written = document(ok(FORM), node("agent", "a", agent="clerk"), edges="ok>a")
    assert (await answers(world, written, FILLED, attached=[clerk])).output == "done"

    @flow
    async def outer(ctx, written):
        return await ctx.run(Graph.parse(written), {})

    for written in document(ok(FORM)), document(gate("ok"), call("c"), edges="ok>c"):
        run = await world.runtime.start(outer, written)
        assert (await world.answer(run, FILLED)).output == FILLED


# Edits

EDITABLE = asking(["approved"], approved=BOOLEAN, amount=INTEGER, new_amount=INTEGER)
EDIT = {**YES, "amount": 50}


def around_gate(schema, source):
    pay = call("pay", "pay", input={"amount": source})
    loop = fold("ok", document(ok(schema, "inner")), "approved")
    memo = call("pay", "pay", input={"amount": source, "memo": "ok"})
    small = branch("b", {"small": "amount? < 100", "rest": "true"})
    return {
        "plain": document(ok(schema), pay, edges="ok>pay"),
        "fold": document(loop, pay, edges="ok>pay"),
        "second gate": document(ok(schema), gate("two"), pay, edges="ok>two two>pay"),
        "branch": document(ok(schema), small, pay, edges="ok>b b>pay:small b>pay:rest"),
        "memo": document(ok(schema), memo, edges="ok>pay"),
        "read": document(ok(schema), call("look"), pay, edges="ok>look look>pay"),
    }


@pytest.mark.parametrize("schema", [{}, EDITABLE])
@pytest.mark.parametrize("shape", around_gate({}, "$"))
async def test_an_edit_is_paid_or_asked_for_again(world, shape, schema):
    rest = [YES] * (shape == "second gate")
    run = await answers(world, around_gate(schema, "input.amount")[shape], EDIT)
    assert "`pay` would still get 900" in refusal(run) and world.paid == []
    for answer in [{**YES, "amount": 900}, *rest]:
        run = await world.answer(run, answer)
    await answers(world, around_gate(schema, "ok.amount")[shape], EDIT, *rest)
    assert [each["amount"] for each in world.paid] == [900, 50]


async def test_a_listed_edit_under_a_longer_name_is_not_dropped(world):
    written = document(ok(EDITABLE), PAY, edges="ok>pay")
    assert "would still get 900" in refusal(await answers(world, written, {**YES, "new_amount": 5}))


async def test_an_edit_in_a_map_is_followed_to_the_next_map(world):
    def written(source):
        pay = call("pay", "pay", input={"amount": source})
        nodes = each("m", document(gate("ok")), "items"), each("n", "pay"), pay
        return document(*nodes, edges="m>n")

    assert refusal(await answers(world, written("input.amount"), EDIT))
    await answers(world, written("item.amount"), EDIT, EDIT)
    assert world.paid == [{"amount": 50}] * 2


@pytest.mark.parametrize("edges", ["ok>pay", "ok>b b>pay:yes"])
@pytest.mark.parametrize("input", [{}, {"amount": "ok.amount"}])
async def test_an_edit_that_the_tool_would_refuse_is_asked_for_again(world, input, edges):
    @tool
    async def refund(amount: int):
        world.paid.append(amount)

    decide = [branch("b", {"yes": "approved"})] * ("b" in edges)
    written = document(gate("ok"), *decide, call("pay", "refund", input=input), edges=edges)
    run = await answers(world, written, {**YES, "amount": "10"}, attached=[refund])
    assert '`pay` cannot take "10" for `amount`' in refusal(run)
    await world.answer(run, {**YES, "amount": 10})
    assert world.paid == [10]


@pytest.mark.parametrize(("schema", "input"), [({}, {}), (EDITABLE, {"amount": "ok.amount"})])
async def test_an_answer_that_lacks_a_tools_argument_is_asked_for_again(world, schema, input):
    @tool
    async def refund(amount: int):
        world.paid.append(amount)

    written = document(ok(schema), call("pay", "refund", input=input), edges="ok>pay")
    run = await answers(world, written, YES, attached=[refund])
    assert "`pay` needs `amount`" in refusal(run)
    await world.answer(run, EDIT)
    assert world.paid == [50]


async def test_an_extra_for_the_record_has_a_way_in(world):
    extra = {**YES, "cost_center": 4711}
    run = await answers(world, document(gate("ok"), PAY, edges="ok>pay"), extra)
    assert 'send it as text in "note"' in refusal(run)
    await world.answer(run, {**YES, "note": "cost center 4711"})
    listed = asking(approved=BOOLEAN, cost_center=INTEGER)
    await answers(world, document(ok(listed), PAY, edges="ok>pay"), extra)
    assert world.paid == PAID * 2


# Batches

CHECKED = document(gate("ok"), call("keep", input={"n": "item"}), edges="ok>keep")


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    ("tail", "last", "paid"),
    [
        (PAY, NO, []),
        (PAY, YES, PAID),
        (call("pay", "pay"), NO, [[{"n": 1}, NO]]),
    ],
)
async def test_a_write_after_a_map_with_a_refused_item_must_read_the_map(
    world, tail, last, paid, concurrency
):
    nodes = each("m", CHECKED, "items", concurrency), tail, gate("end")
    written = document(*nodes, edges="m>pay pay>end m>end:rejected")
    run = await answers(world, written, YES, last, YES)
    assert (run.state, world.paid) == ("completed", paid)


async def test_a_write_after_a_map_that_paid_item_by_item_is_made(world):
    body = document(gate("ok"), call("one", "pay", input={"n": "item"}), edges="ok>one")
    await answers(world, document(each("m", body, "items"), PAY, edges="m>pay"), YES, NO)
    assert world.paid == [{"n": 1}, *PAID]
