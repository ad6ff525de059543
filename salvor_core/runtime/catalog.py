"""What a runtime can run with: tools, agents, flows, model clients, prices and stores.

Objects given to `Runtime.open` win over installed ones. Plugins are asked on first need.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ..context.model_calls import prices_with
from ..engine import AgentHashMismatch, UnknownAgent, UnknownTool
from ..specs import Agent, ConfigError, ModelClient, Prices, Store, Tool
from ..values import InvalidValue, SalvorError, brief, brief_json
from .flows import Flow
from .plugins import Plugin, Plugins, only

T = TypeVar("T")
Offers = dict[str, list[tuple[Plugin, T]]]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_GIVEN = Plugin("Runtime.open")

logger = logging.getLogger("salvor")


class UnknownFlow(SalvorError):
    code = "unknown_flow"


class Catalog:
    def __init__(
        self,
        plugins: Plugins,
        tools: Iterable[Tool] = (),
        agents: Iterable[Agent[Any]] = (),
        flows: Iterable[Flow[Any]] = (),
        client: ModelClient | None = None,
    ) -> None:
        self.plugins = plugins
        self.client = client
        self._given_tools: dict[str, Tool] = {}
        self._given_agents: list[Agent[Any]] = []
        self._given_flows: dict[str, Flow[Any]] = {}
        self._clients: dict[str, ModelClient] = {}
        self._used_clients: dict[int, ModelClient] = {}
        self._prices: dict[str, Prices | None] = {}
        self._warned: set[tuple[str, str]] = set()
        self.add(*tools, *agents, *flows)

    def add(self, *things: Tool | Agent[Any] | Flow[Any]) -> None:
        """Make more tools, agents and flows known, as if they were given to `Runtime.open`."""
        for thing in things:
            if isinstance(thing, Agent):
                others = [agent for agent in self._given_agents if agent.hash != thing.hash]
                self._given_agents = [*others, thing]
            elif isinstance(thing, Tool | Flow):
                given: dict[str, Any] = (
                    self._given_tools if isinstance(thing, Tool) else self._given_flows
                )
                if given.setdefault(thing.name, thing) is not thing:
                    raise InvalidValue(f"two different things named `{thing.name}` were given")
            else:
                raise InvalidValue(
                    f"{thing!r} is not a tool, agent or flow; is a decorator missing?"
                )

    def given(self) -> dict[str, list[Any]]:
        """What was given rather than installed, as arguments for `Runtime.open`."""
        tools, flows = [*self._given_tools.values()], [*self._given_flows.values()]
        return {"tools": tools, "agents": [*self._given_agents], "flows": flows}

    def tools(self) -> list[tuple[Plugin, Tool]]:
        """Every listed tool, with where it comes from."""
        return [(_GIVEN, t) for t in self._given_tools.values()] + _flat(self._installed_tools)

    def agents(self) -> list[tuple[Plugin, Agent[Any]]]:
        return [(_GIVEN, agent) for agent in self._given_agents] + self._installed_agents

    def flows(self) -> list[tuple[Plugin, Flow[Any]]]:
        return [(_GIVEN, f) for f in self._given_flows.values()] + _flat(self._installed_flows)

    def find_tool(self, name: str) -> Tool:
        """A tool that was given, or belongs to an agent that was given, or is installed."""
        what = f"Tool {brief_json(name)}"
        if name in self._given_tools:
            return self._given_tools[name]
        owners = [(Plugin(repr(a)), a.tools[name]) for a in self._given_agents if name in a.tools]
        tool = (
            only(owners, what)
            or _usable(self._installed_tools.get(name, []), what)
            or self.plugins.one("salvor_resolve_tool", what, name=name)
        )
        if tool is None:
            raise UnknownTool(name, (t.name for _, t in self.tools()), self.plugins.trouble())
        return tool

    def find_agent(self, key: str) -> Agent[Any]:
        """An agent by its hash, or by its name."""
        if (agent := self.lookup_agent(key)) is None:
            raise UnknownAgent(key, (a for _, a in self.agents()), self.plugins.trouble())
        return agent

    def lookup_agent(self, key: str) -> Agent[Any] | None:
        what = f"Agent {brief_json(key)}"
        if given := [agent for agent in self._given_agents if key in (agent.hash, agent.name)]:
            return given[-1]
        if by_hash := [offer for offer in self._installed_agents if offer[1].hash == key]:
            return _usable(by_hash[:1], what)
        if not key.startswith("sha256:"):
            return _usable([o for o in self._installed_agents if o[1].name == key], what)
        agent: Agent[Any] | None = self.plugins.one(
            "salvor_resolve_agent", what, agent_hash=key, find_tool=self.find_tool
        )
        if agent is not None and agent.hash != key:
            raise AgentHashMismatch(key, agent)
        return agent

    def given_agent(self, agent_hash: str) -> Agent[Any] | None:
        """Like `lookup_agent`, but no plugin is asked for anything new."""
        installed = (agent for _, agent in vars(self).get("_installed_agents", ()))
        return next((a for a in (*self._given_agents, *installed) if a.hash == agent_hash), None)

    def given_flow(self, name: str) -> Flow[Any] | None:
        return self._given_flows.get(name)

    def find_flow(self, name: str) -> Flow[Any]:
        what = f"Flow {brief_json(name)}"
        flow = self._given_flows.get(name) or _usable(self._installed_flows.get(name, []), what)
        if flow is None:
            known = brief(", ".join(sorted(flow.name for _, flow in self.flows())), 2000) or "none"
            raise UnknownFlow(
                f"There is no flow {brief_json(name)}. Pass it to Runtime.open(flows=) or offer it"
                f" from a plugin. Known flows: {known}.{self.plugins.trouble()}"
            )
        return flow

    def load_agent(self, path: str | os.PathLike[str]) -> Agent[Any]:
        """Build the agent that a file defines, and make it known."""
        what = f"A reader for {path}"
        agent: Agent[Any] | None = self.plugins.one(
            "salvor_load_agent", what, path=Path(path), find_tool=self.find_tool
        )
        if agent is None:
            raise ConfigError(f"No plugin reads {path} as an agent file.{self.plugins.trouble()}")
        self.add(agent)
        return agent

    def check_tool(self, tool: Tool) -> None:
        """Refuse a tool whose hints are unusable, or whose plugin could not start."""
        _ = tool.input_schema
        if not all(plugin.usable for plugin in self.plugins.all):
            offers = [o for o in self._installed_tools.get(tool.name, []) if o[1] is tool]
            _usable(offers, f"Tool {brief_json(tool.name)}")

    def check_model(self, agent: Agent[Any], costed: bool) -> None:
        """Refuse an agent whose model cannot be called or, if `costed`, held to a cost limit."""
        model, client = agent.model, self.client_for(agent.model, agent.client)
        surcharges = list(client.surcharges(agent.settings)) if agent.settings else []
        if not (costed or surcharges):
            return
        usual = agent.pricing or self.prices_for(model)
        prices = prices_with(surcharges, model, usual, agent.pricing is not None, costed)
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
                    + self.plugins.trouble()
                )
            self._clients[model] = client
        if id(client) not in self._used_clients:
            client.check()
            self._used_clients[id(client)] = client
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
                f" that offers it.{self.plugins.trouble()}"
            )
        return store

    async def close(self) -> None:
        clients, self._used_clients = self._used_clients, {}
        for client in clients.values():
            await client.close()

    @cached_property
    def _installed_tools(self) -> Offers[Tool]:
        return _group(self.plugins.collect("salvor_tools", Tool), lambda tool: tool.name)  # type: ignore[type-abstract]

    @cached_property
    def _installed_flows(self) -> Offers[Flow[Any]]:
        return _group(self.plugins.collect("salvor_flows", Flow), lambda flow: flow.name)

    @cached_property
    def _installed_agents(self) -> list[tuple[Plugin, Agent[Any]]]:
        offers = []
        for plugin, agent in self.plugins.collect("salvor_agents", Agent, find_tool=self.find_tool):
            try:
                _ = agent.hash  # Its tools' schemas are built here, which can fail.
            except Exception as error:
                plugin.break_with("salvor_agents", error)
            else:
                offers.append((plugin, agent))
        return offers


def _usable(offers: list[tuple[Plugin, T]], what: str) -> T | None:
    for plugin, _ in offers:
        if not plugin.usable:
            raise ConfigError(f"{what} comes from {plugin}, which did not start: {plugin.error}")
    return only(offers, what)


def _group(offers: Iterable[tuple[Plugin, T]], name: Callable[[T], str]) -> Offers[T]:
    groups: Offers[T] = {}
    for plugin, offer in offers:
        groups.setdefault(name(offer), []).append((plugin, offer))
    return groups


def _flat(groups: Offers[T]) -> list[tuple[Plugin, T]]:
    return [offer for offers in groups.values() for offer in offers]
