"""The HTTP API and the web page: `salvor serve`, or `create_app` inside your own application."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from salvor_core.specs import ConfigError, hookimpl

if TYPE_CHECKING:
    from fastapi import FastAPI

    from salvor_core import Runtime

    from .guard import Login

__all__ = ["create_app"]

DEFAULT_MAX_BODY_MB = 16


def create_app(
    runtime: Runtime,
    *,
    auth: str | Login | None,
    hosts: Iterable[str] = (),
    work: int = 64,
    trust_agent_definitions: bool = False,
    max_body_bytes: int = DEFAULT_MAX_BODY_MB * 2**20,
) -> FastAPI:
    """An ASGI application over `runtime`, to serve by itself or to mount under any prefix.

    `auth` is a bearer token, or a function of the request that returns the user's name, True for
    a user without one, or None to refuse. `auth=None` admits all callers on this machine.
    `hosts` are the names that it is reached by. `work` is how many runs it drives at once; with 0
    it leaves them to workers.
    """
    require_extra()
    from .app import build_app
    from .control import Control
    from .guard import Policy

    control = Control(runtime, work, trust_agent_definitions, max_body_bytes)
    return build_app(control, Policy(auth, hosts))


def require_extra() -> None:
    for package in ("fastapi", "uvicorn"):
        if find_spec(package) is None:
            raise ConfigError(
                f"The server needs {package}. Install it with: pip install 'salvor-core[server]'"
            )


@hookimpl
def salvor_commands() -> list[Any]:
    from .command import serve

    return [serve]
