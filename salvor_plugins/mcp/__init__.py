"""The tools of MCP servers, over stdio or HTTP."""

from typing import TYPE_CHECKING, Any

from salvor_core.specs import Config, Tool, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .connecting import mcp_instructions, mcp_tools, sign_in, stop_servers
    from .connecting import tools_of as tools_of
    from .errors import McpCallError, McpUnavailable
    from .settings import ServerTable as ServerTable
    from .sources import servers_from as servers_from

# The other names below are for the agent files plugin.
__all__ = [
    "McpCallError",
    "McpUnavailable",
    "mcp_instructions",
    "mcp_tools",
    "sign_in",
    "stop_servers",
]
__getattr__ = lazy_exports(
    __name__,
    ServerTable="settings",
    McpCallError="errors",
    McpUnavailable="errors",
    mcp_instructions="connecting",
    mcp_tools="connecting",
    servers_from="sources",
    sign_in="connecting",
    stop_servers="connecting",
    tools_of="connecting",
)


@hookimpl
def salvor_tools(config: Config) -> list[Tool]:
    if not _has_servers(config):
        return []
    from .connecting import configured_tools

    return configured_tools(config)


@hookimpl
def salvor_resolve_tool(name: str, config: Config) -> None:
    if _has_servers(config):
        from .connecting import refuse_left_out

        refuse_left_out(config, name)


@hookimpl
def salvor_commands() -> list[Any]:
    from .command import mcp

    return [mcp]


def _has_servers(config: Config) -> bool:
    return "mcp_servers" in config or "mcpServers" in config
