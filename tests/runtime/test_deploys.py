import pytest
from documents import call, document, gate, node

from salvor_core import Agent, Graph, SalvorError, Suspend, flow, tool
from salvor_core.testing import ScriptedModel, calls


@tool(effect="read")
async def confirm():
    return Suspend("Go on?")


def clerk(prompt, pay, name="clerk", **options):
    model = ScriptedModel([calls("confirm"), calls("pay", n=1), lambda request: request["system"]])
    return Agent("m", prompt, name=name, tools=[confirm, pay], client=model, **options)


def as_flow(agent):
    @flow
    async def main(ctx, input):
        return await ctx.run(agent, input)

    return main


@pytest.mark.parametrize("shape", ["agent", "unnamed", "graph", "flow", "sub-agent"])
async def test_an_open_run_finishes_on_the_prompt_it_started_with(reopen, world, shape):
    def deploy(prompt, **options):
        agent = clerk(prompt, world.pay, None if shape == "unnamed" else "clerk", **options)
        if shape == "sub-agent":
            turns = [
                calls("clerk", input="go"),
                lambda r: r["messages"][-1]["content"][0]["content"],
            ]
            agent = Agent("m", name="boss", tools=[agent.as_tool()], client=ScriptedModel(turns))
        graph = Graph.parse(document(node("agent", "a", agent="clerk")))
        main = as_flow(agent)
        return reopen(agents=[agent], flows=[main]), {"graph": graph, "flow": main}.get(
            shape, agent
        )

    runtime, program = deploy("old")
    async with runtime:
        run = await runtime.start(program, "go")
    runtime, program = deploy("new", max_response_tokens=99)
    async with runtime:
        assert await runtime.check() == []
        assert ((await runtime.resume(run.id, True)).output, world.ledger) == ("old", [1])
        assert (await runtime.resume((await runtime.start(program, "go")).id, True)).output == "new"


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        (tool(name="pay", effect="idempotent")(lambda n: n), "changed its effect"),
        (tool(name="pay")(lambda n, currency: n), "now requires the argument `currency`"),
        (tool(name="pay")(lambda: 0), "no longer takes the argument `n`"),
    ],
)
async def test_a_tool_that_no_longer_fits_holds_the_run(runtime, reopen, world, changed, reason):
    run = await runtime.start(clerk("old", world.pay), "go")
    await runtime.resume(run.id, True, detach=True)
    async with reopen(agents=[clerk("new", changed)]) as deployed:
        assert reason in (await deployed.check())[0].message
        await deployed.work(once=True)
        assert reason in (await deployed.list())[0].held
    await runtime.work(once=True)
    assert (await runtime.get(run.id)).output == "old"


async def test_an_agent_with_its_own_client_never_falls_back_to_a_provider(runtime, reopen, world):
    run = await runtime.start(clerk("old", world.pay), "go")
    async with reopen(tools=[confirm, world.pay]) as bare:
        with pytest.raises(SalvorError, match="client of its own"):
            await bare.resume(run.id, True)
    assert (await runtime.get(run.id)).waits == run.waits


async def test_a_graph_is_resumed_from_the_store(runtime, reopen, world):
    graph = Graph.parse(document(gate("a"), call("b", "pay"), edges="a>b"), attached=[world.pay])
    run = await runtime.start(graph)
    async with reopen(tools=[world.pay]) as other:
        assert (await other.resume(run.id, {"n": 4})).output == {"paid": 4}
        assert await other.graph(graph.hash) == graph


async def test_a_new_patch_before_an_older_one_keeps_the_older_one(runtime, world):
    deployed = False

    @flow
    async def main(ctx):
        if deployed and await ctx.patched("second"):
            await ctx.tool_call(world.look, {"n": 0})
        await ctx.tool_call(world.pay, {"n": 2 if await ctx.patched("first") else 1})
        return await ctx.ask("Go on?")

    run = await runtime.start(main)
    deployed = True
    assert (await runtime.resume(run.id, "yes")).output == "yes"


async def test_an_unnamed_agent_in_a_flow_finishes_on_its_old_prompt(reopen):
    def build(prompt):
        agent = Agent("m", system_prompt=prompt)

        @flow
        async def main(ctx):
            return [await ctx.run(agent, "go"), await ctx.ask("Go on?")]

        return main

    async with reopen(client=ScriptedModel(["ok"])) as runtime:
        run = await runtime.start(build("old"))
    async with reopen(client=ScriptedModel(["ok"]), flows=[build("new")]) as runtime:
        assert (await runtime.resume(run.id, 1)).output == ["ok", 1]
