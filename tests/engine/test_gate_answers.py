"""Only a clear yes opens a gate, and no schema makes it a dead end."""

import pytest
from documents import branch, call, document, gate
from pydantic import BaseModel

from salvor_core import AnswerRejected, Suspend, flow, tool

YES, NO = {"approved": True}, {"approved": False}
PAY = call("pay", "pay", input={"cents": "input.cents"})
DOCS = {"required": ["approved"]}
TYPED = {"type": "object", "properties": {"approved": {"type": "boolean"}}}


class Review(BaseModel):
    approved: bool = True


def asking(**properties):
    return {"type": "object", "properties": properties}


async def at_gate(world, schema, then=PAY, attached=()):
    written = document(gate("ok", approval_schema=schema), then, edges="ok>pay")
    return await world.start(written, {"cents": 900}, attached)


async def assert_refused(world, run, answers):
    before = await world.kinds(run)
    for answer in answers:
        with pytest.raises(AnswerRejected):
            await world.answer(run, answer)
    assert (await world.kinds(run), world.paid) == (before, [])


@pytest.mark.parametrize(
    "schema",
    [
        DOCS,
        TYPED,
        {"allOf": [{"title": "Review"}, DOCS]},
        {"$ref": "#/$defs/a", "$defs": {"a": TYPED}},
        asking(approved={"type": ["boolean", "null"]}),
        Review.model_json_schema(),
    ],
)
async def test_a_schema_that_mentions_approved_needs_a_boolean(world, schema):
    run = await at_gate(world, schema)
    unclear = [{"approved": value} for value in ("false", "true", None, 0, 1, {})]
    edit = {**YES, "input": {"cents": 1}}
    await assert_refused(world, run, [*unclear, {}, {"aproved": False}, "no", None, True, edit])
    await world.answer(run, YES)
    assert world.paid == [{"cents": 900}]


@pytest.mark.parametrize("schema", [{}, {"type": "object", "title": "Anything"}])
async def test_an_open_schema_refuses_what_looks_like_a_no_or_like_nothing(world, schema):
    run = await at_gate(world, schema)
    slips = [{key: False} for key in ("aproved", "Approved", "approve", "is_approved", "aprpoved")]
    nothing = ["false", "No.", "0", "null", '{"approved": false}', 0, None, "", " ", {}, []]
    await assert_refused(world, run, [*slips, *nothing, {"approved": "no"}])


CLOSED = {"required": ["code"], "additionalProperties": False}
WORDS = asking(approved={"enum": ["yes", "no", "later"]})


@pytest.mark.parametrize(
    ("schema", "yes", "no"),
    [
        ({}, True, False),
        ({}, "yes", NO),
        ({}, {"ok": True, "approver": "Ann"}, {"ok": False}),
        ({}, "Approved!", {"rejected": True}),
        ({"anyOf": [{"type": "boolean"}, DOCS]}, True, False),
        (asking(approve={"type": "boolean"}), {"approve": True}, {"approve": False}),
        (asking(approve={"type": "boolean"}), YES, NO),
        (asking(confirm={"type": "boolean"}), {"confirm": True}, {"confirm": False}),
        (asking(gift={"type": "boolean"}), {"gift": False, **YES}, NO),
        ({"enum": ["ship", "hold"]}, YES, NO),
        (asking(code={"type": "string"}) | CLOSED, {"code": "X1", **YES}, NO),
        ({"enum": ["approve", "reject"]}, "approve", "reject"),
        (asking(decision={"type": "string"}), {"decision": "approve"}, {"decision": "Denied"}),
        (WORDS, {"approved": "yes"}, {"approved": "no"}),
        (asking(approved={"enum": ["A", "B"]}), YES, NO),
        (asking(approved={"type": "integer"}), {"approved": 500}, {"approved": 0}),
        (asking(approved={"type": "string"}), {"approved": "5.00"}, {"approved": "0.00"}),
    ],
)
async def test_every_schema_has_a_yes_that_pays_and_a_no_that_does_not(world, schema, yes, no):
    run = await world.answer(await at_gate(world, schema), no)
    assert (await world.outcomes(run), world.paid) == ({"ok": "rejected"}, [])
    await world.answer(await at_gate(world, schema), yes)
    assert world.paid == [{"cents": 900}]


async def test_a_word_that_is_neither_yes_nor_no_leaves_the_gate_open(world):
    await assert_refused(world, await at_gate(world, WORDS), [{"approved": "later"}, {}])


async def test_a_no_in_other_words_reaches_a_document_that_reads_it(world):
    schema = {"enum": ["yes", "no"]}
    run = await at_gate(world, schema, call("pay", "pay", input={"wrap": "ok"}))
    await world.answer(run, "no")
    assert world.paid == [{"wrap": "no"}]

    cases = {"go": '$ == "yes"', "stop": "true"}
    nodes = gate("ok", approval_schema=schema), branch("b", cases), PAY, call("sorry")
    run = await world.start(document(*nodes, edges="ok>b b>pay:go b>sorry:stop"), {"cents": 1})
    run = await world.answer(run, "no")
    assert await world.nodes(run, "NodeEntered") == ["ok", "b", "sorry"]


@pytest.mark.parametrize("edit", [{"cents": 1}, {"cents": "1"}, {"amount": 1}, {"edits": {"a": 1}}])
async def test_an_edit_that_nothing_reads_is_asked_for_again(world, edit):
    run = await world.answer(await at_gate(world, TYPED), YES | edit)
    assert f"`{min(edit)}`" in run.waits[0].reason
    assert world.paid == []
    remarks = {"reason": "fine", "by": "Ann", "user_id": 7, "cents": 900}
    run = await world.answer(run, YES | remarks)
    assert (run.state, world.paid) == ("completed", [{"cents": 900}])


@pytest.mark.parametrize("input", [{}, {"cents": "ok.cents"}, {"cents": "$.cents"}])
async def test_an_extra_key_that_the_document_reads_is_used(world, input):
    @tool
    async def refund(cents: int):
        world.paid.append(cents)

    run = await at_gate(world, TYPED, call("pay", "refund", input=input), [refund])
    await world.answer(run, {**YES, "cents": 1})
    assert world.paid == [1]


async def test_an_edit_that_a_merge_would_drop_is_asked_for_again(world):
    nodes = call("fetch"), gate("ok"), call("pay", "pay")
    run = await world.start(document(*nodes, edges="fetch>ok fetch>pay ok>pay"), {"cents": 900})
    run = await world.answer(run, {**YES, "cents": 1})
    assert (run.state, world.paid) == ("suspended", [])


@pytest.mark.parametrize("how", ["schema", "model", "optional model", "suspend"])
async def test_a_flows_question_needs_a_boolean_too(world, how):
    @tool(effect="read")
    async def check():
        return Suspend("Sure?", DOCS)

    @flow
    async def asks(ctx):
        if how == "suspend":
            return await ctx.call(check)
        schemas = {"schema": DOCS, "model": Review, "optional model": Review | None}
        return await ctx.ask("Sure?", schemas[how])

    run = await world.runtime.start(asks)
    await assert_refused(world, run, [{"approved": "false"}, {"approved": 0}, {}])
    assert (await world.answer(run, NO)).state == "completed"


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        (True, "no"),
        (True, {"approved": "later"}),
        (WORDS, {"approved": "later"}),
        ({"anyOf": [TYPED, {"type": "null"}]}, None),
        ({"anyOf": [DOCS, {"required": ["escalate"]}]}, {"escalate": "Ann"}),
    ],
)
async def test_a_flow_gets_any_other_answer_that_it_asked_for(world, schema, answer):
    @flow
    async def asks(ctx):
        return await ctx.ask("Well?", schema)

    run = await world.answer(await world.runtime.start(asks), answer)
    assert (run.state, run.output) == ("completed", answer)
