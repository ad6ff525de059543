import time
from datetime import datetime
from itertools import pairwise

import pytest

PLUGIN = """
import asyncio
from salvor_core import flow, hookimpl, tool

@tool(effect="read")
async def note(word: str):
    with open("ledger", "a") as ledger:
        print(word, file=ledger)
    await asyncio.sleep(1.2)

@flow
async def report(ctx):
    await ctx.call(note, "began")

@hookimpl
def salvor_flows():
    return [report]
"""


def test_listing_needs_neither_a_store_nor_the_code(salvor):
    assert "no schedules" in salvor("schedule", "list").stdout
    salvor.write("salvor.toml", '[schedules.n]\ncron="0 2 * * *"\nrun="x"\ntimezone="Asia/Tokyo"')
    assert "02:00:00+09:00" in salvor("schedule", "list").stdout
    (listed,) = salvor.json("schedule", "list")
    assert (listed["name"], listed["last_tick"]) == ("n", None)
    assert not (salvor.folder / "salvor.db").exists()


@pytest.mark.parametrize("verb", [["worker"], ["serve", "--bind", "127.0.0.1:0"]])
@pytest.mark.parametrize("run", ["missing", "sha256:" + "0" * 64])
def test_a_worker_that_cannot_start_exits_before_it_says_that_it_is_ready(salvor, verb, run):
    salvor.write("salvor.toml", f'[schedules.n]\ncron = "@daily"\nrun = "{run}"')
    result = salvor(*verb, code=1)
    assert result.stdout == ""
    assert result.stderr.startswith('salvor: Schedule "n" cannot run')
    assert result.stderr.count("\n") == 1


def test_runs_never_overlap_though_workers_are_killed(salvor, store_url):
    salvor.write("reports.py", PLUGIN)
    salvor.write("salvor.toml", '[schedules.n]\ncron="* * * * * *"\nrun="report"\noverlap="queue"')
    salvor.env["SALVOR_STORE"] = store_url
    command = ["worker", "--quiet", "--plugin", "reports.py"]
    doomed = salvor.launch(*command)
    salvor.await_file("ledger", doomed)
    workers = [salvor.launch(*command), salvor.launch(*command)]
    doomed.kill()
    while len(salvor.lines("ledger")) < 4:
        assert [worker.poll() for worker in workers] == [None, None]
        time.sleep(0.05)
    for worker in workers:
        worker.terminate()
        assert "Traceback" not in worker.communicate()[1]
    (listed,) = salvor.json("schedule", "list")
    assert listed["outcome"] in ("queued", "due")
    runs = salvor.json("list")
    runs = sorted(runs, key=lambda run: run["labels"]["scheduled_for"])
    ticks = [datetime.fromisoformat(run["labels"]["scheduled_for"]).timestamp() for run in runs]
    assert len(ticks) >= 3 and {b - a for a, b in pairwise(ticks)} == {1}
    for earlier, later in pairwise(runs):
        ended, began = earlier["last_recorded_at"], later["first_recorded_at"]
        assert datetime.fromisoformat(ended) <= datetime.fromisoformat(began)
