"""A flow that starts again with its state, so that its past is never replayed."""

import pytest
from pydantic import BaseModel, Field, computed_field, model_validator
from world import kinds

from salvor_core import (
    Agent,
    Budgets,
    ContextError,
    Divergence,
    InvalidValue,
    Pricing,
    Runtime,
    flow,
)
from salvor_core.testing import ScriptedModel


def counter(world, passes):
    @flow(name="counter")
    async def main(ctx, total):
        passes.append(total)
        if (n := await ctx.signal("add")) is None:
            return total
        await ctx.tool_call(world.pay, {"n": n})
        return await ctx.continue_as_new(total + n)

    return main


async def test_a_wake_up_replays_only_the_last_generation(runtime, reopen, world):
    main = counter(world, passes := [])
    await runtime.start(main, 0, run_id="r")
    for n in range(1, 101):
        await runtime.signal("r", "add", n)
    passes.clear()
    async with reopen(flows=[main]) as other:
        run = await other.signal("r", "add", None)
        assert (run.output, passes, world.ledger) == (5050, [5050], list(range(1, 101)))
        assert (await kinds(other, run)).count("ContinuedAsNew") == 100


async def test_signals_that_were_not_read_go_on_to_the_next_generation(runtime, world):
    main = counter(world, [])
    await runtime.start(main, 0, run_id="r", detach=True)
    for n in [*range(1, 81), None]:
        await runtime.signal("r", "add", n, detach=True)
    assert ((await runtime.recover("r")).output, world.ledger) == (3240, list(range(1, 81)))


async def test_each_generation_has_keys_and_branches_of_its_own(runtime, world):
    @flow
    async def main(ctx, left):
        await ctx.map(lambda ctx, n: ctx.tool_call(world.pay, {"n": n}), [1, 2])
        await ctx.ask("again?")
        return await ctx.continue_as_new(left - 1) if left else "done"

    run = await runtime.start(main, 2)
    while run.waits:
        run = await runtime.resume(run.id, True, wait=run.waits[0].id)
    calls = [e for e in await runtime.history(run.id) if e.kind == "ToolCallRequested"]
    assert (run.output, len(world.ledger)) == ("done", 6)
    assert len({e.payload["idempotency_key"] for e in calls}) == len({e.lane for e in calls}) == 6


async def test_spending_goes_on_and_so_does_a_raised_limit(runtime, reopen):
    model = ScriptedModel(lambda request: "hello")
    agent = Agent("m", client=model, pricing=Pricing(1, 1))

    @flow
    async def main(ctx, n):
        await ctx.run(agent, "Hello.")
        await ctx.sleep(0)
        await ctx.continue_as_new(n + 1)

    run = await runtime.start(main, 0, budgets=Budgets(max_steps=40))
    for made in (40, 45):
        assert (run.state, len(model.requests)) == ("budget_exceeded", made)
        async with reopen(flows=[main], agents=[agent]) as other:
            run = await other.resume(run.id, {"extend": {"steps": 5}}, wait=run.waits[0].id)


async def test_the_state_is_checked_like_an_input(runtime):
    class Watch(BaseModel):
        seen: int

    @flow
    async def main(ctx, watch: Watch):
        if watch.seen < 2:
            await ctx.continue_as_new(Watch(seen=watch.seen + 1))
        await ctx.continue_as_new({"seen": "many"})

    with pytest.raises(Exception, match="seen"):
        await runtime.start(main, {"seen": 0}, run_id="r")
    assert (await kinds(runtime, await runtime.get("r"))).count("ContinuedAsNew") == 2


class Account(BaseModel):
    paid: list[str] = []


async def test_state_that_would_not_come_back_is_refused(runtime):
    @flow
    async def typo(ctx, account: Account):
        await ctx.continue_as_new({"payed_for": ["jan"]})

    @flow
    async def numbers(ctx, seen):
        await ctx.continue_as_new({17: "paid"})

    for program, named in ((typo, "payed_for"), (numbers, "int keys")):
        with pytest.raises(InvalidValue, match=named):
            await runtime.start(program, {}, run_id=named)
        assert "ContinuedAsNew" not in await kinds(runtime, await runtime.get(named))


async def test_aliases_and_computed_fields_are_no_stray_keys(runtime):
    class Tally(BaseModel):
        count: int = Field(0, serialization_alias="n")

        @computed_field
        def twice(self) -> int:
            return 2 * self.count

    @flow
    async def main(ctx, tally: Tally):
        return tally.twice if tally.count else await ctx.continue_as_new(Tally(count=2))

    assert (await runtime.start(main, {})).output == 4


async def test_a_deploy_that_renames_a_field_of_the_state_holds_the_run(runtime, reopen):
    class Renamed(BaseModel):
        billed: list[str] = []

    class Upgraded(Renamed):
        @model_validator(mode="before")
        @classmethod
        def upgrade(cls, state):
            return {"billed": state["paid"]} if "paid" in state else state

    def reading(kind):
        @flow(name="main")
        async def main(ctx, account: kind):
            if kind is Account and not account.paid:
                await ctx.continue_as_new(Account(paid=["jan"]))
            await ctx.ask("?")
            return account.billed

        return main

    run = await runtime.start(reading(Account), {})
    async with reopen() as other:
        await other.lend(run.id, reading(Renamed))
        assert "paid" in (await other.check())[0].message
        await other.lend(run.id, reading(Upgraded))
        assert (await other.resume(run.id, "yes")).output == ["jan"]


async def test_a_replacement_gets_the_signals_that_were_not_read(runtime, world):
    @flow
    async def main(ctx, _):
        n = await ctx.signal("add")
        await ctx.tool_call(world.look, {"n": n})
        if n == 1:
            await ctx.ask("go?")
        await ctx.tool_call(world.pay, {"n": n})
        await ctx.continue_as_new()

    run = await runtime.start(main)
    for n in (1, 2, 3):
        await runtime.signal(run.id, "add", n)
    at = next(e.seq for e in await runtime.history(run.id) if e.kind == "ToolCallRequested")
    fork = await runtime.fork(run.id, at, replace=True)
    await runtime.resume(fork.id, "yes", wait=fork.waits[0].id)
    assert world.ledger == [1, 2, 3]


async def test_clean_ups_run_and_a_broad_except_does_not_stop_it(runtime, world):
    @flow
    async def main(ctx, n):
        if n == 2:
            return await ctx.ask("done?")
        try:
            await ctx.continue_as_new(n + 1)
        except Exception:
            return "caught"
        finally:
            await ctx.tool_call(world.pay, {"n": n})

    run = await runtime.start(main, 0)
    assert not await runtime.check(full=True)
    assert ((await runtime.resume(run.id, "yes")).output, world.ledger) == ("yes", [0, 1])


@pytest.mark.parametrize("where", ["branch", "limit", "nested"])
async def test_only_the_flow_of_the_run_itself_can_continue(runtime, where):
    @flow
    async def inner(ctx):
        await ctx.continue_as_new()

    @flow
    async def main(ctx):
        if where == "branch":
            await ctx.map(lambda ctx, _: ctx.continue_as_new(), [1])
        elif where == "nested":
            await ctx.run(inner)
        with ctx.limit(Budgets(max_steps=1)):
            await ctx.continue_as_new()

    with pytest.raises(ContextError, match="run's own flow"):
        await runtime.start(main)


async def test_old_generations_need_no_old_code(runtime, reopen):
    @flow(name="main")
    async def old(ctx, n):
        if n == 0:
            await ctx.now()
            await ctx.continue_as_new(1)
        await ctx.ask("go?")

    @flow(name="main")
    async def new(ctx, n):
        return await ctx.ask("go?")

    @flow(name="main")
    async def wrong(ctx, n):
        return await ctx.ask("stop?")

    run = await runtime.start(old, 0)
    async with reopen(flows=[wrong]) as other:
        with pytest.raises(Divergence):
            await other.resume(run.id, "yes")
    async with reopen(flows=[new]) as other:
        assert not await other.check() and await other.check(full=True)
        assert (await other.resume(run.id, "yes")).output == "yes"


async def test_a_patch_is_decided_afresh_in_each_generation(runtime, reopen):
    @flow(name="main")
    async def old(ctx, seen):
        await ctx.signal("go")

    @flow(name="main")
    async def new(ctx, seen):
        seen = [*seen, await ctx.patched("p")]
        await ctx.signal("go")
        return seen if len(seen) == 2 else await ctx.continue_as_new(seen)

    run = await runtime.start(old, [])
    async with reopen(flows=[new]) as other:
        await other.signal(run.id, "go")
        assert (await other.signal(run.id, "go")).output == [False, True]


async def test_a_flow_whose_replays_grow_long_is_told_once_by_name(world, caplog):
    @flow(name="poller")
    async def main(ctx):
        for n in range(5100):
            await ctx.tool_call(world.look, {"n": n})
        while True:
            await ctx.signal("go")

    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(main)
        for _ in range(3):
            await runtime.signal(run.id, "go")
    [told] = [each for each in caplog.messages if "continue_as_new" in each]
    assert "poller" in told
