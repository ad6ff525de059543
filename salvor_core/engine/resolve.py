"""Finding every agent and tool of a graph, on arms never taken too, before anything is recorded."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from ..graph import Graph
from ..specs import Agent, Tool
from .errors import AgentHashMismatch, UnknownAgent, UnknownTool

T = TypeVar("T")

Resolver: TypeAlias = Mapping[str, T] | Callable[[str], T | None]


def resolve_graph(
    graph: Graph, agents: Resolver[Agent[Any]] | None = None, tools: Resolver[Tool] | None = None
) -> tuple[Graph, dict[str, Agent[Any]], dict[str, Tool]]:
    """The graph with its agents' names pinned, its agents by hash, and its tools by name.

    A mapping wins over what is attached to the graph, and that wins over a function.
    """
    given = agents if isinstance(agents, Mapping) else {}
    offered = [*(each for each in graph.attached if isinstance(each, Agent)), *given.values()]
    known = {key: agent for agent in offered for key in (agent.name, agent.hash) if key}
    known.update(given)

    def find_agent(key: str) -> Agent[Any]:
        agent = known.get(key) or (agents(key) if callable(agents) else None)
        if agent is None:
            raise UnknownAgent(key, offered)
        return agent

    by_name = {name: find_agent(name) for name in graph.agent_names}
    by_hash = {agent.hash: agent for agent in by_name.values()}
    for wanted in graph.agent_hashes:
        by_hash[wanted] = agent = by_hash.get(wanted) or find_agent(wanted)
        if agent.hash != wanted:
            raise AgentHashMismatch(wanted, agent)
    return graph.pin(lambda name: by_name[name].hash), by_hash, _find_tools(graph, tools)


def _find_tools(graph: Graph, tools: Resolver[Tool] | None) -> dict[str, Tool]:
    known = {each.name: each for each in graph.attached if isinstance(each, Tool)}
    known.update(tools if isinstance(tools, Mapping) else {})
    found = {}
    for name in graph.tool_names:
        if (tool := known.get(name) or (tools(name) if callable(tools) else None)) is None:
            raise UnknownTool(name, known)
        found[name] = tool
    return found
