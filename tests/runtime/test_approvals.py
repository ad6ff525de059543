"""What a person approves is what runs, and an answer reaches only the question that it is for."""

import asyncio
import itertools
import uuid
from contextlib import suppress
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator
from world import Crash

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    AnswerRejected,
    Budgets,
    InvalidValue,
    ToolCall,
    ToolError,
    WrongState,
    flow,
    tool,
)
from salvor_core.testing import ScriptedModel, calls

YES = {"approved": True}


def paying(paid, **options):
    @tool(approval=True, **options)
    async def pay(invoice: str, cents: int = Field(gt=0), live: bool = True) -> str:
        paid.append((invoice, cents))
        return "paid"

    return pay


def calling(pay, **input):
    @flow
    async def main(ctx):
        result = await ctx.tool_call(pay, input or {"invoice": "I-1", "cents": 9000})
        return [result.output, result.input, result.edits]

    return main


@pytest.mark.parametrize(
    ("answer", "named"),
    [
        ({"approved": "true"}, "approved"),
        ({"approved": 1}, "approved"),
        ({}, "approved"),
        (True, "object"),
        ({"aproved": False, **YES}, "aproved"),
        ({**YES, "cents": 100}, "cents"),
        ({**YES, "input": 100}, "input"),
        ({**YES, "input": {"invoice": "I-2"}}, "only `cents`"),
        ({**YES, "input": {"cents": "100"}}, "cents"),
        ({**YES, "input": {"cents": 0}}, "cents"),
    ],
)
async def test_an_approval_that_would_be_misread_is_refused(runtime, answer, named):
    paid = []
    run = await runtime.start(calling(paying(paid, editable=["cents"])))
    with pytest.raises(AnswerRejected, match=named):
        await runtime.resume(run.id, answer)
    assert (paid, (await runtime.get(run.id)).waits) == ([], run.waits)


async def test_no_argument_is_editable_by_default(runtime):
    run = await runtime.start(calling(paying([])))
    with pytest.raises(AnswerRejected, match="no argument"):
        await runtime.resume(run.id, {**YES, "input": {"cents": 1}})


async def test_an_edit_is_what_runs_and_the_flow_can_read_it(runtime):
    paid = []
    run = await runtime.start(calling(paying(paid, editable=["cents"])))
    shown = run.waits[0].value["input"]
    assert shown == {"invoice": "I-1", "cents": 9000, "live": True}
    run = await runtime.resume(run.id, {**YES, "input": {**shown, "cents": 100}})
    assert run.output == ["paid", {"invoice": "I-1", "cents": 100}, {"cents": 100}]
    assert ((await runtime.recover(run.id)).state, paid) == ("completed", [("I-1", 100)])


async def test_retries_and_reconcile_use_the_edit(runtime):
    seen, troubles = [], [ToolError("busy"), Crash()]

    @tool(approval=True, editable=["cents"], settle_after=0)
    async def pay(cents: int):
        seen.append(cents)
        if troubles:
            raise troubles.pop(0)

    pay.reconcile(lambda cents: seen.append(f"asked {cents}") or NOT_PERFORMED)
    run = await runtime.start(calling(pay, cents=9000))
    await runtime.resume(run.id, {**YES, "input": {"cents": 100}})
    with pytest.raises(Crash):
        await runtime.resume(run.id)
    assert (await runtime.recover(run.id)).state == "completed"
    assert seen == [100, 100, "asked 100", 100]


class Payment(BaseModel):
    claim: str
    amount: Decimal
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)

    @field_validator("amount")
    @classmethod
    def whole_cents(cls, amount):
        assert amount == round(amount, 2), "no fractions of a cent"
        return amount


@pytest.mark.parametrize(
    ("edit", "reason"),
    [({"amount": "1.005"}, "no fractions"), ({"claim": "C-2"}, "idempotency key")],
)
async def test_an_edit_that_the_tool_refuses_is_asked_for_again(runtime, edit, reason):
    paid = []

    @tool(approval=True, editable=["payment"], idempotency_key="payment.claim")
    async def pay(payment: Payment):
        paid.append(payment.amount)

    payment = {"claim": "C-1", "amount": "9"}
    run = await runtime.start(calling(pay, payment=payment))
    run = await runtime.resume(run.id, {**YES, "input": {"payment": payment | edit}})
    assert reason in run.waits[0].reason and not paid
    edit = {"payment": payment | {"amount": "1.5"}}
    await runtime.resume(run.id, {**YES, "input": edit}, wait=run.waits[0].id)
    assert ((await runtime.recover(run.id)).state, paid) == ("completed", [Decimal("1.5")])


async def test_a_default_runs_as_it_was_shown(reopen):
    paid = []

    def version(dry_run):
        @tool(approval=True)
        async def pay(payment: Payment, dry_run: bool = dry_run):
            paid.append((str(payment.reference), dry_run))

        return calling(pay, payment={"claim": "C-1", "amount": "9"})

    async with reopen(flows=[old := version(True)]) as runtime:
        run = await runtime.start(old)
    async with reopen(flows=[version(False)]) as runtime:
        await runtime.resume(run.id, YES)
        assert (await runtime.recover(run.id)).state == "completed"
    assert paid == [(run.waits[0].value["input"]["payment"]["reference"], True)]


async def test_the_agent_is_told_of_an_edit(runtime):
    model = ScriptedModel([calls("pay", invoice="I-1", cents=9000), "Done."])
    run = await runtime.start(
        Agent("m", tools=[paying([], editable=["cents"])], client=model), "Go"
    )
    await runtime.resume(run.id, {**YES, "input": {"cents": 100}})
    told = model.requests[-1]["messages"][-1]["content"][0]["content"]
    assert '{"cents":100}' in told and told.endswith("paid")


@pytest.mark.parametrize(
    "options",
    [
        {"editable": ["amount"]},
        {"editable": "cents"},
        {"editable": ["invoice"], "idempotency_key": "invoice"},
        {"editable": ["cents"], "idempotency_key": lambda invoice, cents: f"{invoice}/{cents}"},
    ],
)
def test_editable_names_parameters_that_are_not_in_the_key(options):
    with pytest.raises(InvalidValue, match="editable"):
        paying([], **options)


async def test_an_answer_sent_twice_does_not_approve_the_next_call(runtime):
    paid = []
    pay = paying(paid)

    @flow
    async def main(ctx):
        await ctx.call(pay, "small", 5)
        await ctx.call(pay, "large", 5_000_000)

    run = await runtime.resume((await runtime.start(main)).id, YES)
    with pytest.raises(WrongState, match=f"wait=.*Open: {run.waits[0].id}"):
        await runtime.resume(run.id, YES)
    assert paid == [("small", 5)]


async def test_a_late_answer_does_not_reach_the_question_after_its_own(runtime, clock):
    @flow
    async def main(ctx):
        try:
            await ctx.ask("Pay 5?", bool, timeout=60)
        finally:
            await ctx.ask("Close the account?", bool)

    run = await runtime.start(main)
    clock.advance(61)
    with pytest.raises(WrongState):
        await runtime.resume(run.id, True)
    await runtime.work(once=True)
    with pytest.raises(WrongState, match="asked before"):
        await runtime.resume(run.id, True)


async def test_timers_signals_and_extensions_need_no_wait_to_be_named(runtime):
    agent = Agent("m", client=ScriptedModel(["Hi."]))

    @flow
    async def main(ctx):
        await ctx.sleep(1)
        await ctx.signal("go")
        await ctx.ask("Go on?")
        return await ctx.run(agent, "Hello.")

    run = await runtime.start(main, budgets=Budgets(max_steps=0))
    await runtime.signal(run.id, "go")
    await runtime.resume(run.id, True)
    assert (await runtime.resume(run.id, {"extend": {"steps": 1}})).output == "Hi."


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
async def test_calls_that_were_approved_together_are_made_in_the_models_order(runtime, order):
    paid = []
    turn = [call for name in "ABC" for call in calls("pay", invoice=name, cents=1)]
    agent = Agent("m", tools=[paying(paid)], client=ScriptedModel([turn, "Done."]))
    run = await runtime.start(agent, "Go.")
    for index in order:
        await runtime.resume(run.id, YES, wait=run.waits[index].id, detach=True)
    await runtime.work(once=True)
    assert [invoice for invoice, _ in paid] == ["A", "B", "C"]


@pytest.mark.parametrize("way", ["call", "helper", "agent"])
async def test_a_flows_tool_that_needed_approval_when_its_run_began_still_does(reopen, way):
    paid = []

    def version(approval):
        pay = tool(lambda cents: paid.append(cents), name="pay", approval=approval)
        clerk = Agent("m", tools=[pay], client=ScriptedModel([calls("pay", cents=5), "Done."]))

        async def helper(ctx):
            await ctx.call(pay, 5)

        step = {"helper": helper, "agent": lambda ctx: ctx.run(clerk, "Go.")}.get(way)

        async def main(ctx):
            await ctx.sleep(60)
            await (step(ctx) if step else ctx.call(direct, 5))

        direct = None if step else pay
        return flow(main)

    async with reopen() as runtime:
        run = await runtime.start(version(True))
    async with reopen(flows=[version(False)]) as runtime:
        runtime.clock.advance(60)
        assert ((await runtime.recover(run.id)).waits[0].kind, paid) == ("approval", [])
        assert ((await runtime.resume(run.id, YES)).state, paid) == ("completed", [5])


def with_fee(seen, troubles, **defaults):
    """One version of a flow, whose tool has whichever of two defaults are given."""

    async def plain(cents: int, call: ToolCall, fee: int = defaults.get("fee")):
        return attempt(call, fee)

    async def tipping(
        cents: int, call: ToolCall, fee: int = 0, tip: int | None = defaults.get("tip")
    ):
        return attempt(call, fee + (tip or 0))

    def attempt(call, extra):
        seen.append((extra, call.idempotency_key))
        if troubles:
            raise troubles.pop(0)

    pay = tool(tipping if "tip" in defaults else plain, name="pay", approval=True, settle_after=0)
    pay.reconcile(lambda fee, call: attempt(call, fee) or NOT_PERFORMED)
    return calling(pay, cents=9)


@pytest.mark.parametrize("trouble", [ToolError, Crash])
async def test_a_retry_after_a_deploy_has_the_approved_default_and_the_same_key(reopen, trouble):
    seen, troubles = [], [trouble()]
    async with reopen(flows=[old := with_fee(seen, troubles, fee=1)]) as runtime:
        run = await runtime.start(old)
        with suppress(Crash):
            await runtime.resume(run.id, YES)
    async with reopen(flows=[with_fee(seen, troubles, fee=500)]) as runtime:
        assert (await runtime.resume(run.id)).state == "completed"
    assert len(seen) > 1 and set(seen) == {(1, seen[0][1])}


@pytest.mark.parametrize("attempted", [False, True])
async def test_an_argument_that_the_approver_never_saw_is_asked_about(reopen, attempted):
    seen = []
    async with reopen() as runtime:
        run = await runtime.start(with_fee([], [ToolError()], fee=0))
        if attempted:
            await runtime.resume(run.id, YES)
    async with reopen(flows=[with_fee(seen, [], tip=500)]) as runtime:
        run = await (runtime.resume(run.id) if attempted else runtime.resume(run.id, YES))
        if attempted:
            assert "ask for approval" in run.waits[0].reason
            run = await runtime.resume(run.id)
        assert (run.waits[0].value["input"]["tip"], seen) == (500, [])
        await runtime.resume(run.id, YES, wait=run.waits[0].id)
        assert ((await runtime.recover(run.id)).state, len(seen)) == ("completed", 1)


async def test_a_new_argument_without_a_value_needs_no_second_approval(reopen):
    async with reopen() as runtime:
        run = await runtime.start(with_fee([], [], fee=0))
    async with reopen(flows=[with_fee([], [], tip=None)]) as runtime:
        assert (await runtime.resume(run.id, YES)).state == "completed"


async def test_a_call_that_a_person_refused_is_not_let_through_by_a_looser_rule(runtime):
    paid, limit = [], [100]
    pay = tool(
        lambda cents: paid.append(cents), name="pay", approval=lambda cents: cents > limit[0]
    )
    run = await runtime.start(calling(pay, cents=900))
    await runtime.resume(run.id, {"approved": False})
    limit[0] = 1000
    run = await runtime.resume(run.id)
    assert (run.waits[0].kind, paid) == ("approval", [])
    assert (await runtime.resume(run.id, YES, wait=run.waits[0].id)).state == "completed"


async def test_a_rule_that_gives_no_verdict_asks(runtime):
    pay = tool(lambda cents: 1 / 0, name="pay", approval=lambda call: call.labels.get("risky"))
    run = await runtime.start(calling(pay, cents=900))
    assert run.waits[0].kind == "approval" and "returned None" in run.waits[0].reason


@pytest.mark.parametrize("checks_that_pass", range(6))
async def test_an_edit_outlasts_a_validator_that_fails_for_a_while(runtime, checks_that_pass):
    paid, verdicts = [], []

    def known(invoice):
        assert not verdicts or verdicts.pop(0), "the directory is down"
        return invoice

    @tool(approval=True, editable=["cents"])
    async def pay(invoice: Annotated[str, AfterValidator(known)], cents: int):
        paid.append(cents)

    answer = {**YES, "input": {"cents": 100}}
    run = await runtime.start(calling(pay))
    verdicts += [True] * checks_that_pass + [False]
    while run.waits:
        (wait,) = run.waits
        run = await runtime.resume(
            run.id, answer if wait.kind == "approval" else None, wait=wait.id
        )
    assert paid == [100]


async def test_abandoning_cancels_a_rule_that_hangs(runtime):
    begun = asyncio.Event()

    async def rule():
        begun.set()
        await asyncio.Event().wait()

    main = calling(tool(lambda cents: None, name="pay", approval=rule), cents=1)
    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await begun.wait()
    await runtime.abandon("r")
    assert (await driving).state == "abandoned"


async def test_a_refusal_of_a_flows_own_question_is_false(runtime):
    @flow
    async def main(ctx):
        answer = await ctx.ask("Pay?")
        return "paid" if answer else await ctx.call(tool(lambda said: said, name="note"), answer)

    run = await runtime.start(main)
    assert (await runtime.resume(run.id, {"approved": False})).output == {"approved": False}


def converting(paid, rate):
    @tool(approval=True)
    async def pay(cents: Annotated[int, AfterValidator(lambda cents: cents * rate())]):
        paid.append(cents)

    return calling(pay, cents=100)


async def test_a_value_that_a_deploy_would_change_is_asked_about_again(reopen):
    paid = []
    async with reopen() as runtime:
        run = await runtime.start(converting(paid, lambda: 1))
    async with reopen(flows=[converting(paid, lambda: 3)]) as runtime:
        (wait,) = (await runtime.resume(run.id, YES)).waits
        assert ("`cents`" in wait.reason, wait.value["input"], paid) == (True, {"cents": 300}, [])
        assert ((await runtime.resume(run.id, YES, wait=wait.id)).state, paid) == (
            "completed",
            [300],
        )


async def test_a_value_that_never_holds_still_is_asked_about_only_twice(runtime):
    run = await runtime.start(converting([], itertools.count().__next__))
    for _ in range(2):
        run = await runtime.resume(run.id, YES, wait=run.waits[0].id)
    assert run.state == "completed"


async def test_an_edit_of_one_field_keeps_the_others_as_they_were_shown(runtime):
    class Transfer(BaseModel):
        cents: int
        to: str = "the company"

    paid = []

    @tool(approval=True, editable=["transfer"])
    async def pay(transfer: Transfer):
        paid.append((transfer.cents, transfer.to))

    run = await runtime.start(calling(pay, transfer={"cents": 900, "to": "Alice"}))
    await runtime.resume(run.id, {**YES, "input": {"transfer": {"cents": 500}}})
    assert paid == [(500, "Alice")]


async def test_the_rule_is_asked_again_before_a_lost_write_is_repeated(runtime):
    sent, limit = [], [1000]

    @tool(approval=lambda cents: cents > limit[0])
    async def pay(cents: int):
        sent.append(cents)
        raise ConnectionError

    run = await runtime.start(calling(pay, cents=900))
    limit[0] = 100
    await runtime.resolve(run.id, performed=False)
    await runtime.recover(run.id)
    assert ((await runtime.resume(run.id)).waits[0].kind, sent) == ("approval", [900])
