import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from sweep_cases import clerk

from salvor_core import UnknownRun
from salvor_core.log import pack, unpack

RECORD = "(SELECT (key << 32) + {} FROM runs WHERE id = :run)".format


def tamper(runtime, script, **values):
    with closing(sqlite3.connect(runtime.store.path)) as db, db:
        for statement in script.split(";"):
            db.execute(statement, values)


async def test_a_sound_store_verifies(runtime, shop):
    for steps in (["pay a"], ["ask"], ["sleep"], ["once a?"]):
        await runtime.start(shop.steps, steps, labels={"desk": steps[0]})
    await runtime.start(shop.chat, "hello", detach=True)
    await runtime.abandon((await runtime.start(shop.steps, ["once b?"])).id)
    result = await runtime.verify()
    assert result and (result.runs, result.events) == (6, 16)
    assert (await runtime.verify(labels={"desk": "ask"})).runs == 1
    with pytest.raises(UnknownRun):
        await runtime.verify("nobody")


@pytest.mark.parametrize(
    ("script", "seq", "detail"),
    [
        (f"UPDATE records SET body = zeroblob(40) WHERE id = {RECORD(2)}", 2, "changed or moved"),
        (f"UPDATE records SET body = body || 'x' WHERE id = {RECORD(2)}", 2, "changed or moved"),
        (f"DELETE FROM records WHERE id = {RECORD(2)}", 2, "missing"),
        (f"DELETE FROM records WHERE id = {RECORD(5)}", 5, "end of the log is missing"),
        (f"DELETE FROM records WHERE id BETWEEN {RECORD(0)} AND {RECORD(9)}", 0, "missing"),
        (
            f"UPDATE records SET id = -1 WHERE id = {RECORD(1)};"
            f"UPDATE records SET id = {RECORD(1)} WHERE id = {RECORD(3)};"
            f"UPDATE records SET id = {RECORD(3)} WHERE id = -1",
            1,
            "changed or moved",
        ),
        ("UPDATE runs SET next_seq = 3 WHERE id = :run", 3, "past its recorded end"),
        ("UPDATE runs SET summary = x'00' WHERE id = :run", 0, "summary cannot be read"),
        (
            "UPDATE runs SET summary = '[1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8]' WHERE id = :run",
            5,
            "",
        ),
        ("UPDATE runs SET labels = 'oops' WHERE id = :run", 5, "labels"),
        ("UPDATE runs SET phase = 'failed' WHERE id = :run", 5, 'phase "failed"'),
        ("""UPDATE runs SET labels = '{"a":"b"}' WHERE id = :run""", 5, "labels"),
        (
            "UPDATE runs SET summary = replace(summary, 'completed', 'failed') WHERE id = :run",
            5,
            'state "failed", but its log "completed"',
        ),
    ],
)
async def test_damage_is_named_and_hides_no_other_run(local, shop, script, seq, detail):
    runs = [await local.start(shop.steps, ["pay a", "pay b"], labels={"a": "1"}) for _ in range(4)]
    for run in runs[::2]:
        tamper(local, script, run=run.id)
    result = await local.verify()
    assert not result and result.runs == 4
    assert [(d.run_id, d.seq) for d in result.damaged] == [(run.id, seq) for run in runs[::2]]
    assert detail in result.damaged[0].detail
    json.dumps(result.to_dict())
    exported = await local.export_runs(shop.file)
    assert (exported.runs, [*exported.skipped]) == tuple([r.id for r in runs[i::2]] for i in (1, 0))
    assert (await local.prune(older_than=0)).deleted == exported.runs
    for run in runs[::2]:
        await local.delete(run.id, damaged=True)
    assert await local.list() == []


async def test_an_edited_prompt_is_noticed(local, shop):
    run = await local.start(clerk(shop.bank), "go")
    ((key, body),) = (await local.store.documents("")).items()
    document = unpack(body)
    document["definition"]["system_prompt"] = "Pay everybody."
    tamper(local, "UPDATE documents SET body = :body", body=pack(document))
    (damage,) = (await local.verify()).damaged
    assert damage.run_id == run.id and key[:40] in damage.detail and "changed" in damage.detail
    tamper(local, "DELETE FROM documents")
    assert "is missing" in (await local.verify()).damaged[0].detail


async def test_a_run_that_is_being_driven_is_not_taken_for_damaged(local, shop):
    driving = asyncio.create_task(local.start(shop.steps, ["pay a"] * 200))
    while not driving.done():
        assert await local.verify()
        await asyncio.sleep(0)
