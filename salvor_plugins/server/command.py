"""`salvor serve`."""

import os
import re
import secrets
from urllib.parse import quote

import click

from salvor_core.cli import (
    Options,
    agents_option,
    concurrency_option,
    echo,
    global_options,
    note,
    open_runtime,
)
from salvor_core.specs import ConfigError

from . import DEFAULT_MAX_BODY_MB, create_app, require_extra

_TOKEN_VARIABLE = "SALVOR_TOKEN"


def _address(_ctx: click.Context, _option: click.Parameter, text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(\[[\w:.%]+\]|[\w.-]+):)?([0-9]{1,5})", text, re.ASCII)
    if match is None or int(match[2]) > 65535:
        raise click.BadParameter("give HOST:PORT, such as 127.0.0.1:8080 or [::1]:8080.")
    return (match[1] or "127.0.0.1").strip("[]"), int(match[2])


@click.command()
@global_options
@click.option(
    "--bind",
    default="127.0.0.1:8080",
    metavar="HOST:PORT",
    callback=_address,
    help="Where to listen. Port 0 takes a free one. [127.0.0.1:8080]",
)
@click.option(
    "--auth-token",
    "variable",
    metavar="ENV_VAR",
    help=f"The variable that holds the token. [{_TOKEN_VARIABLE}, or a new token each time]",
)
@click.option("--no-auth", is_flag=True, help="Ask for no token. On a loopback address only.")
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A DNS name that the server is reached by. Repeatable.",
)
@agents_option
@click.option(
    "--trust-agent-definitions",
    is_flag=True,
    help="Let posted agents start commands, read files and variables, and choose URLs.",
)
@click.option("--no-work", is_flag=True, help="Only record, and leave the driving to workers.")
@concurrency_option
@click.option(
    "--max-body-mb",
    type=click.IntRange(1, 64),
    default=DEFAULT_MAX_BODY_MB,
    metavar="N",
    help=f"The largest request body. [{DEFAULT_MAX_BODY_MB}]",
)
async def serve(
    options: Options,
    bind: tuple[str, int],
    variable: str | None,
    no_auth: bool,
    hosts: tuple[str, ...],
    agents: tuple[str, ...],
    trust_agent_definitions: bool,
    no_work: bool,
    concurrency: int,
    max_body_mb: int,
) -> None:
    """Serve the HTTP API and the web page, and drive runs."""
    require_extra()
    from .guard import is_loopback
    from .serving import listen, serve_until_cancelled

    host, port = bind
    if no_auth and variable is not None:
        raise click.UsageError("--no-auth and --auth-token cannot be combined.")
    if no_auth and not is_loopback(host):
        raise ConfigError(f"--no-auth works on a loopback address only, and {host} is not one.")
    configured = None if no_auth else _configured_token(variable)
    token = None if no_auth else configured or secrets.token_urlsafe(32)
    with listen(host, port) as listener:
        async with open_runtime(options, create=True, agents=agents) as runtime:
            app = create_app(
                runtime,
                auth=token,
                hosts=(host, *hosts),
                work=0 if no_work else concurrency,
                trust_agent_definitions=trust_agent_definitions,
                max_body_bytes=max_body_mb * 2**20,
            )
            if trouble := runtime.catalog.plugins.failure_note():
                note(f"salvor: {trouble.strip()}")
            if not is_loopback(host):
                note("salvor: This is plain HTTP. Put a proxy with TLS in front of it.")
            await app.state.control.start()
            port = listener.getsockname()[1]
            echo(f"salvor control plane listening on {_url(host, port)}")
            if token and not configured:
                # A browser never sends what follows `#`, so no log or Referer gets the token.
                local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
                echo(f"open {_url(local, port)}/#token={quote(token)}")
            await serve_until_cancelled(app, listener)


def _configured_token(variable: str | None) -> str | None:
    token = os.environ.get(_TOKEN_VARIABLE if variable is None else variable, "").strip()
    if variable is not None and not token:
        # What was given is not repeated, because it may be the token itself.
        raise ConfigError(
            "--auth-token takes the name of an environment variable, and that one is unset or"
            " empty."
        )
    return token or None


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
