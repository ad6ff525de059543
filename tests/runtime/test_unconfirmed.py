"""A write that answers with an error, and may have acted all the same."""

import asyncio

import pytest

from salvor_core import Agent, flow, tool
from salvor_core.specs import Unconfirmed
from salvor_core.testing import ScriptedModel, calls


def bank(**options):
    ledger = []

    @tool(**options)
    async def pay(cents: int):
        ledger.append(cents)
        if cents == 1:
            raise Unconfirmed("upstream timed out")
        return "paid"

    return pay, ledger


async def test_an_agent_is_told_and_its_next_call_waits_for_a_person(runtime):
    pay, ledger = bank()
    turns = [calls("pay", cents=n) for n in (1, 2, 3, 4)]
    agent = Agent("m", tools=[pay], client=ScriptedModel([*turns, "done"]))
    run = await runtime.start(agent, "go")
    told = agent.client.requests[1]["messages"][-1]["content"][0]
    assert told["is_error"] and "upstream timed out" in told["content"]
    assert (ledger, run.waits[0].kind) == ([1], "approval")
    assert "may have acted" in run.waits[0].reason
    run = await runtime.resume(run.id, {"approved": False})
    assert (ledger, run.waits[0].value["input"]) == ([1], {"cents": 3})  # A refusal lifts nothing.
    run = await runtime.resume(run.id, {"approved": True}, wait=run.waits[0].id)
    assert (ledger, run.output) == ([1, 3, 4], "done")


async def test_a_second_call_in_the_same_turn_waits_too(runtime):
    pay, ledger = bank()
    script = ScriptedModel([calls("pay", cents=1) + calls("pay", cents=2), "done"])
    run = await runtime.start(Agent("m", tools=[pay], client=script), "go")
    assert (ledger, [wait.kind for wait in run.waits]) == ([1], ["approval"])


async def test_neither_a_follow_up_nor_a_sub_agent_gets_around_the_person(runtime, reopen):
    pay, ledger = bank()
    script = ScriptedModel(
        lambda r: (
            "ok" if r["messages"][1:] else calls("pay", cents=int(r["messages"][0]["content"]))
        )
    )
    payer = Agent("m", name="payer", tools=[pay], client=script).as_tool()
    turns = [calls("payer", input="1"), "sorry", calls("payer", input="2"), "done"]
    agent = Agent("m", tools=[payer], client=ScriptedModel(turns))
    first = await runtime.start(agent, "go")
    async with reopen() as other:
        run = await other.start(agent, "again", after=first.id)
    assert (ledger, [wait.kind for wait in run.waits]) == ([1], ["approval"])


@pytest.mark.parametrize("where", ["flow", "key"])
async def test_it_stays_in_doubt_in_a_flow_and_under_a_declared_key(runtime, where):
    pay, ledger = bank(**{"idempotency_key": "cents"} if where == "key" else {})

    @flow
    async def direct(ctx, _):
        return await ctx.call(pay, 1)

    agent = Agent("m", tools=[pay], client=ScriptedModel([calls("pay", cents=1), "done"]))
    run = await runtime.start(direct if where == "flow" else agent, "go")
    assert (run.state, ledger) == ("needs_reconciliation", [1])


async def test_approving_another_call_does_not_free_the_one_that_may_have_acted(runtime):
    pay, ledger = bank()
    turns = [calls("pay", cents=n) for n in (1, 2, 3, 1.0)]
    run = await runtime.start(Agent("m", tools=[pay], client=ScriptedModel(turns)), "go")
    assert '{"cents":1}' in run.waits[0].reason and "upstream timed out" in run.waits[0].reason
    run = await runtime.resume(run.id, {"approved": True})
    assert (ledger, "the same call" in run.waits[0].reason) == ([1, 2, 3], True)


async def test_an_approval_that_was_asked_for_before_the_error_lifts_nothing(runtime):
    pay, ledger = bank(approval=lambda cents: cents == 200)
    turns = [calls("pay", cents=200) + calls("pay", cents=1), calls("pay", cents=3)]
    run = await runtime.start(Agent("m", tools=[pay], client=ScriptedModel(turns)), "go")
    run = await runtime.resume(run.id, {"approved": True})
    assert (ledger, run.waits[0].value["input"]) == ([1, 200], {"cents": 3})


async def test_an_error_that_comes_after_an_interrupt_counts(runtime):
    began, go_on = asyncio.Event(), asyncio.Event()

    @tool
    async def pay():
        began.set()
        await go_on.wait()
        raise Unconfirmed("upstream timed out")

    agent = Agent("m", tools=[pay], client=ScriptedModel(lambda _: calls("pay")))
    first = asyncio.create_task(runtime.send(agent, "c", "pay"))
    await began.wait()
    await runtime.abandon((await runtime.list())[0].id)
    go_on.set()
    await first
    assert [wait.kind for wait in (await runtime.send(agent, "c", "well?")).waits] == ["approval"]
