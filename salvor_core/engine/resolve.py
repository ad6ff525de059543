"""Finding every agent and tool of a graph, on arms never taken too, before anything is recorded."""

from collections.abc import Callable, Iterable, Mapping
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

    What a resolver does not have may still be attached to the graph.
    """
    known = attached_agents(graph)
    if isinstance(agents, Mapping):
        known |= _by_name_and_hash(agents.values()) | dict(agents)

    def find_agent(key: str) -> Agent[Any]:
        agent = (agents(key) if callable(agents) else None) or known.get(key)
        if agent is None:
            raise UnknownAgent(key, known.values())
        return agent

    by_name = {name: find_agent(name) for name in graph.agent_names}
    by_hash = {agent.hash: agent for agent in by_name.values()}
    for wanted in graph.agent_hashes:
        by_hash[wanted] = agent = by_hash.get(wanted) or find_agent(wanted)
        if agent.hash != wanted:
            raise AgentHashMismatch(wanted, agent)
    return graph.pin(lambda name: by_name[name].hash), by_hash, _find_tools(graph, tools)


def attached_agents(graph: Graph) -> dict[str, Agent[Any]]:
    return _by_name_and_hash(each for each in graph.attached if isinstance(each, Agent))


def attached_tools(graph: Graph) -> dict[str, Tool]:
    return {each.name: each for each in graph.attached if isinstance(each, Tool)}


def _by_name_and_hash(agents: Iterable[Agent[Any]]) -> dict[str, Agent[Any]]:
    return {key: agent for agent in agents for key in (agent.name, agent.hash) if key}


def _find_tools(graph: Graph, tools: Resolver[Tool] | None) -> dict[str, Tool]:
    known = attached_tools(graph) | (dict(tools) if isinstance(tools, Mapping) else {})
    found = {}
    for name in graph.tool_names:
        if (tool := (tools(name) if callable(tools) else None) or known.get(name)) is None:
            raise UnknownTool(name, known)
        found[name] = tool
    return found


def either(first: Mapping[str, T], then: Callable[[str], T]) -> Resolver[T]:
    return lambda key: first.get(key) or then(key)
