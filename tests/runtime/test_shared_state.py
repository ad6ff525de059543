"""Branches that share a list see it change in the same order on replay as they did live."""

import asyncio
from contextlib import suppress

import pytest
from world import until

from salvor_core import Budgets, CallFailed, Runtime, ToolError, flow, tool
from salvor_core.testing import ScriptedModel


@tool
async def report(done: int):
    return done


@pytest.mark.parametrize("step", ["collect", "raise", "patched", "budget"])
async def test_a_branch_does_not_overtake_one_that_has_an_earlier_result(step):
    arrived, both = [], asyncio.Event()
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi."}]}

    @tool
    async def pay(n: int):
        arrived.append(n)
        if n == 1:
            asyncio.get_running_loop().call_soon(both.set)
        await both.wait()  # The two outcomes share a commit.
        if n == 0:
            raise ToolError("declined")

    @flow
    async def main(ctx):
        done = []

        async def item(c, n):
            return (await c.tool_call(pay, {"n": n})).output

        async def first(c):
            with suppress(CallFailed):
                if step in ("collect", "raise"):
                    await c.map(item, [0], on_error=step)
                elif step == "patched":
                    await c.tool_call(pay, {"n": 0})
                    await c.patched("new")
                else:
                    with c.limit(Budgets(max_steps=1), on_budget="fail"):
                        await c.model_call(ScriptedModel(["Hi."]), request)
                        await c.tool_call(pay, {"n": 0})
                        await c.model_call(ScriptedModel(["Hi."]), request)
            done.append("first")

        async def second(c):
            for _ in range(3):  # So that it comes second.
                await c.tool_call(report, {"done": -1})
            await item(c, 1)
            await c.tool_call(report, {"done": len(done)})

        await ctx.gather(first, second)
        return await ctx.ask("Go on?")

    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(main)
        assert arrived == [0, 1]
        assert (await runtime.resume(run.id, True)).state == "completed"


@pytest.mark.parametrize("schema", [bool, {"type": "boolean"}], ids=["type", "schema"])
async def test_code_after_a_typed_ask_runs_at_the_same_point_on_replay(schema):
    async def is_large(order):
        await asyncio.sleep(0.2)
        return False

    @tool(approval=is_large)  # Or a declared key, or no free slot: whatever delays the intent.
    async def refund(order: str):
        pass

    @flow
    async def main(ctx):
        done = []

        async def first(c):
            done.append(await c.ask("Refund?", schema))
            await c.tool_call(refund, {"order": "A1"})

        async def second(c):
            await c.ask("Report?")
            await c.tool_call(report, {"done": -1})
            await c.tool_call(report, {"done": len(done)})

        await ctx.gather(first, second)
        return await ctx.ask("Go on?")

    async with Runtime.open("memory://") as runtime:
        run = await runtime.start(main)
        for wait in run.waits:
            await runtime.resume(run.id, True, wait=wait.id, detach=True)
        await runtime.work(once=True)
        [wait] = await runtime.waits()
        assert (await runtime.resume(run.id, True, wait=wait.id)).state == "completed"


async def test_an_output_resolved_while_another_branch_works_replays():
    go = asyncio.Event()

    @tool
    async def unusable():
        return object()

    @tool(effect="read")
    async def slow():
        await go.wait()

    @flow
    async def main(ctx):
        done = []

        async def first(c):
            done.append((await c.tool_call(unusable)).output)

        async def second(c):
            await c.tool_call(slow)
            await c.tool_call(report, {"done": len(done)})

        await ctx.gather(first, second)

    async with Runtime.open("memory://") as runtime:
        driving = asyncio.create_task(runtime.start(main, run_id="r"))
        await until(runtime.waits)
        await runtime.resolve("r", output="receipt")
        go.set()
        assert (await driving).state == "completed"


async def test_a_replaced_output_is_taken_up_before_the_next_item_starts(runtime):
    @tool
    async def pay(n: int, done: int):
        return object() if n == 0 else done

    @flow
    async def main(ctx):
        done = []

        async def item(c, n):
            done.append((await c.tool_call(pay, {"n": n, "done": len(done)})).output)

        await ctx.map(item, [0, 1], concurrency=1)
        return done

    run = await runtime.start(main)
    await runtime.resolve(run.id, output="receipt")
    for _ in ("live", "replayed"):
        assert (await runtime.recover(run.id)).output == ["receipt", 1]
