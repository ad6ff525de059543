"""A plugin and an application for the commands to run. Files in the current folder steer it."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

from salvor_core import Agent, Runtime, ToolCall, ToolError, flow, hookimpl, tool
from salvor_core.testing import ScriptedModel, calls


def append(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


@tool
async def pay(cents: int) -> str:
    """Pay."""
    if Path("declined").exists():
        raise ToolError("the card was declined")
    append("paid", cents)
    while Path("hold").exists():
        await asyncio.sleep(0.01)
    return f"paid {cents}"


@tool(effect="read")
async def double(item: int, /) -> int:
    return item * 2


@tool(effect="read")
def deps(call: ToolCall) -> str:
    return call.deps


@flow
async def pay_twice(ctx):
    return [(await ctx.tool_call(pay, {"cents": cents})).output for cents in (1, 2)]


@flow
async def ask_each(ctx, questions: list[str]):
    return await ctx.map(lambda lane, text: lane.ask(text, bool), questions)


@flow
async def same(ctx, value):
    print("chatter")
    return value


@flow
async def doubled(ctx, count: int):
    async def one(lane, item):
        return (await lane.tool_call(double, item)).output

    return sum(await ctx.map(one, range(count)))


@flow
async def shipped(ctx):
    return await ctx.signal("shipped")


@flow
async def nap(ctx):
    await ctx.sleep(3600)


@flow
async def fragile(ctx):
    await ctx.tool_call(double, 2 if Path("deployed").exists() else 1)
    return 1 // Path("fixed").exists()


@flow
async def with_deps(ctx):
    await ctx.ask("Go on?", bool)
    return (await ctx.tool_call(deps)).output


payer = Agent(
    "scripted", name="payer", tools=[pay], client=ScriptedModel([calls("pay", cents=5), "Paid."])
)
chat = Agent(
    "scripted",
    name="chat",
    client=ScriptedModel(lambda request: f"Heard {len(request['messages'])}. \x1b[2J"),
)


@hookimpl
def salvor_tools():
    return [pay, double]


@hookimpl
def salvor_agents():
    return [payer, chat]


@hookimpl
def salvor_flows():
    return [pay_twice, ask_each, same, doubled, shipped, nap, fragile]


def unopened():
    return Runtime.open("app.db", flows=[with_deps], deps="the pool")


async def opened():
    return await unopened().__aenter__()


@asynccontextmanager
async def managed():
    async with unopened() as runtime:
        yield runtime
    append("closed", "yes")


@asynccontextmanager
async def managed_unopened():
    yield unopened()
