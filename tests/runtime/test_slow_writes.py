"""A write that is slow, or whose driver is cut off, happens once."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from world import Crash, kinds, until

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Runtime,
    StoreError,
    ToolCall,
    ToolError,
    WrongState,
    flow,
    tool,
)
from salvor_core.context import threads
from salvor_core.journal import committer
from salvor_core.specs import StoreUnavailable
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.memory import MemoryStore


class Bank:
    """Loses the reply to the first request, which lands only when the test says so."""

    def __init__(self, clock, trouble=ConnectionError):
        self.requests, self.paid, self.asked = 0, [], []

        @tool
        async def pay() -> str:
            self.requests += 1
            if self.requests == 1:
                raise trouble
            self.paid.append("second")
            return "paid"

        @pay.reconcile
        async def find():
            self.asked.append(clock.now())
            return "found" if self.paid else NOT_PERFORMED

        @flow
        async def main(ctx):
            return await ctx.call(pay)

        self.pay, self.main = pay, main


async def pass_time(runtime, clock, seconds):
    for _ in range(seconds):
        clock.advance(1)
        await runtime.work(once=True)


async def test_a_write_that_lands_late_is_found_and_holds_no_worker_meanwhile(runtime, clock):
    bank = Bank(clock)
    run = await runtime.start(bank.main)
    assert (run.state, run.driven) == ("needs_reconciliation", False)
    assert "2030-01-01T00:05:00Z" in run.error and "recover" in run.error
    await pass_time(runtime, clock, 4)
    bank.paid.append("first")
    await pass_time(runtime, clock, 2)
    assert ((await runtime.get(run.id)).output, bank.paid) == ("found", ["first"])


async def test_a_lost_write_is_made_again_after_five_minutes_of_asking(runtime, clock):
    bank = Bank(clock)
    run = await runtime.start(bank.main)
    await pass_time(runtime, clock, 299)
    pauses = [later - earlier for earlier, later in zip(bank.asked, bank.asked[1:], strict=False)]
    assert (bank.requests, pauses, 8 < len(pauses) < 20) == (1, sorted(pauses), True)
    assert (await kinds(runtime, run)).count("ToolCallInDoubt") == 2
    await pass_time(runtime, clock, 2)
    assert ((await runtime.get(run.id)).output, bank.paid) == ("paid", ["second"])


async def test_the_time_counts_from_when_the_stop_was_first_known(reopen, clock):
    bank = Bank(clock, Crash)
    async with reopen() as runtime:
        with pytest.raises(Crash):
            await runtime.start(bank.main, run_id="r")
    for seconds, requests in [(3600, 1), (200, 1), (99, 1), (1, 2)]:
        clock.advance(seconds)
        async with reopen(flows=[bank.main]) as runtime:
            await runtime.recover("r")
        assert bank.requests == requests


async def test_a_reconcile_that_raises_is_asked_again_by_a_worker(runtime, clock):
    bank, answers = Bank(clock), [OSError("down"), OSError("down"), "found"]

    @bank.pay.reconcile
    async def find():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    run = await runtime.start(bank.main)
    await pass_time(runtime, clock, 5)
    assert (await runtime.get(run.id)).output == "found"


@pytest.mark.parametrize("missing", [None, False, [], {}, ""])
async def test_a_reconcile_that_returns_nothing_has_not_found_the_write(runtime, clock, missing):
    bank = Bank(clock)
    bank.pay.reconcile(lambda: missing)
    run = await runtime.start(bank.main)
    assert (run.state, "Return NOT_PERFORMED" in run.error) == ("needs_reconciliation", True)


async def test_a_verdict_sent_twice_does_not_settle_the_next_doubt(runtime):
    sent = []

    @tool
    async def pay():
        sent.append(1)
        raise ConnectionError

    run = await runtime.start(flow(lambda ctx: ctx.call(pay), name="main"))
    await runtime.resolve(run.id, performed=False)
    run = await runtime.recover(run.id)
    with pytest.raises(WrongState, match=f"by seq: {run.doubts[0].seq}"):
        await runtime.resolve(run.id, performed=False)
    await runtime.resolve(run.id, output="found", seq=run.doubts[0].seq)
    assert ((await runtime.recover(run.id)).output, sent) == ("found", [1, 1])


async def test_a_thread_that_outlives_its_runtime_keeps_the_write_in_doubt(reopen, clock):
    begun, go = threading.Event(), threading.Event()

    @tool
    async def pay():
        await asyncio.to_thread(lambda: begun.set() or go.wait(60))

    pay.reconcile(lambda: NOT_PERFORMED)
    main = flow(lambda ctx: ctx.call(pay), name="main")
    async with reopen(shutdown_grace=0) as runtime:
        driving = asyncio.create_task(runtime.start(main, run_id="r"))
        await asyncio.to_thread(begun.wait)
    await asyncio.gather(driving, return_exceptions=True)
    async with reopen(flows=[main]) as runtime:
        error = (await runtime.recover("r")).error
    go.set()
    assert "may still be running" in error


def blocking_wrapper(function):
    return functools.wraps(function)(lambda: asyncio.run(function()))


def shapes(block):
    async def on_a_thread():
        return await asyncio.to_thread(block)

    async def on_anyios_thread():
        from anyio import to_thread

        return await to_thread.run_sync(block)

    async def blocks_its_own_loop():
        return block()

    async def on_an_executor():
        return await asyncio.get_running_loop().run_in_executor(None, block)

    async def on_a_pool_of_its_own():
        return await asyncio.wrap_future(ThreadPoolExecutor(1).submit(block))

    async def gathered():
        return await asyncio.gather(asyncio.to_thread(block))

    async def deaf():
        work = asyncio.get_running_loop().run_in_executor(None, block)
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(work)

    return {
        "def": block,
        "lambda": lambda: block(),
        "asyncio.run": blocking_wrapper(blocks_its_own_loop),
        "asyncio.to_thread": on_a_thread,
        "anyio.to_thread": on_anyios_thread,
        "run_in_executor": on_an_executor,
        "submit": on_a_pool_of_its_own,
        "gather": gathered,
        "deaf to cancellation": deaf,
    }


@pytest.mark.parametrize("shape", shapes(None))
async def test_code_that_outlives_its_timeout_is_given_up_and_tracked(runtime, clock, shape):
    begun, go, paid = threading.Event(), threading.Event(), []

    def block():
        begun.set()
        go.wait(60)
        paid.append(1)

    pay = tool(shapes(block)[shape], name="pay", timeout=0.5)
    pay.reconcile(lambda: "found" if paid else NOT_PERFORMED)

    @flow
    async def main(ctx):
        return await ctx.call(pay)

    run = await runtime.start(main)
    assert begun.is_set() and "timed out" in run.error
    clock.advance(3600)
    assert "may still be running" in (await runtime.recover(run.id)).error
    with pytest.raises(WrongState, match="still running"):
        await runtime.resolve(run.id, performed=False)
    go.set()

    async def told():
        await runtime.work(once=True)  # The clock stands still, so only a message makes it due.
        return (await runtime.get(run.id)).output

    await until(told)
    assert paid == [1]


@pytest.mark.parametrize("role", ["approval", "reconcile"])
async def test_a_function_beside_a_tool_obeys_its_timeout(runtime, role):
    go = threading.Event()

    @tool(timeout=0.05, approval=role == "approval" and (lambda: not go.wait(60)))
    async def pay():
        raise ConnectionError

    pay.reconcile(lambda: go.wait(60))

    @flow
    async def main(ctx):
        await ctx.call(pay)

    run = await runtime.start(main)
    go.set()
    assert "timed out" in (run.waits[0].reason if role == "approval" else run.error)


async def test_a_write_that_waits_for_a_thread_does_not_start_once_abandoned(runtime, monkeypatch):
    monkeypatch.setattr(threads, "MAX_THREADS", 1)
    go, begun = threading.Event(), []

    @tool
    def pay(n: int):
        begun.append(n)
        go.wait(60)

    @flow
    async def main(ctx):
        await ctx.map(lambda c, n: c.call(pay, n), [0, 1])

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await until(lambda: begun)
    await runtime.abandon("r")
    go.set()
    assert ((await driving).doubts, begun) == ([], [0])


class Unreachable(MemoryStore):
    error, tries = None, 0

    def append_now(self, commits):
        return None

    async def append(self, commits):
        self._fail()
        return await super().append(commits)

    async def post(self, run_id, message):
        self._fail()
        return await super().post(run_id, message)

    def _fail(self):
        self.tries += bool(self.error)
        if self.error:
            raise self.error("no connection")


def cut_off_in_a_write(store, error, paid):
    @tool
    async def pay(n: int):
        paid.append(n)
        store.error = error if n == 0 else None
        return f"receipt {n}"

    @flow
    async def main(ctx):
        return [await ctx.call(pay, n) for n in (0, 1)]

    return main


async def test_a_driver_keeps_its_result_through_an_outage_of_any_length(monkeypatch):
    monkeypatch.setattr(committer, "_OUTAGE_TIMEOUT", 0)
    store, paid = Unreachable(), []
    async with Runtime.open(store) as runtime:
        main = cut_off_in_a_write(store, StoreUnavailable, paid)
        driving = asyncio.create_task(runtime.start(main))
        await until(lambda: store.tries > 4)
        assert paid == [0]
        store.error = None
        assert (await driving).output == ["receipt 0", "receipt 1"]


async def test_a_result_that_the_store_refused_is_delivered_once_it_works():
    store, paid = Unreachable(), []
    async with Runtime.open(store) as runtime:
        with pytest.raises(StoreError, match="could not be written"):
            await runtime.start(cut_off_in_a_write(store, StoreError, paid), run_id="r")
        store.error = None
        assert ((await runtime.recover("r")).output, paid) == (["receipt 0", "receipt 1"], [0, 1])


@pytest.mark.parametrize(("trouble", "keys"), [(TimeoutError, 2), (ToolError, 3)])
async def test_a_call_that_may_have_happened_is_repeated_under_its_key(runtime, trouble, keys):
    seen = []

    @tool(effect="idempotent", retries=0, approval=True)
    async def refund(cents: int, call: ToolCall):
        seen.append(call.idempotency_key)
        if len(seen) == 1:
            raise trouble

    script = ScriptedModel([*[calls("refund", cents=5)] * 3, "Done."])
    run = await runtime.start(Agent("m", tools=[refund], client=script), "Refund twice.")
    while run.waits:  # Each approval makes a new drive, which has only the log to go by.
        run = await runtime.resume(run.id, {"approved": True}, wait=run.waits[0].id)
    assert (len(seen), len(set(seen)), seen[2] in seen[:2]) == (3, keys, False)
