"""The options that every command takes, before or after its verb."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from ..specs import Config
from .execution import run_async
from .inputs import read_toml

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_CONFIG = "salvor.toml"

_GIVEN = "salvor.options"


@dataclass(frozen=True)
class Options:
    """The global options. Each comes from its flag, or else from its environment variable."""

    store: str | None = None
    plugins: tuple[str, ...] = ()
    app: str | None = None
    config_file: str | None = None

    @classmethod
    def of(cls, ctx: click.Context) -> Options:
        given: dict[str, Any] = ctx.meta.get(_GIVEN, {})

        def setting(name: str) -> str | None:
            value: str | None = given.get(name, os.environ.get(f"SALVOR_{name.upper()}") or None)
            return value

        if (app := setting("app")) is None:
            return cls(setting("store"), given.get("plugin", ()), None, setting("config"))
        if ignored := sorted(given.keys() - {"app"}):
            source = "--app" if "app" in given else "SALVOR_APP"
            raise click.UsageError(
                f"--{ignored[0]} cannot be combined with {source}: the application's runtime has"
                " its own store, plugins and settings."
            )
        return cls(app=app)

    def config(self) -> Config:
        if self.config_file is None and not os.path.exists(DEFAULT_CONFIG):
            return {}
        return read_toml(DEFAULT_CONFIG if self.config_file is None else self.config_file)

    def allow_local_imports(self) -> None:
        """Let `--plugin` and `--app` name a module in the current folder."""
        if (self.plugins or self.app) and os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())


def _keep(ctx: click.Context, option: click.Parameter, value: Any) -> None:
    given = ctx.meta.setdefault(_GIVEN, {})  # One dictionary for a command and its parents.
    if value not in (None, ()):
        given[option.name] = given.get(option.name, ()) + value if option.multiple else value


def accept_global_options(function: F) -> F:
    for flag, metavar, text in (
        ("--config", "FILE", f"Plugin settings. [SALVOR_CONFIG, or {DEFAULT_CONFIG} if present]"),
        ("--app", "MODULE:FACTORY", "Use the application's own Runtime. [SALVOR_APP]"),
        ("--plugin", "MODULE|FILE", "Load a plugin that is not installed. Repeatable."),
        ("--store", "PATH|URL", "Where runs are kept. [SALVOR_STORE, or salvor.db]"),
    ):
        function = click.option(
            flag,
            metavar=metavar,
            help=text,
            multiple=flag == "--plugin",
            type=None if flag == "--app" else click.Path(readable=False),  # For completion.
            expose_value=False,
            callback=_keep,
        )(function)
    return function


def global_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the global options to a command, which gets an `Options` as its first argument.

    An `async def` is run by `run_async`.
    """

    @functools.wraps(function)
    def command(**arguments: Any) -> Any:
        result = function(Options.of(click.get_current_context()), **arguments)
        return run_async(result) if inspect.iscoroutine(result) else result

    return accept_global_options(command)
