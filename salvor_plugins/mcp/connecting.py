"""From settings to tools. The MCP SDK is imported only when there is a server to connect to."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Unpack
from weakref import WeakValueDictionary

from salvor_core import InvalidValue
from salvor_core.specs import Config, ConfigError, Tool

from .errors import SignInNeeded
from .settings import ServerOptions, ServerSettings, ServersSection, ServerTable
from .sources import servers_from, servers_of

if TYPE_CHECKING:
    from .listing import Listing
    from .naming import Offer

# The runtime takes two tool objects with one name for different tools. So connecting to a server
# twice must give the same objects.
_tools: WeakValueDictionary[object, Tool] = WeakValueDictionary()
_configured: dict[str, list["Offer"]] = {}  # What the servers of each runtime's config listed.


def mcp_tools(**options: Unpack[ServerOptions]) -> list[Tool]:
    """The tools of the server at `command` or `url`, which is started unless it already runs.

    With `file` or `mcpServers`, the tools of every server in that JSON, or of the one in `name`.
    The options are the keys of an agent file's `[[mcp_servers]]`.
    """
    return tools_of(_servers(options))


def mcp_instructions(**options: Unpack[ServerOptions]) -> str:
    """What the servers say about using their tools, for a system prompt. It may be empty."""
    texts = (listing.instructions for listing in _listings(_servers(options)))
    return "\n\n".join(filter(None, texts))


def sign_in(**options: Unpack[ServerOptions]) -> None:
    """Sign in with a browser to each server that has `oauth`, and keep the tokens."""
    servers = [server for server in _servers(options) if server.uses_browser]
    if not servers:
        raise InvalidValue("none of these servers signs in with a browser; set `oauth=True`")
    for server in servers:
        sign_in_to(server)


def stop_servers() -> None:
    """Stop every server now, instead of at exit. A later call starts its server again."""
    if pool := sys.modules.get(f"{__package__}.pool"):
        pool.stop()


def tools_of(servers: Sequence[ServerSettings]) -> list[Tool]:
    """Connect to these servers, all at once, and return their tools."""
    return _offered(_offers(servers))


def configured_tools(config: Config) -> list[Tool]:
    offers = _configured[_key_of(config)] = _offers(servers_from(config, Path.cwd()))
    return _offered(offers)


def refuse_left_out(config: Config, name: str) -> None:
    """Raise the reason, if a server of the settings lists this tool and it is left out."""
    offers = _configured.get(_key_of(config), ())
    for refusal in filter(None, (offer.refusal(name) for offer in offers)):
        raise ConfigError(refusal)


def sign_in_to(settings: ServerSettings) -> bool:
    """Returns false for a server that lets us in, and offers no sign-in."""
    _require_sdk(settings)
    from . import pool

    return pool.submit(pool.server_for(settings.target).sign_in, settings).result()


def sign_out_of(settings: ServerSettings) -> None:
    _require_sdk(settings)
    from . import pool

    pool.submit(pool.server_for(settings.target).sign_out).result()


def _servers(options: ServerOptions) -> list[ServerSettings]:
    return servers_of(ServerTable.read(options), Path.cwd())


def _key_of(config: Config) -> str:
    return repr([config.get(key) for key in ServersSection.model_fields])


def _offered(offers: Sequence["Offer"]) -> list[Tool]:
    return [_tool(offer, name, ours) for offer in offers for name, ours in offer.names.items()]


def _offers(servers: Sequence[ServerSettings]) -> list["Offer"]:
    if not (listings := _listings(servers)):
        return []
    from .naming import offers_of

    return offers_of(servers, listings)


def _tool(offer: "Offer", listed_name: str, name: str) -> Tool:
    from .tool import McpTool

    tool = McpTool(name, offer.listing.tools[listed_name], offer.settings)
    return _tools.setdefault(tool.identity, tool)


def _listings(servers: Sequence[ServerSettings]) -> list["Listing"]:
    if not servers:
        return []
    _require_sdk(servers[0])
    from . import pool

    # Every variable is read before any server starts.
    running = [pool.server_for(settings.target) for settings in servers]

    def start(index: int) -> Future["Listing"]:
        return pool.submit(running[index].list_tools, servers[index])

    listings = []
    for index, listing in enumerate([start(index) for index in range(len(servers))]):
        if isinstance(listing.exception(), SignInNeeded) and _has_person():
            sign_in_to(servers[index])
            listing = start(index)
        listings.append(listing.result())
    return listings


def _has_person() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def _require_sdk(server: ServerSettings) -> None:
    try:
        import mcp.client.oauth  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"MCP server `{server.label}` needs version 2 of the MCP SDK ({error});"
            " install it with `pip install 'salvor-core[mcp]'`"
        ) from None
