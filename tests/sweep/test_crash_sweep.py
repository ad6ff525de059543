"""The sweep as a user's tool: what it catches, and how faithfully it crashes."""

import asyncio
import os
import subprocess
import sys
import time

import pytest
from sweep_cases import YES, three_writes

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    ConfigError,
    InvalidValue,
    ModelError,
    Runtime,
    SalvorError,
    flow,
    tool,
)
from salvor_core.testing import ScriptedModel, crash_sweep, crash_sweep_async
from salvor_plugins.memory import MemoryStore

both_modes = pytest.mark.parametrize("kill", [False, True], ids=["in-process", "kill"])


def calling(the_tool, **input):
    @flow
    async def one_call(ctx):
        return (await ctx.tool_call(the_tool, input)).output

    return one_call


@both_modes
def test_a_write_labelled_as_a_read_is_caught(bank, kill):
    @tool(effect="read")
    def charge():
        bank.add("charged")

    report = crash_sweep(calling(charge), kill=kill, **bank.world)
    assert not report
    found = {(fault.point, fault.kind) for fault in report.faults}
    assert found == {("after call 1", "repeated"), ("before commit 2", "repeated")}
    assert "after call 1 (read `charge`): repeated: observed 'charged' 2 times" in str(report)
    again = crash_sweep(calling(charge), kill=kill, only="after call 1", **bank.world)
    assert [fault.point for fault in again.faults] == ["after call 1"] and again.crashes == 1


@both_modes
def test_a_flow_that_reads_the_real_clock_is_caught(bank, kill):
    @flow
    async def stamp(ctx):
        await ctx.tool_call(bank.look, {"n": time.time_ns()})
        await ctx.tool_call(bank.wire, {"what": "a"})

    faults = crash_sweep(stamp, kill=kill, **bank.world).faults
    assert {fault.kind for fault in faults} == {"diverged"}
    assert "after call 2" in {fault.point for fault in faults}


def test_a_flow_that_reads_the_runs_clock_passes(bank):
    @flow
    async def stamp(ctx):
        await ctx.tool_call(bank.wire, {"what": "a"})
        await ctx.tool_call(bank.wire, {"what": f"{await ctx.now()} {await ctx.random()}"})

    crash_sweep(stamp, during_recovery=True, **bank.world).assert_ok()


def test_an_effect_in_the_flows_own_code_is_caught(bank):
    @flow
    async def careless(ctx):
        bank.add("sent")
        await ctx.tool_call(bank.look, {"n": 1})

    assert {fault.kind for fault in crash_sweep(careless, **bank.world).faults} == {"repeated"}


def test_a_reconcile_that_lies_is_caught_with_no_view_of_the_world():
    @tool
    async def charge(): ...

    charge.reconcile(lambda: NOT_PERFORMED)
    faults = crash_sweep(calling(charge)).faults
    assert faults and all("write `charge` returned 2 times" in f.message for f in faults)


def test_a_reconcile_that_invents_a_write_is_caught(bank):
    bank.pay.reconcile(lambda: "paid, surely")
    report = crash_sweep(calling(bank.pay, what="a"), only="before call 1", **bank.world)
    world, ending = report.faults
    assert "did not observe 'a'" in world.message and "paid, surely" in ending.message


def test_a_store_that_loses_what_it_acknowledged_is_caught(bank):
    class Forgetful(MemoryStore):
        async def close(self):
            for run_id, run in list(self._tables.by_id.items()):
                if run.owner == self._name:
                    del self._tables.by_id[run_id]
            await super().close()

    report = crash_sweep(**three_writes(bank), store=Forgetful(), only="after commit 3")
    assert {fault.kind for fault in report.faults} == {"lost", "repeated"}


def test_nothing_reaches_a_tool_or_the_store_after_the_crash(bank):
    @tool(effect="read")
    async def slow():
        try:
            await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            bank.add("a killed process cleans nothing up")
            raise

    async def guarded(ctx):
        try:
            await ctx.tool_call(bank.pay, {"what": "a"})
        finally:
            await ctx.tool_call(bank.pay, {"what": "finally"})

    @flow
    async def both(ctx):
        await ctx.gather(lambda c: c.tool_call(slow), guarded)

    (trial,) = crash_sweep(both, only="after call 2", **bank.world).assert_ok().trials
    assert (trial.detail, trial.observed, trial.in_doubt) == ("write `pay`", ["a"], ["pay"])


def test_each_life_of_a_real_sweep_is_another_process(bank):
    @tool(effect="read")
    def where():
        bank.add(os.getpid())

    report = crash_sweep(calling(where), kill=True, only="after call 1", reset=bank.reset)
    assert report.ok and len({*bank.lines(), str(os.getpid())}) == 3
    for pid in bank.lines():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_writes_in_doubt_are_counted_or_resolved(bank):
    report = crash_sweep(**three_writes(bank))
    assert report.ok and len(report.in_doubt) == 12
    assert "12 rested on a write in doubt: pay" in str(report)
    resolved = crash_sweep(**three_writes(bank), resolve=bank.resolve)
    assert resolved.ok and not resolved.in_doubt
    assert not crash_sweep(**three_writes(bank), resolve=lambda _: NOT_PERFORMED).ok


def test_lanes_that_share_a_key_rest_on_the_one_write_in_doubt(bank):
    @tool(idempotency_key="what")
    async def once(what: str):
        return await bank.pay(what)

    @flow
    async def twice(ctx):
        await ctx.map(lambda c, what: c.tool_call(once, {"what": what}), "aa")

    report = crash_sweep(twice, **bank.world).assert_ok()
    assert {(*trial.in_doubt,) for trial in report.in_doubt} == {("once",)}
    assert not crash_sweep(twice, resolve=bank.resolve, **bank.world).assert_ok().in_doubt


def test_hours_of_waiting_take_no_time(bank):
    @tool(settle_after=3600)
    async def charge():
        bank.add("a")

    charge.reconcile(lambda: None if bank.lines() else NOT_PERFORMED)
    asked = []

    def busy_at_first(request):
        asked.append(request)
        return ModelError("busy", retryable=True, retry_after=100) if len(asked) < 5 else "hello"

    agent = Agent("scripted", client=ScriptedModel(busy_at_first))

    @flow
    async def patient(ctx):
        await ctx.sleep(4)
        await ctx.sleep(10**7)
        await ctx.tool_call(charge)
        return await ctx.run(agent, "hi")

    report = crash_sweep(patient, reset=lambda: (bank.reset(), asked.clear()), observe=bank.lines)
    assert report.ok and report.clean.run.output == "hello"


@pytest.mark.parametrize(
    "answers", [[1, 2], iter([1, 2]), {"first": 1, "ask": 2}, lambda wait: len(wait.reason) - 4]
)
def test_answers_are_given_in_order_by_name_or_by_a_function(answers):
    @flow
    async def curious(ctx):
        return [await ctx.ask("first"), await ctx.sleep(100), await ctx.ask("second")]

    report = crash_sweep(curious, answers=answers)
    assert report.ok and report.clean.run.output == [1, None, 2]


def test_a_run_that_lacks_an_answer_is_reported_as_waiting(bank):
    assert "suspended, waiting:" in str(crash_sweep(calling(bank.refund, what="a")).assert_ok())


def test_a_result_that_differs_by_itself_is_reported_once_and_can_be_left_out():
    @tool(effect="read")
    def receipt():
        return {"id": os.urandom(8).hex(), "cents": 5}

    (fault,) = crash_sweep(calling(receipt)).faults
    assert (fault.point, fault.kind) == ("no crash", "differs")
    assert crash_sweep(calling(receipt), compare=lambda run: run.output["cents"]).ok


def test_a_failed_check_is_a_fault(bank):
    def check(run):
        assert run.event_count == 4, "it took a detour"

    faults = crash_sweep(calling(bank.wire, what="a"), reset=bank.reset, check=check).faults
    assert {fault.point for fault in faults} == {"after commit 2", "before call 1"}
    assert "it took a detour" in faults[0].message


def test_a_sample_follows_its_seed(bank):
    def points(seed):
        return [t.point for t in crash_sweep(**three_writes(bank), sample=4, seed=seed).trials]

    assert len(points(1)) == 4 and points(1) == points(1) != points(2)


async def test_an_async_test_may_block_or_await(bank):
    loop = asyncio.get_running_loop()

    @tool(effect="read")
    async def here():
        return asyncio.get_running_loop() is loop

    async def check(run):
        return run.output

    tasks = asyncio.all_tasks()
    assert (await crash_sweep_async(calling(here), check=check)).ok
    assert asyncio.all_tasks() == tasks
    assert crash_sweep(**three_writes(bank), sample=2).ok
    assert (await crash_sweep_async(**three_writes(bank), sample=2, kill=True)).ok


async def test_a_shared_store_keeps_its_own_runs_and_claims(bank, store_url):
    program = calling(bank.refund, what="mug")
    async with Runtime.open(store_url) as runtime:
        run = await runtime.resume((await runtime.start(program)).id, YES)
        claims = await runtime.store.claims("", 10)
    report = await crash_sweep_async(program, answers=[YES], store=store_url, **bank.world)
    assert report.ok and report.clean.observed == ["mug"]
    async with Runtime.open(store_url) as runtime:
        assert [each.id for each in await runtime.list()] == [run.id]
        assert await runtime.store.claims("", 10) == claims != []


def test_a_sweep_that_could_prove_nothing_is_refused(bank):
    ledger = []

    @tool
    def note():
        ledger.append(1)

    @flow
    async def broken(ctx):
        return 1 / 0

    @flow
    async def stuck(ctx):
        await asyncio.Event().wait()

    with pytest.raises(ConfigError, match="other processes"):
        crash_sweep(calling(note), kill=True, reset=ledger.clear, observe=ledger.copy)
    with pytest.raises(ConfigError, match="outlives a process"):
        crash_sweep(calling(note), kill=True, store="memory://")
    with pytest.raises(SalvorError, match="without a crash: ZeroDivisionError"):
        crash_sweep(broken)
    with pytest.raises(SalvorError, match="still going after"):
        crash_sweep(stuck, timeout=0.05)
    with pytest.raises(InvalidValue, match="never reaches"):
        crash_sweep(calling(note), only="after call 9")
    with pytest.raises(InvalidValue, match="`obsreve` is not an option"):
        crash_sweep(calling(note), obsreve=list)


def test_the_fixture_fails_a_test_and_costs_other_tests_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        """
import sys

def test_unrelated():
    assert "salvor_core" not in sys.modules

def test_charge(crash_sweep):
    from salvor_core import flow, tool
    ledger = []
    charge = tool(lambda: ledger.append(1), name="charge", effect="read")

    @flow
    async def buy(ctx):
        await ctx.tool_call(charge)

    crash_sweep(buy, reset=ledger.clear, observe=ledger.copy)
"""
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in output and "after call 1 (read `charge`): repeated" in output
