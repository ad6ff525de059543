"""Branches return the `Result` of their call, and the flow reads `.output` after the join."""

import pytest
from world import kinds

from salvor_core import ToolError, flow, tool
from salvor_core.testing import crash_sweep_async


class Bank:
    def __init__(self, down):
        self.down, self.paid = set(down), []

        @tool(approval=lambda n: n == 99)
        async def pay(n: int):
            if n in self.down:
                raise ToolError("the bank is down")
            self.paid.append(n)
            return n

        async def pay_all(ctx, numbers):
            results = await ctx.map(lambda c, n: c.tool_call(pay, {"n": n}), numbers, concurrency=2)
            return [r.output for r in results if not r.failure or r.failure.kind != "rejected"]

        @flow
        async def nested(ctx, groups):
            return await ctx.map(pay_all, groups)

        self.pay, self.pay_all, self.nested = pay, flow(pay_all), nested


async def test_resume_redoes_only_the_calls_that_failed(runtime, reopen):
    bank = Bank(down=[1, 3])
    run = await runtime.start(bank.pay_all, [0, 1, 2, 3, 4])
    assert (run.state, [wait.kind for wait in run.waits]) == ("suspended", ["failure"] * 2)
    log = await kinds(runtime, run)
    assert ((await runtime.recover(run.id)).state, await kinds(runtime, run)) == ("suspended", log)

    bank.down.remove(3)
    assert len((await runtime.resume(run.id)).waits) == 1
    bank.down.clear()
    async with reopen(flows=[bank.pay_all]) as other:
        assert (await other.resume(run.id)).output == [0, 1, 2, 3, 4]
        assert (await other.recover(run.id)).state == "completed"
    assert sorted(bank.paid) == [0, 1, 2, 3, 4]


async def test_the_failures_can_be_retried_one_by_one(runtime):
    bank = Bank(down=[0, 1])
    first, second = (run := await runtime.start(bank.pay_all, [0, 1])).waits
    bank.down.clear()
    assert (await runtime.resume(run.id, wait=second.id)).waits == [first]
    assert (await runtime.resume(run.id, wait=first.id)).output == [0, 1]
    assert bank.paid == [1, 0]


async def test_a_refusal_that_the_flow_handles_is_not_asked_again(runtime):
    bank = Bank(down=[1])
    run = await runtime.start(bank.pay_all, [99, 1])
    assert len((await runtime.resume(run.id, {"approved": False})).waits) == 1
    bank.down.clear()
    assert (await runtime.resume(run.id)).output == [1]


async def test_a_join_inside_a_branch_parks_too(runtime):
    bank = Bank(down=[1, 4])
    run = await runtime.start(bank.nested, [[0, 1], [2, 3], [4, 5]])
    assert len(run.waits) == 2
    bank.down.clear()
    assert (await runtime.resume(run.id)).output == [[0, 1], [2, 3], [4, 5]]
    assert sorted(bank.paid) == [0, 1, 2, 3, 4, 5]


async def test_a_failure_that_is_only_looked_at_parks_nothing(runtime):
    bank = Bank(down=[1])

    @flow
    async def tolerant(ctx):
        results = await ctx.map(lambda c, n: c.tool_call(bank.pay, {"n": n}), [0, 1])
        return [result.failure is None for result in results]

    assert (await runtime.start(tolerant)).output == [True, False]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_crash_at_any_point_ends_the_same_way(nested):
    @tool(effect="idempotent")
    async def shaky(n: int):
        if n % 2 and not repaired:
            raise ToolError("down", retry=False)
        return n

    async def join(ctx, numbers):
        results = await ctx.map(lambda c, n: c.tool_call(shaky, {"n": n}), numbers)
        return [result.output for result in results]

    @flow
    async def main(ctx):
        return await (ctx.map(join, [[0, 1], [2, 3]]) if nested else join(ctx, range(4)))

    repaired = []
    report = await crash_sweep_async(main, reset=repaired.clear, answers=repaired.append)
    assert report.assert_ok().clean.run.state == "completed"


async def test_the_failures_are_parked_on_in_one_commit(runtime):
    run = await runtime.start(Bank(down=range(20)).pay_all, list(range(20)))
    last_commit, _ = (await runtime.store.read(run.id))[-1]
    assert [wait.id >= last_commit for wait in run.waits] == [True] * 20
