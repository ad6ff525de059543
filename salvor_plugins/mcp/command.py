"""`salvor mcp`: signing in to servers that use OAuth."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from salvor_core.cli import Options, echo, global_options
from salvor_core.specs import ConfigError
from salvor_core.toolkit import brief

from ..urls import is_http_url

if TYPE_CHECKING:
    from .settings import ServerSettings

_source = click.argument("source", required=False)
_name = click.option("--name", help="Only the server of this name.")


@click.group()
def mcp() -> None:
    """Sign in to MCP servers, or out."""


@mcp.command()
@global_options
@_source
@_name
def login(options: Options, source: str | None, name: str | None) -> None:
    """Sign in with a browser, and keep the tokens for later runs and workers.

    SOURCE is a server's URL, an agent file or a file of `mcpServers` JSON. Without it, the servers
    are those of the settings.
    """
    from .connecting import sign_in_to

    for server in _servers(options, source, name):
        if sign_in_to(server):
            echo(f"Signed in to {server.target}.")
        else:
            echo(f"{server.target} asks for no sign-in.")


@mcp.command()
@global_options
@_source
@_name
def logout(options: Options, source: str | None, name: str | None) -> None:
    """Delete the tokens that `login` kept, and revoke them if the server can."""
    from .connecting import sign_out_of

    for server in _servers(options, source, name):
        sign_out_of(server)
        echo(f"Signed out of {server.target}.")


def _servers(options: Options, source: str | None, name: str | None) -> list["ServerSettings"]:
    from .sources import servers_from, servers_in_file

    if source is None:
        servers = servers_from(options.config(), Path.cwd())
    elif is_http_url(source):
        servers = servers_from({"mcp_servers": [{"url": source, "oauth": True}]}, Path.cwd())
    else:
        servers = servers_in_file(Path(source).absolute())
    chosen = [each for each in servers if each.uses_browser and name in (None, each.label)]
    if not chosen:
        named = f" named `{brief(name)}`" if name else ""
        raise ConfigError(f"No MCP server{named} there signs in with a browser; see `oauth`.")
    return chosen
