"""What a runtime can run with: tools, agents, flows, model clients, prices and stores.

Objects given to `Runtime.open` win over installed ones, and both win over agents that were posted
to a server. If two of the same rank fit, the lookup is refused and names both. Each plugin hook is
called when its answer is first needed.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ...context import prices_with
from ...engine import AgentHashMismatch, UnknownAgent, UnknownTool
from ...specs import Agent, ConfigError, ModelChoice, ModelClient, Prices, Store, Tool
from ...values import InvalidValue, Json, SalvorError, brief, brief_json
from ..code.agent_definitions import could_succeed
from ..code.flow import Flow
from ..code.namesakes import distinguish, other_values
from .clients import UsedClients
from .manager import Plugin, PluginClash, Plugins, only, require_started

T = TypeVar("T", Tool, Flow[Any])
Offers = dict[str, list[tuple[Plugin, T]]]
AgentOffers = list[tuple[Plugin, Agent[Any]]]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_GIVEN = Plugin("Runtime.open")
_POSTED = Plugin("POST /v1/agents")

logger = logging.getLogger("salvor")


class UnknownFlow(SalvorError):
    """No flow with this name was given or installed."""

    code = "unknown_flow"


class Catalog:
    """Finds a runtime's tools, agents and flows, and its clients and prices by model string."""

    def __init__(self, plugins: Plugins, client: ModelClient | None = None) -> None:
        self.plugins = plugins
        self.client = client
        self._given_tools: dict[str, Tool] = {}
        self._given_agents: AgentOffers = []
        self._posted_agents: AgentOffers = []  # Oldest first.
        self._given_flows: dict[str, Flow[Any]] = {}
        self._clients: dict[str, ModelClient] = {}
        self.used_clients = UsedClients()
        self._prices: dict[str, Prices | None] = {}
        self._warned: set[tuple[str, str]] = set()

    def add(self, *things: Tool | Agent[Any] | Flow[Any]) -> None:
        """Make more tools, agents and flows known, as if they were given to `Runtime.open`."""
        for thing in things:
            if isinstance(thing, Agent):
                _ = thing.hash  # Its tools' schemas are built here, which can fail.
                if all(agent is not thing for _, agent in self._given_agents):
                    self._given_agents = [*self._given_agents, (_GIVEN, thing)]
            elif isinstance(thing, Tool | Flow):
                given: Any = self._given_tools if isinstance(thing, Tool) else self._given_flows
                if given.setdefault(thing.name, thing) is not thing:
                    raise InvalidValue(f"two different things named `{thing.name}` were given")
            else:
                raise InvalidValue(
                    f"{thing!r} is not a tool, agent or flow; is a decorator missing?"
                )

    def add_posted(self, agent: Agent[Any]) -> None:
        """Add an agent that a server's client sent. It replaces posted agents of the same name."""
        key = agent.name, agent.hash
        others = [o for o in self._posted_agents if (o[1].name, o[1].hash) != key]
        self._posted_agents = [*others, (_POSTED, agent)]

    def given(self) -> dict[str, list[Any]]:
        """What the application passed in, as arguments for another `Runtime.open`."""
        tools, flows = [*self._given_tools.values()], [*self._given_flows.values()]
        return {"tools": tools, "agents": [a for _, a in self._given_agents], "flows": flows}

    def tools(self) -> list[tuple[Plugin, Tool]]:
        """Every listed tool, with where it comes from."""
        return [(_GIVEN, t) for t in self._given_tools.values()] + _flat(self._installed_tools)

    def agents(self) -> AgentOffers:
        return self._given_agents + self._installed_agents + self._posted_agents

    def flows(self) -> list[tuple[Plugin, Flow[Any]]]:
        return [(_GIVEN, f) for f in self._given_flows.values()] + _flat(self._installed_flows)

    def find_tool(self, name: str) -> Tool:
        """A tool that was given, or belongs to an agent that was given, or is installed."""
        return self._find_tool(name, lambda _: True)

    def find_tool_for(self, agent_name: str | None, name: str) -> Tool:
        """Find a tool for a stored agent. Tools that belong to other agents are left out."""
        return self._find_tool(name, lambda agent: agent.name == agent_name)

    def known_tools(self, name: str, owner: Agent[Any] | None = None) -> list[Tool]:
        """The candidates of `find_tool` or `find_tool_for`, without calling any more hooks."""
        if name in self._given_tools:
            return [self._given_tools[name]]
        installed = vars(self).get("_installed_tools", {}).get(name, ())
        lenders = (a for _, a in self._given_agents if owner is None or a.name == owner.name)
        owned = [agent.tools[name] for agent in lenders if name in agent.tools]
        return owned or [tool for _, tool in installed]

    def find_agent(self, key: str) -> Agent[Any]:
        """An agent by its hash, or by its name."""
        if (agent := self.lookup_agent(key)) is None:
            raise UnknownAgent(key, (a for _, a in self.agents()), self.plugins.failure_note())
        return agent

    def lookup_agent(self, key: str) -> Agent[Any] | None:
        if not key.startswith("sha256:"):
            return self._named_agent(key)
        offers = self._agents_where(lambda agent: agent.hash == key)
        return one_agent(offers, key) or self._unlisted_agent(key)

    def successor(self, agent_hash: str, document: Json) -> Agent[Any] | None:
        """The agent with a stored one's name and hash, or else a newer version of it."""
        name = document["name"]
        if exact := self._agents_where(lambda a: a.name == name and a.hash == agent_hash):
            return one_agent(exact, name or agent_hash)
        if (agent := self._unlisted_agent(agent_hash)) is not None and agent.name == name:
            return agent
        if name is not None:
            return self._named_agent(name)
        alike = self._agents_where(lambda agent: could_succeed(agent, document))
        if len(alike) > 1 and not document["own_client"]:
            return None  # Only their tools are needed, and those are looked up one by one.
        return one_agent(alike, agent_hash)

    def is_ambiguous(self, name: str) -> bool:
        """Whether agents that differ are offered under this name."""
        try:
            self._named_agent(name)
        except PluginClash:
            return True
        return False

    def known_successors(self, agent_hash: str, document: Json) -> list[Agent[Any]]:
        """The candidates of `successor`. Hooks are called only if the stored agent has a name."""
        name = document["name"]
        found: list[Agent[Any]] = []
        for offers in self._agent_sources() if name else [self._known_agents()]:
            if exact := [a for _, a in offers if a.name == name and a.hash == agent_hash]:
                return exact
            found = found or [a for _, a in offers if could_succeed(a, document)]
        return found

    def known_agent(self, name: str | None, agent_hash: str) -> Agent[Any] | None:
        """The one agent with this name and hash, without calling any more hooks."""
        for offers in (self._given_agents, self._known_agents()):
            if found := [a for _, a in offers if a.hash == agent_hash and a.name == name]:
                return found[0] if all(map(found[0].runs_like, found)) else None
        return None

    def known_flow(self, name: str) -> Flow[Any] | None:
        """The one flow with this name, without calling any more hooks."""
        installed = vars(self).get("_installed_flows", {}).get(name, ())
        return self._given_flows.get(name) or (installed[0][1] if len(installed) == 1 else None)

    def flows_named(self, name: str) -> list[Flow[Any]]:
        """The candidates of `find_flow`."""
        if name in self._given_flows:
            return [self._given_flows[name]]
        return [flow for _, flow in self._installed_flows.get(name, ())]

    def find_flow(self, name: str) -> Flow[Any]:
        what = f"Flow {brief_json(name)}"
        flow = self._given_flows.get(name) or only(self._installed_flows.get(name, []), what)
        if flow is None:
            raise UnknownFlow(
                f"There is no flow {brief_json(name)}. Pass it to Runtime.open(flows=) or offer it"
                f" from a plugin. Known flows: {self._flow_names()}.{self.plugins.failure_note()}"
            )
        return flow

    def _flow_names(self) -> str:
        return brief(", ".join(sorted(flow.name for _, flow in self.flows())), 2000) or "none"

    def find_program(self, name: str) -> Agent[Any] | Flow[Any]:
        """The flow or the agent of this name."""
        if not self.flows_named(name):
            if (found := self.lookup_agent(name)) is None:
                note = f" Known flows: {self._flow_names()}.{self.plugins.failure_note()}"
                raise UnknownAgent(name, (agent for _, agent in self.agents()), note)
            return found
        is_given = name in self._given_flows
        agents = self._given_agents if is_given else self._given_agents + self._installed_agents
        for source, agent in agents:
            if agent.name == name:
                raise PluginClash(
                    f"{brief_json(name)} names both {self.find_flow(name)!r} and {agent!r}, from"
                    f" {source}. Pass the one that you mean as an object, or rename one."
                )
        return self.find_flow(name)

    def load_agent(self, path: str | os.PathLike[str]) -> Agent[Any]:
        """Build the agent that a file defines, and make it known."""
        what = f"A reader for {path}"
        agent: Agent[Any] | None = self.plugins.one(
            "salvor_load_agent", what, path=Path(path), find_tool=self.find_tool
        )
        if agent is None:
            raise ConfigError(
                f"No plugin reads {path} as an agent file.{self.plugins.failure_note()}"
            )
        source = Plugin(os.path.realpath(path))  # Loading a file again replaces what it gave.
        others = [offer for offer in self._given_agents if offer[0].name != source.name]
        self._given_agents = [*others, (source, agent)]
        return agent

    def check_tool(self, tool: Tool) -> None:
        """Refuse a tool whose hints are unusable, or whose plugin could not start."""
        _ = tool.input_schema
        if not all(plugin.usable for plugin in self.plugins.all):
            offers = [o for o in self._installed_tools.get(tool.name, []) if o[1] is tool]
            only(offers, f"Tool {brief_json(tool.name)}")

    def check_model(self, choice: ModelChoice, costed: bool) -> None:
        """Refuse a model that cannot be called or, if `costed`, held to a cost limit."""
        model, client = choice.model, self.client_for(choice.model, choice.client)
        surcharges = list(client.surcharges(choice.settings)) if choice.settings else []
        if not (costed or surcharges):
            return
        usual = choice.pricing or self.prices_for(model)
        prices = prices_with(surcharges, model, usual, choice.pricing is not None, costed)
        if usual and not prices:
            names = ", ".join(sorted({f"`{brief(name)}`" for _, name, _ in surcharges}))
            if (model, names) not in self._warned:
                self._warned.add((model, names))
                logger.warning(
                    "No cost is recorded for `%s`, whose price with %s is not known", model, names
                )

    def client_for(self, model: str, own: ModelClient | None) -> ModelClient:
        client = self.client or own or self._clients.get(model)
        if client is None:
            what = f"Model {brief_json(model)}"
            if (client := self.plugins.one("salvor_model_client", what, model=model)) is None:
                raise ConfigError(
                    f"No provider serves the model {brief_json(model)}. Use a name such as"
                    " `claude-...`, `openai:...` or `ollama:...`, or give the agent a client=."
                    + self.plugins.failure_note()
                )
            self._clients[model] = client
        self.used_clients.add(client)
        return client

    def prices_for(self, model: str) -> Prices | None:
        if model not in self._prices:
            what = f"A price for {brief_json(model)}"
            self._prices[model] = self.plugins.one("salvor_prices", what, model=model)
        return self._prices[model]

    def open_store(self, target: str | os.PathLike[str]) -> Store:
        """The store at a URL or a path, not yet opened."""
        url = os.fspath(target)
        if not url:
            raise ConfigError("The store's path is empty.")
        scheme = _SCHEME.match(url) if isinstance(target, str) else None
        # The rest of a URL may hold a password, so only its scheme is ever shown.
        what = f"The store scheme {scheme[1] if scheme else 'sqlite'}://"
        store: Store | None = self.plugins.one(
            "salvor_open_store", what, url=url if scheme else f"sqlite:///{url}"
        )
        if store is None:
            raise ConfigError(
                f"{what} is not offered by any plugin. Check its spelling, or install the package"
                f" that offers it.{self.plugins.failure_note()}"
            )
        return store

    def _agents_where(self, fits: Callable[[Agent[Any]], bool]) -> AgentOffers:
        """The agents that fit, from the highest-ranking source that has any."""
        for offers in self._agent_sources():
            if found := [offer for offer in offers if fits(offer[1])]:
                return found
        return []

    def _agent_sources(self) -> Iterator[AgentOffers]:
        yield self._given_agents
        yield self._installed_agents
        yield self._posted_agents

    def _known_agents(self) -> AgentOffers:
        installed: AgentOffers = vars(self).get("_installed_agents", [])
        return self._given_agents + installed + self._posted_agents

    def _named_agent(self, name: str) -> Agent[Any] | None:
        offers = self._agents_where(lambda agent: agent.name == name)
        if offers and offers[-1][0] is _POSTED:  # Each one posted replaces the one before.
            return offers[-1][1]
        return one_agent(offers, name)

    def _unlisted_agent(self, agent_hash: str) -> Agent[Any] | None:
        what = f"Agent {brief_json(agent_hash)}"
        agent: Agent[Any] | None = self.plugins.one(
            "salvor_resolve_agent", what, agent_hash=agent_hash, find_tool=self.find_tool
        )
        if agent is not None and agent.hash != agent_hash:
            raise AgentHashMismatch(agent_hash, agent)
        return agent

    def _find_tool(self, name: str, may_lend: Callable[[Agent[Any]], bool]) -> Tool:
        what = f"Tool {brief_json(name)}"
        tool = (
            self._given_tools.get(name)
            or _tool_among([a for _, a in self._given_agents if may_lend(a)], name)
            or only(self._installed_tools.get(name, []), what)
            or self.plugins.one("salvor_resolve_tool", what, name=name)
            or _tool_among([a for _, a in self._posted_agents if may_lend(a)], name)
        )
        if tool is None:
            raise UnknownTool(name, (t.name for _, t in self.tools()), self.plugins.failure_note())
        return tool

    @cached_property
    def _installed_tools(self) -> Offers[Tool]:
        return _by_name(self.plugins.collect("salvor_tools", Tool))  # type: ignore[type-abstract]

    @cached_property
    def _installed_flows(self) -> Offers[Flow[Any]]:
        return _by_name(self.plugins.collect("salvor_flows", Flow))

    @cached_property
    def _installed_agents(self) -> AgentOffers:
        offers = []
        for plugin, agent in self.plugins.collect("salvor_agents", Agent, find_tool=self.find_tool):
            try:
                _ = agent.hash  # Its tools' schemas are built here, which can fail.
            except Exception as error:
                plugin.record_failure("salvor_agents", error)
            else:
                offers.append((plugin, agent))
        return offers


def one_agent(offers: AgentOffers, key: str) -> Agent[Any] | None:
    """The agent on offer for a name or a hash. Several clash, unless they all behave the same."""
    if not offers:
        return None
    what, (source, chosen) = f"Agent {brief_json(key)}", offers[-1]
    require_started(offers, what)
    for plugin, agent in offers:
        if not agent.runs_like(chosen):
            if agent.name == chosen.name:
                differ = "tools, client or settings" if agent.hash == chosen.hash else "definitions"
                remedy = "Give each a name of its own, or leave one out"
            else:
                differ, remedy = "tools, client or settings", "Ask for the one you mean by its name"
            same = str(plugin) == str(source)
            by = f"twice by {plugin}" if same else f"by both {plugin} and {source}"
            raise PluginClash(
                f"{what} is offered {by}, as {agent!r} and {chosen!r},"
                f" whose {differ} differ{_told_apart(agent, chosen)}. {remedy}."
            )
    return chosen


def _told_apart(one: Agent[Any], other: Agent[Any]) -> str:
    """Text that says how two agents differ, if their reprs are the same."""
    if repr(one) != repr(other):
        return ""
    if variables := other_values(distinguish([("agent", one)], lambda _: []), [("agent", other)]):
        return f" (in {variables})"
    own = [f"tool `{name}`" for name, tool in one.tools.items() if other.tools[name] is not tool]
    own += ["client"] * (one.client is not other.client)
    return f" (each has its own {brief(', '.join(own), 250)})" if own else ""


def _tool_among(agents: list[Agent[Any]], name: str) -> Tool | None:
    owners = [agent for agent in agents if name in agent.tools]
    for other in owners[1:]:
        if other.tools[name] is not owners[0].tools[name]:
            raise PluginClash(
                f"Tool {brief_json(name)} is offered by both {owners[0]!r} and {other!r}, with"
                " different code or settings. Give both the same tool, leave one agent out, or pass"
                " the tool that you mean in `tools=`."
            )
    return owners[0].tools[name] if owners else None


def _by_name(offers: Iterable[tuple[Plugin, T]]) -> Offers[T]:
    groups: Offers[T] = {}
    for plugin, offer in offers:
        groups.setdefault(offer.name, []).append((plugin, offer))
    return groups


def _flat(groups: Offers[T]) -> list[tuple[Plugin, T]]:
    return [offer for offers in groups.values() for offer in offers]
