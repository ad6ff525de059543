"""Programs to crash, with a ledger file as their outside world. scripts/sweep runs them too."""

import asyncio
import json
from pathlib import Path

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Budgets,
    Expired,
    Graph,
    GraphBuilder,
    Pricing,
    ToolCall,
    ToolError,
    flow,
    tool,
)
from salvor_core.testing import UNANSWERED, ScriptedModel, calls

EXAMPLES = Path(__file__).parents[1] / "examples"
PRICING = Pricing(input_per_mtok=1, output_per_mtok=1)
YES = {"approved": True}


class Bank:
    """It notes every write that it is asked for, so one that is repeated shows twice."""

    def __init__(self, folder):
        self.file = Path(folder) / "ledger"
        self.reset()

        @tool
        async def pay(what: str):
            """Pay, with no way to find out afterwards."""
            self.add(what)
            await asyncio.sleep(0)
            return f"paid {what}"

        @tool
        def wire(what: str):
            """Pay, on a thread."""
            self.add(what)
            return f"paid {what}"

        @wire.reconcile
        def find_wire(what: str):
            return self.find(what)

        @tool(approval=True, idempotency_key="what")
        async def refund(what: str):
            """Pay once, whoever asks."""
            self.add(what)
            return f"paid {what}"

        @tool(effect="idempotent")
        async def notify(what: str, call: ToolCall):
            """Tell somebody."""
            if f"{what} {call.idempotency_key}" not in self.lines():
                self.add(f"{what} {call.idempotency_key}")
            return "told"

        @tool(effect="read")
        async def look(n: int):
            """Count on."""
            if n < 0:
                raise ToolError("there is no such thing")
            return {"n": n + 1, "parts": ["x", "y", "z"]}

        self.pay, self.wire, self.refund, self.notify, self.look = pay, wire, refund, notify, look

    def add(self, line):
        with self.file.open("a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return self.file.read_text().splitlines()

    def reset(self):
        self.file.write_text("")

    def find(self, what):
        return f"paid {what}" if what in self.lines() else NOT_PERFORMED

    def resolve(self, doubt):
        return self.find(doubt.input["what"])

    @property
    def world(self):
        return {"reset": self.reset, "observe": self.lines}


def three_writes(bank):
    @flow
    async def three(ctx):
        return [(await ctx.tool_call(bank.pay, {"what": what})).output for what in "abc"]

    return {"program": three, **bank.world}


def clerk(bank):
    turns = [calls("wire", what="fee"), "the fee is paid"]
    client = ScriptedModel(turns)
    return Agent("scripted", name="clerk", tools=[bank.wire], client=client, pricing=PRICING)


def agent(bank):
    turns = [
        calls("look", n=1) + calls("pay", what="rent") + calls("look", n=-1),
        calls("refund", what="mug"),
        calls("clerk", input="pay the fee"),
        calls("notify", what="done"),
        "all done",
    ]
    program = Agent(
        "scripted",
        name="manager",
        tools=[bank.look, bank.pay, bank.refund, bank.notify, clerk(bank).as_tool()],
        client=ScriptedModel(turns),
        pricing=PRICING,
        budgets=Budgets(max_cost_usd=5),
    )
    return {"program": program, "input": "settle up", "answers": [YES], **bank.world}


def busy_flow(bank):
    helper = clerk(bank)

    async def item(ctx, what):
        paid = await ctx.tool_call(bank.wire, {"what": what})
        return paid.output, await ctx.ask(f"Keep {what}?") if what == "q" else None

    @flow
    async def busy(ctx, input):
        began, luck = await ctx.now(), await ctx.random()
        await ctx.tool_call(bank.pay, {"what": f"deposit {luck}"})
        await ctx.sleep(2)
        items = await ctx.map(item, input["items"], concurrency=2)
        try:
            await ctx.ask("Anything else?", timeout=3600)
        except Expired:
            await ctx.tool_call(bank.notify, {"what": "nobody answered"})
        signal = await ctx.signal("go")
        for _ in range(2):
            await ctx.tool_call(bank.refund, {"what": "mug"})
        await ctx.sleep(86400)
        took = (await ctx.now() - began).total_seconds()
        return [items, signal, await ctx.run(helper, "pay the fee"), took]

    answers = {"Keep q?": "kept", "Anything else?": UNANSWERED, "go": 7, "approval": YES}
    return {"program": busy, "input": {"items": [*"pqr"]}, "answers": answers, **bank.world}


def continuing(bank):
    @flow
    async def rounds(ctx, left):
        await ctx.tool_call(bank.pay, {"what": f"round {left}"})
        await ctx.map(lambda c, part: c.call(bank.wire, f"{part} {left}"), "ab", concurrency=2)
        await ctx.ask("Again?")
        return await ctx.continue_as_new(left - 1) if left else "done"

    return {"program": rounds, "input": 2, "answers": {"Again?": "yes"}, **bank.world}


def every_node(bank):
    g = GraphBuilder(concurrency=2)
    found = g.tool(bank.look, "find")
    size = g.branch("size", {"many": "n > 1", "few": "true"}, after=found)
    g.tool(bank.pay, "never", after=size.case("few"), input={"what": g.input["what"]})
    review = g.gate("review", "Go on?", after=size.case("many"))
    body = g.subgraph()
    body.tool(bank.wire, "part", input={"what": g.item})
    parts = g.map("parts", body, over=found["parts"], after=review, concurrency=2)
    nap = g.delay("nap", 60, after=review)
    paid = g.tool(bank.pay, "pay", after=nap, input={"what": g.input["what"]})
    asked = g.agent(clerk(bank), "ask", after=[parts, paid])
    again = g.tool(bank.look, "start", after=asked, input={"n": g.input["n"]})
    g.fold("count", bank.look, stop_when="n >= 4", max_iterations=5, after=again)
    input = {"n": 1, "what": "rent"}
    return {"program": g.build(), "input": input, "answers": {"review": YES}, **bank.world}


def refund_example(bank):
    """The shipped graph, on the example plugins' tools and agents."""
    return {
        "program": Graph.parse((EXAMPLES / "refund.graph.json").read_bytes()),
        "input": json.loads((EXAMPLES / "broken-items.json").read_bytes()),
        "answers": [YES],
        "config": {"refund_tools": {"ledger": str(bank.file)}},
        **bank.world,
    }


CASES = [three_writes, agent, busy_flow, continuing, every_node, refund_example]
