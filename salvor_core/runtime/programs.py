"""Programs: an agent, a graph or a flow, with all that it needs found before its first event."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ..context import CallFailed, RunCtx
from ..context.summary import program_of
from ..engine import EngineError, resolve_graph, run_graph
from ..engine.resolve import attached_agents, attached_tools
from ..graph import Graph
from ..log import Event, pack, present, unpack
from ..loop import AgentStopped, Dialogue, drive_loop
from ..specs import Agent, Budgets, Store, StoreError, Tool
from ..values import InvalidValue, Json, LimitExceeded, SalvorError, Typed, to_json
from .catalog import Catalog
from .definitions import AgentUnavailable, describe_agent, restore_agent
from .flows import Flow

V = TypeVar("V")


class Recent(Generic[V]):
    """A mapping that forgets its oldest entries."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._items: OrderedDict[object, V] = OrderedDict()

    def get(self, key: object) -> V | None:
        return self._items.get(key)

    def put(self, key: object, value: V) -> V:
        self._items[key] = value
        self._items.move_to_end(key)
        if len(self._items) > self._size:
            self._items.popitem(last=False)
        return value


@dataclass
class Program:
    target: Agent[Any] | Graph | Flow[Any]
    head_kind: str
    fields: dict[str, Json]  # What its head, or `ChildStarted`, says about it.
    documents: dict[str, Json] = field(default_factory=dict)
    agents: Mapping[str, Agent[Any]] = field(default_factory=dict)  # By hash.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    source: object = None  # What the caller passed, kept alive because its id is a cache key.

    @property
    def output_type(self) -> Typed[Any] | None:
        if isinstance(self.target, Flow):
            return self.target.output_type()
        return self.target.output if isinstance(self.target, Agent) else None

    def check_input(self, input: Json) -> None:
        if isinstance(self.target, Graph):
            self.target.check_input(input)
        elif isinstance(self.target, Flow):
            self.target.arguments(input)

    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        """Drive a whole run, whose head is in the log already."""
        target = self.target
        if isinstance(target, Flow):
            input = await ctx.begin_flow(target.name, input)
            await ctx.complete_run(await target(ctx, *target.arguments(input)))
            return
        try:
            if isinstance(target, Graph):
                await run_graph(ctx, target, input, agents=self.agents, tools=self.tools)
                return
            async with ctx.batch():
                input = await ctx.begin(target.hash, input)
                await ctx.complete_run(await (dialogue or Dialogue(target)).ask(ctx, input))
        except EngineError as error:
            if not error.permanent:
                raise
            await ctx.fail_run(str(error))
        except LimitExceeded as error:  # Recorded values add up to it, so it would never pass.
            await ctx.fail_run(str(error))
        except CallFailed as error:
            gave_up = isinstance(target, Agent) and isinstance(error, AgentStopped)
            if not gave_up and error.event is not None and error.event.seq == ctx.place[1]:
                raise  # Nothing came after the call, so the run can park and make it again.
            await ctx.fail_run(str(error))


class Programs:
    def __init__(self, catalog: Catalog, store: Store) -> None:
        self._catalog = catalog
        self._store = store
        self._prepared: Recent[Program] = Recent(1024)  # By the id of what was passed.
        self._known: Recent[Program] = Recent(100_000)  # By run id, and by hash or flow name.
        self._stored: Recent[Json] = Recent(1024)  # Documents known to be in the store.

    def prepare(self, target: object) -> Program:
        """A program for something passed by the caller, which needs no registering."""
        if isinstance(target, str):
            known = any(flow.name == target for _, flow in self._catalog.flows())
            target = (self._catalog.find_flow if known else self._catalog.find_agent)(target)
        if program := self._prepared.get(id(target)):
            return program
        if isinstance(target, Agent):
            program = _agent_program(target)
        elif isinstance(target, Graph):
            program = self._graph_program(target, {})
        elif isinstance(target, Flow):
            program = Program(target, "FlowRunStarted", {"flow": target.name})
        else:
            raise InvalidValue(
                f"{type(target).__name__} cannot be run; pass an Agent, a Graph (from Graph.parse)"
                " or a function decorated with @flow"
            )
        program.source = target
        return self._prepared.put(id(target), program)

    def remember(self, head: Event, program: Program) -> None:
        self._known.put(head.run_id, program)
        self.offer(head, program)

    def offer(self, head: Event, program: Program) -> None:
        """Let a program stand in for the recorded one, which it may be a newer version of."""
        self._known.put(program_of(head), program)

    def preflight(self, program: Program, budgets: Budgets | None = None) -> None:
        """Refuse now what would otherwise stop the run half way: a missing key, price or pool."""
        costed = budgets is not None and budgets.max_cost_usd is not None
        for agent in program.agents.values():
            self._check_agent(agent, costed)
        self._check_tools(program.tools, costed)

    async def save(self, documents: Mapping[str, Json]) -> None:
        new = {k: v for k, v in documents.items() if self._stored.get(k) is None}
        if new:
            await self._store.put_documents({key: pack(value) for key, value in new.items()})
            for key, value in new.items():
                self._stored.put(key, value)

    async def document(self, key: str) -> Json | None:
        if self._stored.get(key) is None and (found := await self._store.documents(key)).get(key):
            self._stored.put(key, unpack(found[key]))
        return self._stored.get(key)

    async def load(self, head: Event, *, with_code: bool = True) -> Program:
        """The program of a recorded run. Without code, an agent's can still be replayed."""
        kind, name = program_of(head)
        if known := self._known.get(head.run_id):
            return known
        like = self._known.get((kind, name))
        if kind == "flow":
            return like or self.prepare(self._catalog.find_flow(name))
        return await self._restore(name, head.payload, like, with_code)

    def output_type(self, head: Event) -> Typed[Any] | None:
        kind, name = program_of(head)
        if program := self._known.get(head.run_id) or self._known.get((kind, name)):
            return program.output_type
        if kind == "flow":
            flow = self._catalog.given_flow(name)
            return flow.output_type() if flow else None
        agent = self._catalog.given_agent(name) if kind == "agent" else None
        return agent.output if agent else None

    async def run_child(self, ctx: RunCtx, target: object, input: object, live: bool) -> Any:
        """`ctx.run`. A child that has started goes on with the definition that was recorded."""
        input = to_json(input)
        try:
            program = self.prepare(target)
            if live:
                await self.save(program.documents)
        except SalvorError as error:  # None of this is recorded, so a flow must not catch it.
            raise ctx.stop(error) from None
        label, fields = _child_label(program)
        recorded = await ctx.child_started(label, input, **fields)
        try:
            if any(recorded.get(name) != value for name, value in fields.items()):
                program = await self._restore(recorded["hash"], recorded, program, live)
            if live and not ctx.replaying:
                self.preflight(program)
        except SalvorError as error:
            raise ctx.stop(error) from None
        with ctx.scope(label):
            match program.target:
                case Agent() as agent:
                    output = await drive_loop(ctx, agent, input)
                case Graph() as graph:
                    agents, tools = program.agents, program.tools
                    output = (await run_graph(ctx, graph, input, agents=agents, tools=tools)).output
                case flow:
                    output = await flow(ctx, *flow.arguments(input))
        await ctx.child_finished(label)
        return output

    async def _restore(
        self, digest: str, recorded: Mapping[str, Json], like: Program | None, with_code: bool
    ) -> Program:
        if key := recorded.get("definition"):
            own = like.target if like and isinstance(like.target, Agent) else None
            return _agent_program(await self._restore_agent(digest, key, own, with_code))
        if "agent_def_hash" in recorded:  # Begun by hand, with no stored definition.
            return _agent_program(self._catalog.find_agent(digest))
        wanted = digest, recorded.get("definitions")
        if like and (like.fields.get("graph_hash"), like.fields.get("definitions")) == wanted:
            return like
        graph = Graph.load(await self._require(f"graph:{digest}"))
        graph.attached = like.target.attached if like and isinstance(like.target, Graph) else ()
        agents = {}
        for agent_hash, key in recorded.get("definitions", {}).items():
            name = (await self._require(key))["name"]
            peers = like.agents.values() if like else ()
            own = next(
                (a for a in peers if a.hash == agent_hash or (name and a.name == name)), None
            )
            agents[agent_hash] = await self._restore_agent(agent_hash, key, own, with_code)
        return self._graph_program(graph, agents)

    async def _restore_agent(
        self, agent_hash: str, key: str, own: Agent[Any] | None, with_code: bool
    ) -> Agent[Any]:
        document = await self._require(key)
        if not with_code:
            return restore_agent(document, own, None)
        successor = own or self._successor(agent_hash, document)
        if successor is None and document["own_client"] and self._catalog.client is None:
            # Its own client may point anywhere, so its prompts must not go to a default provider.
            raise AgentUnavailable(
                f"Agent {document['name'] or ''} ({agent_hash}) has a client of its own, or an"
                " [llm] table, which is not stored. Give the runtime that agent, or a newer one of"
                " the same name; on the command line, with --agent."
                + self._catalog.plugins.trouble()
            )
        return restore_agent(document, successor, self._catalog.find_tool)

    def _successor(self, agent_hash: str, document: Json) -> Agent[Any] | None:
        catalog, definition = self._catalog, document["definition"]
        if agent := catalog.lookup_agent(agent_hash):
            return agent
        if document["name"] is not None:
            return catalog.lookup_agent(document["name"])
        tools = {tool["name"] for tool in definition["tools"]}
        alike = [
            agent
            for _, agent in catalog.agents()
            if agent.name is None
            and agent.model == definition["model"]
            and tools <= set(agent.tools)
        ]
        return alike[0] if len(alike) == 1 else None

    async def _require(self, key: str) -> Json:
        if (document := await self.document(key)) is None:
            raise StoreError(f"The store does not hold {key}, which this run needs.")
        return document

    def _graph_program(self, graph: Graph, stored: Mapping[str, Agent[Any]]) -> Program:
        catalog = self._catalog
        own_agents, own_tools = attached_agents(graph), attached_tools(graph)
        pinned, agents, tools = resolve_graph(
            graph,
            lambda key: stored.get(key) or own_agents.get(key) or catalog.find_agent(key),
            lambda name: own_tools.get(name) or catalog.find_tool(name),
        )
        described = {agent_hash: describe_agent(agent) for agent_hash, agent in agents.items()}
        fields = present(
            graph_hash=pinned.hash,
            definitions={agent_hash: key for agent_hash, (key, _) in described.items()} or None,
            unpinned=None if pinned is graph else graph.hash,
        )
        documents = dict(described.values())
        if self._stored.get(key := f"graph:{pinned.hash}") is None:
            documents[key] = pinned.to_dict()
        return Program(pinned, "GraphRunStarted", fields, documents, agents, tools)

    def _check_agent(self, agent: Agent[Any], costed: bool) -> None:
        costed = costed or agent.budgets.max_cost_usd is not None
        self._catalog.check_model(agent, costed)
        self._check_tools(agent.tools, costed)

    def _check_tools(self, tools: Mapping[str, Tool], costed: bool) -> None:
        for tool in tools.values():
            self._catalog.check_tool(tool)
            if tool.agent is not None:
                self._check_agent(tool.agent, costed)


def _agent_program(agent: Agent[Any]) -> Program:
    key, document = describe_agent(agent)
    fields = present(agent_def_hash=agent.hash, name=agent.name, definition=key)
    return Program(agent, "RunStarted", fields, {key: document}, {agent.hash: agent})


def _child_label(program: Program) -> tuple[str, dict[str, Json]]:
    """What a replay compares, and the definition, which a deploy may change."""
    fields = program.fields
    match program.target:
        case Agent() as agent:
            recorded = {"hash": agent.hash, "definition": fields["definition"]}
            return f"agent {agent.name}" if agent.name else "agent", recorded
        case Graph() as graph:
            recorded = {"hash": graph.hash, "definitions": fields.get("definitions", {})}
            return "graph", recorded
        case flow:
            return f"flow {flow.name}", {}
