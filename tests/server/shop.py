"""A small application for the server's tests. It is also a plugin, for `salvor serve --plugin`."""

import asyncio
from typing import Literal

from pydantic import BaseModel, Field

from salvor_core import Agent, GraphBuilder, Pricing, ToolError, flow, hookimpl, tool
from salvor_core.testing import ScriptedModel, calls

MARKUP = '<img src=x onerror="document.title=`run`"><script>document.title=`run`</script><b>hi</b>'


class Parcel(BaseModel):
    carrier: Literal["post", "courier"]
    count: int = Field(ge=1)
    code: str = Field("", pattern="^[A-Z]*$")
    tags: list[str] = []


class Shop:
    """`trouble` holds errors for the next calls, by tool. Calls wait while `open` is clear."""

    def __init__(self):
        self.ledger, self.trouble = [], {}
        self.open = asyncio.Event()
        self.open.set()

        @tool(effect="read", retries=0)
        async def lookup(order: str):
            if error := self.trouble.pop("lookup", None):
                raise ToolError(error)
            return {"order": order, "lines": ["lamp", "desk"]}

        @tool
        async def refund(order: str):
            await self.open.wait()
            if error := self.trouble.pop("refund", None):
                raise ConnectionResetError(error)
            self.ledger.append(order)
            return {"refunded": order}

        @tool(effect="read")
        async def echo(value: object, /):
            return value

        @flow
        async def ship(ctx, _):
            return await ctx.ask("How should it be shipped?", Parcel)

        @flow
        async def poll(ctx, names):
            async def ask(lane, name):
                return await lane.ask(f"Invite {name}?", {"type": "boolean"})

            return await ctx.map(ask, names, concurrency=len(names))

        @flow
        async def await_pickup(ctx, _):
            return await ctx.signal("picked_up")

        @flow
        async def fragile(ctx, _):
            if error := self.trouble.pop("fragile", None):
                raise KeyError(error)
            return "mended"

        async def answer(_):
            await self.open.wait()
            return "It is on its way."

        self.tools, self.flows = [lookup, refund, echo], [ship, poll, await_pickup, fragile]
        self.model = ScriptedModel([calls("lookup", order="A1"), answer])
        self.agent = Agent(
            "scripted", "Help.", name="clerk", tools=[lookup], client=self.model,
            pricing=Pricing(1000, 1000),
        )  # fmt: skip
        g = GraphBuilder()
        review = g.gate("review", "Refund this order?", after=g.tool("lookup"))
        g.tool("refund", after=review, input={"order": g.input["order"]})
        self.graph = g.build()


_installed = Shop()


@hookimpl
def salvor_tools():
    return _installed.tools


@hookimpl
def salvor_flows():
    return _installed.flows
