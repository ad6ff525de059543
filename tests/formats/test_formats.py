"""What a release stored must open, replay and go on in every later one."""

import shutil
from pathlib import Path

import format_programs
import pytest
from world import until

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*/store.*")), ids=lambda p: f"{p.parent.name}{p.suffix}")
def stored(request, tmp_path):
    if request.param.suffix == ".db":
        return shutil.copy(request.param, tmp_path)
    if request.param.suffix == ".jsonl":
        return request.param
    from postgres_server import execute

    url = request.getfixturevalue("postgres_url")
    execute(url, request.param.read_text(encoding="utf-8"))
    return url


async def test_every_stored_run_opens_replays_and_goes_on(stored):
    ledger = format_programs.LEDGER
    ledger.clear()
    exported = isinstance(stored, Path) and stored.suffix == ".jsonl"
    async with format_programs.open_runtime("memory://" if exported else stored, 2028) as runtime:
        if exported:
            await runtime.import_runs(stored, take_over=True)
        assert (len(await runtime.list()), await runtime.check()) == (13, [])
        assert (await runtime.verify()).damaged == []
        assert (await runtime.list(labels={"desk": "eu"}))[0].state == "completed"

        async def let_go():
            return not any(run.driven for run in await runtime.list())

        await until(let_go)  # On Postgres, the dead driver's lease has to lapse.
        await runtime.work(once=True)
        runtime.clock.advance(300)  # For a write that may still have been on its way.
        await runtime.resume("forked", {"approved": True})
        await runtime.resume("approval", {"approved": True})
        await runtime.resume("over budget", {"extend": {"steps": 1}})
        await runtime.resume("failed call")
        await runtime.start(format_programs.chat, "again", run_id="chat 3", after="chat 2")
        await runtime.start(format_programs.pay, "a", run_id="deduplicated")
        expected = {
            **dict.fromkeys(("finished", "forked", "over budget"), "one"),
            "approval": format_programs.Verdict(score=7),
            "chat 3": "three",
            "sleeping": [None, "one"],
            "failed call": "declined",
            "new": "new",
            "crashed after paying": "stuck-paid",
            "crashed before paying": "stuck-unpaid",
            "crashed in a model": "late",
            "deduplicated": "a",
        }
        assert {name: (await runtime.recover(name)).output for name in expected} == expected
        assert (await runtime.get("abandoned")).doubts[0].input == {"order": "lost"}
    assert sorted(ledger) == ["big", "declined", "new", "stuck-unpaid"]
