"""The programs behind the runs that release 0.1.0 stored in this folder. Never edit this file.

Many of them are careless on purpose: they do what 0.1.0 let pass and later releases refuse.
Every write adds a line to the ledger, which is a file outside the store.
"""

import asyncio
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel, Field, SecretStr

from salvor_core import (
    NOT_PERFORMED,
    Agent,
    Budgets,
    Expired,
    GraphBuilder,
    ModelError,
    Pricing,
    Runtime,
    Suspend,
    ToolCall,
    ToolError,
    ToolFailed,
    flow,
    image,
    tool,
)
from salvor_core.testing import ScriptedModel, calls
from salvor_plugins.mcp import mcp_tools

PNG = b"\x89PNG\r\n\x1a\n"
RANKING = {"willow": 9, "maple": 5, "alder": 1}


class World:
    ledger = None  # A path, which `Programs` sets.
    recording = False  # While it is true, the world is faulty in the ways that names ask for.
    stuck = 0
    meeting = None  # A barrier, while recording.


def write(line):
    with open(World.ledger, "a") as ledger:
        print(line, file=ledger)


async def stick():
    """While recording, stay in the call until the process is killed."""
    if World.recording:
        World.stuck += 1
        await asyncio.Event().wait()


# Tools


async def transfer(to, cents, attempt):
    if to == "nobody" or (to == "declined" and World.recording):
        raise ToolError("declined")
    if World.recording and (to.startswith("lost") or (to == "retried" and attempt == 1)):
        raise ConnectionError("the line dropped")
    if to.startswith("stuck"):
        await stick()
    write(to if cents == 1 else f"{to} {cents}")
    return {"to": to, "cents": cents}


@tool(approval=lambda cents: cents > 100)
async def pay(to: str, call: ToolCall, cents: int = 1) -> dict:
    """Pay somebody.

    Args:
        to: Who gets it.
    """
    return await transfer(to, cents, call.attempt)


@pay.reconcile
async def find_payment(to: str):
    if to == "lost for good" or (to.startswith("lost") and World.recording):
        raise OSError("no record either way")
    return {"to": to, "cents": 1} if to.endswith(" paid") else NOT_PERFORMED


@tool(idempotency_key="to")
async def pay_once(to: str) -> dict:
    return await transfer(to, 1, 1)


@tool(effect="idempotent")
async def put(key: str) -> str:
    await stick()
    write(f"put {key}")
    return key


@tool
def note(text: str):
    write(text)


@tool(effect="read")
async def ranking() -> dict[str, int]:
    """Suppliers, best first."""
    return RANKING


@tool(effect="read")
async def echo(value, /):
    return value


@tool(effect="read")
async def price() -> dict:
    return {"cents": Decimal("2500000")}


@tool(effect="read")
async def count(value, /):
    return {"n": value.get("n", 0) + 1}


@tool(effect="read")
async def keep(approved: bool) -> dict:
    return {"approved": approved}


@tool(effect="read")
async def photo():
    return ["The lamp.", image(PNG, "image/png")]


@tool(effect="read", retries=0)
async def broken():
    raise KeyError("shelf")


@tool(effect="read")
async def slow() -> str:
    await stick()
    return "slow"


@tool(effect="read")
async def meet():
    """Calls of this all return together."""
    if World.recording:
        await World.meeting.wait()


@tool(effect="read")
async def ask_customer() -> Suspend:
    return Suspend("Anything else?", {"type": "string"})


class Limits(BaseModel):
    max_items: int = Field(1, alias="maxItems")
    per_page: int = Field(1, validation_alias="perPage")
    depth: int = Field(1, serialization_alias="maxDepth")


LIMITS = Limits(maxItems=3, perPage=4, depth=5)


class Mode(BaseModel):
    name: str
    trial: bool = Field(False, exclude=True)


@tool
async def set_limits(limits: Limits) -> int:
    write(f"limits {limits.max_items} {limits.per_page} {limits.depth}")
    return limits.max_items


@tool
async def set_mode(mode: Mode) -> str:
    write(f"mode {mode.name}")
    return mode.name


TOOLS = [pay, pay_once, put, note, ranking, echo, price, count, keep, photo, broken, slow]
TOOLS += [meet, ask_customer, set_limits, set_mode]


# Agents


def report(request):
    """A last turn that says what the model was shown, in none of Salvor's own words."""

    def words(content):
        for block in content if isinstance(content, list) else ():
            if block["type"] == "tool_result":
                yield "error" if block.get("is_error") else "ok"
                yield from words(block.get("content"))
            elif block["type"] == "thinking":
                yield block["signature"]
            elif block["type"] in ("image", "document", "redacted_thinking"):
                yield block["type"]

    seen = [word for message in request["messages"] for word in words(message["content"])]
    return " ".join(seen) or "nothing"


async def slow_report(request):
    await stick()
    return report(request)


def report_after_outage(request):
    if World.recording:
        raise ModelError("the key is wrong", billed=False)
    return report(request)


def thinks(signature):
    return [{"type": "thinking", "thinking": "Let me see.", "signature": signature}]


def agent(name, tools, *turns, **options):
    """The prompt gives each agent a hash of its own."""
    client = ScriptedModel(turns)
    return Agent("m", f"You are {name}.", name=name, tools=tools, client=client, **options)


class Verdict(BaseModel):
    reasoning: str
    score: int = Field(ge=1, le=5)
    accepted: bool


BIG = calls("pay", to="ann", cents=500)
VERDICT = {"reasoning": "Fair.", "score": 4, "accepted": True}

payer = agent("payer", [pay], BIG, report, report)
busy = agent(
    "busy",
    [pay, ranking, echo, broken, note],
    [
        "Looking.",
        calls("ranking") + calls("echo", zebra=1, apple={"y": 1.0, "x": [None]}) + calls("broken"),
    ],
    calls("nope") + calls("pay", to="nobody") + calls("pay", to=5) + calls("pay", to="bo", cents=2),
    calls("note", text="before") + BIG + calls("pay", to="cy", cents=700) + calls("ranking"),
    calls("note", text="after"),
    report,
)
judge = agent(
    "judge",
    [pay],
    calls("salvor_answer", {**VERDICT, "score": 9}),
    "It is fair.",
    BIG,
    calls("salvor_answer", reasoning="Fair."),
    calls("salvor_answer", VERDICT),
    output_type=Verdict,
)
scorer = agent("scorer", [], calls("salvor_answer", RANKING), output_schema={"type": "object"})
reader = agent("reader", [ranking], calls("ranking"), report)
manager = agent(
    "manager",
    [reader.as_tool(), payer.as_tool(), scorer.as_tool()],
    calls("reader", input="Read.") + calls("scorer", input="Score."),
    calls("payer", input="Pay.") + calls("reader", input="Again."),
    report,
)
director = agent("director", [payer.as_tool(approval=True)], calls("payer", input="Pay."), report)
viewer = agent("viewer", [photo, pay], calls("photo"), BIG, calls("photo"), report)
thinker = agent(
    "thinker",
    [ranking, pay],
    thinks("sig1") + calls("ranking"),
    [{"type": "redacted_thinking", "data": "opaque"}, thinks("sig2"), BIG],
    [*thinks("sig3"), "Paid."],
    report,
)
asker = agent("asker", [ask_customer, pay], calls("ask_customer"), calls("pay", to="bo"), report)
misspeller = agent(
    "misspeller", [pay], calls("pay", to="bo", cent=50), BIG, calls("pay", to="cy", cent=50), report
)
embellisher = agent("embellisher", [pay], calls("pay", to="ann", cents=500, dry_run=True), report)
spender = agent(
    "spender", [pay], calls("pay", to="bo"), calls("pay", to="cy"), report, pricing=Pricing(3, 15)
)
slow_talker = agent(
    "slow_talker", [pay], calls("pay", to="bo"), slow_report, pricing=Pricing(3, 15)
)
locked_out = agent("locked_out", [pay], calls("pay", to="bo"), report_after_outage)
slow_payer = agent(
    "slow_payer", [pay], calls("pay", to="stuck unpaid") + calls("pay", to="bo"), report
)
chat = agent("chat", [pay], calls("pay", to="bo"), "Paid.", BIG, report, report)
hasty = agent(
    "hasty", [pay], calls("pay", to="bo") + BIG + calls("pay", to="cy"), BIG, report, report
)
unlucky = agent("unlucky", [pay], calls("pay", to="lost for good"), BIG, report)
chooser = agent("chooser", [], "left")


def twin(name, approval):
    @tool(approval=approval)
    async def refund(order: str) -> str:
        write(f"{name} {order}")
        return "refunded"

    turns = [calls("refund", order="A"), calls("ask_customer"), calls("refund", order="B"), report]
    tools = [refund, ask_customer]
    return Agent("m", "You refund.", name=name, tools=tools, client=ScriptedModel(turns))


trainee, senior = twin("trainee", True), twin("senior", False)

AGENTS = [payer, busy, judge, scorer, reader, manager, director, viewer, thinker, asker, misspeller]
AGENTS += [embellisher, spender, slow_talker, locked_out, slow_payer, chat, hasty, unlucky, chooser]
AGENTS += [trainee, senior]


# Flows


async def paid(ctx, to, cents=1):
    return (await ctx.tool_call(pay, {"to": to, "cents": cents})).output["to"]


async def pause(ctx):
    await ctx.ask("Go on?", bool)


async def pause_and_pay(ctx):
    await pause(ctx)
    return await paid(ctx, "last")


async def pay_in_turn(ctx, names):
    """Pay two, wait for a person, and pay the rest."""
    done = []
    for name in names:
        if len(done) == 2:
            await pause(ctx)
        done.append(await paid(ctx, name))
    return done


@flow
async def pays(ctx, to: str):
    return [await paid(ctx, "first"), await paid(ctx, to), await paid(ctx, "last")]


@flow
async def pays_big(ctx):
    return await paid(ctx, "ann", 500)


@flow
async def pays_big_beside_a_read(ctx):
    async def read(c):
        return (await c.tool_call(slow)).output

    return await ctx.gather(lambda c: paid(c, "ann", 500), read)


@flow
async def pays_and_pauses(ctx, payment):
    await paid(ctx, payment["to"], payment["cents"])
    return await pause_and_pay(ctx)


@flow
async def pays_once(ctx, to: str):
    return (await ctx.tool_call(pay_once, {"to": to})).output["to"]


@flow
async def puts(ctx):
    return (await ctx.tool_call(put, {"key": "k"})).output


@flow
async def maps(ctx, payments):
    return await ctx.map(lambda c, p: paid(c, *p), payments, concurrency=2)


@flow
async def nests(ctx):
    async def row(c, name):
        return await c.map(lambda d, cents: paid(d, name, cents), [2, 200])

    return await ctx.map(row, ["ann", "bo"])


@flow
async def gathers(ctx):
    return await ctx.gather(
        lambda c: c.run(payer, "Pay."),
        lambda c: c.signal("go"),
        lambda c: c.sleep(3600),
        lambda c: paid(c, "bo"),
    )


@flow
async def collects(ctx):
    async def item(c, name):
        if name == "bug":
            raise ValueError("bad record")
        return await paid(c, name, 500 if name == "ann" else 1)

    results = await ctx.map(item, ["bo", "nobody", "bug", "ann"], on_error="collect")
    return ["failed" if result.failure else result.output for result in results]


@flow
async def catches(ctx):
    try:
        await paid(ctx, "nobody")
    except ToolFailed:
        await paid(ctx, "instead")
    try:
        await ctx.map(paid, ["bo", "nobody"], on_error="raise", concurrency=1)
    except ToolFailed:
        await paid(ctx, "instead of the map")
    return await pause_and_pay(ctx)


@flow
async def catches_an_inner_map(ctx):
    async def parse(c, name):
        (await c.tool_call(echo, name)).output  # noqa: B018
        raise ValueError("bad record")

    async def item(c, name):
        try:
            await c.map(parse, [name])
        except ValueError:
            return await paid(c, name)

    return [await ctx.map(item, ["ann", "bo"]), await pause_and_pay(ctx)]


@flow
async def catches_and_counts(ctx):
    """Its branches share a list, so the order in which they go on shows in their calls."""
    rows = []

    async def parse(c, _):
        (await c.tool_call(meet)).output  # noqa: B018
        raise ValueError("bad record")

    async def item(c, n):
        with suppress(ValueError):
            await (c.map(parse, [n]) if n == 0 else c.tool_call(meet))
        rows.append(n)
        await paid(c, "row", len(rows))

    await ctx.map(lambda c, n: item(c, n) if n == 0 else c.map(item, [n]), range(5))
    return await pause_and_pay(ctx)


@flow
async def waits_around(ctx):
    drawn, began = await ctx.random(), await ctx.now()
    await paid(ctx, "patched" if await ctx.patched("kept") else "unpatched")
    await ctx.sleep(1)
    early = await ctx.signal("early")
    await ctx.sleep(3600)
    try:
        await ctx.signal("never", timeout=60)
    except Expired:
        await paid(ctx, "expired")
    return [drawn, began.year, list(early), await ctx.signal("kept"), await ctx.signal("late")]


@flow
async def gains_a_patch(ctx):
    if not World.recording and await ctx.patched("added later"):
        await paid(ctx, "too late")
    await paid(ctx, "first")
    await pause(ctx)
    if not World.recording and await ctx.patched("added later, further on"):
        await paid(ctx, "in time")
    return await paid(ctx, "last")


@flow
async def asks_typed(ctx) -> Verdict:
    first = await ctx.ask("First opinion?", Verdict, value=RANKING)
    await paid(ctx, "ann", first.score)
    second = await ctx.ask("Second opinion?", Verdict, value=first)
    await paid(ctx, "bo", second.score)
    return second


@flow
async def listens(ctx):
    async def read(c):
        return (await c.tool_call(slow)).output

    return await ctx.gather(lambda c: c.signal("go"), lambda c: c.ask("How many?", int), read)


def _review():
    g = GraphBuilder()
    first = g.tool(pay, id="first", input={"to": g.input["to"]})
    g.tool(note, input={"text": g.input["text"]}, after=g.gate("review", "Go on?", after=first))
    return g.build()


review = _review()


@flow
async def runs_children(ctx):
    return [
        await ctx.run(reader, {"zebra": 1, "apple": 2}),
        await ctx.run(pays, "bo"),
        await ctx.run(review, {"to": "cy", "text": "reviewed"}),
        await ctx.run(payer, "Pay."),
    ]


@flow
async def limits_a_block(ctx):
    with ctx.limit(Budgets(max_steps=1)):
        return await ctx.run(spender, "Pay.")


@flow
async def calls_a_model(ctx):
    request = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi."}]}
    reply = await ctx.model_call(ScriptedModel(["Hello."]), request)
    return [reply.text, await pause_and_pay(ctx)]


@flow
async def ignores(ctx, payment):
    await ctx.tool_call(pay, payment)
    await ctx.tool_call(pay, {"to": "next"})
    return await pause_and_pay(ctx)


@flow
async def ignores_and_pauses(ctx):
    await ctx.tool_call(pay, {"to": "nobody"})
    return await pause_and_pay(ctx)


@flow
async def ignores_on_lanes(ctx):
    async def drop(c, to):
        await c.tool_call(pay, {"to": to})

    await ctx.map(drop, ["nobody", "ann"])
    await ctx.map(lambda c, to: c.tool_call(pay, {"to": to}), ["nobody", "bo"])
    await ctx.map(paid, ["nobody", "cy"], on_error="collect")
    return await pause_and_pay(ctx)


@flow
async def unlocks(ctx):
    await paid(ctx, "lock")
    try:
        await paid(ctx, "declined")
    finally:
        await paid(ctx, "unlock")


@flow
async def has_a_bug(ctx):
    await paid(ctx, "first")
    if World.recording:
        raise ZeroDivisionError("mended since")
    return await paid(ctx, "last")


@flow
async def walks_a_result(ctx):
    return await pay_in_turn(ctx, (await ctx.tool_call(ranking)).output)


@flow
async def walks_its_input(ctx, names: dict[str, int]):
    return await pay_in_turn(ctx, names)


@flow
async def hands_down_a_dict(ctx):
    return await ctx.run(walks_its_input, RANKING)


@flow
async def ranks(ctx):
    return RANKING


@flow
async def walks_a_childs_output(ctx):
    return await pay_in_turn(ctx, await ctx.run(ranks))


@flow
async def walks_an_agents_answer(ctx):
    return await pay_in_turn(ctx, await ctx.run(scorer, "Score."))


@flow
async def takes_an_alias(ctx, limits: Limits):
    (await ctx.tool_call(set_limits, {"limits": limits})).output  # noqa: B018
    return await pause_and_pay(ctx)


@flow
async def passes_an_alias(ctx):
    (await ctx.tool_call(set_limits, {"limits": LIMITS})).output  # noqa: B018
    await pause(ctx)
    return (await ctx.tool_call(set_limits, {"limits": LIMITS})).output


@flow
async def passes_an_excluded_field(ctx):
    (await ctx.tool_call(set_mode, {"mode": Mode(name="dry", trial=True)})).output  # noqa: B018
    return await pause_and_pay(ctx)


@flow
async def passes_a_secret(ctx):
    (await ctx.tool_call(note, {"text": SecretStr("made-up words")})).output  # noqa: B018
    return await pause_and_pay(ctx)


@flow
async def misspells(ctx):
    (await ctx.tool_call(pay, {"to": "bo", "cent": 50})).output  # noqa: B018
    return await pause_and_pay(ctx)


FLOWS = [value for value in list(vars().values()) if isinstance(value, type(pays))]


class Programs:
    """All of the above, with the tools of an MCP server, which this starts."""

    def __init__(self, ledger):
        World.ledger = ledger
        self.desk_tools = mcp_tools(
            command=sys.executable,
            args=[str(Path(__file__).with_name("desk_server.py")), str(ledger)],
            name="desk",
            approval=["desk_refund"],
            errors_final=True,
        )
        self.desk = agent(
            "desk",
            self.desk_tools,
            calls("desk_text") + calls("desk_total") + calls("desk_photo") + calls("desk_broken"),
            calls("desk_refund", order="A1", cents=250),
            calls("desk_total") + calls("desk_photo"),
            report,
        )

    def open(self, store, **options):
        tools, agents = [*TOOLS, *self.desk_tools], [*AGENTS, self.desk]
        return Runtime.open(store, tools=tools, agents=agents, flows=FLOWS, plugins=[], **options)
