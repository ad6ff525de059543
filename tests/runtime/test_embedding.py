import asyncio
import signal
import subprocess
import sys

import pytest
from world import Crash, until

from salvor_core import (
    Agent,
    GraphBuilder,
    ModelError,
    TextDelta,
    flow,
    resume_sync,
    run_sync,
    tool,
)
from salvor_core.testing import ScriptedModel, calls


class Halting(ScriptedModel):
    """Says the first word of its reply, and waits. It then fails, if it is given an error."""

    def __init__(self, error=None):
        super().__init__(["one two"])
        self.error, self.began, self.go_on = error, asyncio.Event(), asyncio.Event()

    async def complete(self, request, on_text):
        on_text("one")
        self.began.set()
        await self.go_on.wait()
        if error := self.error:
            self.error = None
            raise error
        return await super().complete(request, lambda _: None)


async def shown(stream):
    return [item.text if isinstance(item, TextDelta) else None async for item in stream]


@pytest.mark.parametrize(
    ("error", "rest"),
    [(None, [" two"]), (ModelError("cut", retryable=True), [None, "one", " two"])],
)
async def test_a_late_reader_gets_a_whole_reply_here_and_elsewhere(runtime, reopen, error, rest):
    model = Halting(error)
    running = asyncio.create_task(runtime.start(Agent("m", client=model), "hi", run_id="r"))
    await model.began.wait()
    stream = runtime.stream_text("r")
    assert (await anext(stream)).text == "one"
    async with reopen() as other:
        elsewhere = other.stream_text("r")
        assert (await anext(elsewhere)).text == "one"
        model.go_on.set()
        assert await shown(stream) == rest
        there = await shown(elsewhere)
        assert (None in there, "".join(filter(None, there))) == (
            bool(error),
            "".join(filter(None, rest)),
        )
    await running
    assert await shown(runtime.stream_text("r")) == ["one two"]


async def test_text_is_withdrawn_when_another_process_makes_the_call_again(runtime, reopen):
    model = Halting(Crash())
    running = asyncio.create_task(runtime.start(Agent("m", client=model), "hi", run_id="r"))
    await model.began.wait()
    stream = runtime.stream_text("r", until_ended=True)
    assert (await anext(stream)).text == "one"
    model.go_on.set()
    with pytest.raises(Crash):
        await running
    async with reopen(client=ScriptedModel(["another"])) as other:
        await other.recover("r")
    assert await shown(stream) == [None, "another"]


async def test_a_cancelled_request_loses_no_reply_and_a_worker_finishes_its_run(runtime):
    model = Halting()
    request = asyncio.create_task(runtime.start(Agent("m", client=model), "hi", run_id="r"))
    await model.began.wait()
    request.cancel()
    await asyncio.wait([request])
    model.go_on.set()
    runtime.work_in_background()
    run = await runtime.wait("r", until_ended=True)
    assert (run.output, len(model.requests)) == ("one two", 1)


async def test_abandoning_a_supervisor_stops_its_sub_agent(runtime, world):
    release = asyncio.Event()

    @tool(effect="read")
    async def think():
        world.reads.append(1)
        await release.wait()

    script = ScriptedModel([calls("think"), calls("pay", n=1), "paid"])
    clerk = Agent("m", name="clerk", tools=[think, world.pay], client=script)
    boss = Agent("m", tools=[clerk.as_tool()], client=ScriptedModel([calls("clerk", input="go")]))
    running = asyncio.create_task(runtime.start(boss, "go", run_id="r"))
    await until(lambda: world.reads)
    await runtime.abandon("r")
    release.set()
    assert ((await running).state, world.ledger, len(script.requests)) == ("abandoned", [], 1)


def test_sync_code_continues_an_agent_that_parked(tmp_path, world):
    pay = tool(approval=True, name="pay")(lambda: world.ledger.append(1))
    agent = Agent("m", tools=[pay], client=ScriptedModel([calls("pay"), "paid"]))
    store = tmp_path / "runs.db"
    run = agent.run_sync("go", store=store)
    run = agent.resume_sync(run.id, {"approved": True}, wait=run.waits[0].id, by="m", store=store)
    assert (run.output, world.ledger) == ("paid", [1])


def test_sync_code_continues_a_flow_and_a_graph(tmp_path, world):
    @flow
    async def ask(ctx) -> set[int]:
        return await ctx.ask("Which?", set[int])

    store = tmp_path / "runs.db"
    assert resume_sync(ask, run_sync(ask, store=store).id, [1], store=store).output == {1}
    g = GraphBuilder()
    g.tool(world.pay, after=g.gate("review"), input={"n": g.input["n"]})
    graph = g.build()
    run = run_sync(graph, {"n": 1}, store=store)
    run = resume_sync(graph, run.id, {"approved": True}, store=store)
    assert (run.state, world.ledger) == ("completed", [1])


INTERRUPTED = """
import asyncio, signal
from salvor_core import Agent
from salvor_core.testing import ScriptedModel

signal.signal(signal.SIGINT, signal.default_int_handler)

async def answer(_):
    print("asked", flush=True)
    await asyncio.Event().wait()

Agent("m", client=ScriptedModel(answer)).run_sync("hi", store="runs.db")
"""


def test_ctrl_c_names_the_run_so_that_it_can_be_continued(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED], cwd=tmp_path, **pipes) as script:
        assert script.stdout.readline() == "asked\n"
        script.send_signal(signal.SIGINT)
        run_id = script.communicate()[1].splitlines()[-1].split("'")[1]
    agent = Agent("m", client=ScriptedModel(["hello"]))
    assert agent.resume_sync(run_id, store=tmp_path / "runs.db").output == "hello"
