"""The tools of MCP servers, over stdio or streamable HTTP."""

from pathlib import Path
from typing import TYPE_CHECKING

from salvor_core.specs import Config, Tool, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .connecting import mcp_tools, stop_servers
    from .connecting import tools_of as tools_of
    from .errors import McpCallError, McpUnavailable
    from .settings import ServerTable as ServerTable
    from .settings import servers_from as servers_from

# The other names below are for the agent files plugin.
__all__ = ["McpCallError", "McpUnavailable", "mcp_tools", "stop_servers"]
__getattr__ = lazy_exports(
    __name__,
    ServerTable="settings",
    McpCallError="errors",
    McpUnavailable="errors",
    mcp_tools="connecting",
    servers_from="settings",
    stop_servers="connecting",
    tools_of="connecting",
)


@hookimpl
def salvor_tools(config: Config) -> list[Tool]:
    if "mcp_servers" not in config:
        return []
    from .connecting import tools_of
    from .settings import ServersSection, servers_from

    section = ServersSection.read({"mcp_servers": config["mcp_servers"]})
    return tools_of(servers_from(section.mcp_servers, Path.cwd()))
