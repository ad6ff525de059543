"""The programs behind the stores in tests/formats. Those stores replay on them: never edit one.

`python tests/format_programs.py STORE` fills an empty store, and ends by killing itself.
"""

import asyncio
import os
import signal
import sys
from datetime import UTC, datetime

from documents import branch, call, document, each, fold, gate, node
from pydantic import BaseModel

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Budgets,
    Graph,
    Pricing,
    Runtime,
    ToolError,
    flow,
    tool,
)
from salvor_core.testing import ManualClock, ScriptedModel, calls

LEDGER = []
RECORDING = __name__ == "__main__"
STUCK = []


async def stick():
    """While recording, stay in the call until the process is killed."""
    if RECORDING:
        STUCK.append(1)
        await asyncio.Event().wait()


@tool(idempotency_key="order", approval=lambda cents: cents > 100)
async def refund(order: str, cents: int = 1) -> dict:
    """Refund an order.

    Args:
        order: Its number.
    """
    LEDGER.append(order)
    if order.startswith("stuck"):
        await stick()
    if order == "lost" and RECORDING:
        raise ConnectionError("the line dropped")
    if order == "declined" and RECORDING:
        raise ToolError("declined")
    return {"order": order, "big": 10**30, "text": "é\u2028"}


@refund.reconcile
async def find_refund(order: str):
    if order == "lost":
        raise OSError("no record either way")
    return {"order": order} if order == "stuck-paid" else NOT_PERFORMED


@tool(effect="read")
async def count(value, /):
    return {"n": value.get("n", 0) + 1, "items": [{"order": "a"}, {"order": "b"}]}


class Verdict(BaseModel):
    score: int


async def slow_reply(_):
    await stick()
    return "late"


clerk = Agent(
    "m",
    "Settle it.",
    name="clerk",
    tools=[refund],
    output_type=Verdict,
    client=ScriptedModel(
        [
            calls("nope") + calls("refund", order="big", cents=500) + calls("refund", order=5),
            calls("salvor_answer", score="high"),
            calls("salvor_answer", score=7),
        ]
    ),
)
chat = Agent("m", name="chat", client=ScriptedModel(["one", "two", "three"]))
capped = Agent("m", name="capped", pricing=Pricing(3, 15), client=ScriptedModel([slow_reply]))

graph = Graph.parse(
    document(
        fold("a", "step", "n >= 2"),
        call("step", "count"),
        branch("b", {"some": "n > 0", "none": "true"}),
        call("skipped", "count"),
        each("c", document(call("pay", "refund")), "items", 2),
        gate("d", prompt="Go on?"),
        node("agent", "e", agent="chat"),
        edges="a>b b>c:some b>skipped:none c>d d>e",
    )
)


@flow
async def pay(ctx, order):
    return (await ctx.tool_call(refund, {"order": order})).output["order"]


@flow
async def patient(ctx):
    await ctx.random()
    await ctx.patched("kept")
    await ctx.sleep(86400)
    return [await ctx.signal("go"), await ctx.run(chat, "hi")]


def open_runtime(store, year):
    return Runtime.open(
        store,
        tools=[refund, count],
        agents=[clerk, chat, capped],
        flows=[pay, patient],
        clock=ManualClock(datetime(year, 1, 1, tzinfo=UTC)),
        plugins=[],
        config={"postgres": {"lease_seconds": 2, "presume_dead_after_seconds": 2}}
        if RECORDING
        else {},
    )


async def record(store):
    async with open_runtime(store, 2027) as runtime:
        await runtime.start(graph, {}, run_id="finished", labels={"desk": "eu"})
        await runtime.resume("finished", {"approved": True}, by="desk")
        await runtime.fork("finished", "d", new_id="forked")
        await runtime.start(clerk, {"ticket": 1}, run_id="approval")
        await runtime.start(chat, "hi", run_id="chat 1")
        await runtime.start(chat, "more", run_id="chat 2", after="chat 1")
        await runtime.start(chat, "hi", run_id="over budget", budgets=Budgets(max_steps=0))
        await runtime.start(patient, run_id="sleeping")
        await runtime.signal("sleeping", "go", None)
        await runtime.start(pay, "declined", run_id="failed call")
        await runtime.start(pay, "lost", run_id="abandoned")
        await runtime.abandon("abandoned", "no longer wanted")
        await runtime.start(pay, "new", run_id="new", detach=True)
        crashing = [
            runtime.start(pay, "stuck-paid", run_id="crashed after paying"),
            runtime.start(pay, "stuck-unpaid", run_id="crashed before paying"),
            runtime.start(
                capped, "hi", run_id="crashed in a model", budgets=Budgets(max_cost_usd=1)
            ),
        ]
        tasks = list(map(asyncio.create_task, crashing))
        while len(STUCK) < len(tasks):
            await asyncio.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


if RECORDING:
    asyncio.run(record(sys.argv[1]))
