"""The runs that release 0.1.0 left open must finish: no divergence, and no write made twice.

What 0.1.0 decided stands, even where today's rules would refuse it. What it had not yet decided
follows today's rules. `open_1/record.py` shows how each run came to where it is.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import ANY

import pytest
from formats.open_1 import programs as p
from world import until

from salvor_core import UnknownRun
from salvor_core.testing import ManualClock
from salvor_plugins.mcp import stop_servers

STORES = Path(p.__file__).parent
YES, NO = {"approved": True}, {"approved": False}
MINUTE, DAY = 60, 86400


# Steps. Each is a function of a runtime and a run's id.


def answer(kind, value):
    """Answer the oldest open wait of this kind."""

    async def step(runtime, run_id):
        run = await runtime.get(run_id)
        waits = [wait.id for wait in run.waits if wait.kind == kind]
        assert waits, f"no open {kind} wait in {run}"
        await runtime.resume(run_id, value, wait=min(waits))

    return step


async def work(runtime, run_id):
    await runtime.work(once=True, labels=(await runtime.get(run_id)).labels)


async def recover(runtime, run_id):
    await runtime.recover(run_id)


def later(seconds):
    async def step(runtime, run_id):
        runtime.clock.advance(seconds)
        await work(runtime, run_id)

    return step


def signal(name):
    return lambda runtime, run_id: runtime.signal(run_id, name, name)


def resolve(**outcome):
    return lambda runtime, run_id: runtime.resolve(run_id, **outcome)


def follow(agent, after):
    return lambda runtime, run_id: runtime.start(agent, "And now?", run_id=run_id, after=after)


def fork(origin, at, *alongside):
    consent = {"acknowledge_writes": "all", "alongside": alongside}
    return lambda runtime, run_id: runtime.fork(origin, at, new_id=run_id, **consent)


def start(program, input):
    return lambda runtime, run_id: runtime.start(program, input, run_id=run_id)


def on(other, step):
    return lambda runtime, _: step(runtime, other)


async def nothing_is_written_yet(runtime, run_id):
    assert (ledger(), (await runtime.get(run_id)).state.terminal) == ([], False)


def ledger():
    return sorted(p.World.ledger.read_text().splitlines())


approve, refuse = answer("approval", YES), answer("approval", NO)
open_gate, shut_gate = answer("gate", YES), answer("gate", NO)
go_on, retry = answer("ask", True), answer("failure", None)
settle = later(6 * MINUTE)


@dataclass
class Case:
    steps: list
    output: object
    owed: list  # The lines that the ledger must gain, and no others.
    state: str = "completed"


def receipt(to, cents=1):
    return {"to": to, "cents": cents}


ANN = ["ann 500"]
GOES_ON = Case([go_on], "last", ["last"])
PASSES_ITS_GATE = Case([open_gate], receipt("last"), ["last"])
PAYS_THE_THIRD = Case([go_on], ["alder", "maple", "willow"], ["willow"])
REFUNDED = {"content": [{"type": "text", "text": "refunded"}]}
UNCLEAR_AT_A_GATE, UNCLEAR_APPROVALS = ("text", "zero", "nothing"), ("an edit", "a stray key")

# Most agents end by listing what they were shown: "ok" or "error" for each tool result, "image"
# and "document" for each of those, and the signature of each block of reasoning.
MANY = "ok ok error error error error ok ok {} ok ok ok"
AGENTS = {
    "many calls": Case([approve, approve], MANY.format("ok"), [*ANN, "cy 700", "after"]),
    "many calls, one refused": Case([approve], MANY.format("error"), ["cy 700", "after"]),
    "approval granted": Case([work], "ok", ANN),
    "approval refused": Case([work], "error", []),
    "structured output": Case([approve], p.Verdict(**p.VERDICT), ANN),
    "sub-agents": Case([approve], "ok ok ok ok", ANN),
    "hand-over": Case([approve, approve], "ok", ANN),
    "images": Case([approve], "image document ok image ok ok image", ANN),
    "reasoning": Case([approve], "Paid.", ANN),
    "tool that asks": Case([answer("tool", "No.")], "ok ok", ["bo"]),
    "mcp": Case([approve], "ok ok ok image error ok ok ok image", ["desk A1"]),
    "out of steps": Case([answer("budget", {"extend": {"steps": 5}})], "ok ok", ["cy"]),
    "out of money": Case([answer("budget", {"extend": {"cost_usd": 1}})], "ok ok", ["bo", "cy"]),
    "model refused": Case([retry], "ok", []),
    "agent not begun": Case([work], "ok ok", ["bo", "cy"]),
    "crash in a model call": Case([work], "ok", []),
    "twin that asks": Case(
        [approve, answer("tool", "No."), approve], "ok ok ok", ["trainee A", "trainee B"]
    ),
    "twin that does not ask": Case([answer("tool", "No.")], "ok ok ok", ["senior B"]),
    "twin not begun": Case(
        [work, nothing_is_written_yet, approve, answer("tool", "No."), refuse],
        "ok ok error",
        ["trainee A"],
    ),
}

CONVERSATIONS = {
    "after a finished chat": Case([follow(p.chat, "finished chat"), approve], "ok ok", ANN),
    "after reasoning": Case(
        [follow(p.thinker, "finished reasoning")], "sig1 ok redacted_thinking sig2 ok sig3", []
    ),
    "open follow-up": Case([approve], "ok ok", ANN),
    "after a turn cut short": Case(
        [follow(p.hasty, "abandoned mid-turn"), approve], "ok error ok ok", ANN
    ),
    "followed mid-turn": Case([approve], "ok error ok ok", ANN),
}

FLOWS = {
    "map": Case([approve, approve], ["bo", "ann", "cy", "di"], [*ANN, "di 600"]),
    "map with a failure": Case([retry], ["bo", "declined"], ["declined"]),
    "nested maps": Case([approve], [["ann", "ann"], ["bo", "bo"]], ["bo 200"]),
    "gather": Case([signal("go"), approve], ["ok", "go", None, "bo"], ANN),
    "collect": Case([approve], ["bo", "failed", "failed", "ann"], ANN),
    "failed call": Case([retry], ["first", "declined", "last"], ["declined", "last"]),
    "flow not begun": Case([work], ["first", "bo", "last"], ["first", "bo", "last"]),
    "caught failures": GOES_ON,
    "caught inner map": Case([go_on], [["ann", "bo"], "last"], ["last"]),
    "caught inner map, shared list": GOES_ON,
    "typed asks": Case([answer("ask", p.VERDICT)], p.Verdict(**p.VERDICT), ["bo 4"]),
    "signals and sleeps": Case(
        [work, later(2 * MINUTE), signal("late")],
        [42, 2027, ["alder", "maple", "willow"], "kept", "late"],
        ["expired"],
    ),
    "patch": Case([go_on], "last", ["in time", "last"]),
    "children": Case(
        [open_gate, approve], ["ok", ["first", "bo", "last"], None, "ok"], ["reviewed", *ANN]
    ),
    "limited block": Case([answer("budget", {"extend": {"steps": 5}})], "ok ok", ["cy"]),
    "own model call": Case([go_on], ["Hello.", "last"], ["last"]),
    "held by a bug": Case([recover], "last", ["last"]),
    "mail": Case([work], ["gone", 7, "slow"], []),
    "approval with nothing else, mailed": Case([work], ["ann", "slow"], ANN),
    "crash in an idempotent call": Case([work], "k", ["put k"]),
    "with a spent key": Case([start(p.pays_once, "spent key")], "spent key", []),
}

DOUBTS = {
    "crash after paying": Case([work], ["first", "stuck but paid", "last"], ["last"]),
    "crash before paying": Case(
        [work, settle], ["first", "stuck unpaid", "last"], ["stuck unpaid", "last"]
    ),
    "crash in an agent's write": Case([work, settle], "ok ok", ["stuck unpaid", "bo"]),
    "crash in a map": Case([work, settle], ["bo", "stuck unpaid"], ["stuck unpaid"]),
    "crash in a node": Case([work, settle], receipt("stuck unpaid"), ["stuck unpaid"]),
    "doubt, not performed": Case(
        [recover, settle], ["first", "lost unpaid", "last"], ["lost unpaid", "last"]
    ),
    "doubt, performed": Case([recover], ["first", "lost but paid", "last"], ["last"]),
    "doubt, unknown": Case(
        [recover, settle, nothing_is_written_yet, resolve(performed=False), work],
        ["first", "lost for good", "last"],
        ["lost for good", "last"],
    ),
    "doubt, resolved": Case([work], ["first", "by hand", "last"], ["last"]),
    "claim": Case([on("claim: holder", resolve(output=receipt("x"))), later(DAY)], "x", []),
}

GRAPHS = {
    "gate to approve": PASSES_ITS_GATE,
    "gate to reject": Case([shut_gate], receipt("instead"), ["instead"]),
    "gate to expire": Case([later(30 * DAY)], receipt("instead"), ["instead"]),
    "gate approved": Case([work], receipt("last"), ["last"]),
    "gate rejected": Case([work], receipt("instead"), ["instead"]),
    "branch by a model": PASSES_ITS_GATE,
    "fold converged": PASSES_ITS_GATE,
    "fold to approve": Case([open_gate, open_gate], receipt("last"), ["first", "last"]),
    "graph map": Case(
        [approve, approve],
        [
            {"output": receipt("bo")},
            {"output": receipt("ann", 500)},
            {"failure": ANY},
            {"output": receipt("cy", 600)},
        ],
        [*ANN, "cy 600"],
    ),
    "nested graph maps": Case(
        [approve], [[receipt("bo"), receipt("ann", 500)], [receipt("cy")]], ANN
    ),
    "error edge": PASSES_ITS_GATE,
    "failed node": Case([retry], receipt("last"), ["declined", "last"]),
    "concurrent nodes": Case([approve, open_gate], receipt("last"), [*ANN, "last"]),
    "mcp in a graph": Case([approve], REFUNDED, ["desk A1"]),
}

FORKS = {
    "graph fork": PASSES_ITS_GATE,
    "agent fork": Case([work], "ok ok", ["cy"]),
    "flow fork": GOES_ON,
    "fork of an open run": PASSES_ITS_GATE,
    "fork made today": Case(
        [fork("graph fork: origin", "g", "graph fork"), open_gate], receipt("last"), ["last"]
    ),
}

DECIDED_BY_THE_OLD_RULES = {
    "ignored failure": GOES_ON,
    "ignored refusal": GOES_ON,
    "ignored just before parking": GOES_ON,
    "ignored on lanes": GOES_ON,
    **{f"gate given {name}, acted on": PASSES_ITS_GATE for name in UNCLEAR_AT_A_GATE},
    **{f"approval with {name}, acted on": GOES_ON for name in UNCLEAR_APPROVALS},
    "branch on a decimal": PASSES_ITS_GATE,
    "branch on a missing value": PASSES_ITS_GATE,
    "fold on a missing value": PASSES_ITS_GATE,
    "fold refused throughout": PASSES_ITS_GATE,
    "misspelt argument": GOES_ON,
    "misspelt node input": PASSES_ITS_GATE,
    "sorted result": PAYS_THE_THIRD,
    "sorted input": PAYS_THE_THIRD,
    "sorted child input": PAYS_THE_THIRD,
    "sorted agent answer": PAYS_THE_THIRD,
    "unsorted child output": Case([go_on], ["willow", "maple", "alder"], ["alder"]),
    "aliased input": GOES_ON,
    "excluded field": GOES_ON,
    "secret argument": GOES_ON,
    "doubt, retried": GOES_ON,
    "followed in doubt": Case([approve], "error ok", ANN),
}

LEFT_TO_THE_NEW_RULES = {
    **{
        f"gate given {name}, {where}": Case(
            [work, nothing_is_written_yet, open_gate], receipt("last"), ["last"]
        )
        for name in UNCLEAR_AT_A_GATE
        for where in ("recorded", "mailed")
    },
    **{
        f"approval with {name}, {where}": Case([work, nothing_is_written_yet, approve], output, ANN)
        for name in UNCLEAR_APPROVALS
        for where, output in [("recorded", "ann"), ("mailed", ["ann", "slow"])]
    },
    "agent's approval with an edit": Case([work, nothing_is_written_yet, refuse], "error", []),
    "refusal not yet ignored": Case(
        [work, nothing_is_written_yet, retry, approve, go_on], "last", [*ANN, "next", "last"]
    ),
    "held after finally": Case([recover], None, [], "failed"),
    "branch yet to compare": Case([open_gate], None, [], "failed"),
    "fold to refuse again": Case([shut_gate], NO, []),
    "unknown argument ran": Case([approve], "ok ok error", ANN),
    "unknown argument waits": Case([approve], "error", []),
    "aliased argument": Case([go_on], 3, ["limits 3 4 5"]),
    "twin mistaken": Case(
        [answer("tool", "No."), nothing_is_written_yet, approve], "ok ok ok", ["trainee B"]
    ),
    "after a write in doubt": Case(
        [
            follow(p.unlucky, "abandoned in doubt"),
            on("abandoned in doubt", resolve(output=receipt("lost for good"))),
            later(DAY),
            approve,
        ],
        "ok ok",
        ANN,
    ),
}

CASES = AGENTS | CONVERSATIONS | FLOWS | DOUBTS | GRAPHS | FORKS
CASES |= DECIDED_BY_THE_OLD_RULES | LEFT_TO_THE_NEW_RULES


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    yield p.Programs(tmp_path_factory.mktemp("world") / "ledger")
    stop_servers()


@pytest.fixture(scope="module")
def copies():
    return {}


@pytest.fixture(params=["sqlite", "postgres"])
def stored(request, copies, programs, tmp_path_factory):
    """Each test function has a copy of the store, which its cases share: their runs are apart."""
    p.World.ledger.write_text("")
    key = request.function, request.param
    if key not in copies and request.param == "sqlite":
        copies[key] = shutil.copy(STORES / "runs.db", tmp_path_factory.mktemp("store"))
    elif key not in copies:
        from postgres_server import execute

        copies[key] = request.getfixturevalue("postgres_server").create_database()
        execute(copies[key], (STORES / "runs.sql").read_text(encoding="utf-8"))
    return copies[key]


def next_day():
    return ManualClock(datetime(2027, 1, 2, tzinfo=UTC))


async def history(runtime, name):
    """A run's events once its dead driver has let go; none if the case is to start the run."""

    async def let_go():  # On Postgres, a lease has to lapse.
        return not (await runtime.info(name)).driven

    with suppress(UnknownRun):
        await until(let_go)
        return list(await runtime.history(name))
    return []


async def assert_ends_as_stated(runtime, name, before):
    case, run = CASES[name], await runtime.get(name)
    assert (run.state, ledger()) == (case.state, sorted(case.owed)), str(run)
    assert run.output == case.output
    events = await history(runtime, name)
    assert events[: len(before)] == before

    await runtime.recover(name)
    assert (await history(runtime, name), ledger()) == (events, sorted(case.owed))


async def test_the_store_is_sound_and_every_open_run_has_a_case(stored, programs):
    async with programs.open(stored, clock=next_day()) as runtime:
        assert (await runtime.verify()).damaged == []
        runs = await runtime.list()
        assert len(runs) == 126
        assert {run.labels["case"] for run in runs if not run.state.terminal} <= set(CASES)


@pytest.mark.parametrize("name", CASES)
async def test_a_stored_run_finishes_with_only_the_writes_that_it_owed(stored, programs, name):
    async with programs.open(stored, clock=next_day()) as runtime:
        before = await history(runtime, name)
        assert await runtime.check(labels={"case": name}) == []
        for step in CASES[name].steps:
            await step(runtime, name)
        await assert_ends_as_stated(runtime, name, before)


@pytest.mark.parametrize("name", CASES)
async def test_it_finishes_the_same_with_a_new_runtime_for_each_step(stored, programs, name):
    """Each runtime but the first replays a log that is partly old and partly new."""
    clock, before = next_day(), None
    for step in CASES[name].steps:
        async with programs.open(stored, clock=clock) as runtime:
            if before is None:
                before = await history(runtime, name)
            await step(runtime, name)
            assert await runtime.check(labels={"case": name}) == []
    async with programs.open(stored, clock=clock) as runtime:
        await assert_ends_as_stated(runtime, name, before)
