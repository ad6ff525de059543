"""Generated graphs, with calls finishing in shuffled order and crashes at random commits."""

import asyncio
import random
from collections import Counter

import pytest
from documents import branch, call, document, each, fold, gate

from salvor_core import NOT_PERFORMED, Graph, Runtime, ToolCall, ToolError, flow, tool
from salvor_core.log import check_log
from salvor_core.testing import ManualClock
from salvor_plugins.memory import MemoryStore


class Died(BaseException):
    pass


class Mortal(MemoryStore):
    """Dies just before or just after one of its commits. Nothing reaches it afterwards."""

    dead, fuse, lands = False, -1, False

    def append_now(self, commits):
        return None

    async def append(self, commits):
        await asyncio.sleep(0)
        self.fuse -= 1
        if not self.dead and (self.fuse or self.lands):
            results = await super().append(commits)
        if self.dead or not self.fuse:
            self.dead = True
            raise Died
        return results


def generate(dice, concurrent, depth=0):
    """The same dice give the same graph, apart from its concurrency."""

    def width():
        chosen = dice.randint(2, 4)
        return chosen if concurrent else 1

    nodes, edges = [], []
    for index in range(dice.randint(2, 4)):
        name = f"n{depth}{index}"
        loops = ["map", "map", "collect", "fold"] if depth < 2 else []
        kind = dice.choice(["write", "write", "flaky", "gate", "branch", "caught", *loops])
        if nodes and dice.random() < 0.75:
            edges.append(f"{dice.choice(nodes)['payload']['id']}>{name}")
        if kind in ("write", "flaky"):
            nodes.append(call(name, kind))
        elif kind == "gate":
            nodes.append(gate(name))
        elif kind == "branch":
            nodes += [
                branch(name, {"low": "n != null && n < 50", "high": "true"}),
                call(f"{name}x", "write"),
            ]
            edges.append(f"{name}>{name}x:low")
        elif kind == "caught":
            nodes += [call(name, "picky"), call(f"{name}x", "write")]
            edges.append(f"{name}>{name}x:error")
        elif kind == "fold":
            nodes.append(fold(name, generate(dice, concurrent, depth + 1), "n < 30", 2))
        else:
            body = generate(dice, concurrent, depth + 1)
            options = {"on_error": "collect"} if kind == "collect" else {}
            body = document(call("only", "picky")) if options else body
            nodes += [call(name, "spread"), each(f"{name}x", body, "items", width(), **options)]
            edges.append(f"{name}>{name}x")
    branches = {node["payload"]["id"] for node in nodes if node["kind"] == "branch"}
    edges = [f"{e}:high" if e.partition(">")[0] in branches and ":" not in e else e for e in edges]
    return document(*nodes, edges=" ".join(edges), concurrency=width())


class Outside:
    def __init__(self, dice):
        self.dice, self.ledger, self.failed, self.store = dice, {}, set(), None
        self.repeats = 0

    async def dawdle(self):
        for _ in range(self.dice.randint(0, 6)):
            await asyncio.sleep(0)
        if self.store.dead:
            raise Died

    def tools(self):
        def number(value):
            return sum(map(ord, repr(value))) % 100

        def writer(name, refuses):
            @tool(name=name, settle_after=1)
            async def write(value, /, call: ToolCall):
                await self.dawdle()
                if refuses(value, call.idempotency_key):
                    raise ToolError("refused")
                self.repeats += call.idempotency_key in self.ledger
                self.ledger[call.idempotency_key] = (name, number(value))
                await self.dawdle()
                return {"n": number(value)}

            @write.reconcile
            async def find(value, /, call: ToolCall):
                if call.attempt > 1:  # A write whose intent is lost a third time is given up.
                    self.store.fuse = -1
                return (
                    {"n": number(value)} if call.idempotency_key in self.ledger else NOT_PERFORMED
                )

            return write

        @tool(effect="read")
        async def spread(value, /):
            await self.dawdle()
            return {"items": [{"n": number([value, i])} for i in range(number(value) % 4)]}

        def first_time(_, key):
            return key not in self.failed and not self.failed.add(key)

        def odd(value, _):
            return number(value) % 2

        return [
            writer("write", lambda *_: False),
            writer("flaky", first_time),
            writer("picky", odd),
            spread,
        ]


async def run_to_the_end(program, seed, crashes):
    dice, clock = random.Random(seed), ManualClock()
    outside, first = Outside(dice), Mortal()
    while True:
        outside.store = store = Mortal()
        store._tables, store._closed = first._tables, first._closed
        if crashes:
            crashes -= 1
            store.fuse, store.lands = dice.randint(1, 8), dice.random() < 0.5
        try:
            async with Runtime.open(
                store, tools=outside.tools(), clock=clock, plugins=[]
            ) as runtime:
                run = await runtime.start(program, {"n": seed % 100}, run_id="r")
                while not run.state.terminal:
                    assert not await runtime.check(full=True)
                    wait = dice.choice(await runtime.waits())
                    answer = {"n": len(repr(wait.value)), "approved": len(repr(wait.value)) % 5 > 0}
                    await runtime.resume(wait.run_id, answer, wait=wait.id)
                    run = await runtime.start(program, {"n": seed % 100}, run_id="r")
                log = await runtime.history("r")
                assert check_log(log).status() == run.state == "completed", run.error
                ledger = dict(outside.ledger)
                await runtime.recover("r")
                assert (await runtime.history("r"), outside.ledger) == (log, ledger)
                assert not outside.repeats and await runtime.verify()
                return run.output, Counter(ledger.values())
        except Died:
            continue


@pytest.mark.parametrize("seed", range(15))
async def test_graphs_as_child_runs_with_crashes_equal_the_same_graphs_in_one_log(seed):
    graphs = [Graph.parse(generate(random.Random(seed + 100 * i), True)) for i in range(3)]

    @flow
    async def parent(ctx, input):
        children = [await ctx.start(graph, input) for graph in graphs]
        return [await ctx.join(child) for child in children]

    @flow
    async def inline(ctx, input):
        return [await ctx.run(graph, input) for graph in graphs]

    assert await run_to_the_end(parent, seed, crashes=8) == await run_to_the_end(inline, seed, 0)


@pytest.mark.parametrize("seed", range(40))
async def test_a_shuffled_run_with_crashes_equals_a_plain_sequential_one(seed):
    plain, wild = (Graph.parse(generate(random.Random(seed), wide)) for wide in (False, True))
    assert await run_to_the_end(wild, seed, crashes=6) == await run_to_the_end(plain, seed, 0)


@pytest.mark.parametrize("seed", range(60))
async def test_resuming_from_any_checkpoint_equals_replaying_from_the_start(seed, request):
    """Each commit has one. What a resume records must also pass a replay of the whole log."""
    plain, wild = (Graph.parse(generate(random.Random(seed), wide)) for wide in (False, True))

    @flow
    async def thrice(ctx, state):
        outputs = [*state.get("outputs", ()), await ctx.run(wild, {"n": state["n"]})]
        if len(outputs) < 3:
            await ctx.continue_as_new({"n": state["n"], "outputs": outputs})
        return outputs

    output, ledger = await run_to_the_end(plain, seed, 0)
    fallbacks = request.getfixturevalue("eager")
    assert await run_to_the_end(wild, seed, crashes=20) == (output, ledger)
    assert await run_to_the_end(thrice, seed, crashes=20) == (
        [output] * 3,
        ledger + ledger + ledger,
    )
    assert not fallbacks()


@pytest.mark.parametrize("seed", range(20))
async def test_branches_that_share_state_see_it_in_the_same_order_on_replay(seed):
    @flow
    async def main(ctx):
        order = []

        async def item(ctx, path):
            dice = random.Random(f"{seed}{path}")
            order.append(path)
            for _ in range(3):
                kind = dice.choice(["now", "tool", "tool", "ask", "sleep", "map"])
                if kind == "tool":
                    _ = (await ctx.tool_call(dice.choice(["write", "spread"]), path)).output
                elif kind == "map" and len(path) < 3:
                    await ctx.map(item, [path + letter for letter in "abc"], concurrency=2)
                else:
                    await {"ask": ctx.ask, "sleep": lambda _: ctx.sleep(1)}.get(
                        kind, lambda _: ctx.now()
                    )("?")
                order.append(path)

        await ctx.map(item, "wxyz", concurrency=3)
        return order

    # The output is compared with the record when the finished run is driven again.
    order, _ = await run_to_the_end(main, seed, crashes=3)
    assert set("wxyz") <= set(order)
