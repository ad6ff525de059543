"""Graphs written in Python, from `Agent` and `Tool` objects."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from ..graph import ERROR, EXPIRED, REJECTED, Graph, Path, Plan, quote
from ..log import present
from ..specs import Agent, Budgets, Tool
from ..values import InvalidValue, Json, Typed

_YES_OR_NO = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}},
    "required": ["approved"],
}


@dataclass(frozen=True)
class Ref:
    """A reference to a value in the graph. `ref["key"]` and `ref[0]` refer to a part of it."""

    path: Path

    __iter__ = None  # Otherwise `__getitem__` would make it an endless sequence.

    def __getitem__(self, segment: str | int) -> Ref:
        return Ref(self.path._replace(segments=(*self.path.segments, segment)))

    @property
    def optional(self) -> Ref:
        """The same value, left out of an `input` if it is absent."""
        return Ref(self.path._replace(optional=True))

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Exit:
    """An outgoing edge of a node, such as its error edge, to put in `after=`."""

    source: str
    label: str | None = None


@dataclass(frozen=True)
class Node(Ref):
    """A node. In `after=` it stands for its ordinary edge, and anywhere else for its output."""

    id: str

    @property
    def input(self) -> Ref:
        """What a tool node was called with, including an approver's edits."""
        return Ref(self.path._replace(called=True))

    @property
    def rejected(self) -> Exit:
        return Exit(self.id, REJECTED)

    @property
    def expired(self) -> Exit:
        return Exit(self.id, EXPIRED)

    @property
    def error(self) -> Exit:
        return Exit(self.id, ERROR)

    def case(self, name: str) -> Exit:
        """The edge that a branch takes for this case."""
        return Exit(self.id, name)


After: TypeAlias = Node | Exit | Iterable[Node | Exit]
Arguments: TypeAlias = Mapping[str, Ref | str]
_AgentNode: TypeAlias = tuple[dict[str, Json], Agent[Any]]  # A payload, and the agent that it runs.
Body: TypeAlias = "Tool | Agent[Any] | GraphBuilder | Graph"


class GraphBuilder:
    """Each method adds a node, with an edge from everything in `after`, and returns it.

    A node's id defaults to the name of its tool or agent. A schema is JSON Schema or a class that
    pydantic can describe. `name` is for display. Nothing is validated until `build`.
    """

    input = Ref(Path(("input",)))
    """The run's input."""
    item = Ref(Path(("item",)))
    """In a body: the map's item, or the value that the fold carries."""
    incoming = Ref(Path((), rooted=True))
    """The value that reaches a node along its edge."""

    def __init__(self, *, concurrency: int | None = None) -> None:
        self._concurrency = concurrency
        self._nodes: list[dict[str, Json]] = []
        self._edges: list[dict[str, Json]] = []
        self._subgraphs: dict[str, GraphBuilder] = {}
        self._attached: list[object] = []
        self._agent_nodes: list[_AgentNode] = []
        self._ids: dict[str, int] = {}  # Each id in use, and the last suffix that was put on it.

    def tool(
        self,
        tool: Tool | str,
        id: str | None = None,
        *,
        after: After = (),
        input: Arguments | None = None,
        input_schema: Json = None,
        output_schema: Json = None,
        name: str | None = None,
    ) -> Node:
        """Call a tool, given as an object or by its installed name."""
        if isinstance(tool, Tool):
            self._attached.append(tool)
        elif not isinstance(tool, str):
            raise InvalidValue(f"{tool!r} is not a tool; decorate the function with @tool")
        called = tool if isinstance(tool, str) else tool.name
        fields = _data_fields(input, input_schema, output_schema)
        return self._add("tool", id or self._free_id(called), after, name, tool=called, **fields)

    def agent(
        self,
        agent: Agent[Any] | str,
        id: str | None = None,
        *,
        after: After = (),
        input: Arguments | None = None,
        input_schema: Json = None,
        output_schema: Json = None,
        name: str | None = None,
    ) -> Node:
        """Run an agent, given as an object or by its installed name or hash."""
        fields = self._agent_field(agent) | _data_fields(input, input_schema, output_schema)
        called = agent.name if isinstance(agent, Agent) else fields.get("agent")
        node = self._add("agent", id or self._free_id(called or "agent"), after, name, **fields)
        self._attach_agent(agent)
        return node

    def chain(self, first: Tool | Agent[Any], *rest: Tool | Agent[Any], after: After = ()) -> Node:
        """Tools and agents, each given the output of the one before. Returns the last."""
        node = self._call(first, after)
        for program in rest:
            node = self._call(program, node)
        return node

    def gate(
        self,
        id: str,
        prompt: str | None = None,
        *,
        after: After = (),
        schema: Json = _YES_OR_NO,
        timeout: float | timedelta | None = None,
        name: str | None = None,
    ) -> Node:
        """Wait for an answer, by default `{"approved": true}` or `{"approved": false}`."""
        fields = {"approval_schema": _schema(schema), "timeout_seconds": _seconds(timeout)}
        return self._add("gate", id, after, name, prompt=prompt, **fields)

    def delay(
        self, id: str, seconds: float | timedelta, *, after: After = (), name: str | None = None
    ) -> Node:
        """Wait, durably, and pass the value on."""
        return self._add("delay", id, after, name, seconds=_seconds(seconds))

    def branch(
        self,
        id: str,
        cases: Mapping[str, str | None] | Iterable[str],
        *,
        after: After = (),
        on: Ref | str | None = None,
        agent: Agent[Any] | str | None = None,
        name: str | None = None,
    ) -> Node:
        """Choose a case. Each has an expression, or none if it is for `agent` to choose."""
        expressions = cases if isinstance(cases, Mapping) else dict.fromkeys(cases)
        written = [
            {
                "name": case,
                "when": _tagged("model_decision" if text is None else "expression", text),
            }
            for case, text in expressions.items()
        ]
        fields = {} if agent is None else self._agent_field(agent)
        node = self._add("branch", id, after, name, cases=written, on=on and str(on), **fields)
        self._attach_agent(agent)
        return node

    def map(
        self,
        id: str,
        body: Body,
        *,
        over: Ref | str = incoming,
        after: After = (),
        input: Arguments | None = None,
        concurrency: int = 1,
        on_error: Literal["park", "collect"] | None = None,
        max_failures: int | None = None,
        budgets: Budgets | None = None,
        on_budget: Literal["park", "fail"] | None = None,
        output_schema: Json = None,
        name: str | None = None,
    ) -> Node:
        """Run `body` on each item of a list. `input` builds a tool's or agent's input."""
        node = self._add(
            "map",
            id,
            after,
            name,
            over=str(over),
            concurrency=concurrency,
            on_error=on_error,
            max_failures=max_failures,
            budgets=budgets and budgets.to_dict(),
            on_budget=on_budget,
            output_schema=_schema(output_schema),
        )
        self._give_body(body, input)
        return node

    def fold(
        self,
        id: str,
        body: Body,
        *,
        stop_when: str,
        max_iterations: int,
        after: After = (),
        input: Arguments | None = None,
        join: Literal["last", "all"] = "last",
        best_by: str | None = None,
        on_bound: Literal["join", "fail"] | None = None,
        accumulator_schema: Json = None,
        name: str | None = None,
    ) -> Node:
        """Run `body` on its own output until `stop_when` holds. `best_by` replaces `join`."""
        if best_by is not None and join != "last":
            raise InvalidValue(f"fold {quote(id)} takes `join` or `best_by`, not both")
        node = self._add(
            "fold",
            id,
            after,
            name,
            stop_when=stop_when,
            max_iterations=max_iterations,
            join=_tagged(join if best_by is None else "best_by", best_by),
            on_bound=on_bound,
            accumulator_schema=_schema(accumulator_schema),
        )
        self._give_body(body, input)
        return node

    def subgraph(self, *, concurrency: int | None = None) -> GraphBuilder:
        """A builder for a body whose nodes may read the nodes before its map or fold."""
        inner = GraphBuilder(concurrency=concurrency)
        inner._ids = self._ids  # An inner id must not hide an outer one.
        return inner

    def build(self) -> Graph:
        """The graph, with its agents and tools attached, or `InvalidGraph`."""
        attached: list[object] = []
        agent_nodes: list[_AgentNode] = []
        document = self._document(attached, agent_nodes)
        _name_twins(agent_nodes)
        tools: dict[str, Tool] = {}
        for tool in attached:
            if isinstance(tool, Tool) and tools.setdefault(tool.name, tool) is not tool:
                raise InvalidValue(f"the graph has two different tools named {quote(tool.name)}")
        return Graph.parse(document, attached={id(each): each for each in attached}.values())

    def _document(self, attached: list[object], agent_nodes: list[_AgentNode]) -> dict[str, Json]:
        attached += self._attached
        agent_nodes += self._agent_nodes
        for node in self._nodes:
            if inner := self._subgraphs.get(node["payload"]["id"]):
                node["payload"]["body"] = _tagged(
                    "subgraph", inner._document(attached, agent_nodes)
                )
        document = {"schema_version": 1, "nodes": self._nodes, "edges": self._edges}
        return document | present(concurrency=self._concurrency)

    def _add(self, kind: str, id: str, after: After, name: str | None, **fields: Json) -> Node:
        for way in [after] if isinstance(after, Node | Exit | str) else after:
            if not isinstance(way, Node | Exit):
                raise InvalidValue(f"`after` of {quote(id)} takes nodes of a builder, not {way!r}")
            way = Exit(way.id) if isinstance(way, Node) else way
            self._edges.append({"from": way.source, "to": id, "label": way.label})
        self._ids.setdefault(id, 1)
        self._nodes.append({"kind": kind, "payload": present(id=id, name=name, **fields)})
        return Node(Path((id,), quoted=id in ("input", "item")), id)

    def _call(
        self, program: Tool | Agent[Any], after: After, input: Arguments | None = None
    ) -> Node:
        if isinstance(program, Agent):
            return self.agent(program, after=after, input=input)
        return self.tool(program, after=after, input=input)

    def _give_body(self, body: Body, input: Arguments | None) -> None:
        """Set the body of the map or fold that was added last."""
        payload = self._nodes[-1]["payload"]
        if not isinstance(body, Graph | GraphBuilder):
            payload["body"] = _tagged("node", self._call(body, (), input).id)
        elif input is not None:
            raise InvalidValue(
                f"the body of {quote(payload['id'])} is a graph; give `input` to its nodes"
            )
        elif isinstance(body, Graph):
            payload["body"] = _tagged("subgraph", body.to_dict())
            self._attached += body.attached
            self._agent_nodes += _agent_nodes_of(payload["body"]["value"], body.attached)
        elif body is self:
            raise InvalidValue(
                f"the body of {quote(payload['id'])} is its own graph; use `subgraph()`"
            )
        else:
            self._subgraphs[payload["id"]] = body

    def _agent_field(self, agent: Agent[Any] | str) -> dict[str, Json]:
        if isinstance(agent, str):
            return {"agent_hash" if agent.startswith("sha256:") else "agent": agent}
        if not isinstance(agent, Agent):
            raise InvalidValue(f"{agent!r} is not an Agent, or the name or hash of one")
        return {"agent_hash": agent.hash}

    def _attach_agent(self, agent: Agent[Any] | str | None) -> None:
        """Note the agent of the node that was added last."""
        if isinstance(agent, Agent):
            self._attached.append(agent)
            self._agent_nodes.append((self._nodes[-1]["payload"], agent))

    def _free_id(self, wanted: str) -> str:
        id = wanted
        while id in self._ids:
            self._ids[wanted] += 1
            id = f"{wanted}_{self._ids[wanted]}"
        return id


def _name_twins(nodes: list[_AgentNode]) -> None:
    """Refer to agents by name where several share a hash but differ in tools or client."""
    first: dict[str, Agent[Any]] = {}
    shared = {a.hash for _, a in nodes if not first.setdefault(a.hash, a).runs_like(a)}
    for payload, agent in nodes:
        payload.pop("agent_hash", None)
        payload.pop("agent", None)
        by_name = agent.hash in shared and agent.name
        payload |= {"agent": agent.name} if by_name else {"agent_hash": agent.hash}


def _agent_nodes_of(document: dict[str, Json], attached: Iterable[object]) -> Iterator[_AgentNode]:
    """The nodes of a finished graph whose hash stands for just one of its attached agents."""
    agents = [each for each in attached if isinstance(each, Agent)]
    for step in Plan(document).all_steps() if agents else ():
        meant = [agent for agent in agents if agent.hash == step.spec.get("agent_hash")]
        if len(meant) == 1:
            yield step.spec, meant[0]


def _data_fields(input: Arguments | None, takes: Json, gives: Json) -> dict[str, Json]:
    arguments = {
        name: str(source) if isinstance(source, Ref) else source
        for name, source in (input or {}).items()
    }
    return {"input": arguments, "input_schema": _schema(takes), "output_schema": _schema(gives)}


def _tagged(kind: str, value: Json) -> dict[str, Json]:
    return present(kind=kind, value=value)


def _schema(schema: Json) -> Json:
    return schema if schema is None or isinstance(schema, Mapping | bool) else Typed(schema).schema


def _seconds(duration: float | timedelta | None) -> float | None:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
