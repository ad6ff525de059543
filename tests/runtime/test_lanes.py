import asyncio
import random

import pytest
from documents import call, document, each, node
from world import Crash, kinds, until

from salvor_core import (
    Agent,
    CallFailed,
    Graph,
    ModelError,
    SalvorError,
    ToolError,
    ToolFailed,
    WrongState,
    flow,
    tool,
)
from salvor_core.testing import ScriptedModel, calls


def mapping(function, items, **options):
    @flow
    async def main(ctx):
        return await ctx.map(function, items, **options)

    return main


class Gauge:
    def __init__(self):
        self.now = self.peak = 0

        @tool
        async def work(n: int):
            self.now += 1
            self.peak = max(self.peak, self.now)
            await asyncio.sleep(0.03 + random.random() / 100)
            self.now -= 1
            return n

        self.work = work


async def test_concurrency_is_honoured_also_when_many_answers_come_at_once(runtime):
    gauge = Gauge()

    async def item(ctx, n):
        await ctx.ask(f"item {n}?")
        return (await ctx.tool_call(gauge.work, {"n": n})).output

    run = await runtime.start(mapping(item, range(12), concurrency=3))
    assert len(run.waits) == 12  # An item that parks does not hold up the others.
    with pytest.raises(WrongState, match="12 open waits"):
        await runtime.resume(run.id, True)
    for wait in reversed(run.waits):
        await runtime.resume(run.id, True, wait=wait.id, detach=True)
    assert (await runtime.recover(run.id)).output == list(range(12))
    assert 2 <= gauge.peak <= 3


async def test_nested_items_that_park_free_the_outer_slot(runtime, world):
    async def inner(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})
        return await ctx.ask(str(n))

    async def outer(ctx, n):
        return await ctx.map(inner, [n, n + 1], concurrency=1)

    run = await runtime.start(mapping(outer, [0, 10, 20], concurrency=1))
    assert len(run.waits) == 6
    for wait in random.Random(1).sample(run.waits, 6):
        run = await runtime.resume(run.id, int(wait.reason), wait=wait.id)
    assert run.output == [[0, 1], [10, 11], [20, 21]]
    assert sorted(world.ledger) == [0, 1, 10, 11, 20, 21]


async def test_after_a_failure_nothing_new_starts_and_resume_redoes_only_it(runtime, world):
    failing, started = {1, 2}, []

    @tool
    async def send(n: int):
        started.append(n)
        await until(lambda: len(started) >= 3)
        if n in failing:
            raise ToolError("refused")
        await asyncio.sleep(0.2 if failing else 0)
        return n

    async def item(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})
        return (await ctx.tool_call(send, {"n": n})).output

    run = await runtime.start(mapping(item, range(6), concurrency=3))
    assert ([wait.kind for wait in run.waits], sorted(started)) == (["failure"] * 2, [0, 1, 2])
    assert [(item.index, item.output) for item in await runtime.items(run.id)] == [(0, 0)]
    assert (await runtime.recover(run.id)).event_count == run.event_count
    failing.clear()
    assert (await runtime.resume(run.id)).output == list(range(6))
    assert (sorted(started), sorted(world.ledger)) == ([0, 1, 1, 2, 2, 3, 4, 5], list(range(6)))


async def test_collect_yields_failures_up_to_a_limit(runtime):
    @tool
    async def send(n: int):
        if n % 2:
            raise ToolError(f"no {n}")
        return n

    async def item(ctx, n):
        return 1 // (n != 4) * (await ctx.tool_call(send, {"n": n})).output

    def collecting(limit):
        @flow(name=f"collect {limit}")
        async def main(ctx):
            results = await ctx.map(
                item, range(5), concurrency=1, on_error="collect", max_failures=limit
            )
            await ctx.ask("Seen?")
            return [r.failure.kind if r.failure else r.output for r in results]

        return main

    run = await runtime.resume((await runtime.start(collecting(None))).id, None)
    assert run.output == [0, "handler", 2, "handler", "exception"]
    run = await runtime.start(collecting(1))
    assert "no 3" in run.waits[0].reason


async def test_a_raised_failure_can_be_caught_and_replays(runtime):
    @tool
    async def refuse():
        raise ToolError("no")

    async def fails(ctx):
        return (await ctx.tool_call(refuse)).output

    async def crashes(ctx):
        raise ValueError("bug")

    @flow
    async def main(ctx):
        caught = []
        for branch in (fails, crashes):
            try:
                await ctx.gather(lambda c: c.now(), branch, on_error="raise")
            except (ToolFailed, ValueError) as error:
                caught.append(type(error).__name__)
        await ctx.ask("Seen?")
        return caught

    run = await runtime.start(main)
    assert run.state == "suspended"
    assert (await runtime.resume(run.id, None)).output == ["ToolFailed", "ValueError"]


async def test_a_bug_in_one_item_is_recoverable_once_fixed(runtime, world):
    broken = True

    async def item(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})
        assert not (broken and n == 1)
        return (await ctx.tool_call(world.look, {"n": n})).output

    with pytest.raises(AssertionError):
        await runtime.start(mapping(item, range(5), concurrency=2), run_id="r")
    log = await runtime.history("r")
    with pytest.raises(AssertionError):
        await runtime.recover("r")
    assert await runtime.history("r") == log
    broken = False
    assert (await runtime.recover("r")).output == [0, 2, 4, 6, 8]
    assert sorted(world.ledger) == [0, 1, 2, 3, 4]


async def test_several_writes_in_doubt_are_resolved_one_by_one(runtime, world):
    @tool
    async def pay(n: int):
        world.ledger.append(n)
        await until(lambda: len(world.ledger) >= 2)
        if n < 2:
            raise Crash
        return n

    async def item(ctx, n):
        return (await ctx.tool_call(pay, {"n": n})).output

    with pytest.raises(Crash):
        await runtime.start(mapping(item, range(4), concurrency=2), run_id="r")
    run = await runtime.recover("r")
    assert (len(run.doubts), world.ledger) == (2, [0, 1])
    with pytest.raises(WrongState, match="which write"):
        await runtime.resolve("r", output=0)
    for doubt in run.doubts:
        await runtime.resolve("r", output=doubt.input["n"], seq=doubt.seq)
    assert ((await runtime.recover("r")).output, world.ledger) == ([0, 1, 2, 3],) * 2


async def test_waits_are_answered_from_elsewhere_while_the_run_is_driven(runtime, reopen, world):
    release, attempts = asyncio.Event(), []

    @tool
    async def slow():
        await release.wait()

    @tool
    async def shaky():
        attempts.append(1)
        if len(attempts) == 1:
            raise ToolError("not yet")

    async def asks(ctx):
        await ctx.tool_call(world.pay, {"n": await ctx.ask("How much?")})

    async def retried(ctx):
        return (await ctx.tool_call(shaky)).output

    @flow
    async def main(ctx):
        await ctx.gather(lambda c: c.tool_call(slow), asks, retried)

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    async with reopen() as other, reopen() as third:

        async def both_open():
            return len(await other.waits()) == 2

        await until(both_open)
        run = await other.get("r")
        assert (run.state, run.doubts) == ("awaiting_tool", [])
        wait = {wait.kind: wait.id for wait in run.waits}
        answers = [
            rt.resume("r", n, wait=wait["ask"], detach=True) for n, rt in enumerate((other, third))
        ]
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        assert sum(isinstance(outcome, WrongState) for outcome in outcomes) == 1
        await until(lambda: world.ledger)
        assert not isinstance(outcomes[world.ledger[0]], Exception)
        await other.resume("r", wait=wait["failure"], detach=True)
    release.set()
    assert ((await driving).state, len(world.ledger), len(attempts)) == ("completed", 1, 2)


async def test_shuffled_lanes_and_an_outside_message_replay_exactly(runtime, reopen):
    made = []

    @tool(effect="read")
    async def jitter(n: int):
        made.append(n)
        await asyncio.sleep(random.random() / 50)

    @flow
    async def main(ctx):
        order = []

        async def item(ctx, n):
            await (ctx.signal("go") if n == 0 else ctx.tool_call(jitter, {"n": n}))
            order.append(n)

        await ctx.map(item, range(20), concurrency=8)
        return order

    driving = asyncio.create_task(runtime.start(main, run_id="r"))
    await until(lambda: len(made) > 3)
    await runtime.signal("r", "go", detach=True)
    await driving
    run = await runtime.recover("r")
    log = await runtime.history("r")
    for _ in range(100):  # The flow's output is compared with the record on every replay.
        await runtime.recover("r")
    assert (sorted(run.output), len(made), await runtime.history("r")) == ([*range(20)], 19, log)


async def test_lanes_share_commits(runtime, world):
    async def item(ctx, n):
        await ctx.tool_call(world.pay, {"n": n})

    run = await runtime.start(mapping(item, range(100), concurrency=100))
    assert (await kinds(runtime, run)).count("ToolCallCompleted") == 100
    assert len(await runtime.store.read(run.id)) <= 5


@pytest.mark.parametrize("items", [{1, 2}, range(1_000_001)], ids=["set", "too many"])
async def test_items_that_cannot_be_mapped_are_refused(runtime, items):
    with pytest.raises(SalvorError, match=r"sort it|1,000,000"):
        await runtime.start(mapping(lambda ctx, _: ctx.now(), items))


async def test_a_failure_read_after_the_run_went_on_ends_it_and_can_be_forked(runtime):
    @flow
    async def main(ctx):
        (result,) = await ctx.gather(lambda c: c.tool_call(declined()))
        if result.failure:
            await ctx.now()
        return result.output

    run = await runtime.start(main, run_id="r")
    assert (run.state, run.error) == ("failed", "tool `decline` failed: declined")
    assert (await runtime.fork("r", 3, dry_run=True)).writes[0].tool == "decline"


def declined():
    @tool
    async def decline():
        raise ToolError("declined")

    return decline


async def test_an_item_that_once_had_a_bug_still_parks_on_a_failure(runtime):
    bug, decline = True, declined()

    async def item(ctx, n):
        if bug:
            raise KeyError("bug")
        return (await ctx.tool_call(decline)).output

    @flow
    async def main(ctx):
        return await ctx.map(item, [1])

    with pytest.raises(KeyError):
        await runtime.start(main, run_id="r")
    bug = False
    assert (await runtime.recover("r")).waits[0].kind == "failure"


async def test_an_item_that_once_had_a_bug_has_its_caught_failure_recorded(runtime):
    bug, decline = True, declined()

    async def item(ctx, n):
        if bug:
            raise KeyError("bug")
        return (await ctx.tool_call(decline)).output

    @flow
    async def main(ctx):
        try:
            await ctx.map(item, [1], on_error="raise")
        except CallFailed:
            return await ctx.ask("It failed. What now?")

    with pytest.raises(KeyError):
        await runtime.start(main, run_id="r")
    bug = False
    await runtime.recover("r")
    assert (await runtime.resume("r", "skip")).output == "skip"


async def test_max_failures_holds_across_a_crash(runtime):
    crash, decline = True, declined()

    async def item(ctx, n):
        result = await ctx.tool_call(decline)
        if crash:
            raise Crash
        return result.output

    @flow
    async def main(ctx):
        return len(await ctx.map(item, range(5), on_error="collect", max_failures=1))

    with pytest.raises(Crash):
        await runtime.start(main, run_id="r")
    crash = False
    assert (await runtime.recover("r")).state == "suspended"


async def test_an_error_edge_takes_a_failure_whatever_the_size_of_the_turn(runtime, world):
    helper = Agent("m", name="helper", client=ScriptedModel([ModelError("bad request")]))
    ask = helper.as_tool(name="helper", description="Helps.")
    states = []
    for turn in (calls("helper", input="x"), calls("helper", input="x") + calls("look", n=1)):
        boss = Agent(
            "m", name="boss", tools=[ask, world.look], client=ScriptedModel([turn, "done"])
        )
        nodes = node("agent", "a", agent_hash=boss.hash), call("b", "look", input={"n": "input.n"})
        graph = Graph.parse(document(*nodes, edges="a>b:error"), attached=[boss, world.look])
        states.append((await runtime.start(graph, {"n": 1})).state)
    assert states == ["completed", "completed"]


async def test_a_concurrent_body_past_max_failures_parks_like_a_sequential_one(runtime, world):
    decline, states = declined(), []
    for concurrency in (1, 2):
        body = document(
            call("x", "decline"), call("y", "decline"), edges="x>y", concurrency=concurrency
        )
        mapped = each("m", body, concurrency=2, on_error="collect", max_failures=1)
        graph = Graph.parse(document(mapped), attached=[decline])
        states.append((await runtime.start(graph, [{}, {}, {}])).state)
    assert states == ["suspended", "suspended"]


async def test_a_failure_in_an_items_own_lanes_is_collected_up_to_the_limit(runtime):
    async def fail(ctx):
        return (await ctx.tool_call(declined())).output

    @flow
    async def main(ctx, limit):
        options = {"on_error": "collect", "max_failures": limit}
        results = await ctx.map(lambda c, _: c.gather(fail, fail), range(3), **options)
        return [result.failure.kind for result in results]

    run = await runtime.start(main, 3)
    assert (await runtime.recover(run.id)).output == ["handler"] * 3
    run = await runtime.recover((await runtime.start(main, 2)).id)
    assert (len(await runtime.items(run.id)), [w.kind for w in run.waits]) == (2, ["failure"] * 2)


@pytest.mark.parametrize("concurrency", [None, 1, 2])
async def test_a_failure_wait_names_its_node(runtime, concurrency):
    nodes = [call("pay", "decline"), *([each("m", "pay", "$", concurrency)] if concurrency else [])]
    run = await runtime.start(Graph.parse(document(*nodes), attached=[declined()]), [{}])
    assert [(wait.kind, wait.node) for wait in run.waits] == [("failure", "pay")]
