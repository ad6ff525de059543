import asyncio
import base64
import hashlib
import json
import stat
from contextlib import suppress

import pytest
from sweep_cases import YES, clerk, every_node
from world import Crash, until

from salvor_core import (
    BadExport,
    ImportConflict,
    RunBusy,
    StoreError,
    TamperEvident,
    UnknownRun,
    WrongState,
    flow,
    tool,
)
from salvor_core.runtime import RunDeleted, run_uuid
from salvor_core.specs import RunQuery
from salvor_plugins.memory import MemoryStore


async def contents(runtime):
    store = runtime.store
    runs = [
        (row.run_id, row.listing, dict(row.labels), list(await store.read(row.run_id)))
        for row in await store.runs(RunQuery())
    ]
    mail = [list(await store.mail(run[0])) for run in runs]
    claims = [claim for claim in await store.claims("", 1000) if "import:" not in claim[0]]
    return runs, mail, dict(await store.documents("")), claims


async def imported(shop, **options):
    async with shop.open("memory://") as other:
        await other.import_runs(shop.file, **options)
        return await contents(other)


async def test_runs_in_every_state_go_on_in_the_other_store(runtime, local, shop):
    await shop.fill(local)
    before = {run.id: (run.state, run.labels) for run in await local.list()}
    exported = await local.export_runs(shop.file, move=True)
    assert (len(exported.runs), exported.unfinished, exported.copies) == (8, 4, [])
    assert (await runtime.import_runs(shop.file)).runs == exported.runs
    before[run_uuid("mail")] = "abandoned", {"id": "mail"}
    assert {run.id: (run.state, run.labels) for run in await runtime.list()} == before
    assert await runtime.verify() and await local.verify()

    shop.bank.reset()
    await local.work(once=True)
    await runtime.work(once=True)
    assert shop.bank.lines() == ["f"] and (await runtime.get("mail")).state == "abandoned"
    assert (await runtime.resume("parked", 1)).output == ["paid c", 1, "paid a", "paid b"]
    assert (await runtime.start(shop.steps, ["once e?"])).waits[0].kind == "claim"
    await runtime.resolve("doubt", "paid e")
    shop.clock.advance(3600)
    await local.work(once=True)
    await runtime.work(once=True)
    assert shop.bank.lines() == ["f", "d"]
    assert {run.state for run in await runtime.list()} == {"completed", "abandoned"}
    with pytest.raises(WrongState, match="followed up already"):
        await runtime.start(shop.chat, "other", after="first")
    assert (await runtime.start(shop.chat, "three", after="second")).output == "5 messages"
    with pytest.raises(RunDeleted):
        await runtime.start(shop.steps, ["once b"], run_id="deleted")

    before = await contents(runtime)
    again = await runtime.import_runs(shop.file)
    assert (again.runs, [*again.skipped]) == ([], exported.runs)
    assert await contents(runtime) == before


async def test_a_crashed_run_and_a_graph_move_with_their_documents(runtime, local, shop):
    @tool
    async def dies():
        raise Crash

    @flow
    async def doomed(ctx):
        await ctx.run(helper, "go")
        return (await ctx.tool_call(dies)).output

    helper, case = clerk(shop.bank), every_node(shop.bank)
    with pytest.raises(Crash):
        await local.start(doomed, run_id="crashed")
    await local.start(case["program"], case["input"], run_id="graph")
    await local.start(shop.chat, "private")
    assert (await local.export_runs(shop.file, ["graph", "crashed"], move=True)).documents == 2
    await runtime.import_runs(shop.file)
    runtime.catalog.add(doomed, helper, shop.bank.look, shop.bank.pay)
    assert (await runtime.recover("crashed")).doubts[0].tool == "dies"
    assert (await runtime.resume("graph", YES)).state == "sleeping"
    assert len(await runtime.list()) == 2


async def test_a_choice_of_runs_brings_what_it_depends_on(local, shop, tmp_path):
    await shop.fill(local)
    ids = [(await local.get(id)).id for id in ("first", "second", "done")]
    chosen = await local.export_runs(shop.file, "second")
    assert (chosen.runs, chosen.claims) == (ids[:2], 1)
    own = await local.export_runs(tmp_path / "own", labels={"id": "done"}, all_claims=False)
    assert (own.runs, own.claims, own.documents) == (ids[2:], 1, 0)
    assert len((await local.export_runs(tmp_path / "asleep", state="sleeping")).runs) == 1


async def test_the_file_is_private_json_and_replaces_nothing(local, shop, tmp_path):
    await shop.fill(local)
    await local.export_runs(shop.file)
    assert stat.S_IMODE(shop.file.stat().st_mode) == 0o600
    lines = [json.loads(line) for line in shop.file.read_text().splitlines()]
    assert lines[0] == {"type": "header", "format": "salvor-export", "version": 2}
    for path, problem in [(local.store.path, "exists already"), (tmp_path / "no/x", "No such")]:
        with pytest.raises(BadExport, match=problem):
            await local.export_runs(path)
    assert await local.verify()


async def test_a_driven_run_is_skipped_or_refused(local, shop, tmp_path):
    go = asyncio.Event()

    @tool
    async def slow():
        await go.wait()

    @flow
    async def busy(ctx):
        await ctx.tool_call(slow)

    driving = asyncio.create_task(local.start(busy, run_id="busy"))
    (run,) = await until(local.list) or await local.list()
    with pytest.raises(RunBusy):
        await local.export_runs(shop.file, "busy")
    assert not list(tmp_path.glob("*runs.jsonl*"))
    assert "being driven" in (await local.export_runs(shop.file)).skipped[run.id]
    with pytest.raises(RunBusy):
        await local.delete("busy", damaged=True)
    go.set()
    await driving


def resealed(lines):
    """As somebody who knew of the checksum would leave it."""
    end = {"type": "end", "sha256": hashlib.sha256(b"".join(lines[:-1])).hexdigest()}
    return [*lines[:-1], json.dumps(end).encode()]


def edit_record(lines):
    run = json.loads(lines[3])
    run["records"][0][1] = base64.b64encode(b"x" * 50).decode()
    return resealed([*lines[:3], json.dumps(run).encode(), *lines[4:]])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda lines: lines[:-1], "cut short"),
        (lambda lines: [*lines[:5], lines[5][:40]], "line 6: it is cut short"),
        (lambda lines: lines[:-2] + lines[-1:], "checksum"),
        (lambda lines: [*lines[:4], b"[]", *lines[4:]], "line 5: the line is damaged"),
        (lambda lines: lines + lines, "more follows"),
        (edit_record, r"line 4: run .* is damaged at event 0"),
        (lambda lines: resealed([*lines[:2], *lines[1:]]), "out of place"),
        (lambda lines: [], "not a file that"),
        (lambda lines: [b"SQLite format 3\0\xff"], "not a file that"),
        (lambda lines: [lines[0].replace(b":2", b":3"), *lines[1:]], "format 3.*Upgrade"),
    ],
)
async def test_a_damaged_file_is_refused_whole(local, shop, damage, problem):
    await shop.fill(local)
    await local.export_runs(shop.file)
    shop.file.write_bytes(b"\n".join(damage(shop.file.read_bytes().splitlines())))
    async with shop.open("memory://") as empty:
        with pytest.raises(BadExport, match=f"runs.jsonl.*{problem}"):
            await empty.import_runs(shop.file)
        assert await contents(empty) == ([], [], {}, [])


async def test_a_file_that_an_editor_saved_reads_the_same(local, shop):
    await shop.fill(local)
    await local.export_runs(shop.file)
    expected = await imported(shop)
    shop.file.write_bytes(b"\xef\xbb\xbf" + shop.file.read_bytes().replace(b"\n", b"\r\n") + b"\n")
    assert await imported(shop) == expected


@pytest.mark.parametrize(
    ("steps", "id", "problem"),
    [
        (["pay z"], "parked", "another run"),
        (["once e?"], None, "one idempotency key"),
    ],
)
async def test_a_conflict_is_refused_before_anything_is_added(local, shop, steps, id, problem):
    await shop.fill(local)
    await local.export_runs(shop.file)
    async with shop.open("memory://") as other:
        await other.start(shop.steps, steps, run_id=id)
        before = await contents(other)
        with pytest.raises(ImportConflict, match=problem):
            await other.import_runs(shop.file)
        assert await contents(other) == before


async def test_an_old_export_cannot_revive_a_run_that_finished_and_was_deleted(
    local, shop, tmp_path
):
    run = await local.start(shop.steps, ["ask", "pay a"])
    await local.export_runs(shop.file)
    await local.resume(run.id, 1)
    await local.export_runs(tmp_path / "archive")
    await local.delete(run.id)
    with pytest.raises(ImportConflict, match="deleted here"):
        await local.import_runs(shop.file)
    assert (await local.import_runs(tmp_path / "archive")).runs == [run.id]


async def test_a_second_import_does_not_take_back_a_claim_that_was_released(local, shop):
    run = await local.start(shop.steps, ["once a?"])
    await local.export_runs(shop.file)
    await local.resolve(run.id, performed=False)
    assert (await local.import_runs(shop.file)).claims == 0
    assert not await local.store.claims("", 10)


class Failing(MemoryStore):
    """It stops for good at one of its writes, as a killed process would."""

    writes_left = 0

    def _write(self):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise StoreError("gone")

    def append_now(self, commits):
        return None

    async def append(self, commits):
        return self._write() or await super().append(commits)

    async def post(self, *arguments):
        return self._write() or await super().post(*arguments)

    async def delete(self, *arguments):
        return self._write() or await super().delete(*arguments)


@pytest.mark.parametrize("move", [False, True])
async def test_an_import_that_is_cut_short_repeats_nothing_and_can_be_finished(local, shop, move):
    await shop.fill(local)
    await local.export_runs(shop.file, move=move)
    written, expected = shop.file.read_bytes(), await imported(shop)
    for writes in range(100):
        shop.file.write_bytes(written)
        shop.bank.reset()
        store = Failing()
        store.writes_left = writes
        with suppress(StoreError):
            async with shop.open(store) as cut:
                await cut.import_runs(shop.file)
            break
        async with shop.open(store.another_driver()) as other:
            for name in ("parked",) if move else ("parked", "queued"):
                with suppress(TamperEvident, UnknownRun, WrongState):
                    await other.recover(name)
            await other.import_runs(shop.file)
            assert await contents(other) == expected
            assert shop.bank.lines() == []
    assert 6 < writes < 99


async def test_a_move_that_is_cut_short_anywhere_pays_once_and_loses_nothing(shop, tmp_path):
    for writes in range(100):
        store, again = Failing(), tmp_path / f"again{writes}"
        store.writes_left = 1000
        with suppress(StoreError):
            async with shop.open(store) as cut:
                await shop.fill(cut)
                shop.bank.reset()
                store.writes_left = writes
                await cut.export_runs(shop.file, move=True)
            break
        assert not shop.file.exists()
        async with shop.open(store.another_driver()) as old, shop.open("memory://") as new:
            await old.work(once=True)
            assert not (await old.export_runs(again, move=True)).skipped
            await new.import_runs(again)
            shop.clock.advance(3600)
            for runtime in (old, new):
                await runtime.work(once=True)
            assert sorted(shop.bank.lines()) == ["d", "f"]
            assert (await new.resume("parked", 1)).state == "completed"
    assert 5 < writes < 99
