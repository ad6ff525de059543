"""Salvor's own crash promises, held to the sweep."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from sweep_cases import CASES, YES, agent, busy_flow, every_node, three_writes

from salvor_core import Runtime
from salvor_core.testing import ManualClock
from salvor_plugins.sqlite import SqliteStore


@pytest.mark.parametrize("case", CASES)
def test_recovery_reaches_the_same_result_or_rests_on_a_named_write(crash_sweep, bank, case):
    report = crash_sweep(**case(bank))
    assert report.clean.run.state == "completed"
    assert len(report.trials) > report.points * 0.8
    for trial in report.trials:
        if trial.run.state != "completed":
            assert trial.run.state == "needs_reconciliation"
            assert trial.in_doubt in (["pay"], ["refund"])


@pytest.mark.parametrize("case", CASES)
def test_a_crash_during_recovery_changes_nothing_either(crash_sweep, bank, case):
    report = crash_sweep(**case(bank), resolve=bank.resolve, during_recovery=True, sample=25)
    assert {trial.run.state for trial in report.trials} == {"completed"}
    assert sum(trial.crashes == 2 for trial in report.trials) >= 15


@pytest.mark.parametrize("case", CASES)
def test_recovery_from_a_checkpoint_in_any_commit_is_the_same(crash_sweep, bank, case, eager):
    report = crash_sweep(**case(bank), resolve=bank.resolve)
    assert {trial.run.state for trial in report.trials} == {"completed"} and not eager()


def test_the_graph_has_every_kind_of_node(bank):
    kinds = {node["kind"] for node in every_node(bank)["program"].to_dict()["nodes"]}
    assert kinds == {"tool", "agent", "gate", "delay", "branch", "map", "fold"}


@pytest.mark.parametrize("make", [agent, busy_flow, every_node])
async def test_a_second_drive_makes_no_call_and_changes_no_byte(bank, store_url, make):
    case, clock, live = make(bank), ManualClock(), []
    program, input = case["program"], case["input"]

    async def watch(call, proceed):
        live.append(call)
        return await proceed()

    async def drive_again():
        async with Runtime.open(store_url, clock=clock, interceptors=[watch]) as runtime:
            records, calls = await runtime.store.read(run.id), len(live)
            await runtime.start(program, input, run_id=run.id, detach=True)
            again = await runtime.recover(run.id)
            assert (again.status, len(live)) == (run.status, calls)
            assert await runtime.store.read(run.id) == records

    async with Runtime.open(store_url, clock=clock, interceptors=[watch]) as runtime:
        run = await runtime.start(program, input)
        while not run.state.terminal:
            await drive_again()
            if (wait := run.waits[0]).deadline:
                clock.set(wait.deadline)
                run = await runtime.recover(run.id)
            else:
                run = await runtime.resume(run.id, YES, wait=wait.id)
    assert run.state == "completed" and live
    await drive_again()


class SlowStore(SqliteStore):
    def append_now(self, commits):
        return None

    async def append(self, commits):
        await asyncio.sleep(0.003)
        results = await super().append(commits)
        await asyncio.sleep(0.003)
        return results


def test_each_kill_around_three_writes_always_has_the_same_outcome(crash_sweep, bank, tmp_path):
    def outcomes(**how):
        report = crash_sweep(**three_writes(bank), **how)
        return {
            t.point: (t.run.state, [doubt.input["what"] for doubt in t.run.doubts], t.observed)
            for t in report.trials
        }

    killed = outcomes(kill=True)
    assert killed == outcomes(kill=True, store=SlowStore(tmp_path / "slow.db")) == outcomes()
    assert killed["before commit 4"] == ("completed", [], [*"abc"])
    assert killed["before call 2"] == ("needs_reconciliation", ["b"], ["a"])
    assert killed["after call 2"] == ("needs_reconciliation", ["b"], ["a", "b"])
    assert all(len(doubts) <= 1 for _, doubts, _ in killed.values())


def test_a_slice_of_the_full_sweep_passes(store_url):
    script = Path(__file__).parents[2] / "scripts" / "sweep"
    command = [sys.executable, script, "--sample", "3", "--seed", "1", "--store", store_url]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(result.stdout.splitlines()[-1].split()[1]) >= 25
