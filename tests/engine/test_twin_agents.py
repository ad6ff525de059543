"""Agents with one hash and different code each run their own."""

import pytest

from salvor_core import Agent, GraphBuilder, tool
from salvor_core.testing import ScriptedModel, calls


def deployer(world, place):
    @tool
    async def deploy():
        world.paid.append(place)

    client = ScriptedModel([calls("deploy"), "Done."])
    return Agent("claude-sonnet-5-6", "Deploy it.", name=place, tools=[deploy], client=client)


@pytest.mark.parametrize("body", ["node", "subgraph", "graph"])
async def test_the_builder_tells_twin_agents_apart_by_name(world, body):
    g, production = GraphBuilder(), deployer(world, "production")
    inner = g.subgraph()
    inner.agent(production)
    bodies = {"node": production, "subgraph": inner, "graph": inner.build()}
    g.map("each", bodies[body], over=g.input, after=g.agent(deployer(world, "staging")))
    run = await world.runtime.start(g.build(), ["go"])
    assert (run.state, world.paid) == ("completed", ["staging", "production"])
    assert inner.build().agent_hashes == (production.hash,)
