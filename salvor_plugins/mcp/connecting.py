"""From settings to tools. The SDK loads with the first server."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack
from weakref import WeakValueDictionary

from salvor_core.specs import ConfigError, Tool
from salvor_core.toolkit import serialize

from ..tables import checked
from .settings import SERVER_SHAPE, ServerOptions, ServerSettings

# A tool is told from its namesakes by identity, so equal tools of one server must be one object.
_tools: WeakValueDictionary[object, Tool] = WeakValueDictionary()


def mcp_tools(**options: Unpack[ServerOptions]) -> list[Tool]:
    """The tools of the server at `command` or `url`, which is started unless it already runs.

    The options are the keys of an agent file's `[[mcp_servers]]`.
    """
    return tools_of([ServerSettings(checked(options, SERVER_SHAPE), Path.cwd())])


def read_servers(table: Mapping[str, object], base_dir: Path) -> list[ServerSettings]:
    """Check the `mcp_servers` list of a table without starting anything."""
    entries = checked(table.get("mcp_servers", []), [SERVER_SHAPE], "mcp_servers")
    return [ServerSettings(entry, base_dir, f"mcp_servers[{i}]") for i, entry in enumerate(entries)]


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
