import pytest
from sweep_cases import Bank

from salvor_core import Agent, Runtime, flow, tool
from salvor_core.testing import ManualClock, ScriptedModel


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
