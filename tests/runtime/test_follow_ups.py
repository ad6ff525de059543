"""A message that follows `abandon` waits for the open write, and the model is told the truth."""

import asyncio

import pytest
from world import until

from salvor_core import NOT_PERFORMED, Agent, tool
from salvor_core.testing import ScriptedModel, calls


class Desk:
    """Its model makes a refund again whenever it is told of an error."""

    def __init__(self, trouble=None, reconciles=False, delegates=False, effect="write"):
        self.begun, self.bank, self.go = 0, [], asyncio.Event()

        @tool(effect=effect)
        async def refund(order: str) -> str:
            self.begun += 1
            if self.begun == 1 and trouble:
                raise trouble
            await self.go.wait()
            self.bank.append(order)
            return "refunded"

        def reply(request):
            last = request["messages"][-1]["content"]
            if isinstance(last, str) or last[0].get("is_error"):
                return (
                    calls("clerk", input="A1")
                    if request.get("system")
                    else calls("refund", order="A1")
                )
            return last[0]["content"]

        if reconciles:
            refund.reconcile(lambda: "found" if self.bank else NOT_PERFORMED)
        self.model = ScriptedModel(reply)
        self.agent = Agent("m", name="clerk", tools=[refund], client=self.model)
        if delegates:
            tools = [self.agent.as_tool()]
            self.agent = Agent("m", "Delegate.", name="desk", tools=tools, client=self.model)

    async def stopped(self, runtime):
        self.driving = asyncio.create_task(runtime.start(self.agent, "Refund.", run_id="one"))
        await until(lambda: self.begun)
        await runtime.abandon("one")


@pytest.mark.parametrize("delegates", [False, True])
@pytest.mark.parametrize("detach", [False, True])
async def test_a_follow_up_waits_for_a_write_under_way(reopen, detach, delegates):
    desk = Desk(delegates=delegates)
    async with reopen(agents=[desk.agent]) as runtime, reopen(agents=[desk.agent]) as other:
        await desk.stopped(runtime)
        asked = len(desk.model.requests)
        following = asyncio.create_task(
            other.start(desk.agent, "Go on.", after="one", detach=detach)
        )
        other.work_in_background()
        await asyncio.wait([desk.driving], timeout=0.2)
        assert len(desk.model.requests) == asked
        desk.go.set()
        await desk.driving
        run = await following
        assert "refunded" in "".join([item.text async for item in other.stream_text(run.id)])
        assert "Suspended" not in [event.kind for event in await other.history(run.id)]
        assert ("refunded" in (await other.get(run.id)).output, desk.bank) == (True, ["A1"])
        assert (await runtime.recover(run.id)).state == "completed"


@pytest.mark.parametrize("lands", [False, True])
async def test_reconcile_is_asked_on_behalf_of_the_abandoned_run(reopen, clock, lands):
    desk = Desk(ConnectionError, reconciles=True)
    desk.go.set()
    async with reopen() as runtime:
        await runtime.start(desk.agent, "Refund.", run_id="one")
        await runtime.abandon("one")
    async with reopen() as runtime:
        run = await runtime.start(desk.agent, "Go on.", after="one")
        assert (run.waits[0].kind, "`refund`" in run.waits[0].reason) == ("claim", True)
        desk.bank += ["A1"] * lands
        clock.advance(2 if lands else 301)
        await runtime.work(once=True)
        run = await runtime.get(run.id)
        assert (run.output, desk.bank) == ("found" if lands else "refunded", ["A1"])
        assert (await runtime.get("one")).doubts == []
        assert (await runtime.verify()).ok


async def test_abandoning_the_follow_up_too_does_not_get_round_the_wait(runtime):
    desk = Desk(ConnectionError)
    await runtime.start(desk.agent, "Refund.", run_id="one")
    await runtime.abandon("one")
    await runtime.start(desk.agent, "Go on.", run_id="two", after="one")
    await runtime.abandon("two")
    assert "unknown" in str(await runtime.messages("two"))
    run = await runtime.start(desk.agent, "Hello?", after="two")
    assert run.waits[0].value == {"run_id": (await runtime.get("one")).id}
    await runtime.resolve("one", "refunded by hand")
    assert ((await runtime.recover(run.id)).output, desk.begun) == ("refunded by hand", 1)
    said = desk.model.requests[-1]["messages"][-1]["content"]
    assert [block["text"] for block in said[1:]] == ["Go on.", "Hello?"]


async def test_resolve_wakes_a_conversation_that_was_stopped_twice(runtime):
    desk = Desk(ConnectionError)
    await runtime.start(desk.agent, "Refund.", run_id="one")
    await runtime.abandon("one")
    await runtime.start(desk.agent, "Go on.", run_id="two", after="one")
    await runtime.abandon("two")
    run = await runtime.start(desk.agent, "Hello?", after="two")
    runtime.work_in_background()
    await runtime.resolve("one", "refunded by hand")
    assert ((await runtime.wait(run.id)).output, desk.begun) == ("refunded by hand", 1)


async def test_a_follow_up_that_waits_in_place_can_be_stopped(runtime):
    desk = Desk()
    await desk.stopped(runtime)
    two = await runtime.start(desk.agent, "Go on.", after="one", detach=True)
    runtime.work_in_background()
    while not (await runtime.info(two.id)).driven:
        await asyncio.sleep(0.01)
    assert (await runtime.abandon(two.id)).state == "abandoned"
    three = await runtime.start(desk.agent, "Hello?", after=two.id, detach=True)
    desk.go.set()
    assert ((await runtime.wait(three.id)).output, desk.bank) == ("refunded", ["A1"])
    await desk.driving


async def test_a_stopped_sub_agents_open_call_is_listed(runtime):
    desk = Desk(ConnectionError, delegates=True)
    await runtime.start(desk.agent, "Refund.", run_id="one")
    await runtime.abandon("one")
    told = (await runtime.messages("one"))[-1]["content"][0]["content"]
    assert "may or may not have happened:\n- `refund`" in told


@pytest.mark.parametrize("delegates", [False, True])
async def test_an_idempotent_call_under_way_is_waited_for_like_a_write(runtime, delegates):
    desk = Desk(delegates=delegates, effect="idempotent")
    await desk.stopped(runtime)
    run = await runtime.start(desk.agent, "Go on.", after="one", detach=True)
    runtime.work_in_background()
    desk.go.set()
    await desk.driving
    assert "refunded" in (await runtime.wait(run.id)).output
    assert (desk.begun, desk.bank) == (1, ["A1"]) and await runtime.verify()


async def test_an_idempotent_call_that_was_cut_off_holds_the_follow_up_until_resolved(reopen):
    desk = Desk(effect="idempotent")
    async with reopen(shutdown_grace=0) as runtime:
        await desk.stopped(runtime)
    await asyncio.wait([desk.driving])
    async with reopen() as runtime:
        run = await runtime.start(desk.agent, "Go on.", after="one")
        assert (run.waits[0].kind, (await runtime.get("one")).doubts[0].tool) == ("claim", "refund")
        await runtime.resolve("one", "refunded by hand")
        assert ((await runtime.recover(run.id)).output, desk.begun) == ("refunded by hand", 1)
        assert await runtime.verify()
