"""The hooks that plugins implement. They are synchronous; what they return may be async.

An implementation takes only the arguments it needs. `config` is the runtime's settings: the
mapping given to `Runtime.open(config=)`, or `salvor.toml`. Raise `ConfigError` for a missing one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import pluggy

from ..values import Json
from .agent import Agent
from .budgets import Prices
from .dispatch import Dispatcher
from .intercepting import Interceptor
from .model import ModelClient
from .observing import Observer
from .store import Store
from .tool import Tool

hookspec = pluggy.HookspecMarker("salvor")
hookimpl = pluggy.HookimplMarker("salvor")

Config: TypeAlias = Mapping[str, Any]


class ToolResolver:
    @hookspec
    def salvor_tools(self, config: Config) -> Iterable[Tool] | None:
        """List this plugin's tools. Called once, when the runtime first needs a tool."""

    @hookspec
    def salvor_resolve_tool(self, name: str, config: Config) -> Tool | None:
        """Serve a name that cannot be listed. None means that it is not this plugin's."""


class AgentResolver:
    @hookspec
    def salvor_agents(
        self, find_tool: Callable[[str], Tool], config: Config
    ) -> Iterable[Agent[Any]] | None:
        """List this plugin's agents. Called once, when the runtime first needs an agent."""

    @hookspec
    def salvor_resolve_agent(
        self, agent_hash: str, find_tool: Callable[[str], Tool], config: Config
    ) -> Agent[Any] | None:
        """Serve a hash that cannot be listed. None means that it is not this plugin's."""


class LogStore:
    @hookspec
    def salvor_open_store(self, url: str, config: Config) -> Store | None:
        """Return an unopened store for this URL, or None for another plugin's scheme."""


class RuntimeHooks:
    """Hooks above the engine, which knows only the three specs before this one."""

    @hookspec
    def salvor_flows(self, config: Config) -> Iterable[Any] | None:
        """List this plugin's flows. Called once, when the runtime first needs a flow."""

    @hookspec
    def salvor_model_client(self, model: str, config: Config) -> ModelClient | None:
        """Return a client for this model string, or None. Called once for each string."""

    @hookspec
    def salvor_prices(self, model: str, config: Config) -> Prices | None:
        """Return what this model charges, or None if this plugin does not know."""

    @hookspec
    def salvor_load_agent(
        self, path: Path, find_tool: Callable[[str], Tool], config: Config
    ) -> Agent[Any] | None:
        """Build the agent that a file defines, or return None for another plugin's format."""

    @hookspec
    def salvor_describe_agent(self, path: Path, config: Config) -> Mapping[str, Json] | None:
        """Check an agent file without starting its servers or looking up its tools.

        Return a summary, or None for another plugin's format. It has `name` (or None), `model`,
        `system_prompt` and `output_schema` (booleans: whether one is set), `budgets` (the limits
        that are set), `pricing` (or None), `tools` (installed names) and `mcp_servers` (labels).
        """

    @hookspec
    def salvor_open_fixture(
        self, directory: Path, find_tool: Callable[[str], Tool], config: Config
    ) -> AbstractContextManager[tuple[Agent[Any], Json]] | None:
        """Return a context that yields a fixture's agent and input, and serves its scripted model.

        None means that the directory is in another plugin's format.
        """

    @hookspec
    def salvor_observer(self, config: Config) -> Observer | None:
        """Return a function to be given each run's events once they are committed.

        It is called on the event loop of the process that commits them, and never on replay. It
        must be quick and must not mutate the events. Its errors are logged and harm no run.
        `events.tenure.earlier` holds the events that the run had when this process took it up.
        """

    @hookspec
    def salvor_interceptors(self, config: Config) -> Iterable[Interceptor]:  # type: ignore[empty-body]
        """List functions to wrap each live attempt at a model or tool call, outermost first.

        Called once, as the runtime opens. If this raises or returns None, the runtime does not
        open, so that no call goes out without its guard.
        """

    @hookspec
    def salvor_lifespan(self, config: Config) -> AbstractAsyncContextManager[object] | None:
        """Return a context to enter as the runtime opens and to leave as it closes.

        If entering fails, the plugin counts as broken, which stops only the runs that need it.
        """

    @hookspec
    def salvor_dispatcher(self, store: Store, config: Config) -> Dispatcher | None:
        """Return what wakes a worker on this open store, or None.

        Called as each worker starts. Without a dispatcher a worker polls.
        """

    @hookspec
    def salvor_commands(self, config: Config) -> Iterable[Any] | None:
        """List click commands to add to `salvor`."""


HOOK_SPECS = (ToolResolver, AgentResolver, LogStore, RuntimeHooks)
