"""Finding the code of a run, and keeping its definitions in the store.

A run's code comes from one of two places. Code that the caller passed is lent to that run alone
(see `loans`). Otherwise it is looked up in the catalog, by the name and the hash that the run
recorded. Either way, the run keeps the prompts and approval rules that it started with (see
`code.agent_definitions`).
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ...context import RunCtx
from ...engine import UnknownTool
from ...engine.resolve import agents_by_hash, graph_agents, graph_tools
from ...graph import Graph
from ...journal import program_of
from ...log import Head, kinds, pack, present, unpack
from ...specs import Agent, Budgets, ConfigError, Store, StoreError, Tool
from ...values import InvalidValue, Json, SalvorError, Typed, clone, masked, printable, to_json
from ..bounded_cache import BoundedCache
from ..code.agent_definitions import (
    AgentUnavailable,
    approvals_of,
    could_succeed,
    describe_agent,
    is_stored,
    restore_agent,
    unstored_part,
    with_approvals,
)
from ..code.flow import Flow
from ..code.namesakes import distinguish, other_values, require_same_code
from ..plugins.catalog import Catalog, one_agent
from ..plugins.manager import Plugin
from .handoffs import agents_in_reach
from .inputs import accept_input
from .loans import Loans
from .program import AgentProgram, FlowProgram, GraphProgram, Program, Target, output_type_of

_ATTACHED = Plugin("the graph")
_CHILD_DEFINITION = ("hash", "definition", "definitions", "approvals")

logger = logging.getLogger("salvor")


class Programs:
    """Makes the `Program` of a new run from what a caller passed, or of an old one from its log."""

    def __init__(self, catalog: Catalog, store: Store) -> None:
        self.loans = Loans(store)
        self._catalog = catalog
        self._store = store
        self._warned: set[str] = set()
        self._saving: asyncio.Event | None = None
        # These caches hold no tool and no client, so they keep nobody's credentials alive.
        self._stored = BoundedCache[Json](1024)  # Documents that are known to be in the store.
        self._graphs = BoundedCache[Graph](256)  # By hash, and by what they were pinned from.

    def prepare(self, target: object) -> Program:
        """The program for a new run: of a registered name, or of code that need not be."""
        catalog = self._catalog
        if isinstance(target, str):
            program = self.prepare(catalog.find_program(target))
            program.lent = None
            return program
        if isinstance(target, Graph):
            program, registered = self._prepare_graph(target), not target.attached
        elif isinstance(target, Agent):
            program = AgentProgram.of(target)
            registered = catalog.known_agent(target.name, target.hash) is target
        elif isinstance(target, Flow):
            program, registered = FlowProgram.of(target), catalog.known_flow(target.name) is target
        else:
            raise InvalidValue(
                f"{type(target).__name__} cannot be run; pass an Agent, a Graph (from Graph.parse)"
                " or a function decorated with @flow"
            )
        program.lent = None if registered else target
        return program

    def head_fields(self, program: Program) -> dict[str, Json]:
        """What a new run records. For passed code, that includes how to recognise it again."""
        if program.lent is None:
            return program.fields
        return program.fields | present(code=distinguish(program.parts(), self._rivals))

    def lend(self, head: Head, target: object, *, replace: bool) -> None:
        """Have a recorded run go on with this code, which may be a newer version of its own."""
        if not isinstance(target, Agent | Graph | Flow):
            raise InvalidValue(f"{target!r} is not an agent, a graph or a flow")
        kind, key = program_of(head)
        name = key if kind == "flow" else head.payload.get("name")
        wanted = {"agent": Agent, "graph": Graph, "flow": Flow}[kind]
        by_hand = kind == "agent" and "definition" not in head.payload  # No name was recorded.
        if not (isinstance(target, wanted) and (by_hand or getattr(target, "name", None) == name)):
            own = f"the {kind} `{name}`" if name else f"an unnamed {kind}"
            raise InvalidValue(
                f"Run {head.run_id} is a run of {own}, not of {target!r}. Pass that."
            )
        self.loans.lend(head.run_id, target, replace=replace)

    def differs_from_run(self, head: Head, program: Program) -> str | None:
        """The variables in which this code is known to differ from the run's own, if any."""
        return other_values(head.payload.get("code"), program.parts())

    def differs_from_turn(self, head: Head, program: Program) -> str | None:
        """Like `differs_from_run`, for an agent that would continue the run's conversation.

        An agent with another name is a deliberate handover, and so is one that was lent to the run.
        """
        agent = program.target
        assert isinstance(agent, Agent) and head.kind == "RunStarted"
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

    async def is_same(self, head: Head, program: Program) -> bool:
        """Whether a recorded run is a run of this program."""
        return await program.is_program_of(head, self._require)

    def preflight(self, program: Program, budgets: Budgets | None = None) -> None:
        """Refuse now what would otherwise stop the run half way: a missing key, price or pool."""
        costed = budgets is not None and budgets.max_cost_usd is not None
        self._check(program.agents.values(), program.tools.values(), costed, set())

    async def save(self, documents: Mapping[str, Json]) -> None:
        """Put these documents in the store, unless they are known to be there."""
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

    async def load(self, head: Head, *, with_code: bool = True) -> Program:
        """The program of a recorded run. An agent can be replayed even without its code."""
        lent = self.loans.get(head.run_id, whole=with_code)
        program: Program
        if head.kind == "FlowRunStarted":
            flow = lent if isinstance(lent, Flow) else self._catalog.find_flow(head.payload["flow"])
            program = FlowProgram.of(flow)
        elif head.kind == "RunStarted":
            digest, key = head.payload["agent_def_hash"], head.payload.get("definition")
            program = await self._load_agent(digest, key, lent, with_code)
        else:
            kept = head.payload.get("definitions", {}), head.payload.get("approvals", {})
            program = await self._load_graph(head.payload["graph_hash"], *kept, lent, with_code)
        if lent is None and with_code and "code" in head.payload:
            require_same_code(head, program.parts())
        program.lent = lent
        return program

    def warn_of_long_replays(self, head: Head, events: int) -> None:
        if (name := program_of(head)[1]) not in self._warned:
            self._warned.add(name)
            logger.warning(
                "Flow `%s` replays %d events each time that run %s goes on, and that grows with its"
                " age. Have its loop call `await ctx.continue_as_new(state)` now and then.",
                *(printable(name), events, head.run_id),
            )

    def output_type(self, head: Head) -> Typed[Any] | None:
        """The type of a run's output, if its code is at hand and declares one."""
        if self.loans.knows(head.run_id):
            return self.loans.output_type(head.run_id)
        if head.kind == "RunStarted":
            name, digest = head.payload.get("name"), head.payload["agent_def_hash"]
            return output_type_of(self._catalog.known_agent(name, digest))
        if head.kind == "FlowRunStarted":
            return output_type_of(self._catalog.known_flow(head.payload["flow"]))
        return None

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
        label, fields = program.as_child()
        old = ctx.before_upgrade
        input = to_json(masked(input)) if old else accept_input(program.target, input)
        recorded = await ctx.child_started(label, input, **fields)
        input = clone(recorded["input"])  # It is equal, but its keys may be in another order.
        try:
            if any(recorded.get(name) != fields.get(name) for name in _CHILD_DEFINITION):
                own = program.lent or program.target
                if key := recorded.get("definition"):
                    program = await self._load_agent(recorded["hash"], key, own, live)
                else:
                    kept = recorded.get("definitions", {}), recorded.get("approvals", {})
                    program = await self._load_graph(recorded["hash"], *kept, own, live)
            if live and not ctx.replaying:
                self.preflight(program)
        except SalvorError as error:
            raise ctx.stop(error) from None
        with ctx.scope(label):
            output = await program.run_as_child(ctx, input, old)
        await ctx.child_finished(label)
        return output

    async def hand_off(
        self,
        ctx: RunCtx,
        first: Agent[Any],
        target: Agent[Any] | str | None,
        required: bool,
        live: bool,
    ) -> Agent[Any] | None:
        """`ctx.hand_off`. Once it is recorded, the agent keeps the definition that it had then."""

        def resolve(wanted: Agent[Any] | str | None) -> Agent[Any] | None:
            return self.in_reach(first, live).get(wanted) if isinstance(wanted, str) else wanted

        async def find() -> dict[str, Json] | None:
            if (today := resolve(target)) is None and not required:
                return None
            program = AgentProgram.of(today or self._catalog.find_agent(str(target)))
            await self.save(program.documents)
            fields = program.fields
            return {
                "agent": fields["name"],
                "hash": program.target.hash,
                "definition": fields["definition"],
            }

        try:
            if (handed := await ctx.decide(kinds.HandedOff, find)) is None:
                return None
            today = resolve(target or handed["agent"])
            program = await self._load_agent(handed["hash"], handed["definition"], today, live)
        except SalvorError as error:  # What is installed is not recorded, so it cannot be caught.
            raise ctx.stop(error) from None
        assert isinstance(program.target, Agent)
        return program.target

    def in_reach(self, first: Agent[Any], look_up: bool = True) -> dict[str | None, Agent[Any]]:
        """The agents that a conversation may be handed to, by name."""
        return agents_in_reach(first, self._catalog.lookup_agent if look_up else lambda _: None)

    async def _load_agent(
        self, digest: str, key: str | None, own: Target | None, with_code: bool
    ) -> Program:
        """The agent stored under `key`, with today's code: that of `own`, or else the catalog's."""
        agent = own if isinstance(own, Agent) else None
        if not key:  # The run was begun by hand, so no definition was stored.
            agent = agent if agent and agent.hash == digest else self._catalog.find_agent(digest)
            return AgentProgram.of(agent)
        restored = self._restore_agent(digest, await self._require(key), agent, with_code)
        if agent is not None and with_code:
            restored.today = agent.today  # It was passed for this very run, so it needs no name.
        return AgentProgram(restored, agents={digest: restored})

    async def _load_graph(
        self,
        digest: str,
        definitions: Mapping[str, str],
        approvals: Mapping[str, str],
        own: Target | None,
        with_code: bool,
    ) -> Program:
        """The stored graph, with today's code: what is attached to `own`, or else the catalog's."""
        own = own if isinstance(own, Graph) else None
        graph = own if own and own.hash == digest else await self._stored_graph(digest)
        own, agents = own or graph, {}
        for reference, key in definitions.items():
            document = await self._require(key)
            agent_hash = key.removeprefix("agent:").rpartition(":")[0]
            agent = _attached_successor(own, agent_hash, document)
            agents[reference] = self._restore_agent(agent_hash, document, agent, with_code)
        # A run that was begun by hand has no stored definitions.
        agents = agents or graph_agents(graph, own, self._catalog.find_agent)
        tools = graph_tools(graph, own, self._catalog.find_tool)
        return GraphProgram(graph, agents=agents, tools=with_approvals(tools, approvals))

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
        # Its own client may point anywhere, so its prompts must not go to a default provider.
        lacks = None if successor else unstored_part(document)
        if lacks == "client" and catalog.client is not None:
            lacks = "instructions" if "instructions" in document else None
        if lacks is not None:
            what = (
                "a client of its own, or an [llm] table"
                if lacks == "client"
                else "an instructions function"
            )
            raise AgentUnavailable(
                f"{agent} has {what}, which is not stored. {remedy}{catalog.plugins.failure_note()}"
            )
        try:
            restored = restore_agent(document, successor, partial(catalog.find_tool_for, name))
        except UnknownTool as error:
            if successor is None:
                error.args = (f"{agent} is not known here. {remedy} {error}",)
            raise
        if restored is not successor and (name is None or (not own and catalog.is_ambiguous(name))):
            restored.today = None
        return restored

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
        graph = self._graphs.get(digest)
        return graph or self._graphs.put(digest, Graph.load(await self._require(f"graph:{digest}")))

    def _prepare_graph(self, graph: Graph) -> Program:
        pinned, agents = graph, graph_agents(graph, graph, self._catalog.find_agent)
        tools = graph_tools(graph, graph, self._catalog.find_tool)
        # Names are replaced by hashes, unless one hash would stand for agents that differ.
        if graph.agent_names and (by_hash := agents_by_hash(agents)):
            pinned, agents = self._pin(graph, agents), by_hash
        if not pinned.attached:
            self._graphs.put(pinned.hash, pinned)
        documents, definitions = {}, {}
        for reference, agent in agents.items():
            key, document = describe_agent(agent)
            definitions[reference], documents[key] = key, document
        if self._stored.get(key := f"graph:{pinned.hash}") is None:
            documents[key] = pinned.document
        fields = present(
            graph_hash=pinned.hash,
            definitions=definitions or None,
            unpinned=None if pinned is graph else graph.hash,
            approvals=approvals_of(tools),
        )
        return GraphProgram(pinned, fields, documents, agents, tools)

    def _pin(self, graph: Graph, agents: Mapping[str, Agent[Any]]) -> Graph:
        key = graph.hash, *(agents[name].hash for name in graph.agent_names)
        if (pinned := self._graphs.get(key)) is None:
            pinned = self._graphs.put(key, graph.pin(lambda name: agents[name].hash))
            pinned.attached = ()
        return pinned

    def _check(
        self, agents: Iterable[Agent[Any]], tools: Iterable[Tool], costed: bool, seen: set[object]
    ) -> None:
        for first in agents:
            if (id(first), costed) in seen:  # Names can make a circle.
                continue
            seen.add((id(first), costed))
            needs_price, reach = (
                costed or first.budgets.max_cost_usd is not None,
                self.in_reach(first),
            )
            for agent in reach.values():
                priced = needs_price or agent.budgets.max_cost_usd is not None
                self._check_models(agent, priced)
                for tool in agent.tools.values():
                    if tool.hands_off_to is None:
                        self._check((), [tool], priced, seen)
                    elif tool.hands_off_to not in reach and not is_stored(tool):
                        self._catalog.find_agent(tool.hands_off_to)
        for tool in tools:
            self._catalog.check_tool(tool)
            if tool.agent is not None:
                self._check([tool.agent], (), costed, seen)

    def _check_models(self, agent: Agent[Any], costed: bool) -> None:
        try:
            self._catalog.check_model(agent.choice, costed)
        except ConfigError:
            if agent.today is None or agent.today == agent.choice:
                raise
            self._catalog.check_model(agent.today, costed)  # The run may have taken that up.
        if agent.fallback is not None and (fallback := agent.fallback_choice):
            self._catalog.check_model(fallback, costed)


def _attached_successor(graph: Graph, agent_hash: str, document: Json) -> Agent[Any] | None:
    """The agent attached to this graph that is the stored one, or a newer version of it."""
    agents = [each for each in graph.attached if isinstance(each, Agent)]
    found = [a for a in agents if a.hash == agent_hash and a.name == document["name"]]
    found = found or [agent for agent in agents if could_succeed(agent, document)]
    if len(found) > 1 and not (document["own_client"] or document["definition"]["tools"]):
        return None  # It needs no code.
    return one_agent([(_ATTACHED, agent) for agent in found], document["name"] or agent_hash)
