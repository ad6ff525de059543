"""The tools of MCP servers, over stdio or streamable HTTP."""

from pathlib import Path
from typing import TYPE_CHECKING

from salvor_core.specs import Config, Tool, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .connecting import mcp_tools, read_servers, stop_servers, tools_of
    from .errors import McpCallError, McpUnavailable
    from .settings import SERVER_SHAPE, ServerSettings

__all__ = [
    "SERVER_SHAPE",
    "McpCallError",
    "McpUnavailable",
    "ServerSettings",
    "mcp_tools",
    "read_servers",
    "stop_servers",
    "tools_of",
]
__getattr__ = lazy_exports(
    __name__,
    SERVER_SHAPE="settings",
    McpCallError="errors",
    McpUnavailable="errors",
    ServerSettings="settings",
    mcp_tools="connecting",
    read_servers="connecting",
    stop_servers="connecting",
    tools_of="connecting",
)


@hookimpl
def salvor_tools(config: Config) -> list[Tool]:
    if "mcp_servers" not in config:
        return []
    from .connecting import read_servers, tools_of

    return tools_of(read_servers(config, Path.cwd()))
