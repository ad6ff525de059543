"""The figures of a store's runs add up to what a provider could have billed."""

import asyncio

import pytest
from world import until

from salvor_core import Agent, Budgets, ModelError, Pricing, flow
from salvor_core.testing import ScriptedModel, calls

USAGE = {"input_tokens": 1000, "output_tokens": 1}
# A reply costs $1, and the worst case is $10.
PRICED = {"pricing": Pricing(0, 1_000_000), "max_response_tokens": 10}


def agent_of(turns, **options):
    return Agent("m", name="a", client=ScriptedModel(turns, usage=USAGE), **options)


async def model_calls(runtime, run):
    return [e.seq for e in await runtime.history(run.id) if e.kind == "ModelCallRequested"]


def figures(run):
    return round(run.cost_usd, 6), run.unpriced_calls


class Line:
    """A model that answers only once `open` is set."""

    def __init__(self):
        self.asked, self.open = 0, asyncio.Event()

    async def __call__(self, request):
        self.asked += 1
        await self.open.wait()
        return "Done."


async def cut_off(reopen, agent, line, verb):
    """Close a runtime while `verb` is waiting for the model."""
    asked = line.asked
    async with reopen(agents=[agent], shutdown_grace=0) as closing:
        driving = asyncio.create_task(verb(closing))
        await until(lambda: line.asked > asked)
    await asyncio.gather(driving, return_exceptions=True)


@pytest.mark.parametrize("options", [PRICED, {}])
async def test_forks_of_forks_count_each_call_once(runtime, world, options):
    agent = agent_of([calls("look", n=1), calls("look", n=2), "ok"], tools=[world.look], **options)
    run = await runtime.start(agent, "Go.")
    for turn in (1, 2):
        run = await runtime.fork(run.id, (await model_calls(runtime, run))[turn])
    runs = await runtime.list()
    assert [each.steps for each in runs] == [3, 2, 1] and len(agent.client.requests) == 6
    assert [each.usage["input_tokens"] for each in runs] == [3000, 2000, 1000]
    assert [figures(each) for each in runs] == [(n, 0) if options else (0, n) for n in (3, 2, 1)]
    assert figures(run) == figures(await runtime.get(run.id)) == figures(runs[-1])
    assert not (await runtime.verify()).damaged


async def test_a_fork_still_counts_copied_steps_against_its_budget(runtime, world):
    agent = agent_of([calls("look", n=1), calls("look", n=2), "ok"], tools=[world.look])
    run = await runtime.start(agent, "Go.", budgets=Budgets(max_steps=2))
    fork = await runtime.fork(run.id, (await model_calls(runtime, run))[1], replace=True)
    assert (fork.state, fork.steps) == ("budget_exceeded", 1)


@pytest.mark.parametrize("finishes", [True, False])
async def test_a_call_that_was_open_at_the_cut_is_charged_to_the_origin(runtime, world, finishes):
    line = Line()
    slow = agent_of(line, **PRICED)

    async def look(ctx):
        await until(lambda: line.asked)
        await ctx.call(world.look, 1)

    @flow
    async def main(ctx):
        await ctx.gather(lambda lane: lane.run(slow, "Go."), look)

    async def call_position():
        events = await runtime.history("r")
        return next((e.seq for e in events if e.kind == "ToolCallRequested"), None)

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await until(lambda: world.reads)
    await until(call_position)
    if not finishes:
        await runtime.abandon("r")
    line.open.set()
    await driving
    assert (await runtime.fork("r", await call_position())).state == "completed"
    spent = [(run.cost_usd, run.steps) for run in await runtime.list()]
    assert spent == ([(1, 1), (0, 0)] if finishes else [(10, 1), (1, 1)])


CASES = {
    "under a limit": (PRICED | {"budgets": Budgets(max_cost_usd=100)}, (10, 0), (21, 0)),
    "priced": (PRICED, (10, 0), (21, 0)),
    "unpriced": ({}, (0, 1), (0, 3)),
}
each_case = pytest.mark.parametrize(("options", "once", "in_all"), CASES.values(), ids=CASES)


@each_case
async def test_a_call_is_charged_when_its_run_is_abandoned(runtime, options, once, in_all):
    line = Line()
    driving = asyncio.create_task(runtime.start(agent_of(line, **options), "Go.", run_id="r"))
    await until(lambda: line.asked)
    assert figures(await runtime.info("r")) == (0, 0)  # It may yet finish.
    assert figures(await runtime.abandon("r")) == figures(await driving) == once
    assert [figures(run) for run in await runtime.list()] == [once]
    assert not (await runtime.verify()).damaged


@each_case
async def test_every_attempt_that_lost_its_driver_is_charged(
    runtime, reopen, options, once, in_all
):
    line = Line()
    agent = agent_of(line, **options)
    await cut_off(reopen, agent, line, lambda closing: closing.start(agent, "Go.", run_id="r"))
    assert figures(await runtime.info("r")) == once
    await cut_off(reopen, agent, line, lambda closing: closing.recover("r"))
    line.open.set()
    async with reopen(agents=[agent]) as last:
        run = await last.recover("r")
    assert (run.output, figures(run), line.asked) == ("Done.", in_all, 3)


async def test_a_call_that_is_always_cut_off_is_not_paid_for_forever(runtime, reopen):
    line = Line()
    agent = agent_of(line, **PRICED)
    await runtime.start(agent, "Go.", run_id="r", detach=True)
    for _ in range(5):
        await cut_off(reopen, agent, line, lambda closing: closing.recover("r"))
    line.open.set()
    await runtime.work(once=True)
    run = await runtime.get("r")
    assert ("cut off 5 times" in run.error, figures(run)) == (True, (50, 0))
    assert (await runtime.recover("r")).output == "Done."


@pytest.mark.parametrize(
    ("billed", "options", "expected"),
    [(True, PRICED, (10, 0)), (True, {}, (0, 1)), (False, PRICED, (0, 0)), (False, {}, (0, 0))],
)
async def test_a_failed_attempt_is_free_only_if_it_was_turned_away(
    runtime, billed, options, expected
):
    run = await runtime.start(agent_of([ModelError("no", billed=billed)], **options), "Go.")
    assert figures(run) == expected
