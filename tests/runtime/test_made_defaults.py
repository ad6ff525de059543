"""A default that a factory makes, such as an id, is made once."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from world import Crash

from salvor_core import NOT_PERFORMED, Agent, flow, tool
from salvor_core.testing import ScriptedModel, calls


class Claim(BaseModel):
    cents: int
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("source", ["input", "child", "branch", "answer"])
async def test_a_flow_sees_the_same_default_on_every_drive(runtime, source):
    seen = []

    @flow
    async def handle(ctx, claim: Claim):
        seen.append(claim.id)
        await ctx.ask("Pay?", bool, value=claim)

    async def asking(ctx, _):
        await handle(ctx, await ctx.ask("Which?", Claim))

    main = {
        "input": handle,
        "child": flow(lambda ctx, claim: ctx.run(handle, claim), name="main"),
        "branch": flow(lambda ctx, claim: ctx.gather(lambda c: c.run(handle, claim)), name="main"),
        "answer": flow(asking),
    }[source]
    run = await runtime.start(main, {"cents": 5})
    if source == "answer":
        run = await runtime.resume(run.id, {"cents": 5})
    run = await runtime.resume(run.id, True, wait=run.waits[0].id)
    assert (run.state, len(seen), len(set(seen))) == ("completed", 2, 1)


@pytest.mark.parametrize("caller", ["flow", "agent"])
@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_each_attempt_and_reconcile_get_the_same_default(runtime, effect, caller):
    seen, crashes = [], [Crash()]

    @tool(effect=effect, settle_after=0 if effect == "write" else None)
    async def pay(claim: Claim):
        seen.append(claim.id)
        if crashes:
            raise crashes.pop()

    if effect == "write":
        pay.reconcile(lambda claim: seen.append(claim.id) or NOT_PERFORMED)
    main = flow(lambda ctx, _: ctx.call(pay, {"cents": 5}), name="main")
    if caller == "agent":
        script = ScriptedModel([calls("pay", claim={"cents": 5}), "Paid."])
        main = Agent("m", tools=[pay], client=script)
    with pytest.raises(Crash):
        await runtime.start(main, "Pay.", run_id="r")
    assert (await runtime.recover("r")).state == "completed"
    assert len(seen) > 1 and len(set(seen)) == 1
