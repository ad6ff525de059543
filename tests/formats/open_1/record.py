"""How runs.db and runs.sql were made. It needs release 0.1.0, and those files are never made again.

With tests/ on the path: `python -m formats.open_1.record FOLDER`.
"""

import asyncio
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from documents import branch, call, document, each, fold, gate, node
from postgres_server import PostgresServer, find_binaries

from salvor_core import Budgets, Graph, ToolFailed, image
from salvor_core import document as attachment
from salvor_core.testing import ManualClock

from . import programs as p

YES, NO = {"approved": True}, {"approved": False}
REQUIRED = {"required": ["approved"]}
OPTIONAL = {"type": "object", "properties": {"approved": {"type": "boolean"}}}
UNCLEAR_AT_A_GATE = {
    "text": (REQUIRED, {"approved": "false"}),
    "zero": (REQUIRED, {"approved": 0}),
    "nothing": (OPTIONAL, {}),
}
UNCLEAR_APPROVALS = {"an edit": {**YES, "input": {"cents": 5}}, "a stray key": {**YES, "cents": 5}}
# A node's input holds references only, so each payee is a key of the run's input.
NAMES = {name: name for name in ("first", "last", "small", "nobody", "declined", "instead")}
BIG = {"to": "ann", "cents": 500}


def pays(id, **more):
    return call(id, "pay", input={"to": f"input.{id}", **more})


def graph(*nodes, **fields):
    return Graph.parse(document(*nodes, **fields))


def then_a_gate(*nodes, edges):
    return graph(*nodes, gate("end"), pays("last"), edges=f"{edges} end>last")


class Recorder:
    def __init__(self, runtime):
        self.runtime = runtime

    async def start(self, name, program, input=None, *answers, detach_last=False, **options):
        """Runs that belong together share the label `case`: the name up to any colon."""
        if "after" not in options:
            options["labels"] = {"case": name.partition(":")[0]}
        run = await self.runtime.start(program, input, run_id=name, **options)
        for left, answer in zip(range(len(answers), 0, -1), answers, strict=True):
            detach = detach_last and left == 1
            run = await self.runtime.resume(name, answer, wait=run.waits[0].id, detach=detach)
        return run

    async def agents(self, desk):
        start = self.start
        await start("many calls", p.busy, {"ticket": 1, "desk": "eu"})
        await start("many calls, one refused", p.busy, "Go.", NO)
        await start("approval granted", p.payer, "Pay.", YES, detach_last=True)
        await start("approval refused", p.payer, "Pay.", {**NO, "reason": "no"}, detach_last=True)
        await start("structured output", p.judge, "Judge.")
        await start("sub-agents", p.manager, "Manage.")
        await start("hand-over", p.director, "Direct.")
        question = ["This?", image(p.PNG, "image/png"), attachment(b"Terms.", "text/plain")]
        await start("images", p.viewer, question)
        await start("reasoning", p.thinker, "Think.")
        await start("tool that asks", p.asker, "Ask.")
        await start("mcp", desk, "Refund.")
        await start("out of steps", p.spender, "Pay.", budgets=Budgets(max_steps=1))
        await start("out of money", p.spender, "Pay.", budgets=Budgets(max_cost_usd=0.01))
        await start("model refused", p.locked_out, "Pay.")
        await start("agent not begun", p.spender, "Pay.", detach=True)
        await start("unknown argument ran", p.misspeller, "Pay.")
        await start("unknown argument waits", p.embellisher, "Pay.")
        await start("twin that asks", p.trainee, "Refund.")
        await start("twin that does not ask", p.senior, "Refund.")
        await start("twin not begun", p.trainee, "Refund.", detach=True)
        await start("twin mistaken", p.trainee, "Refund.", detach=True)

    async def conversations(self):
        start, abandon = self.start, self.runtime.abandon
        await start("finished chat", p.chat, "Hi.")
        await start("finished reasoning", p.thinker, "Think.", YES)
        await start("open follow-up: 1", p.chat, "Hi.")
        await start("open follow-up", p.chat, "More.", after="open follow-up: 1")
        for name, agent in [("mid-turn", p.hasty), ("in doubt", p.unlucky)]:
            for first in (f"abandoned {name}", f"followed {name}: 1"):
                await start(first, agent, "Pay.")
                await abandon(first, "stop")
            await start(f"followed {name}", agent, "Well?", after=first)

    async def flows(self):
        start, runtime = self.start, self.runtime
        await start("map", p.maps, [["bo", 1], ["ann", 500], ["cy", 1], ["di", 600]])
        await start("map with a failure", p.maps, [["bo", 1], ["declined", 1]])
        await start("nested maps", p.nests, None, YES)
        await start("failed call", p.pays, "declined")
        await start("flow not begun", p.pays, "bo", detach=True)
        await start("typed asks", p.asks_typed, None, p.VERDICT)
        await start("signals and sleeps", p.waits_around)
        await runtime.signal("signals and sleeps", "kept", "kept")
        await runtime.signal("signals and sleeps", "early", p.RANKING)
        for name, flow in {
            "gather": p.gathers,
            "collect": p.collects,
            "caught failures": p.catches,
            "caught inner map": p.catches_an_inner_map,
            "caught inner map, shared list": p.catches_and_counts,
            "patch": p.gains_a_patch,
            "children": p.runs_children,
            "limited block": p.limits_a_block,
            "own model call": p.calls_a_model,
            "ignored just before parking": p.ignores_and_pauses,
            "ignored on lanes": p.ignores_on_lanes,
            "sorted result": p.walks_a_result,
            "sorted child input": p.hands_down_a_dict,
            "unsorted child output": p.walks_a_childs_output,
            "sorted agent answer": p.walks_an_agents_answer,
            "aliased argument": p.passes_an_alias,
            "excluded field": p.passes_an_excluded_field,
            "secret argument": p.passes_a_secret,
            "misspelt argument": p.misspells,
        }.items():
            await start(name, flow)
        await start("sorted input", p.walks_its_input, p.RANKING)
        await start("aliased input", p.takes_an_alias, p.LIMITS)
        await start("ignored failure", p.ignores, {"to": "nobody"})
        await start("ignored refusal", p.ignores, BIG, NO)
        await start("refusal not yet ignored", p.ignores, BIG, NO, detach_last=True)
        with suppress(ToolFailed):
            await start("held after finally", p.unlocks)
        with suppress(ZeroDivisionError):
            await start("held by a bug", p.has_a_bug)
        for name, answer in UNCLEAR_APPROVALS.items():
            await start(f"approval with {name}, acted on", p.pays_and_pauses, BIG, answer)
            name = f"approval with {name}, recorded"
            await start(name, p.pays_big, None, answer, detach_last=True)
        answer = UNCLEAR_APPROVALS["an edit"]
        await start("agent's approval with an edit", p.payer, "Pay.", answer, detach_last=True)

    async def doubts(self):
        start, runtime = self.start, self.runtime
        await start("doubt, not performed", p.pays, "lost unpaid")
        await start("doubt, performed", p.pays, "lost but paid")
        await start("doubt, unknown", p.pays, "lost for good")
        await start("doubt, resolved", p.pays, "lost for good")
        await runtime.resolve("doubt, resolved", {"to": "by hand"})
        await start("doubt, retried", p.pays_and_pauses, {"to": "retried", "cents": 1})
        await start("claim: holder", p.pays_once, "lost key")
        await start("claim", p.pays_once, "lost key")
        await start("spent key", p.pays_once, "spent key")

    async def graphs(self):
        start = self.start
        gated = graph(
            pays("first"),
            gate("g", approval_schema=REQUIRED, timeout_seconds=30 * 86400),
            pays("last"),
            pays("instead"),
            edges="first>g g>last g>instead:rejected g>instead:expired",
        )
        for name in ("gate to approve", "gate to reject", "gate to expire"):
            await start(name, gated, NAMES)
        await start("gate approved", gated, NAMES, YES, detach_last=True)
        await start("gate rejected", gated, NAMES, NO, detach_last=True)
        for name, (schema, answer) in UNCLEAR_AT_A_GATE.items():
            unclear = gate("g", approval_schema=schema)
            twice = then_a_gate(unclear, pays("first"), edges="g>first first>end")
            await start(f"gate given {name}, acted on", twice, NAMES, answer)
            once = graph(unclear, pays("last"), edges="g>last")
            await start(f"gate given {name}, recorded", once, NAMES, answer, detach_last=True)

        size = branch("size", {"large": "cents >= 10000", "small": "true"})
        arms = "source>size size>end:large size>small:small small>end"
        for name, source in [("decimal", "price"), ("missing value", "ranking")]:
            sized = then_a_gate(call("source", source), size, pays("small"), edges=arms)
            await start(f"branch on a {name}", sized, NAMES)
        nodes = call("source", "price"), gate("g"), size, pays("small")
        await start("branch yet to compare", then_a_gate(*nodes, edges=f"g>source {arms}"), NAMES)
        await start(
            "branch by a model",
            then_a_gate(
                call("source", "ranking"),
                branch("side", {"left": None, "right": None}, agent="chooser"),
                pays("first"),
                pays("instead"),
                edges="source>side side>first:left side>instead:right first>end",
            ),
            NAMES,
        )

        body = document(
            gate("g", approval_schema=REQUIRED),
            call("keep", "keep", input={"approved": "g.approved"}),
            edges="g>keep",
        )
        loop = fold("loop", body, "approved == true", 2)
        revised = then_a_gate(loop, pays("first"), edges="loop>first first>end")
        await start("fold refused throughout", revised, NAMES, NO, NO)
        await start("fold to refuse again", revised, NAMES, NO)
        await start("fold to approve", revised, NAMES, NO)
        counting = fold("loop", "step", "n >= 2"), call("step", "count")
        await start("fold converged", then_a_gate(*counting, edges="loop>end"), NAMES)
        unordered = fold("loop", "step", "score >= 2", 2), call("step", "count")
        await start("fold on a missing value", then_a_gate(*unordered, edges="loop>end"), NAMES)

        items = {"items": [{"to": "bo"}, BIG, {"to": "nobody"}, {"cents": 600, "to": "cy"}]}
        lanes = each("all", "one", "items", 3, on_error="collect"), call("one", "pay")
        await start("graph map", graph(*lanes), items)
        nested = each("rows", document(each("all", "one", "$", 2), call("one", "pay")), "$", 2)
        await start("nested graph maps", graph(nested), [[{"to": "bo"}, BIG], [{"to": "cy"}]])
        edges = "nobody>first nobody>instead:error instead>end"
        nodes = pays("nobody"), pays("first"), pays("instead")
        await start("error edge", then_a_gate(*nodes, edges=edges), NAMES)
        await start(
            "failed node", graph(pays("declined"), pays("last"), edges="declined>last"), NAMES
        )
        await start(
            "concurrent nodes",
            graph(
                gate("g"),
                node("delay", "nap", seconds=3600),
                node(
                    "agent", "clerk", agent="payer", input={"z": "input.first", "a": "input.last"}
                ),
                pays("first"),
                pays("last"),
                edges="g>last nap>last clerk>last first>last",
                concurrency=4,
            ),
            NAMES,
        )
        misspelt = pays("first", cent="input.small")
        await start("misspelt node input", then_a_gate(misspelt, edges="first>end"), NAMES)
        await start(
            "mcp in a graph",
            graph(
                call("total", "desk_total"),
                branch("size", {"large": "structuredContent.total > 100", "small": "true"}),
                call("refund", "desk_refund", input={"order": "total.structuredContent.order"}),
                edges="total>size size>refund:large",
            ),
            {},
        )

        await start("graph fork: origin", gated, NAMES, NO)
        await self.runtime.fork(
            "graph fork: origin", "g", new_id="graph fork", acknowledge_writes="all"
        )
        await start("fork of an open run: origin", gated, NAMES)
        await self.runtime.fork("fork of an open run: origin", "g", new_id="fork of an open run")

    async def forks(self):
        for name, program, input, answers, detach in [
            ("agent fork", p.spender, "Pay.", (), True),
            ("flow fork", p.pays_and_pauses, {"to": "bo", "cents": 1}, (True,), False),
        ]:
            origin = f"{name}: origin"
            await self.start(origin, program, input, *answers)
            events = await self.runtime.history(origin)
            intents = [event.seq for event in events if event.kind == "ToolCallRequested"]
            at = intents[-1 if detach else 0]
            await self.runtime.fork(
                origin, at, new_id=name, detach=detach, acknowledge_writes="all"
            )

    def crashes(self):
        """Runs that are each in one call when the process dies, and the mail that they are sent."""
        runs = {
            "crash after paying": (p.pays, "stuck but paid"),
            "crash before paying": (p.pays, "stuck unpaid"),
            "crash in an agent's write": (p.slow_payer, "Pay."),
            "crash in a map": (p.maps, [["bo", 1], ["stuck unpaid", 1]]),
            "crash in a node": (graph(call("one", "pay")), {"to": "stuck unpaid"}),
            "crash in an idempotent call": (p.puts, None),
            "crash in a model call": (p.slow_talker, "Pay."),
            "mail": (p.listens, None),
        }
        answers = {"mail": 7}
        for name, answer in {"nothing else": YES, **UNCLEAR_APPROVALS}.items():
            name = f"approval with {name}, mailed"
            runs[name], answers[name] = (p.pays_big_beside_a_read, None), answer
        for name, (schema, answer) in UNCLEAR_AT_A_GATE.items():
            nodes = gate("g", approval_schema=schema), call("a", "slow"), pays("last")
            name = f"gate given {name}, mailed"
            runs[name], answers[name] = (
                (graph(*nodes, edges="g>last", concurrency=2), NAMES),
                answer,
            )
        return runs, answers


async def record(store, ledger):
    socket.gethostname = lambda: "host"  # Stores name their drivers after the machine.
    p.World.recording, p.World.meeting = True, asyncio.Barrier(5)
    programs = p.Programs(ledger)

    def open_runtime():
        clock = ManualClock(datetime(2027, 1, 1, tzinfo=UTC))
        config = {"postgres": {"lease_seconds": 2, "presume_dead_after_seconds": 2}}
        return programs.open(store, clock=clock, random=lambda: 42, config=config)

    async def post(answers):
        async with open_runtime() as sender:
            await sender.signal("mail", "go", "gone", detach=True)
            for name, answer in answers.items():
                wait = next(w for w in (await sender.get(name)).waits if w.kind != "signal")
                assert (await sender.resume(name, answer, wait=wait.id, detach=True)).driven

    async with open_runtime() as runtime:
        recorder = Recorder(runtime)
        await recorder.agents(programs.desk)
        async with open_runtime() as worker:
            await worker.recover("twin mistaken")  # 0.1.0 gives it the other twin's tool.
        await recorder.conversations()
        await recorder.flows()
        await recorder.doubts()
        await recorder.graphs()
        await recorder.forks()
        runs, answers = recorder.crashes()
        capped = {"crash in a model call": Budgets(max_cost_usd=1)}
        tasks = [
            asyncio.create_task(recorder.start(name, *run, budgets=capped.get(name)))
            for name, run in runs.items()
        ]
        while p.World.stuck < len(tasks):
            assert not any(task.done() for task in tasks)
            await asyncio.sleep(0.01)
        await asyncio.sleep(1)  # For the other lanes to come to rest.
        # Joining blocks this event loop, so the drivers never read what is posted.
        sender = threading.Thread(target=asyncio.run, args=[post(answers)])
        sender.start()
        sender.join()
        os.kill(os.getpid(), signal.SIGKILL)


def fill(store, scratch):
    command = [sys.executable, "-m", __spec__.name, store, f"{scratch}/ledger"]
    assert subprocess.run(command).returncode == -signal.SIGKILL


def main(folder):
    with tempfile.TemporaryDirectory() as scratch, PostgresServer() as server:
        fill(f"{scratch}/runs.db", scratch)
        with closing(sqlite3.connect(f"{scratch}/runs.db")) as database:
            database.execute("VACUUM")  # Closing then folds the WAL into the file.
        (folder / "runs.db").write_bytes(Path(scratch, "runs.db").read_bytes())
        url = server.create_database()
        fill(url, scratch)
        command = [find_binaries() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
        dump = subprocess.check_output(command, text=True)
        # Leave out comments, blank lines and what only psql or a newer server understands.
        noise = r"^(--.*|\\.*|SET transaction_timeout.*|)\n"
        (folder / "runs.sql").write_text(re.sub(noise, "", dump, flags=re.MULTILINE))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        asyncio.run(record(*sys.argv[1:]))
