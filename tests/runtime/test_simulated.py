"""Generated flows on two runtimes, a slow store and a slow bank, against plain sequential Python.

The dice crash either runtime, click each button on both at once, and fork the run. The bank's
ledger must hold each write of the reference once, unless a fork was told to repeat it.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    ForkError,
    RunBusy,
    Runtime,
    StoreError,
    ToolCall,
    ToolError,
    ToolFailed,
    WrongState,
    flow,
    tool,
)
from salvor_core.log import check_log
from salvor_core.testing import ManualClock, ScriptedModel, calls
from salvor_plugins.memory import MemoryStore

SEEDS = int(os.environ.get("SALVOR_TEST_SEEDS", 60))
PLAIN = ["write", "write", "slow", "read", "keyed", "approved", "edited", "ask", "sleep", "agent"]
CATCHING = ["collect", "try"]
FORK_POINTS = ["ToolCallRequested", "ChildRunRequested"]
FAILING = ["declined", "refused", "bug"]


def generate(dice, name, caught=False):
    """A list of steps, each a kind, a unique name and perhaps bodies of its own."""
    steps = []
    for index in range(dice.randint(1, 3)):
        step = f"{name}{index}"
        nested = ["map", "map", "collect", "try", "try", "children"] if len(name) < 5 else []
        kind = dice.choice([*PLAIN, *nested, *([] if caught else ["flaky"])])
        width = {"map": dice.randint(2, 3), "collect": 2, "try": 1, "children": 2}.get(kind, 0)
        bodies = [generate(dice, step + "abc"[i], caught or kind in CATCHING) for i in range(width)]
        for i, body in enumerate(bodies if kind in CATCHING else ()):
            if dice.random() < 0.7:
                failing = [(dice.choice(FAILING), f"{step}{i}!", [])]
                body += failing if dice.random() < 0.5 else [("map", f"{step}{i}m", [failing])]
        steps.append((kind, step, bodies))
    return steps


def reference(steps, ledger):
    outputs = []
    for kind, name, bodies in steps:
        if kind in FAILING:
            raise ValueError
        if kind in ("write", "slow", "flaky", "approved", "agent"):
            ledger.add(name)
        elif kind in ("keyed", "edited"):
            ledger.add(name := f"key {name[-1]}" if kind == "keyed" else f"{name} edited")
        if kind in ("try", "collect"):
            outputs.append([guarded_reference(body, ledger) for body in bodies])
        else:
            outputs.append([reference(body, ledger) for body in bodies] or name)
    return outputs


def guarded_reference(body, ledger):
    try:
        return reference(body, ledger)
    except ValueError:
        return "failed"


class Died(BaseException):
    pass


class SlowStore(MemoryStore):
    """One process's driver. It dawdles, and dies just before or after one of its commits."""

    def __init__(self, first, dice, fuse):
        super().__init__()
        self._tables, self._closed = first._tables, first._closed
        self.dice, self.fuse, self.dead = dice, fuse, False

    async def dawdle(self):
        for _ in range(self.dice.choice([0, 1, 2, 8])):
            await asyncio.sleep(0)
        if self.dead:
            raise Died

    def append_now(self, commits):
        return None

    async def append(self, commits):
        await self.dawdle()
        self.fuse -= 1
        results = await super().append(commits) if self.fuse or self.dice.random() < 0.5 else None
        if not self.fuse:
            self.dead = True
            self.crash()
        await self.dawdle()
        return results

    async def acquire(self, run_id):
        await self.dawdle()
        return await super().acquire(run_id)

    async def runs(self, query):
        if self.dead:
            raise StoreError
        return await super().runs(query)

    async def post(self, run_id, message):
        return not self.dead and await super().post(run_id, message)


class Bank:
    """A `slow` request loses its reply, and lands up to five minutes later or never."""

    def __init__(self, dice, clock):
        self.dice, self.clock = dice, clock
        self.landings, self.tried = [], set()

    def ledger(self):
        return [entry for at, *entry in self.landings if at <= self.clock.now()]

    def tool(self, name, **options):
        @tool(name=name, **options)
        async def write(what: str, call: ToolCall, kind: str = "write") -> str:
            await call.deps.dawdle()
            first = what not in self.tried
            self.tried.add(what)
            if kind == "declined" or (kind == "flaky" and first):
                raise ToolError("declined")
            delay = self.dice.choice([1, 100, 299, 10**9]) if kind == "slow" and first else 0
            self.landings.append((self.clock.now() + delay * 10**9, call.idempotency_key, what))
            await call.deps.dawdle()
            if delay:
                raise ConnectionError
            return what

        @write.reconcile
        async def find(what: str, call: ToolCall):
            await call.deps.dawdle()
            return what if [call.idempotency_key, what] in self.ledger() else NOT_PERFORMED

        return write


def program(steps, bank):
    pay, once = bank.tool("pay"), bank.tool("once", idempotency_key="what")
    gated = bank.tool("gated", approval=True, editable=["what"])

    @tool(effect="read")
    async def note(order: list[str], call: ToolCall):
        await call.deps.dawdle()

    def reply(request):
        last = request["messages"][-1]["content"]
        return calls("pay", what=last) if isinstance(last, str) else last[0]["content"]

    clerk = Agent("m", name="clerk", tools=[pay], client=ScriptedModel(reply))

    @flow
    async def main(ctx, given=None):
        order = []  # Shared by all branches, so a replay in another order diverges.

        async def run(ctx, steps):
            outputs = []
            for step in steps:
                outputs.append(await take(ctx, *step))
                order.append(step[1])
            return outputs

        async def take(ctx, kind, name, bodies):
            match kind:
                case "map":
                    return await ctx.map(run, bodies, concurrency=2)
                case "children":
                    children = [await ctx.start(main, body) for body in bodies]
                    return await ctx.map(lambda ctx, child: ctx.join(child), children)
                case "collect":
                    results = await ctx.map(run, bodies, on_error="collect")
                    return ["failed" if result.failure else result.output for result in results]
                case "try":
                    with suppress(ToolFailed, ValueError), ctx.catching():
                        return [await run(ctx, bodies[0])]
                    return ["failed"]
                case "approved" | "edited" | "refused":
                    return await ctx.call(gated, name, kind=kind)
                case "keyed":
                    return await ctx.call(once, f"key {name[-1]}")
                case "agent":
                    return await ctx.run(clerk, name)
                case "ask":
                    return await ctx.ask("Its name?", value=name)
                case "sleep":
                    await ctx.sleep(60)
                case "read":
                    await ctx.call(note, order[-3:])
                case "bug":
                    raise ValueError(name)
                case _:
                    return await ctx.call(pay, name, kind=kind)
            return name

        return await run(ctx, given or steps)

    return main


def answer_to(wait):
    if wait.kind != "approval":
        return wait.value if wait.kind == "ask" else None
    call = wait.value["input"]
    edit = {"what": f"{call['what']} edited"} if call["kind"] == "edited" else {}
    return {"approved": call["kind"] != "refused", "input": edit}


class Simulation:
    def __init__(self, seed, stack):
        self.dice, self.clock, self.stack = random.Random(seed), ManualClock(), stack
        self.steps = generate(self.dice, "s")
        self.bank, self.store = Bank(self.dice, self.clock), MemoryStore()
        self.main = program(self.steps, self.bank)
        self.runtimes, self.crashes, self.forks = [], 4, 2
        self.run_id, self.may_repeat = "r", Counter()

    async def restart_the_dead(self):
        self.runtimes = [runtime for runtime in self.runtimes if not runtime.store.dead]
        while len(self.runtimes) < 2:
            self.crashes -= 1
            fuse = self.dice.randint(1, 15) if self.crashes >= 0 else -1
            store = SlowStore(self.store, self.dice, fuse)
            runtime = Runtime.open(
                store, flows=[self.main], deps=store, clock=self.clock, plugins=[]
            )
            self.runtimes.append(await self.stack.enter_async_context(runtime))

    async def on_both(self, verb):
        async def press(runtime):
            try:
                await verb(runtime)
            except (WrongState, RunBusy, ForkError):
                pass  # The other click came first.
            except BaseException:
                if not runtime.store.dead:
                    raise

        await asyncio.gather(*map(press, self.runtimes))
        await self.restart_the_dead()

    async def fork(self, run):
        reader = self.runtimes[0]
        intents = [e.seq for e in await reader.history(run.id) if e.kind in FORK_POINTS]
        at, self.forks = self.dice.choice(intents[-3:] or [0]), self.forks - 1
        with suppress(ForkError):
            plan = await reader.fork(run.id, at, dry_run=True)
            consent = {"acknowledge_writes": "all", "replace": True, "detach": True}
            for runtime in self.runtimes:
                runtime.store.fuse = -1
            await self.on_both(lambda runtime: runtime.fork(run.id, at, **consent))
            [fork] = [each for each in await reader.list() if each.forked_from == run.id]
            self.run_id = fork.id
            self.may_repeat.update(write.input["what"] for write in plan.writes)

    async def step(self, run):
        dice = self.dice
        inbox = await self.runtimes[0].waits()
        waits = [wait for wait in inbox if wait.kind not in ("timer", "claim")]
        if self.forks and dice.random() < 0.15:
            await self.fork(run)
        elif waits and dice.random() < 0.8:
            wait, detach = dice.choice(waits), dice.random() < 0.3
            answer = answer_to(wait)
            await self.on_both(
                lambda rt: rt.resume(wait.run_id, answer, wait=wait.id, detach=detach)
            )
        else:
            self.clock.advance(dice.choice([1, 30, 200]))
            await self.on_both(lambda runtime: runtime.work(once=True))

    async def finish(self):
        await self.restart_the_dead()
        while not await self.runtimes[0].list():
            await self.on_both(lambda runtime: runtime.start(self.main, run_id="r"))
        for _ in range(2000):
            run = await self.runtimes[0].get(self.run_id)
            if run.state.terminal or run.held:
                break
            await self.step(run)
        return run


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_two_runtimes_with_crashes_and_forks_equal_plain_python(seed):
    async with AsyncExitStack() as stack:
        simulation = Simulation(seed, stack)
        run, writes = await simulation.finish(), set()
        assert run.output == reference(simulation.steps, writes), run
        simulation.clock.advance(3600)
        made = Counter(what for _, what in simulation.bank.ledger())
        assert set(made) == writes
        assert made - simulation.may_repeat <= Counter(writes)
        async with Runtime.open(simulation.store, flows=[simulation.main], plugins=[]) as auditor:
            log = await auditor.history(run.id)
            assert (await auditor.recover(run.id)).event_count == check_log(log).next_seq
            assert (await auditor.verify()).ok
            assert all(each.state.terminal for each in await auditor.list() if each.parent)
