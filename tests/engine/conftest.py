import pytest

from salvor_core import Graph, Runtime, ToolError, tool
from salvor_core.testing import ManualClock


class World:
    """A runtime on SQLite, with tools that note what they were asked to do."""

    def __init__(self):
        self.clock = ManualClock()
        self.paid = []
        self.broken = set()

        @tool(effect="read")
        async def echo(value, /):
            return value

        @tool
        async def pay(value, /):
            if str(value) in self.broken:
                raise ToolError(f"cannot pay {value}")
            self.paid.append(value)
            return {"paid": value}

        @tool(approval=True)
        async def wire(value, /):
            self.paid.append(value)
            return {"wired": value}

        self.tools = [echo, pay, wire]

    async def start(self, document, input=None, attached=(), **options):
        return await self.runtime.start(Graph.parse(document, attached=attached), input, **options)

    async def answer(self, run, answer, wait=0):
        return await self.runtime.resume(run.id, answer, wait=run.waits[wait].id)

    async def kinds(self, run):
        return [event.kind for event in await self.runtime.history(run.id)]

    async def events(self, run, kind):
        return [e.payload for e in await self.runtime.history(run.id) if e.kind == kind]

    async def nodes(self, run, kind):
        return [payload["node"] for payload in await self.events(run, kind)]

    async def outcomes(self, run):
        exits = await self.events(run, "NodeExited")
        return {each["node"]: each["outcome"] for each in exits if "outcome" in each}


@pytest.fixture
async def world(tmp_path):
    world = World()
    async with Runtime.open(tmp_path / "runs.db", tools=world.tools, clock=world.clock) as runtime:
        world.runtime = runtime
        yield world
