"""What an export shows of other runs, and what their claims do where it is imported."""

import base64
import json

import pytest

from salvor_core import Agent, InvalidValue, WrongState
from salvor_core.log import unpack
from salvor_core.runtime import RunDeleted, run_uuid
from salvor_core.specs import Commit
from salvor_core.testing import ScriptedModel, calls


def claims_in(file):
    """The claims of an export, as text that can be searched."""
    found = []
    for line in map(json.loads, file.read_text().splitlines()):
        if line["type"] == "claim":
            value = base64.b64decode(line["value"])
            found.append((line["key"], unpack(value) if "call:" in line["key"] else value))
    return repr(found)


async def test_an_export_of_some_runs_names_no_other(local, shop):
    await shop.fill(local)
    await local.fork("done", 1, acknowledge_writes="all", new_id="fork")
    await local.export_runs(shop.file, ["first", "done"])
    text = shop.file.read_text() + claims_in(shop.file)
    assert "paid a" in text and "paid b" not in text
    for other in ("second", "deleted", "doubt", "fork"):
        assert run_uuid(other) not in text


@pytest.mark.parametrize("chosen", ["fork", "deduplicated"])
async def test_a_write_that_is_in_the_exported_log_stays_done(local, shop, chosen):
    origin = await local.start(shop.steps, ["once a", "pay b", "once secret"])
    if chosen == "fork":
        await local.fork(origin.id, 3, acknowledge_writes="all", new_id=chosen, detach=True)
    else:
        await local.start(shop.steps, ["once a"], run_id=chosen)
    assert (await local.export_runs(shop.file, chosen)).claims == 1
    assert origin.id not in claims_in(shop.file) and "secret" not in claims_in(shop.file)
    shop.bank.reset()
    async with shop.open("memory://") as other:
        await other.import_runs(shop.file)
        assert (await other.start(shop.steps, ["once a"])).output == ["paid a"]
    assert shop.bank.lines() == []


async def test_only_an_export_of_everything_has_other_runs_outputs(local, shop, tmp_path):
    await shop.fill(local)
    await local.export_runs(shop.file)
    assert "paid b" in claims_in(shop.file)
    await local.export_runs(own := tmp_path / "own", all_claims=False)
    assert "paid a" in claims_in(own) and run_uuid("deleted") not in claims_in(own)
    await local.export_runs(bare := tmp_path / "bare", "asleep", all_claims=True)
    assert "paid" not in claims_in(bare) and run_uuid("deleted") in claims_in(bare)
    with pytest.raises(InvalidValue, match="every claim"):
        await local.export_runs(tmp_path / "no", move=True, all_claims=False)


async def test_a_write_of_a_run_that_stayed_fails_as_already_performed(runtime, local, shop):
    await shop.fill(local)
    await local.export_runs(shop.file, "parked", move=True)
    assert "paid" not in claims_in(shop.file)
    await runtime.import_runs(shop.file)
    shop.bank.reset()
    (wait,) = (await runtime.resume("parked", 1)).waits
    assert wait.value["performed"] and "already performed" in wait.reason
    await runtime.resolve("parked", "as the bank says")
    run = await runtime.recover("parked")
    assert "already performed" in run.error
    await runtime.resolve("parked", "likewise", seq=run.waits[0].id)
    assert (await runtime.recover("parked")).output[2:] == ["as the bank says", "likewise"]
    with pytest.raises(RunDeleted):
        await runtime.start(shop.steps, [], run_id="deleted")

    def echo(request):
        last = request["messages"][-1]["content"]
        return str(last) if len(request["messages"]) > 1 else calls("once", what="a")

    agent = Agent("scripted", tools=[shop.tools["once"]], client=ScriptedModel(echo))
    assert "already performed" in (await runtime.start(agent, "pay")).output

    await local.export_runs(full := shop.file.with_name("full"), "done")
    for file in (full, shop.file):
        await runtime.import_runs(file)
        assert (await runtime.start(shop.steps, ["once a"])).output == ["paid a"]
    assert shop.bank.lines() == []


@pytest.fixture(params=["stayed behind", "moved away", "copy", "deleted"])
async def stranded(request, shop, local):
    """A runtime that has the claim on `a?` in doubt, and no run that can settle it."""
    await local.start(shop.steps, ["once a?"], run_id="holder")
    shop.bank.reset()
    async with shop.open("memory://") as other:
        if request.param == "deleted":
            row = await local.store.acquire(run_uuid("holder"))
            at = row.run_id, row.epoch, row.next_seq, row.next_seq
            await local.store.append([Commit(*at, None, b"scribble", release=True)])
            await local.delete("holder", damaged=True)
        else:
            chosen = [] if request.param == "stayed behind" else ["holder"]
            await local.export_runs(shop.file, chosen, move=request.param != "copy")
            await other.import_runs(shop.file)
        yield local if request.param in ("deleted", "moved away") else other


async def test_a_stranded_claim_is_settled_by_resolving_a_caller(stranded, shop):
    first, second = [await stranded.start(shop.steps, ["once a?"]) for _ in range(2)]
    assert first.waits[0].kind == "claim" and "resolve this one" in first.waits[0].reason
    await stranded.resolve(first.id, "found it", by="ann")
    assert (await stranded.recover(first.id)).output == ["found it"]
    assert (await stranded.recover(second.id)).output == ["found it"]
    assert (await stranded.recover(first.id)).output == ["found it"]
    assert shop.bank.lines() == []


async def test_a_stranded_claim_is_freed_for_one_caller_only(stranded, shop):
    callers = [await stranded.start(shop.steps, ["once a?"]) for _ in range(2)]
    for caller in callers:
        await stranded.resolve(caller.id, performed=False)
    assert (await stranded.recover(callers[0].id)).doubts
    assert (await stranded.recover(callers[1].id)).waits[0].value == {"run_id": callers[0].id}
    with pytest.raises(WrongState, match="no write to resolve"):
        await stranded.resolve(callers[1].id, performed=False)
    assert shop.bank.lines() == ["a?"]


@pytest.mark.parametrize("performed", [True, False])
async def test_a_later_move_settles_a_claim_that_was_in_doubt(local, shop, tmp_path, performed):
    await local.start(shop.steps, ["once a?"], run_id="holder")
    await local.start(shop.steps, ["once a?"], run_id="caller")
    await local.export_runs(shop.file, "caller", move=True)
    await local.abandon("holder")
    await local.resolve("holder", *["paid"] * performed, performed=performed)
    await local.export_runs(tmp_path / "rest", "holder", move=True)
    shop.bank.reset()
    async with shop.open("memory://") as other:
        await other.import_runs(shop.file)
        assert (await other.recover("caller")).waits[0].value["stranded"]
        await other.import_runs(tmp_path / "rest")
        assert (await other.recover("caller")).output == (["paid"] if performed else None)
    assert shop.bank.lines() == ([] if performed else ["a?"])
