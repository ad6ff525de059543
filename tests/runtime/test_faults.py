"""A store that fails, cancellation at every await, and a clock that jumps."""

import asyncio
import itertools
from datetime import timedelta

import pytest
from world import kinds

from salvor_core import NOT_PERFORMED, Agent, Expired, Runtime, StoreError, ToolCall, flow, tool
from salvor_core.log import check_log
from salvor_core.specs import StoreUnavailable
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.memory import MemoryStore


class Faulty(MemoryStore):
    """Fails the appends whose numbers are in `at`, before or after they land."""

    def __init__(self, at=(), lands=False, error=StoreError):
        super().__init__()
        self.at, self.lands, self.error, self.appends = at, lands, error, 0

    def append_now(self, commits):
        return None

    async def append(self, commits):
        await asyncio.sleep(0)
        self.appends += 1
        failing = self.appends in self.at
        results = await super().append(commits) if self.lands or not failing else None
        if failing:
            raise self.error("disk I/O error")
        return results


def program(ledger):
    @tool(settle_after=1)
    async def pay(n: int, call: ToolCall):
        await asyncio.sleep(0)
        ledger.append(n)
        await asyncio.sleep(0)
        return n

    pay.reconcile(lambda n: n if n in ledger else NOT_PERFORMED)
    agent = Agent("m", tools=[pay], client=ScriptedModel([calls("pay", n=9), "done"]))

    async def item(ctx, n):
        await ctx.sleep(1)
        return (await ctx.tool_call(pay, {"n": n})).output

    @flow
    async def main(ctx):
        await ctx.tool_call(pay, {"n": 0})
        return [await ctx.map(item, [1, 2, 3], concurrency=2), await ctx.run(agent, "go")]

    return main


async def finish(runtime, main, ledger):
    run = await runtime.start(main, run_id="r")
    assert (run.output, sorted(ledger)) == ([[1, 2, 3], "done"], [0, 1, 2, 3, 9])
    check_log(await runtime.history("r"))


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("error", [StoreError, StoreUnavailable])
async def test_a_commit_that_reports_failure_is_retried_and_the_tool_is_not(clock, lands, error):
    for number in itertools.count(1):
        store, ledger = Faulty({number}, lands, error), []
        async with Runtime.open(store, clock=clock) as runtime:
            await finish(runtime, program(ledger), ledger)
            assert (await kinds(runtime, await runtime.get("r"))).count("ToolCallCompleted") == 5
        if store.appends < number:
            break
    assert number > 10


@pytest.mark.parametrize("lands", [False, True])
async def test_a_store_that_keeps_failing_gives_a_clear_error_and_the_run_recovers(clock, lands):
    for number in itertools.count(1):
        store, ledger = Faulty(range(number, 10**6), lands), []
        async with Runtime.open(store, clock=clock) as runtime:
            main = program(ledger)
            try:
                await runtime.start(main, run_id="r")
                break
            except StoreError as error:
                assert "could not be written: disk I/O error" in str(error)
            store.at = ()
            await finish(runtime, main, ledger)
    assert number > 10


async def test_a_wait_whose_commit_landed_but_reported_failure_exists_once_and_fires(clock):
    @flow
    async def main(ctx):
        with pytest.raises(Expired):
            await ctx.ask("Approve?", timeout=60)

    async with Runtime.open(Faulty({2}, lands=True), clock=clock) as runtime:
        run = await runtime.start(main)
        assert (await kinds(runtime, run), run.waits[0].deadline is not None) == (
            ["FlowRunStarted", "Suspended"],
            True,
        )
        clock.advance(61)
        await runtime.work(once=True)
        assert (await runtime.get(run.id)).state == "completed"


@pytest.mark.parametrize("victim", ["the caller", "every task"])
async def test_cancellation_at_every_await_leaves_a_run_that_recovers(clock, victim):
    for turns in itertools.count():
        store, ledger = Faulty(), []
        main = program(ledger)
        async with Runtime.open(store, clock=clock) as runtime:
            before = asyncio.all_tasks()
            caller = asyncio.create_task(runtime.start(main, run_id="r"))
            for _ in range(turns):
                await asyncio.sleep(0)
            if caller.done():
                break
            victims = [caller] if victim == "the caller" else asyncio.all_tasks() - before
            for task in victims:
                task.cancel()
            await asyncio.wait(victims)
        async with Runtime.open(store, clock=clock) as runtime:
            await finish(runtime, main, ledger)
            settled = [e for e in await runtime.history("r") if "settled_by" in e.payload]
            assert victim != "the caller" or not settled  # No write was ever put in doubt.
    assert turns > 30


@pytest.mark.parametrize("days", [-400, 400])
async def test_a_clock_that_jumps_harms_no_run(runtime, clock, days):
    jump = tool(name="jump")(lambda: clock.advance(timedelta(days=days)))

    @flow
    async def main(ctx):
        start = await ctx.now()
        await ctx.gather(lambda c: c.sleep(3600), lambda c: c.tool_call(jump))
        return (await ctx.now()) - start >= timedelta(hours=1)

    run = await runtime.start(main)
    clock.advance(timedelta(days=401))
    await runtime.work(once=True)
    assert (await runtime.recover(run.id)).output is True


async def test_a_store_that_keeps_failing_on_mail_with_no_effect_gives_an_error(clock):
    @flow
    async def main(ctx):
        return await ctx.ask("Go on?")

    async with Runtime.open(store := Faulty(), clock=clock) as runtime:
        run = await runtime.start(main)
        await store.post(run.id, b'{"verb": "answer", "wait": 99, "input": 1, "at": 0}')
        store.at = range(store.appends + 1, store.appends + 50)
        with pytest.raises(StoreError, match="could not be written"):
            await runtime.recover(run.id)
        store.at = ()
        assert (await runtime.resume(run.id, "yes")).output == "yes"


async def test_a_release_that_consumed_mail_and_lost_its_reply_is_no_lost_ownership():
    class LosesOneReply(MemoryStore):
        armed = False

        def append_now(self, commits):
            results = super().append_now(commits)
            if self.armed and commits[0].release and commits[0].mail:
                self.armed = False
                raise StoreUnavailable("the reply was lost")
            return results

    @flow
    async def main(ctx):
        await ctx.ask("one?")
        await ctx.ask("two?")

    store = LosesOneReply()
    async with Runtime.open(store) as runtime:
        run = await runtime.start(main)
        wait = run.waits[0].id
        await runtime.resume(run.id, True)
        # A second click on the same button, whose letter was posted just after the release.
        await store.post(run.id, b'{"verb":"answer","wait":%d,"input":true,"at":0}' % wait)
        store.armed = True
        assert (await runtime.recover(run.id)).state == "suspended"
