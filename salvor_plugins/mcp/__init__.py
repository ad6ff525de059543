"""The tools of MCP servers, over stdio or streamable HTTP."""

from pathlib import Path
from typing import TYPE_CHECKING

from salvor_core.specs import Config, Tool, hookimpl, lazy_exports

if TYPE_CHECKING:
    from .connecting import mcp_tools, stop_servers
    from .connecting import read_servers as read_servers
    from .connecting import tools_of as tools_of
    from .errors import McpCallError, McpUnavailable
    from .settings import SERVER_SHAPE as SERVER_SHAPE
    from .settings import ServerSettings as ServerSettings

# The other names below are for the agent files plugin.
__all__ = ["McpCallError", "McpUnavailable", "mcp_tools", "stop_servers"]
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
