import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import AfterValidator
from world import kinds, until

from salvor_core import (
    Agent,
    Budgets,
    ContextError,
    Expired,
    SalvorError,
    WrongState,
    flow,
    tool,
)
from salvor_core.testing import ScriptedModel, calls


async def test_a_deadline_expires_and_a_gate_without_one_still_waits(runtime, reopen, clock):
    @flow
    async def main(ctx, timeout):
        try:
            return await ctx.ask("Approve?", timeout=timeout)
        except Expired:
            return "expired"

    patient, hurried = await runtime.start(main, None), await runtime.start(main, 3600)
    assert hurried.waits[0].deadline == hurried.started_at + timedelta(hours=1)
    clock.advance(timedelta(days=30))
    async with reopen(flows=[main]) as later:
        with pytest.raises(WrongState, match="expired"):
            await later.resume(hurried.id, False)
        await later.work(once=True)
        assert (await later.get(hurried.id)).output == "expired"
        patient = await later.get(patient.id)
    assert (patient.state, patient.driven) == ("suspended", False)


async def test_signals_time_out_arrive_early_and_carry_null(runtime, reopen, clock):
    @flow
    async def main(ctx):
        seen = []
        for name in ("tick", "tick", "tick", "early", "early"):
            try:
                seen.append(await ctx.signal(name, timeout=60))
            except Expired:
                seen.append("timeout")
        return seen

    run = await runtime.start(main)
    for payload in (1, 2):
        await runtime.signal(run.id, "early", payload)
        clock.advance(61)
        async with reopen(flows=[main]) as restarted:
            await restarted.work(once=True)
    run = await runtime.signal(run.id, "tick", None)
    assert run.output == ["timeout", "timeout", None, 1, 2]
    assert (await runtime.recover(run.id)).output == run.output
    with pytest.raises(WrongState, match="has ended"):
        await runtime.signal(run.id, "tick")


async def test_short_sleeps_happen_in_place_and_long_ones_park(runtime, clock, world):
    @flow
    async def main(ctx):
        await ctx.sleep(2)
        await ctx.tool_call(world.pay, {"n": 1})
        await ctx.sleep(timedelta(days=3))
        await ctx.tool_call(world.pay, {"n": 2})

    run = await runtime.start(main)
    assert (run.state, run.waits[0].kind, world.ledger) == ("sleeping", "timer", [1])
    clock.advance(timedelta(days=2))
    await runtime.work(once=True)
    assert (await runtime.resume(run.id)).state == "sleeping"
    with pytest.raises(WrongState, match="No answer is wanted"):
        await runtime.resume(run.id, True)
    clock.advance(timedelta(days=1))
    await runtime.work(once=True)
    assert ((await runtime.get(run.id)).state, world.ledger) == ("completed", [1, 2])


async def test_sleeps_on_the_real_clock_end_in_order(reopen):
    woken = []

    async def nap(ctx, seconds):
        await ctx.sleep(seconds)
        woken.append(seconds)

    @flow
    async def main(ctx):
        await ctx.map(nap, [0.3, 0])

    async with reopen(clock=None) as runtime:
        run = await runtime.start(main)
    assert (run.state, woken) == ("completed", [0, 0.3])
    assert run.updated_at - run.started_at >= timedelta(seconds=0.3)


def gated(world, approval=True):
    @tool(approval=approval)
    async def pay(n: int):
        world.ledger.append(n)
        return n

    return pay


async def test_a_turn_opens_all_its_approvals_and_each_answer_is_its_own(runtime, reopen, world):
    model = ScriptedModel([[calls("pay", n=n) for n in (1, 2, 3)], "done"])
    agent = Agent("m", tools=[gated(world)], client=model)
    run = await runtime.start(agent, "pay all")
    assert [wait.value for wait in run.waits] == [
        {"tool": "pay", "input": {"n": n}} for n in (1, 2, 3)
    ]
    first, second, third = (wait.id for wait in run.waits)
    with pytest.raises(WrongState):
        await runtime.resume(run.id, {"approved": True})
    run = await runtime.resume(run.id, {"approved": True}, wait=third)
    assert ([wait.id for wait in run.waits], world.ledger) == ([first, second], [3])
    async with reopen(agents=[agent]) as restarted:
        await restarted.resume(run.id, {"approved": False, "reason": "too much"}, wait=first)
        run = await restarted.resume(run.id, {"approved": True}, wait=second)
    refused, *paid = model.requests[-1]["messages"][-1]["content"]
    assert (run.output, world.ledger, len(model.requests)) == ("done", [3, 2], 2)
    assert (refused["is_error"], refused["content"].endswith("too much")) == (True, True)
    assert [block["content"] for block in paid] == ["2", "3"]


async def test_what_was_approved_is_what_is_paid(runtime, world):
    amounts = iter([10, 900])
    model = ScriptedModel([lambda _: calls("pay", n=next(amounts)), "done"])
    run = await runtime.start(Agent("m", tools=[gated(world)], client=model), "pay")
    await runtime.resume(run.id, {"approved": True})
    assert (world.ledger, len(model.requests)) == ([10], 2)


async def test_a_call_after_an_approval_in_the_same_turn_waits_for_it(runtime, world):
    @tool
    async def announce():
        world.ledger.append("announced")

    model = ScriptedModel([calls("pay", n=1) + calls("announce"), "done"])
    run = await runtime.start(Agent("m", tools=[gated(world), announce], client=model), "go")
    assert world.ledger == []
    await runtime.resume(run.id, {"approved": True})
    assert world.ledger == [1, "announced"]


async def test_a_predicates_verdict_is_recorded_and_one_that_raises_asks(runtime, world):
    threshold = 100
    pay = gated(world, lambda n: 1 / n > 0 and n > threshold)

    @flow
    async def main(ctx):
        return [(await ctx.tool_call(pay, {"n": n})).failure is None for n in (50, 500, 0)]

    run = await runtime.start(main)
    threshold = 10
    run = await runtime.resume(run.id, {"approved": True})
    run = await runtime.resume(run.id, {"approved": False}, wait=run.waits[0].id)
    assert (run.output, world.ledger) == ([True, True, False], [50, 500])
    assert (await kinds(runtime, run)).count("Suspended") == 2


async def test_a_schema_that_is_not_one_stops_the_run_and_cannot_be_caught(runtime):
    @flow
    async def main(ctx):
        with suppress(Exception):
            await ctx.ask("Fill this in", {"type": "strng"})

    with pytest.raises(ContextError, match="not valid JSON Schema"):
        await runtime.start(main)


async def test_an_answer_posted_before_the_deadline_counts(runtime, reopen, clock):
    release = asyncio.Event()

    @tool(effect="read")
    async def slow():
        await release.wait()

    async def asking(ctx):
        try:
            return await ctx.ask("Go on?", timeout=60)
        except SalvorError:
            return "expired"

    async def busy(ctx):
        await ctx.tool_call(slow)

    @flow
    async def main(ctx):
        return (await ctx.gather(asking, busy))[0]

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    async with reopen() as other:
        await until(lambda: other.waits())
        post = other.store.post

        async def post_then_time_passes(*args):
            posted = await post(*args)
            clock.advance(61)
            return posted

        other.store.post = post_then_time_passes
        with suppress(SalvorError):
            await other.resume("r", "yes", detach=True)
    release.set()
    assert (await driving).output == "yes"


async def test_two_answers_to_one_wait_are_not_both_acknowledged(runtime, reopen):
    @flow
    async def main(ctx):
        return await ctx.ask("Pay?", {"type": "boolean"})

    run = await runtime.start(main)
    async with reopen() as frozen:  # A driver whose event loop is blocked by a tool.
        await frozen.store.acquire(run.id)
        first = asyncio.create_task(runtime.resume(run.id, True, detach=True))
        await until(lambda: runtime.store.mail(run.id))
        second = runtime.resume(run.id, False, detach=True)
        results = await asyncio.gather(first, second, return_exceptions=True)
    assert (await runtime.recover(run.id)).output is True
    assert isinstance(results[1], SalvorError)


async def test_a_resume_that_returns_has_recorded_its_answer(reopen):
    drives = []

    @flow
    async def main(ctx):
        drives.append(1)
        await asyncio.sleep(0.2)  # Stands for a long replay, or a store across a network.
        return await ctx.ask("Pay?")

    async with reopen() as runtime:
        run = await runtime.start(main)
        resuming = asyncio.create_task(runtime.resume(run.id, "yes"))
        await until(lambda: len(drives) == 2)
    (result,) = await asyncio.gather(resuming, return_exceptions=True)
    async with reopen(flows=[main]) as runtime:
        assert (result.waits, (await runtime.recover(run.id)).output) == ([], "yes")


async def test_a_question_that_is_not_awaited_approves_nothing(runtime):
    approved = []

    @flow
    async def careless(ctx):
        if ctx.ask("Refund this order?", bool):
            approved.append(True)

    with pytest.raises(ContextError, match=r"write `await ctx\.ask"):
        await runtime.start(careless)
    assert approved == []


async def test_a_validator_that_fails_once_lets_no_call_past_its_approval(runtime, world):
    outages = [RuntimeError("the lookup timed out")]

    def known_order(order):
        if outages:
            raise outages.pop()
        return order

    @tool(approval=True)
    async def refund(order: Annotated[str, AfterValidator(known_order)]):
        world.ledger.append(order)

    @flow
    async def main(ctx):
        return (await ctx.tool_call(refund, {"order": "A1"})).output

    run = await runtime.start(main)
    assert (world.ledger, "to ask for approval" in run.error) == ([], True)
    assert [wait.kind for wait in (await runtime.resume(run.id)).waits] == ["approval"]
    await runtime.resume(run.id, {"approved": True})
    assert world.ledger == ["A1"]


@pytest.mark.parametrize("needed", [False, True])
async def test_a_call_that_waited_for_budget_meets_an_approval_added_since(
    runtime, reopen, clock, world, needed
):
    @tool(effect="read")
    async def slow():
        clock.advance(10)

    def paying(pay):
        @flow
        async def main(ctx):
            await ctx.tool_call(slow)
            return (await ctx.tool_call(pay, {"n": 1})).output

        return main

    run = await runtime.start(paying(world.pay), budgets=Budgets(max_wall_time_seconds=5))
    assert run.state == "budget_exceeded"
    guarded = tool(approval=lambda: needed)(world.pay.__wrapped__)
    async with reopen(flows=[paying(guarded)]) as deployed:
        run = await deployed.resume(run.id, {"extend": {"wall_time_seconds": 60}})
        if needed:
            [wait] = (await deployed.resume(run.id)).waits
            assert (world.ledger, wait.kind) == ([], "approval")
            run = await deployed.resume(run.id, {"approved": True}, wait=wait.id)
        assert (run.state, world.ledger) == ("completed", [1])
        assert (await deployed.recover(run.id)).state == "completed"


async def test_held_runs_do_not_use_up_the_limit_of_an_inbox(runtime):
    @flow
    async def main(ctx, question):
        return await ctx.ask(question.upper())

    for question in (None, None, None, "a", None, "b", "c"):
        with suppress(AttributeError):  # A bug, which leaves the run held.
            await runtime.start(main, question)
    for limit, reasons in [(0, ""), (1, "A"), (2, "AB"), (9, "ABC"), (None, "ABC")]:
        assert "".join(wait.reason for wait in await runtime.waits(limit=limit)) == reasons
