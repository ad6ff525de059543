"""A repeated id gives the same run only for the same request, and labels stay with their run."""

import asyncio

import pytest
from world import until

from salvor_core import Agent, Runtime, flow, tool
from salvor_core.runtime import RunIdTaken
from salvor_core.specs import StoreUnavailable
from salvor_core.testing import ScriptedModel
from salvor_core.values import InvalidValue
from salvor_plugins.memory import MemoryStore

A, B = {"customer": "A"}, {"customer": "B"}


def chat(name="chat", prompt="Help."):
    return Agent("m", prompt, name=name, client=ScriptedModel(["One.", "Two.", "Three."]))


@pytest.mark.parametrize(
    ("first", "second"), [(A, B), (A, None), (None, A), (A, {}), (A, A | {"desk": "eu"})]
)
async def test_a_repeated_id_with_other_labels_is_refused(runtime, first, second):
    agent = chat()
    run = await runtime.start(agent, "Hi.", run_id="r", labels=first)
    with pytest.raises(RunIdTaken, match="other labels"):
        await runtime.start(agent, "Hi.", run_id="r", labels=second)
    assert (await runtime.start(agent, "Hi.", run_id="r", labels=first or {})).id == run.id


async def test_a_repeated_id_is_bound_to_the_agents_name(runtime):
    await runtime.start(chat(), "Hi.", run_id="r")
    for other in (chat("other"), chat(None)):
        assert other.hash == chat().hash
        with pytest.raises(RunIdTaken, match="another program"):
            await runtime.start(other, "Hi.", run_id="r")
    assert (await runtime.start(chat(prompt="Newer."), "Hi.", run_id="r")).output == "One."


async def test_a_follow_up_may_add_labels_but_not_change_or_drop_them(runtime):
    agent = chat()
    first = await runtime.start(agent, "Hi.", labels=A)
    with pytest.raises(InvalidValue, match="cannot change a label"):
        await runtime.start(agent, "More.", after=first.id, labels=B)
    for labels in ({"desk": "eu"}, A | {"desk": "eu"}):
        second = await runtime.start(agent, "More.", after=first.id, labels=labels, run_id="2")
        assert second.labels == A | {"desk": "eu"}
    with pytest.raises(RunIdTaken, match="other labels"):
        await runtime.start(agent, "More.", after=first.id, run_id="2")
    for labels in (None, {}, A):
        third = await runtime.start(agent, "Bye.", after="2", labels=labels, run_id="3")
        assert (third.output, third.labels) == ("Three.", second.labels)


@pytest.mark.parametrize("detach", [False, True])
async def test_identical_starts_that_race_give_one_run(reopen, detach):
    agent = chat()
    async with reopen(agents=[agent]) as one, reopen(agents=[agent]) as two:
        two.work_in_background()
        for n in range(20):
            starts = (r.start(agent, "Hi.", run_id=f"r{n}", detach=detach) for r in (one, two) * 2)
            [run_id] = {run.id for run in await asyncio.gather(*starts)}
            assert (await one.wait(run_id)).output == "One."
    assert len(agent.client.requests) == 20


async def test_a_start_does_not_take_its_twins_first_commit_for_its_own(clock):
    """On a clock that stands still, the two commits are the same bytes."""
    paid, go, store = [], asyncio.Event(), MemoryStore()

    @tool
    async def pay():
        paid.append(1)
        await go.wait()

    @flow
    async def main(ctx):
        await ctx.call(pay)

    flaky, tries = store.another_driver(), []
    append = flaky.append

    async def fail_once(commits):
        tries.append(commits)
        if len(tries) == 1:
            raise StoreUnavailable("down")
        try:
            return await append(commits)
        finally:
            go.set()

    flaky.append, flaky.append_now = fail_once, lambda _: None
    async with Runtime.open(store, clock=clock) as one, Runtime.open(flaky, clock=clock) as two:
        first = asyncio.create_task(one.start(main, run_id="r"))
        await until(lambda: paid)
        assert (await two.start(main, run_id="r")).state == (await first).state == "completed"
    assert paid == [1]
