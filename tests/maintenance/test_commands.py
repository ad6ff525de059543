import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from sweep_cases import EXAMPLES

TICKET = "--input", f"@{EXAMPLES / 'broken-items.json'}"
GRAPH = str(EXAMPLES / "refund.graph.json")


@pytest.fixture
def salvor(tmp_path):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("SALVOR_", "REFUND_"))}

    def salvor(*arguments, code=0):
        command = [Path(sys.executable).with_name("salvor"), *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout + done.stderr

    return salvor


def test_a_parked_run_is_moved_finished_verified_and_pruned(salvor, tmp_path):
    new = "--store", "new.db"
    run = salvor("graph", "run", GRAPH, *TICKET, "--run-id", "t1", "--json")["run"]
    assert "will arrive as copies" in salvor("export", "copy.jsonl")
    assert "1 run arrived as copies" in salvor("import", "copy.jsonl", *new)
    assert "take-over" in salvor("resume", "t1", "--input", '{"approved": true}', *new, code=1)
    assert "Moved 1 run to runs.jsonl, with 3 doc" in salvor("export", "runs.jsonl", "--move")
    assert "was moved" in salvor("resume", "t1", "--input", '{"approved": true}', code=1)
    assert salvor("import", "runs.jsonl", *new, "--json")["runs"] == [run]
    assert "Imported 0 runs (1 here already)" in salvor("import", "runs.jsonl", *new)
    assert "is suspended" in salvor("delete", "t1", *new, code=1)
    salvor("resume", "t1", "--input", '{"approved": true}', *new)
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) == 4
    assert "Checked 1 run: none damaged." in salvor("verify", *new)
    assert "Say which runs" in salvor("prune", *new, code=2)
    assert "not an age" in salvor("prune", "--older-than", "30", *new, code=2)
    assert "Deleted 0 runs." in salvor("prune", "--older-than", "30d", *new)
    assert f"{run}\nWould delete 1 run." in salvor("prune", "--older-than", "0", "--dry-run", *new)
    assert salvor("prune", "--status", "completed", *new, "--json")["deleted"] == [run]

    with closing(sqlite3.connect(tmp_path / "salvor.db")) as db, db:
        db.execute("DELETE FROM records WHERE id = (SELECT min(id) FROM records)")
    assert f"Run {run} is damaged at event 0" in salvor("verify", code=1)
    assert f"Skipped {run}" in salvor("export", "again.jsonl", code=1)
    assert salvor("delete", "t1", "--damaged", "--json") == {"run": run, "deleted": True}


def test_a_copy_is_listed_as_held_and_can_be_taken_over(salvor, tmp_path):
    salvor("graph", "run", GRAPH, *TICKET, "--run-id", "t1")
    salvor("export", "runs.jsonl")
    salvor("import", "runs.jsonl", "--store", "a.db")
    assert "take-over" in salvor("list", "--store", "a.db")
    assert "is parked" in salvor("take-over", "t1", "--by", "ann", "--store", "a.db")
    assert "ann" in salvor("history", "t1", "--store", "a.db").splitlines()[-1]
    assert "Took over 1 run" in salvor("import", "runs.jsonl", "--take-over", "--store", "b.db")
    salvor("resume", "t1", "--input", '{"approved": true}', "--store", "b.db")
    assert len((tmp_path / "ledger.jsonl").read_text().splitlines()) == 4


async def test_a_move_that_leaves_a_driven_run_behind_exits_1(salvor, shop, tmp_path):
    async with shop.open(tmp_path / "salvor.db") as runtime:
        busy, parked = [await runtime.start(shop.steps, ["ask"]) for _ in range(2)]
        await runtime.store.acquire(busy.id)
        said = salvor("export", "runs.jsonl", "--move", code=1)
        assert f"Skipped {busy.id}" in said and "1 run stayed here" in said
        assert [run.custody for run in await runtime.list()] == [None, "moved"]
        assert (
            f"moved to another store, in {shop.file}"
            in (await runtime.get(parked.id)).status["reason"]
        )


def test_sweep_passes_the_example_and_leaves_nothing_behind(salvor, tmp_path):
    how = "--answer", '{"approved": true}', "--ledger", "ledger.jsonl", "--kill", "--sample", "4"
    report = salvor("sweep", "--graph", GRAPH, *TICKET, *how, "--json")
    assert (report["ok"], report["state"], report["killed"]) == (True, "completed", True)
    assert report["crashes"] > 1 and list(tmp_path.iterdir()) == []


def test_sweep_fails_on_a_mislabelled_write_in_an_application(salvor, tmp_path):
    (tmp_path / "shop.py").write_text(
        """
from salvor_core import Runtime, flow, tool

ledger = []
reset, observe = ledger.clear, ledger.copy
charge = tool(lambda: ledger.append(1), name="charge", effect="read")

@flow
async def buy(ctx):
    await ctx.tool_call("charge")

def app():
    return Runtime.open("real.db", flows=[buy], tools=[charge])
"""
    )
    output = salvor("sweep", "--app", "shop:app", "--flow", "buy", "--world", "shop.py", code=1)
    assert "after call 1 (read `charge`): repeated" in output
    assert not (tmp_path / "real.db").exists()
    assert "Give one of" in salvor("sweep", code=2)
