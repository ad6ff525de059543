import pytest
from sweep_cases import Bank

from salvor_core import Agent, Runtime, flow, tool
from salvor_core.testing import ManualClock, ScriptedModel
from salvor_core.values import encode


class Shop:
    """Programs that end in every way, and runtimes that know them."""

    def __init__(self, folder):
        self.bank = bank = Bank(folder)
        self.clock, self.file = ManualClock(), folder / "runs.jsonl"

        @flow
        async def steps(ctx, steps):
            outputs = []
            for step in steps:
                verb, _, what = step.partition(" ")
                if verb == "ask":
                    outputs.append(await ctx.ask("Go on?"))
                elif verb == "sleep":
                    await ctx.sleep(3600)
                else:
                    outputs.append((await ctx.tool_call(self.tools[verb], {"what": what})).output)
            return outputs

        @tool(idempotency_key="what")
        async def once(what: str):
            bank.add(what)
            if what.endswith("?"):
                raise ConnectionError("no reply")
            return f"paid {what}"

        self.steps, self.tools = steps, {"pay": bank.pay, "once": once}
        count = ScriptedModel(lambda request: f"{len(request['messages'])} messages")
        self.chat = Agent("scripted", name="chat", client=count)

    def open(self, store, **options):
        known = {"flows": [self.steps], "agents": [self.chat], "clock": self.clock}
        return Runtime.open(store, **known | options)

    async def fill(self, runtime):
        """Make runs in every state."""

        async def start(id, steps, **options):
            await runtime.start(self.steps, steps, run_id=id, labels={"id": id}, **options)

        await start("done", ["once a"])
        await start("deleted", ["once b"])
        await runtime.delete("deleted")
        await start("parked", ["pay c", "ask", "once a", "once b"])
        await start("asleep", ["sleep", "pay d"])
        await start("doubt", ["once e?"])
        await start("queued", ["pay f"], detach=True)
        await start("mail", ["ask", "pay never"])
        for message in ({"verb": "signal", "name": "s", "payload": 1}, {"verb": "abandon"}):
            await runtime.store.post((await runtime.get("mail")).id, encode({**message, "at": 0}))
        await runtime.start(self.chat, "one", run_id="first")
        await runtime.start(self.chat, "two", run_id="second", after="first")


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture(params=["memory", "sqlite", "postgres", "jsonl"])
def any_store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"{request.param}:///{tmp_path / 'store'}"


@pytest.fixture
async def runtime(shop, any_store):
    async with shop.open(any_store) as runtime:
        yield runtime


@pytest.fixture
async def local(shop, tmp_path):
    """A runtime on a SQLite file that a test may tamper with."""
    async with shop.open(tmp_path / "local.db") as runtime:
        yield runtime
