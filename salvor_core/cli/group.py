"""The `salvor` command group. Each verb's module, and the plugins, are loaded only when needed."""

import importlib
import io
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from ..runtime import Plugin, Plugins
from ..runtime.plugins.manager import only
from ..values import SalvorError
from .options import Options, accept_global_options
from .output import complain, note, show_traceback

# Each verb, and where its command is in this package.
VERBS = {
    "abandon": "run_actions:abandon",
    "agent": "installed:agent",
    "chat": "conversing:chat",
    "check": "workers:check",
    "completions": "completions:completions",
    "conversation": "conversing:conversation",
    "delete": "maintaining:delete",
    "export": "maintaining:export",
    "fork": "forking:fork",
    "graph": "graphs:graph",
    "history": "inspecting:history",
    "import": "maintaining:import_runs",
    "items": "inspecting:items",
    "list": "listing:list_runs",
    "plugins": "installed:plugins",
    "prune": "maintaining:prune",
    "replay": "inspecting:replay",
    "request": "inspecting:request",
    "resolve": "run_actions:resolve",
    "resume": "run_actions:resume",
    "run": "starting:run",
    "schedule": "schedules:schedule",
    "send": "conversing:send",
    "signal": "run_actions:signal",
    "sweep": "sweeping:sweep",
    "take-over": "maintaining:take_over",
    "tool": "installed:tool",
    "verify": "maintaining:verify",
    "waits": "listing:waits",
    "worker": "workers:worker",
}

_HINTS = {
    "unknown_agent": " On the command line, pass --agent, --plugin or --app.",
    "unknown_tool": " On the command line, pass --agent, --plugin or --app.",
    "unknown_flow": " On the command line, pass --plugin or --app.",
    "unknown_run": " An id given as text stands for a UUID. Check it with `salvor list`, or name"
    " another store with --store.",
}


class _Verbs(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["salvor.arguments"] = list(args)
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        try:
            offers = _offers(ctx)[1]
        except SalvorError as error:  # Help must work whatever is broken.
            complain(error)
            offers = {}
        return sorted({*VERBS, *(name for name, offered in offers.items() if len(offered) == 1)})

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in VERBS:
            module, _, attribute = VERBS[name].partition(":")
            command: click.Command = getattr(
                importlib.import_module(f"{__package__}.{module}"), attribute
            )
            return command
        plugins, offers = _offers(ctx)
        if name in offers or ctx.resilient_parsing:
            return only(offers.get(name, []), f"The command `{name}`")
        from difflib import get_close_matches

        near = get_close_matches(name, [*VERBS, *offers], 1)
        hint = f" Did you mean `{near[0]}`?" if near else ""
        raise click.UsageError(f"There is no command `{name}`.{hint}{plugins.failure_note()}", ctx)


def _offers(ctx: click.Context) -> tuple[Plugins, dict[str, list[tuple[Plugin, click.Command]]]]:
    """The plugins' commands by name. `--plugin` may follow the verb that it provides."""
    if "salvor.offers" not in ctx.meta:
        scanner = click.command(add_help_option=False)(accept_global_options(lambda: None))
        arguments = list(ctx.meta.get("salvor.arguments", ()))
        options = Options.of(
            scanner.make_context(
                None, arguments, ignore_unknown_options=True, resilient_parsing=True
            )
        )
        options.allow_local_imports()
        plugins = Plugins(options.config(), None, options.plugins)
        offers: dict[str, list[tuple[Plugin, click.Command]]] = {}
        for plugin, command in plugins.collect("salvor_commands", click.Command):
            offers.setdefault(command.name or "", []).append((plugin, command))
        ctx.meta["salvor.offers"] = plugins, offers
    return ctx.meta["salvor.offers"]  # type: ignore[no-any-return]


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="salvor-core", message="salvor %(version)s")
@accept_global_options
def salvor() -> None:
    """Run AI agents and graphs of them durably."""


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"salvor: {self.format(record)}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the `salvor` command.

    A `SalvorError` prints one line and exits with 1, and wrong usage exits with 2. Any other
    exception is a bug, and prints its traceback.
    """
    logging.lastResort = _Warnings(logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON must be UTF-8, whatever the locale.
    try:
        code = salvor.main(arguments, "salvor", standalone_mode=False)
        sys.exit(code if type(code) is int else 0)
    except click.exceptions.NoArgsIsHelpError as error:
        with suppress(BrokenPipeError):
            error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        where = getattr(error, "ctx", None)
        message = " ".join(error.format_message().split())
        message += "" if message.endswith((".", "?", "?)")) else "."
        complain(f"{message} See `{where.command_path} --help`." if where else message)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        show_error(error)
        sys.exit(1)


def show_error(error: Exception) -> None:
    if isinstance(error, SalvorError):
        complain(f"{error}{_HINTS.get(error.code, '')}")
    else:
        show_traceback(error)
