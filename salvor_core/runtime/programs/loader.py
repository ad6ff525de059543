"""Programs: an agent, a graph or a flow, with all that it needs found before its first event.

A run's code comes from one of two places. What its caller passed is lent to that run alone (see
`loans`). Otherwise it is the catalog's, by the name and the hash that the run recorded. Either way
the run keeps its stored definitions and approval rules (see `definitions`).
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...context import CallFailed, RunCtx
from ...engine import EngineError, NodeError, UnknownTool, check_arguments
from ...engine.resolve import (
    agents_by_hash,
    attached_agents,
    attached_tools,
    either,
    find_agents,
    find_tools,
)
from ...engine.run import walk_graph
from ...graph import Graph
from ...journal import program_of
from ...log import Event, pack, present, unpack
from ...loop import AgentStopped, Dialogue, drive_loop
from ...specs import Agent, Budgets, Store, StoreError, Tool
from ...values import InvalidValue, Json, LimitExceeded, SalvorError, Typed, clone, masked, to_json
from ..bounded_cache import BoundedCache
from ..code.agent_definitions import (
    AgentUnavailable,
    approvals_of,
    could_succeed,
    describe_agent,
    restore_agent,
    with_approvals,
)
from ..code.flow import Flow
from ..code.namesakes import Part, distinguish, other_values, require_same_code
from ..plugins.catalog import Catalog, one_agent
from ..plugins.manager import Plugin
from .flow_approvals import flow_approvals
from .inputs import accept_input
from .loans import Loans, Target, output_type_of

_ATTACHED = Plugin("the graph")
_CHILD_DEFINITION = ("hash", "definition", "definitions", "approvals")


@dataclass
class Program:
    target: Target
    head_kind: str
    fields: dict[str, Json]  # What its head, or `ChildStarted`, says about it.
    documents: dict[str, Json] = field(default_factory=dict)
    agents: Mapping[str, Agent[Any]] = field(default_factory=dict)  # As its nodes name them.
    tools: Mapping[str, Tool] = field(default_factory=dict)
    lent: Target | None = None  # What a caller passed, unless the catalog has just that.

    @property
    def output_type(self) -> Typed[Any] | None:
        return output_type_of(self.target)

    def parts(self) -> Iterator[Part]:
        """Its code, piece by piece."""
        if isinstance(self.target, Graph):
            yield from ((f"agent {a.name or key}", a) for key, a in self.agents.items())
            yield from ((f"tool {name}", tool) for name, tool in self.tools.items())
        else:
            yield "flow" if isinstance(self.target, Flow) else "agent", self.target

    def check_input(self, input: Json) -> None:
        if isinstance(self.target, Graph):
            self.target.check_input(input)
            check_arguments(self.target.plan, self.tools)
        elif isinstance(self.target, Flow):
            self.target.arguments(input)

    async def run(self, ctx: RunCtx, input: Json, dialogue: Dialogue | None = None) -> None:
        """Drive a whole run, whose head is in the log already."""
        target = self.target
        if isinstance(target, Flow):
            input = await ctx.begin_flow(target.name, input)
            try:
                output = await target.run(ctx, input, ctx.before_upgrade)
            except NodeError as error:  # From a graph that it ran, on values that are recorded.
                await ctx.fail_run(str(error))
            await ctx.complete_run(output)
            return
        try:
            if isinstance(target, Graph):
                await walk_graph(ctx, target, target.hash, input, self.agents, self.tools)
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
        self.loans = Loans(store)
        self._catalog = catalog
        self._store = store
        self._saving: asyncio.Event | None = None
        # None of these caches holds a tool or a client.
        self._stored: BoundedCache[Json] = BoundedCache(1024)  # Documents known to be in the store.
        self._graphs: BoundedCache[Graph] = BoundedCache(
            256
        )  # By hash, and by what they were pinned from.
        self._outlines: BoundedCache[Agent[Any]] = BoundedCache(256)

    def prepare(self, target: object) -> Program:
        """A program for something passed by the caller, which needs no registering."""
        catalog = self._catalog
        if isinstance(target, str):
            program = self.prepare(catalog.find_program(target))
            program.lent = None
            return program
        if isinstance(target, Agent):
            program = _agent_program(target)
            registered = catalog.known_agent(target.name, target.hash) is target
        elif isinstance(target, Graph):
            program, registered = self._graph_program(target), not target.attached
        elif isinstance(target, Flow):
            program = _flow_program(target)
            registered = catalog.known_flow(target.name) is target
        else:
            raise InvalidValue(
                f"{type(target).__name__} cannot be run; pass an Agent, a Graph (from Graph.parse)"
                " or a function decorated with @flow"
            )
        program.lent = None if registered else target
        return program

    def head_fields(self, program: Program) -> dict[str, Json]:
        """What a new run records, with what tells passed code from its namesakes."""
        if program.lent is None:
            return program.fields
        return program.fields | present(code=distinguish(program.parts(), self._rivals))

    def lend(self, head: Event, target: object, *, replace: bool) -> None:
        """Have a recorded run go on with this code, which may be a newer version of its own."""
        if not isinstance(target, Agent | Graph | Flow):
            raise InvalidValue(f"{target!r} is not an agent, a graph or a flow")
        kind, key = program_of(head)
        name = key if kind == "flow" else head.payload.get("name")
        wanted = {"agent": Agent, "graph": Graph, "flow": Flow}[kind]
        by_hand = kind == "agent" and "definition" not in head.payload  # No name was recorded.
        if not isinstance(target, wanted) or (
            getattr(target, "name", None) != name and not by_hand
        ):
            own = f"the {kind} `{name}`" if name else f"an unnamed {kind}"
            raise InvalidValue(
                f"Run {head.run_id} is a run of {own}, not of {target!r}. Pass that."
            )
        self.loans.lend(head.run_id, target, replace=replace)

    def differs_from_run(self, head: Event, program: Program) -> str | None:
        """The variables by which this is known to be a namesake of a run's code, if any."""
        return other_values(head.payload.get("code"), [*program.parts()])

    def differs_from_turn(self, head: Event, program: Program) -> str | None:
        """The same for an agent that would follow a run up. Lending it to that run settles it."""
        agent = program.target
        assert isinstance(agent, Agent)
        is_namesake = agent.name is not None or agent.hash == head.payload["agent_def_hash"]
        if agent.name != head.payload.get("name") or not is_namesake:
            return None
        if (lent := self.loans.get(head.run_id, whole=False)) is agent:
            return None
        if "code" in head.payload or lent is not None or program.lent is None:
            return self.differs_from_run(head, program)
        # The run had registered code, or else passed code that was bound to nothing.
        own = distinguish(program.parts(), lambda _: [])
        registered = self._catalog.known_successors(agent.hash, describe_agent(agent)[1])
        found = [other_values(own, [("agent", rival)]) for rival in registered]
        return found[0] if found and all(found) else None

    async def is_same(self, head: Event, program: Program) -> bool:
        """Whether a run is of this program. A deploy may have changed a named agent's prompt."""
        recorded, fields = head.payload, program.fields
        if head.kind != program.head_kind:
            return False
        if isinstance(program.target, Agent):
            name = program.target.name
            same_hash = bool(recorded["agent_def_hash"] == program.target.hash)
            if "definition" not in recorded:  # Begun by hand, so no name was recorded.
                return same_hash
            return recorded.get("name") == name and (name is not None or same_hash)
        if isinstance(program.target, Flow):
            return bool(recorded["flow"] == fields["flow"])
        hashes = {recorded["graph_hash"], recorded.get("unpinned")}
        if not (fields["graph_hash"] in hashes or fields.get("unpinned", "") in hashes):
            return False
        names = {(await self._require(k))["name"] for k in recorded.get("definitions", {}).values()}
        attached = program.lent.attached if isinstance(program.lent, Graph) else ()
        agents = (*program.agents.values(), *(a for a in attached if isinstance(a, Agent)))
        return names <= {agent.name for agent in agents}

    def preflight(self, program: Program, budgets: Budgets | None = None) -> None:
        """Refuse now what would otherwise stop the run half way: a missing key, price or pool."""
        costed = budgets is not None and budgets.max_cost_usd is not None
        for agent in program.agents.values():
            self._check_agent(agent, costed)
        self._check_tools(program.tools, costed)

    async def save(self, documents: Mapping[str, Json]) -> None:
        if all(map(self._stored.get, documents)):
            return
        while self._saving is not None:  # Of many runs that start together, only the first writes.
            await self._saving.wait()
        if new := {k: v for k, v in documents.items() if self._stored.get(k) is None}:
            saved = self._saving = asyncio.Event()
            try:
                await self._store.put_documents({key: pack(value) for key, value in new.items()})
                for key, value in new.items():
                    self._stored.put(key, value)
            finally:
                self._saving = None
                saved.set()

    async def document(self, key: str) -> Json | None:
        if self._stored.get(key) is None and (found := await self._store.documents(key)).get(key):
            self._stored.put(key, unpack(found[key]))
        return self._stored.get(key)

    async def load(self, head: Event, *, with_code: bool = True) -> Program:
        """The program of a recorded run. Without code, an agent's can still be replayed."""
        kind, name = program_of(head)
        lent = self.loans.get(head.run_id, whole=with_code)
        if kind == "flow":
            program = _flow_program(
                lent if isinstance(lent, Flow) else self._catalog.find_flow(name)
            )
        else:
            program = await self._restore(name, head.payload, lent, with_code)
        if lent is None and with_code and "code" in head.payload:
            require_same_code(head, [*program.parts()])
        program.lent = lent
        return program

    def output_type(self, head: Event) -> Typed[Any] | None:
        if self.loans.knows(head.run_id):
            return self.loans.output_type(head.run_id)
        kind, key = program_of(head)
        if kind == "flow":
            return output_type_of(self._catalog.known_flow(key))
        return output_type_of(self._catalog.known_agent(head.payload.get("name"), key))

    def outline(self, agent: Agent[Any]) -> Agent[Any]:
        """The agent without its tools' code and its client, for whatever outlives its run."""
        key, document = describe_agent(agent)
        return self._outlines.get(key) or self._outlines.put(
            key, restore_agent(document, None, None)
        )

    async def run_child(self, ctx: RunCtx, target: object, input: object, live: bool) -> Any:
        """`ctx.run`. A child that has started goes on with the definition that was recorded."""
        try:
            if isinstance(target, str) and ctx.before_upgrade and self._catalog.flows_named(target):
                target = self._catalog.find_flow(target)  # Format 1 preferred it to an agent.
            program = self.prepare(target)
            if live:
                await self.save(program.documents)
        except SalvorError as error:  # None of this is recorded, so a flow must not catch it.
            raise ctx.stop(error) from None
        label, fields = _child_label(program)
        old = ctx.before_upgrade
        input = to_json(masked(input)) if old else accept_input(program.target, input)
        recorded = await ctx.child_started(label, input, **fields)
        input = clone(recorded["input"])  # It is equal, but its keys may be in another order.
        try:
            if any(recorded.get(name) != fields.get(name) for name in _CHILD_DEFINITION):
                own = program.lent or program.target
                program = await self._restore(recorded["hash"], recorded, own, live)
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
                    output = (await walk_graph(ctx, graph, graph.hash, input, agents, tools)).output
                case flow:
                    output = await flow.run(ctx, input, old)
        await ctx.child_finished(label)
        return output

    async def _restore(
        self, digest: str, recorded: Mapping[str, Json], own: Target | None, with_code: bool
    ) -> Program:
        """The recorded program with today's code: that of `own`, or else the catalog's."""
        if key := recorded.get("definition"):
            document, agent = await self._require(key), own if isinstance(own, Agent) else None
            agent = self._restore_agent(digest, document, agent, with_code)
            return Program(agent, "RunStarted", {}, agents={digest: agent})
        if "agent_def_hash" in recorded:  # Begun by hand, with no stored definition.
            if isinstance(own, Agent) and own.hash == digest:
                return _agent_program(own)
            return _agent_program(self._catalog.find_agent(digest))
        own = own if isinstance(own, Graph) else None
        graph = own if own and own.hash == digest else await self._stored_graph(digest)
        own, agents = own or graph, {}
        for reference, key in recorded.get("definitions", {}).items():
            document = await self._require(key)
            agent_hash = key.removeprefix("agent:").rpartition(":")[0]
            agent = _attached_successor(own, agent_hash, document)
            agents[reference] = self._restore_agent(agent_hash, document, agent, with_code)
        if not agents:  # It has none, or was begun by hand.
            agents = find_agents(graph, either(attached_agents(own), self._catalog.find_agent))
        tools = find_tools(graph, either(attached_tools(own).get, self._catalog.find_tool))
        tools = with_approvals(tools, recorded.get("approvals", {}))
        return Program(graph, "GraphRunStarted", {}, agents=agents, tools=tools)

    def _restore_agent(
        self, agent_hash: str, document: Json, own: Agent[Any] | None, with_code: bool
    ) -> Agent[Any]:
        catalog, name = self._catalog, document["name"]
        if not with_code:
            return restore_agent(document, own or catalog.known_agent(name, agent_hash), None)
        successor = own or catalog.successor(agent_hash, document)
        agent = f"Agent {name} ({agent_hash})" if name else f"Agent {agent_hash}"
        remedy = (
            "Give the runtime that agent, or a newer one of the same name; on the command line,"
            " with --agent. For this run alone, pass it to runtime.lend."
        )
        if successor is None and document["own_client"] and catalog.client is None:
            # Its own client may point anywhere, so its prompts must not go to a default provider.
            raise AgentUnavailable(
                f"{agent} has a client of its own, or an [llm] table, which is not stored."
                f" {remedy}{catalog.plugins.failure_note()}"
            )
        try:
            return restore_agent(document, successor, partial(catalog.find_tool_for, name))
        except UnknownTool as error:
            if successor is None:
                error.args = (f"{agent} is not known here. {remedy} {error}",)
            raise

    def _rivals(self, code: object) -> list[object]:
        """The registered code that a run would get in place of this, once its loan was gone."""
        catalog = self._catalog
        if isinstance(code, Flow):
            return [*catalog.flows_named(code.name)]
        if isinstance(code, Tool):
            return [*catalog.known_tools(code.name)]
        assert isinstance(code, Agent)
        if agents := catalog.known_successors(code.hash, describe_agent(code)[1]):
            return [*agents]
        # With no successor, its tools are found by name.
        return [{name: tool} for name in code.tools for tool in catalog.known_tools(name, code)]

    async def _require(self, key: str) -> Json:
        if (document := await self.document(key)) is None:
            raise StoreError(f"The store does not hold {key}, which this run needs.")
        return document

    async def _stored_graph(self, digest: str) -> Graph:
        return self._graphs.get(digest) or self._graphs.put(
            digest, Graph.load(await self._require(f"graph:{digest}"))
        )

    def _graph_program(self, graph: Graph) -> Program:
        catalog, pinned = self._catalog, graph
        agents = find_agents(graph, either(attached_agents(graph), catalog.find_agent))
        tools = find_tools(graph, either(attached_tools(graph).get, catalog.find_tool))
        # Where one hash stands for agents that differ, only their names tell them apart.
        if graph.agent_names and (by_hash := agents_by_hash(agents)):
            pinned, agents = self._pin(graph, agents), by_hash
        if not pinned.attached:
            self._graphs.put(pinned.hash, pinned)
        described = {reference: describe_agent(agent) for reference, agent in agents.items()}
        fields = present(
            graph_hash=pinned.hash,
            definitions={reference: key for reference, (key, _) in described.items()} or None,
            unpinned=None if pinned is graph else graph.hash,
            approvals=approvals_of(tools),
        )
        documents = dict(described.values())
        if self._stored.get(key := f"graph:{pinned.hash}") is None:
            documents[key] = pinned.to_dict()
        return Program(pinned, "GraphRunStarted", fields, documents, agents, tools)

    def _pin(self, graph: Graph, agents: Mapping[str, Agent[Any]]) -> Graph:
        key = graph.hash, *(agents[name].hash for name in graph.agent_names)
        if (pinned := self._graphs.get(key)) is None:
            pinned = self._graphs.put(key, graph.pin(lambda name: agents[name].hash))
            pinned.attached = ()
        return pinned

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


def _flow_program(flow: Flow[Any]) -> Program:
    return Program(flow, "FlowRunStarted", present(flow=flow.name, approvals=flow_approvals(flow)))


def _attached_successor(graph: Graph, agent_hash: str, document: Json) -> Agent[Any] | None:
    agents = [each for each in graph.attached if isinstance(each, Agent)]
    found = [a for a in agents if a.hash == agent_hash and a.name == document["name"]]
    found = found or [agent for agent in agents if could_succeed(agent, document)]
    if len(found) > 1 and not (document["own_client"] or document["definition"]["tools"]):
        return None  # It needs no code.
    return one_agent([(_ATTACHED, agent) for agent in found], document["name"] or agent_hash)


def _child_label(program: Program) -> tuple[str, dict[str, Json]]:
    """What a replay compares, and the definition, which a deploy may change."""
    fields = program.fields
    match program.target:
        case Agent() as agent:
            recorded = {"hash": agent.hash, "definition": fields["definition"]}
            return f"agent {agent.name}" if agent.name else "agent", recorded
        case Graph() as graph:
            recorded = {"hash": graph.hash, "definitions": fields.get("definitions", {})}
            return "graph", recorded | present(approvals=fields.get("approvals"))
        case flow:
            return f"flow {flow.name}", {}
