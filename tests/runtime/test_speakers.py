"""What sub-agents and branch nodes say reaches only those who ask for it."""

import asyncio
from contextlib import suppress

import pytest
from documents import branch, document, each, fold, node
from world import until

from salvor_core import Agent, AttemptRestarted, Graph, ModelError, TextDelta, flow
from salvor_core.context import CallFailed
from salvor_core.loop import drive_loop
from salvor_core.testing import ScriptedModel, calls


def agent_of(name, *turns, helpers=()):
    tools = [helper.as_tool() for helper in helpers]
    return Agent("m", name, name=name, tools=tools, client=ScriptedModel(turns))


def replies(items):
    """Each whole reply with its agent, in order of text, with `!` on those that are internal."""
    found = {}
    for item in items:
        if isinstance(item, TextDelta):
            speaker, text = found.get(item.seq, (f"{item.agent}{'!' * item.internal}", ""))
            assert item.offset == len(text)
            found[item.seq] = speaker, text + item.text
        elif isinstance(item, AttemptRestarted):
            found.pop(item.seq, None)
    return sorted(f"{speaker}: {text}" for speaker, text in found.values())


@pytest.fixture
def hear(runtime, reopen):
    """Everything that a run says. Each way of listening must agree, and hide what is internal."""

    async def collect(stream):
        return [item async for item in stream]

    async def hear(program, input="Go.", then=None):
        await runtime.start(program, input, run_id="r", detach=True)
        heard, listening = {True: [], False: []}, []
        for everything, lists in heard.items():
            lists.append([])
            runtime.observe(on_text=lists[0].append, sub_agents=everything)
            for verb in (runtime.stream, runtime.stream_text):
                stream = verb("r", sub_agents=everything, until_ended=True)
                listening.append((lists, asyncio.create_task(collect(stream))))
        await asyncio.sleep(0)
        run = await runtime.recover("r")
        run = await then(run) if then else run
        assert run.state == "completed", run
        for lists, task in listening:
            lists.append(await task)
        async with reopen() as other:
            for everything, lists in heard.items():
                lists.append(await collect(other.stream_text("r", sub_agents=everything)))
        said = replies(heard[True][-1])
        assert [replies(items) for items in heard[True]] == [said] * 4
        public = [reply for reply in said if "!:" not in reply]
        assert [replies(items) for items in heard[False]] == [public] * 4
        return said

    return hear


async def test_sub_agents_are_internal_on_lanes_and_nested(hear):
    deep = agent_of("deep", "deepest")
    fraud = agent_of("fraud", ["checking", calls("deep", input="x")], "fraud", helpers=[deep])
    stock = agent_of("stock", "none left")
    both = ["One moment.", calls("fraud", input="x"), calls("stock", input="y")]
    desk = agent_of("desk", both, calls("stock", input="z"), "Sorry.", helpers=[fraud, stock])
    assert await hear(desk) == [
        *("deep!: deepest", "desk: One moment.", "desk: Sorry."),
        *("fraud!: checking", "fraud!: fraud", "stock!: none left", "stock!: none left"),
    ]


async def test_an_agent_is_heard_again_after_its_sub_agent_gave_up(hear):
    fraud = agent_of("fraud", {"content": "I will not", "stop_reason": "refusal"})
    desk = agent_of("desk", calls("fraud", input="x"), "Sorry.", helpers=[fraud])
    assert await hear(desk) == ["desk: Sorry.", "fraud!: I will not"]


async def test_a_sub_agent_stays_internal_when_its_failed_call_is_made_again(hear, runtime):
    class Breaking(ScriptedModel):
        broken = False

        async def complete(self, request, on_text):
            if not self.broken:
                self.broken = True
                on_text("half a secret")
                raise ModelError("the line dropped")
            return await super().complete(request, on_text)

    fraud = Agent("m", name="fraud", client=Breaking(["secret"]))
    desk = agent_of("desk", calls("fraud", input="x"), "Sorry.", helpers=[fraud])
    said = await hear(desk, then=lambda run: runtime.resume(run.id))
    assert said == ["desk: Sorry.", "fraud!: secret"]


@pytest.mark.parametrize("at_once", [1, 2])
async def test_a_flow_is_heard_after_it_caught_a_sub_agents_failure(hear, at_once):
    fraud = agent_of("fraud", ModelError("down"))
    turn = ["Wait.", *[calls("fraud", input="x")] * at_once]
    desk, backup = agent_of("desk", turn, helpers=[fraud]), agent_of("backup", "Here I am.")

    @flow
    async def main(ctx, text):
        with suppress(CallFailed), ctx.catching():
            await ctx.run(desk, text)
        await ctx.run(backup, text)
        await ctx.model_call(ScriptedModel(["Plain."]), {"model": "m", "messages": []})

    assert await hear(main) == ["None: Plain.", "backup: Here I am.", "desk: Wait."]


async def test_a_loop_that_a_flow_drives_itself_has_sub_agents_too(hear):
    desk = agent_of("desk", calls("fraud", input="x"), "Sorry.", helpers=[agent_of("fraud", "no")])

    @flow
    async def main(ctx, text):
        await drive_loop(ctx, desk, text)

    assert await hear(main) == ["None: Sorry.", "fraud!: no"]


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_graphs_agents_are_heard_but_not_its_routing(hear, concurrency, nested):
    fraud, router = agent_of("fraud", "no"), agent_of("router", "left")
    desk = agent_of("desk", calls("fraud", input="x"), "Sorry.", helpers=[fraud])
    writer = agent_of("writer", "Draft.")
    route = branch("route", {"left": None, "right": None}, agent="router")
    body = document(
        route,
        node("agent", "a", agent="desk"),
        node("agent", "b", agent="desk"),
        edges="route>a:left route>b:right",
    )
    nodes = each("all", body, concurrency=concurrency), fold("redo", "write", "false", 2)
    written = document(*nodes, node("agent", "write", agent="writer"), edges="all>redo")
    graph = Graph.parse(written, attached=[router, desk, writer])

    @flow
    async def main(ctx, items):
        await ctx.run(graph, items)

    once = ["desk: Sorry.", "fraud!: no", "router!: left", "writer: Draft."]
    assert await hear(main if nested else graph, [1, 2]) == sorted(once * 2)


async def test_the_restart_of_a_sub_agents_call_after_a_crash_is_internal(runtime, reopen):
    asked = []

    async def hang_once(request):
        asked.append(request)
        return "secret" if len(asked) > 1 else await asyncio.Event().wait()

    desk = agent_of("desk", calls("f", input="x"), "Sorry.", helpers=[agent_of("f", hang_once)])
    async with reopen(shutdown_grace=0) as closing:
        driving = asyncio.create_task(closing.start(desk, "Go.", run_id="r"))
        await until(lambda: asked)
    await asyncio.gather(driving, return_exceptions=True)
    public, everything = [], []
    runtime.observe(on_text=public.append)
    runtime.observe(on_text=everything.append, sub_agents=True)
    runtime.catalog.add(desk)
    await runtime.recover("r")
    assert (type(everything[0]), everything[0].agent) == (AttemptRestarted, "f")
    assert {item.agent for item in public} == {"desk"}
