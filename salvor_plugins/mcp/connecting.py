"""From settings to tools. The MCP SDK is imported only when there is a server to connect to."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack
from weakref import WeakValueDictionary

from salvor_core.specs import ConfigError, Tool
from salvor_core.toolkit import serialize

from .settings import ServerOptions, ServerSettings, ServerTable

# The runtime takes two tool objects with one name for different tools. So connecting to a server
# twice must give the same objects.
_tools: WeakValueDictionary[object, Tool] = WeakValueDictionary()


def mcp_tools(**options: Unpack[ServerOptions]) -> list[Tool]:
    """The tools of the server at `command` or `url`, which is started unless it already runs.

    The options are the keys of an agent file's `[[mcp_servers]]`.
    """
    return tools_of([ServerSettings(ServerTable.read(options), Path.cwd())])


def tools_of(servers: Sequence[ServerSettings]) -> list[Tool]:
    """Connect to these servers, all at once, and return their tools."""
    if not servers:
        return []
    try:
        import mcp.client.client  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"{servers[0].target} needs version 2 of the MCP SDK ({error});"
            " install it with `pip install 'salvor-core[mcp]'`"
        ) from None
    from .tool import connect

    return [_tools.setdefault(_identity(tool), tool) for tool in connect(servers)]


def _identity(tool: Tool) -> object:
    """The server, what it says of the tool, and every setting that bears on a call."""
    settings: ServerSettings = vars(tool)["_settings"]
    return (
        settings.target,
        serialize(tool.definition()),
        tool.asks_approval,
        settings.idempotency_keys.get(tool.name),
        settings.errors_final,
        settings.timeout,
        settings.startup_timeout,
    )


def stop_servers() -> None:
    """Stop every server now, instead of at exit. A later call starts its server again."""
    if pool := sys.modules.get(f"{__package__}.pool"):
        pool.stop()
