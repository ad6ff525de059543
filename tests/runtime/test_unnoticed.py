"""`ctx.call` and `ctx.read`, and the ways in which a failure or a slip could go unnoticed."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from salvor_core import (
    ContextError,
    GraphBuilder,
    Runtime,
    ToolCall,
    ToolError,
    ToolFailed,
    flow,
    run_sync,
    tool,
)
from salvor_core.context.scheduling import deadlocks


@dataclass
class Receipt:
    invoice: str
    amount: Decimal


class Shop:
    def __init__(self):
        self.ledger, self.down = [], True

        @tool
        async def charge():
            if self.down:
                raise ToolError("card declined")
            self.ledger.append("charged")

        @tool
        def ship():
            self.ledger.append("shipped")

        self.charge, self.ship = charge, ship


@pytest.fixture
def shop():
    return Shop()


async def test_call_takes_pythons_arguments_and_returns_the_declared_type(runtime):
    @tool
    def pay(invoice: str, call: ToolCall, cents: int = 1) -> Receipt:
        return Receipt(invoice, Decimal(cents) / 100)

    @flow
    async def main(ctx):
        receipts = [await ctx.call(pay, "I-7", cents=500), await ctx.call(pay, "I-7", 500)]
        assert receipts == [Receipt("I-7", Decimal(5))] * 2
        return await ctx.ask("Done?")

    assert (await runtime.resume((await runtime.start(main)).id, 1)).output == 1


async def test_a_misspelt_argument_parks_the_run_until_the_code_is_put_right(reopen):
    cleared = []

    @tool
    async def clear(folder: str, dry_run: bool = False):
        cleared.append(dry_run)

    def version(**arguments):
        return flow(lambda ctx: ctx.call(clear, "drafts", **arguments), name="main")

    async with reopen() as runtime:
        run = await runtime.start(version(preview=True))
    assert "preview" in run.error and not cleared
    async with reopen(flows=[version(dry_run=True)]) as runtime:
        assert ((await runtime.resume(run.id)).state, cleared) == ("completed", [True])


async def test_a_write_that_happened_is_not_caught_as_a_failure(runtime, shop):
    @tool
    async def pay() -> Receipt:
        return "OK"

    @flow
    async def main(ctx):
        try:
            return (await ctx.call(pay)).invoice
        except ToolFailed:
            await ctx.call(shop.ship)

    run = await runtime.start(main)
    for output in ("still not one", Receipt("I-7", Decimal(1))):
        assert "The write did happen" in run.error
        await runtime.resolve(run.id, output)
        run = await runtime.recover(run.id)
    assert (run.output, shop.ledger) == ("I-7", [])


async def test_read_records_any_function(runtime):
    rates = [Decimal("1.1"), Decimal("9")]

    def fetch_rate(currency) -> Decimal:
        return rates.pop(0)

    @flow
    async def main(ctx):
        rate = await ctx.read("rate", fetch_rate, object())
        later = await ctx.read("later", lambda: asyncio.sleep(0, "awaited"))
        await ctx.ask("Go on?")
        return [str(rate * 2), later]

    assert (await runtime.resume((await runtime.start(main)).id, 1)).output == ["2.2", "awaited"]


async def test_a_read_may_call_a_read_tool_but_no_write(runtime, shop):
    look = tool(lambda: "seen", name="look", effect="read")

    @flow
    async def main(ctx):
        assert await ctx.read("look", lambda: look()) == "seen"
        await ctx.read("sneak", lambda: shop.ship())

    run = await runtime.start(main)
    assert "ctx.call(ship, ...)" in run.error and not shop.ledger


async def test_a_wrapper_does_not_skip_an_approval(runtime, shop):
    guarded = tool(shop.ship, approval=True)
    wrapper = tool(lambda: guarded(), name="wrapper")
    run = await runtime.start(flow(lambda ctx: ctx.call(wrapper), name="main"))
    assert "needs approval" in run.error and not shop.ledger


@pytest.mark.parametrize("where", ["root", "branch", "thread", "executor", "pool", "caught"])
async def test_calling_a_tool_directly_is_refused_with_the_line_to_write(runtime, shop, where):
    async def direct(ctx):
        if where == "thread":
            return await asyncio.to_thread(shop.ship)
        if where == "executor":
            return await asyncio.get_running_loop().run_in_executor(None, shop.ship)
        if where == "pool":
            with ThreadPoolExecutor() as pool:
                return pool.submit(shop.ship).result()
        try:
            shop.ship()
        except Exception:
            assert where == "caught"
        return None

    @flow
    async def main(ctx):
        await (ctx.gather(direct) if where == "branch" else direct(ctx))

    with pytest.raises(ContextError, match=r"await ctx\.call\(ship, \.\.\.\)"):
        await runtime.start(main)
    assert not shop.ledger
    shop.ship()  # As a test does.


IGNORING = {
    "a call": lambda ctx, charge: ctx.tool_call(charge),
    "a branch": lambda ctx, charge: ctx.gather(lambda c: c.tool_call(charge)),
    "a tuple": lambda ctx, charge: ctx.gather(lambda c: pair(c, charge)),
    "a branch's end": lambda ctx, charge: ctx.gather(lambda c: drop(c, charge)),
    "a child's end": lambda ctx, charge: ctx.run(flow(lambda c: drop(c, charge), name="child")),
}


async def pair(ctx, charge):
    return "order", await ctx.tool_call(charge)


async def drop(ctx, charge):
    await ctx.tool_call(charge)


@pytest.mark.parametrize("then", ["ships", "ends"])
@pytest.mark.parametrize("way", IGNORING)
async def test_a_failure_that_nobody_examined_parks_the_run(runtime, shop, way, then):
    @flow
    async def main(ctx):
        await IGNORING[way](ctx, shop.charge)
        if then == "ships":
            await ctx.call(shop.ship)

    run = await runtime.start(main)
    assert ("card declined" in run.error, run.state, shop.ledger) == (True, "suspended", [])
    shop.down = False
    assert (await runtime.resume(run.id)).state == "completed"
    assert shop.ledger == ["charged", "shipped"][: 1 + (then == "ships")]


async def test_a_refusal_that_nobody_examined_stops_what_follows(runtime, shop):
    @flow
    async def main(ctx):
        await ctx.tool_call(tool(shop.charge, approval=True))
        await ctx.call(shop.ship)

    run = await runtime.resume((await runtime.start(main)).id, {"approved": False})
    assert "not approved" in run.error and not shop.ledger


@pytest.mark.parametrize("slip", ["true Result", "true coroutine", "no await"])
async def test_a_check_cannot_be_skipped_by_a_slip(runtime, shop, slip):
    is_allowed = tool(lambda: False, name="is_allowed", effect="read")

    @flow
    async def main(ctx):
        if slip == "no await":
            ctx.call(shop.charge)
        elif not (await ctx.tool_call(is_allowed) if "Result" in slip else ctx.call(is_allowed)):
            return
        await ctx.call(shop.ship)

    with pytest.raises(ContextError, match="await"):
        await runtime.start(main)
    assert not shop.ledger


@pytest.mark.parametrize("in_branch", [False, True])
async def test_a_failure_after_a_finally_ends_the_run(runtime, shop, in_branch):
    async def order(ctx):
        try:
            await ctx.call(shop.charge)
        finally:
            await ctx.call(shop.ship)

    run = await runtime.start(flow(lambda c: c.gather(order) if in_branch else order(c), name="f"))
    assert (run.state, run.error) == ("failed", "tool `charge` failed: card declined")
    assert await runtime.items(run.id) == []  # It replays.


async def test_an_expiry_that_nothing_catches_ends_the_run(runtime, clock):
    run = await runtime.start(flow(lambda ctx: ctx.ask("Pay?", timeout=60), name="main"))
    clock.advance(61)
    run = await runtime.recover(run.id)
    assert (run.state, "nothing came by" in run.error) == ("failed", True)


@pytest.mark.parametrize("through", ["semaphore", "events", "polling"])
async def test_lanes_that_wait_on_each_other_are_reported(monkeypatch, through):
    monkeypatch.setattr(deadlocks, "_TIMEOUT", 1)

    @flow
    async def main(ctx):
        limit, done = asyncio.Semaphore(1), [asyncio.Event(), asyncio.Event()]

        async def item(c, n):
            while through == "polling" and n and not done[0].is_set():
                await asyncio.sleep(0.01)
            if through == "events":
                await done[1 - n].wait()
            async with limit:
                await c.ask("Go on?")
            done[n].set()

        await ctx.map(item, [0, 1])

    async with Runtime.open("memory://") as runtime:
        with pytest.raises(ContextError, match="wait for each other"):
            await runtime.start(main, run_id="r")
        assert "concurrency=" in (await runtime.get("r")).held


async def test_lanes_behind_another_runs_slow_call_are_left_to_wait(monkeypatch):
    monkeypatch.setattr(deadlocks, "_TIMEOUT", 1)
    limit, pauses = asyncio.Semaphore(1), [2.5]

    @tool
    async def slow():
        await asyncio.sleep(pauses.pop() if pauses else 0)

    async def item(ctx, _):
        async with limit:
            await ctx.call(slow)

    main = flow(lambda ctx: ctx.map(item, [0, 1]), name="main")
    async with Runtime.open("memory://") as runtime:
        runs = await asyncio.gather(runtime.start(main), runtime.start(main))
    assert [run.state for run in runs] == ["completed"] * 2


async def test_catching_an_inner_maps_error_replays_in_the_same_order(runtime):
    arrived, together = [], asyncio.Event()

    @tool(effect="read")
    async def fetch(n: int):
        arrived.append(n)
        if len(arrived) == 5:
            together.set()
        await together.wait()

    store = tool(lambda row: row, name="store")

    @flow
    async def main(ctx):
        rows = []

        async def parse(c, n):
            await c.call(fetch, n)
            raise ValueError("bad record")

        async def item(c, n):
            try:
                await (c.map(parse, [n]) if n == 0 else c.call(fetch, n))
            except ValueError:
                rows.append("bad")
            rows.append(n)
            await c.call(store, len(rows))

        await ctx.map(lambda c, n: c.map(item, [n]) if n else item(c, n), range(5))
        return await ctx.ask("Publish?")

    assert (await runtime.resume((await runtime.start(main)).id, "yes")).output == "yes"


async def test_run_sync_in_a_flow_is_refused_with_the_line_to_write(runtime, shop):
    inner = flow(lambda ctx: ctx.call(shop.ship), name="inner")

    @flow
    async def main(ctx):
        run_sync(inner, store="memory://")

    with pytest.raises(ContextError, match=r"await ctx\.run"):
        await runtime.start(main)
    assert not shop.ledger


async def test_a_node_error_that_a_flow_does_not_catch_ends_the_run(runtime):
    g = GraphBuilder()
    g.branch("size", {"large": "cents > 100"})
    run = await runtime.start(flow(lambda ctx: ctx.run(g.build(), {"cents": "5"}), name="main"))
    assert (run.state, "node `size`" in run.error) == ("failed", True)


async def test_a_tool_that_leaves_out_an_await_still_does_its_work(runtime, shop):
    shop.down = False

    @tool
    async def charge():
        return shop.charge()

    run = await runtime.start(flow(lambda ctx: ctx.call(charge), name="main"))
    assert (run.state, shop.ledger) == ("completed", ["charged"])


async def test_a_value_that_was_refused_is_refused_again_on_resume(runtime):
    class Order(BaseModel):
        dry_run: bool = Field(False, exclude=True)

    @tool
    async def place(order: Order):
        raise AssertionError

    run = await runtime.start(flow(lambda ctx: ctx.call(place, Order(dry_run=True)), name="main"))
    assert "excluded" in (await runtime.resume(run.id)).waits[0].reason


async def test_a_misspelt_argument_is_named_beside_a_python_value(runtime):
    @tool
    async def pay(amount: Decimal):
        raise AssertionError

    run = await runtime.start(flow(lambda ctx: ctx.call(pay, amout=Decimal(1)), name="main"))
    assert "did you mean `amount`" in run.waits[0].reason


@pytest.mark.parametrize("goes_on_to", ["a call", "its end"])
async def test_a_collected_bug_stands_once_the_code_is_mended(runtime, shop, goes_on_to):
    prices = {}

    async def item(ctx, name):
        price = prices[name]
        return price if goes_on_to == "its end" else await ctx.call(shop.ship) or price

    @flow
    async def main(ctx):
        results = await ctx.map(item, "abc", concurrency=1, on_error="collect", max_failures=1)
        return [result.failure.kind if result.failure else result.output for result in results]

    with pytest.raises(KeyError):
        await runtime.start(main, run_id="r")
    prices.update(a=1, b=2, c=3)
    assert (await runtime.recover("r")).output == ["exception", 2, 3]


async def test_a_call_that_fails_under_mended_nested_branches_can_be_retried(runtime, shop):
    steps = {}

    @flow
    async def main(ctx):
        await ctx.gather(lambda outer: outer.gather(lambda inner: steps["next"](inner)))

    with pytest.raises(KeyError):
        await runtime.start(main, run_id="r")
    steps["next"] = lambda ctx: ctx.call(shop.charge)
    assert (await runtime.recover("r")).waits[0].kind == "failure"
    shop.down = False
    assert (await runtime.resume("r")).state == "completed"


async def test_catching_one_branchs_failure_does_not_hide_a_bug_in_another(runtime, shop):
    async def buggy(ctx):
        await ctx.call(shop.ship)
        raise KeyError("price")

    @flow
    async def main(ctx):
        try:
            await ctx.gather(lambda c: c.call(shop.charge), buggy, on_error="raise")
        except ToolFailed:
            return "declined"

    with pytest.raises(KeyError):
        await runtime.start(main)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("slip", ["tested", "dropped", "task"])
async def test_a_helper_that_is_not_awaited_holds_the_run(runtime, shop, slip):
    async def approved(ctx):
        return await ctx.ask("Ship?", bool)

    @flow
    async def main(ctx):
        if slip == "task":
            tasks.append(asyncio.create_task(approved(ctx)))
        elif slip == "dropped":
            approved(ctx)
        elif approved(ctx):
            await ctx.call(shop.ship)

    tasks = []
    with pytest.raises(ContextError, match="two tasks" if slip == "task" else "`approved"):
        await runtime.start(main)
    await asyncio.gather(*tasks, return_exceptions=True)
    assert not shop.ledger


@pytest.mark.parametrize("before", ["a write", "a thread"])
async def test_a_tool_error_that_cannot_mean_nothing_happened_is_a_doubt(runtime, shop, before):
    go = threading.Event()

    @tool
    async def deliver():
        if before == "a write":
            shop.ship()
        else:
            asyncio.get_running_loop().run_in_executor(None, go.wait)
        raise ToolError("the mail server is down")

    run = await runtime.start(flow(lambda ctx: ctx.call(deliver), name="main"))
    go.set()
    assert run.state == "needs_reconciliation"
