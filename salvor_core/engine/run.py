"""Running a graph, as a whole run or as a part of one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..context import RunCtx
from ..graph import Graph
from ..specs import Agent, Tool
from ..values import Json, clone, short_hash, sort_keys, to_json
from .resolve import Resolver, attached_agents, attached_tools, either, resolve_graph
from .walk import Walk


@dataclass(frozen=True)
class GraphOutcome:
    """`output` is that of the last node in walk order that ran, or the input if none did."""

    output: Json


async def run_graph(
    ctx: RunCtx,
    graph: Graph,
    input: object,
    *,
    agents: Resolver[Agent[Any]] | None = None,
    tools: Resolver[Tool] | None = None,
) -> GraphOutcome:
    """Walk a graph to its end. In a context that has not begun, also record its head and end.

    A resolver is a mapping or a function of a name or hash. Without one, what is not attached to
    the graph is found through the context.
    """
    graph, agents, tools = resolve_graph(
        graph,
        either(attached_agents(graph), ctx.find_agent) if agents is None else agents,
        either(attached_tools(graph).get, ctx.find_tool) if tools is None else tools,
    )
    pinned = graph.pin(lambda name: agents[name].hash)
    return await walk_graph(ctx, graph, pinned.hash, input, agents, tools)


async def walk_graph(
    ctx: RunCtx,
    graph: Graph,
    recorded_hash: str,
    input: object,
    agents: Mapping[str, Agent[Any]],
    tools: Mapping[str, Tool],
) -> GraphOutcome:
    """`run_graph` for a resolved graph. `agents` has each under the name or hash of its nodes."""
    plan = graph.pin(lambda name: name).plan  # A walk looks every agent up by `agent_hash`.
    whole_run = not ctx.started
    if not whole_run or not ctx.replaying:
        input = to_json(input)
        graph.check_input(input)
    if not whole_run and ctx.before_upgrade:  # Format 1 sorted it, and it is not recorded.
        input = sort_keys(input)
    async with ctx.batch():
        if whole_run:
            input = await ctx.begin_graph(recorded_hash, input)
        walk = Walk(agents, tools, None if whole_run else f"graph {short_hash(recorded_hash)}")
        with ctx.scope(recorded_hash):
            output = (await walk.run(ctx, plan, input, None)).value
        if whole_run:
            await ctx.complete_run(output)
    return GraphOutcome(clone(output))
