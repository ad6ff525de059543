"""The plugin's hook. Every `salvor` command imports this module, so the agents load on demand."""

from collections.abc import Callable

from salvor_core import Agent, Tool, hookimpl


@hookimpl
def salvor_agents(find_tool: Callable[[str], Tool]) -> list[Agent]:
    from .agents import make_agents

    return make_agents(find_tool)
