"""Finding every agent and tool of a graph, on arms never taken too, before anything is recorded."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from ..graph import Graph, quote
from ..specs import Agent, Tool
from ..values import InvalidValue
from .errors import AgentHashMismatch, UnknownAgent, UnknownTool

T = TypeVar("T")

Resolver: TypeAlias = Mapping[str, T] | Callable[[str], T | None]


def resolve_graph(
    graph: Graph, agents: Resolver[Agent[Any]] | None = None, tools: Resolver[Tool] | None = None
) -> tuple[Graph, dict[str, Agent[Any]], dict[str, Tool]]:
    """The graph with its agents' names pinned, its agents by hash, and its tools by name.

    What a resolver does not have may still be attached to the graph. If one hash would stand for
    agents with different code, no name is pinned, and the named agents come by name.
    """
    found = find_agents(graph, agents)
    if (by_hash := agents_by_hash(found)) is None:
        return graph, found, find_tools(graph, tools)
    return graph.pin(lambda name: found[name].hash), by_hash, find_tools(graph, tools)


def find_agents(graph: Graph, agents: Resolver[Agent[Any]] | None) -> dict[str, Agent[Any]]:
    """The agent for each name and each hash that the graph mentions."""
    given = dict(agents) if isinstance(agents, Mapping) else {}
    among_given, among_attached = _among(given.values()), attached_agents(graph)
    found: dict[str, Agent[Any]] = {}
    for key in (*graph.agent_names, *graph.agent_hashes):
        agent = agents(key) if callable(agents) else given.get(key) or among_given(key)
        if (agent := agent or among_attached(key) or _among(found.values())(key)) is None:
            attached = (each for each in graph.attached if isinstance(each, Agent))
            raise UnknownAgent(key, (*given.values(), *attached))
        found[key] = agent
    for wanted in graph.agent_hashes:
        if found[wanted].hash != wanted:
            raise AgentHashMismatch(wanted, found[wanted])
    return found


def agents_by_hash(found: Mapping[str, Agent[Any]]) -> dict[str, Agent[Any]] | None:
    """None if two of these agents have one hash and different code."""
    by_hash: dict[str, Agent[Any]] = {}
    for agent in found.values():
        if not by_hash.setdefault(agent.hash, agent).runs_like(agent):
            return None
    return by_hash


def find_tools(graph: Graph, tools: Resolver[Tool] | None) -> dict[str, Tool]:
    given = dict(tools) if isinstance(tools, Mapping) else {}
    attached, found = attached_tools(graph), {}
    for name in graph.tool_names:
        tool = tools(name) if callable(tools) else given.get(name)
        if (tool := tool or attached.get(name)) is None:
            raise UnknownTool(name, attached | given)
        found[name] = tool
    return found


def graph_agents(
    graph: Graph, holder: Graph, find: Callable[[str], Agent[Any]]
) -> dict[str, Agent[Any]]:
    """The agents of `graph`: those that are attached to `holder`, and `find` for the rest."""
    if not (graph.agent_names or graph.agent_hashes):
        return {}
    return find_agents(graph, either(attached_agents(holder), find))


def graph_tools(graph: Graph, holder: Graph, find: Callable[[str], Tool]) -> dict[str, Tool]:
    """The tools of `graph`: those that are attached to `holder`, and `find` for the rest."""
    attached = attached_tools(holder)
    return {name: attached.get(name) or find(name) for name in graph.tool_names}


def attached_agents(graph: Graph) -> Callable[[str], Agent[Any] | None]:
    return _among(each for each in graph.attached if isinstance(each, Agent))


def attached_tools(graph: Graph) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for each in graph.attached:
        if isinstance(each, Tool) and tools.setdefault(each.name, each) is not each:
            raise InvalidValue(
                f"The graph has two different tools named {quote(each.name)}. Rename one."
            )
    return tools


def either(first: Callable[[str], T | None], then: Callable[[str], T]) -> Resolver[T]:
    return lambda key: first(key) or then(key)


def _among(agents: Iterable[Agent[Any]]) -> Callable[[str], Agent[Any] | None]:
    """A lookup by name or hash, which refuses to choose between agents that differ."""
    index: dict[str | None, list[Agent[Any]]] = {}
    for agent in agents:
        for key in (agent.name, agent.hash):
            index.setdefault(key, []).append(agent)

    def lookup(key: str) -> Agent[Any] | None:
        if key not in index:
            return None
        first, *others = index[key]
        for other in others:
            if not first.runs_like(other):
                raise InvalidValue(
                    f"The graph's agent {quote(key)} could be {first!r} or {other!r}, which differ"
                    " in their definition, tools or client. Give each a name of its own, and have"
                    " its nodes use that name."
                )
        return first

    return lookup
