"""The verbs that show what is installed: `plugins`, `agent` and `tool`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..runtime import Catalog, Plugin, PluginClash
from ..runtime.plugins.manager import HOOK_NAMES, only
from ..specs import ConfigError
from ..values import Json, SalvorError, brief, brief_json, printable
from .group import VERBS
from .inputs import FILE, agents_option, json_option
from .options import Options, accept_global_options, global_options
from .output import complain, echo, echo_json, echo_table
from .runtimes import find_agent, load_runtime

Offers = dict[str, Sequence[tuple[Plugin, Any]]]  # By kind. Whatever is offered has a `name`.


@click.command()
@global_options
@json_option
async def plugins(options: Options, as_json: bool) -> None:
    """List plugins, what they offer, and what is wrong with them."""
    async with load_runtime(options) as runtime:
        catalog = runtime.catalog
        offers: Offers = {
            "tool": catalog.tools(),
            "agent": catalog.agents(),
            "flow": catalog.flows(),
            "command": list(catalog.plugins.collect("salvor_commands", click.Command)),
        }
    found = [_describe_plugin(plugin, catalog, offers) for plugin in catalog.plugins.all]
    clashes = list(_clashes(offers, catalog.plugins.all))
    if as_json:
        echo_json({"plugins": found, "clashes": clashes})
        return
    for plugin in found:
        package = f"{plugin['package']} {plugin['version']}" if plugin["package"] else None
        echo(printable(f"{plugin['name']} ({package or 'not installed'})"))
        for key in (*(f"{kind}s" for kind in offers), "hooks"):
            if plugin[key]:
                echo(printable(f"  {key}: {', '.join(plugin[key])}"))
        if plugin["error"]:
            echo(f"  BROKEN: {plugin['error']}")
    for clash in clashes:
        echo(printable(f"CLASH: {clash}"))


def _describe_plugin(plugin: Plugin, catalog: Catalog, offers: Offers) -> dict[str, Json]:
    def implements(hook: str) -> bool:
        return any(owner is plugin for owner, _ in catalog.plugins.implementations(hook))

    return {
        **{key: getattr(plugin, key) for key in ("name", "package", "version", "error")},
        **{
            f"{kind}s": [thing.name or thing.hash for owner, thing in listed if owner is plugin]
            for kind, listed in offers.items()
        },
        "hooks": list(filter(implements, HOOK_NAMES)),
    }


def _clashes(offers: Offers, loaded: Sequence[Plugin]) -> Iterator[str]:
    for kind, listed in offers.items():
        by_name: dict[str, list[tuple[Plugin, object]]] = {}
        for plugin, thing in listed:
            # The application's own objects override a plugin's, so they cannot clash.
            if plugin in loaded and thing.name:
                by_name.setdefault(thing.name, []).append((plugin, thing))
        for name, rivals in by_name.items():
            if kind == "command" and name in VERBS:
                yield f'Command "{name}" of {rivals[0][0]} is hidden by the built-in one.'
            try:
                only(rivals, f"{kind.title()} {brief_json(name)}")
            except PluginClash as clash:
                yield str(clash)


@click.group()
@accept_global_options
def agent() -> None:
    """List agents, and check agent files."""


@agent.command("list")
@global_options
@json_option
async def list_agents(options: Options, as_json: bool) -> None:
    """List the installed agents."""
    async with load_runtime(options) as runtime:
        found: list[Json] = [
            {"name": a.name, "hash": a.hash, "model": a.model, "tools": [*a.tools], "from": str(p)}
            for p, a in runtime.catalog.agents()
        ]
    rows = ((a["name"] or "-", a["hash"], a["model"], a["from"]) for a in found)
    _show(runtime.catalog, found, as_json, ("NAME", "HASH", "MODEL", "FROM"), rows)


@agent.command("hash")
@global_options
@click.argument("files", nargs=-1, required=True, type=FILE, metavar="FILE...")
@json_option
async def hash_agents(options: Options, files: tuple[str, ...], as_json: bool) -> None:
    """Print the hash of each agent file, or of an installed agent."""

    def lines(found: Json) -> list[str]:
        return [found["hash"] if len(files) == 1 else f"{found['file']}: {found['hash']}"]

    async with load_runtime(options) as runtime:
        _each(files, lambda file: {"hash": find_agent(runtime.catalog, file).hash}, lines, as_json)


@agent.command("validate")
@global_options
@click.argument("files", nargs=-1, required=True, type=FILE, metavar="FILE...")
@click.option("--no-connect", is_flag=True, help="Start no MCP server, and so print no hash.")
@json_option
async def validate_agents(
    options: Options, files: tuple[str, ...], no_connect: bool, as_json: bool
) -> None:
    """Check agent files, and summarise each."""

    def examine(file: str) -> dict[str, Json]:
        loaded = runtime.catalog.plugins
        summary = loaded.one("salvor_describe_agent", f"A reader for {file}", path=Path(file))
        if not no_connect:
            built = runtime.catalog.load_agent(file)
            return {**(summary or {}), "tools": [*built.tools], "hash": built.hash}
        if summary is None:
            raise ConfigError(f"No plugin reads {file} as an agent file.{loaded.failure_note()}")
        return dict(summary)

    def lines(found: Json) -> list[str]:
        facts = {key: value for key, value in found.items() if value and key != "file"}
        shown = (
            f"  {k}: {v if isinstance(v, str) else brief_json(v, 600)}" for k, v in facts.items()
        )
        return [f"{found['file']}: agent ok", *shown]

    async with load_runtime(options) as runtime:
        _each(files, examine, lines, as_json)


def _each(
    files: Sequence[str],
    examine: Callable[[str], dict[str, Json]],
    lines: Callable[[Json], list[str]],
    as_json: bool,
) -> None:
    """Report on every file, even after a bad one."""
    found = []
    for file in files:
        try:
            found.append({"file": file, **examine(file)})
        except SalvorError as error:
            found.append({"file": file, "error": str(error)})
            complain(error)
        else:
            if not as_json:
                echo("\n".join(map(printable, lines(found[-1]))))
    if as_json:
        echo_json(found)
    if any("error" in result for result in found):
        raise click.exceptions.Exit(1)


@click.group()
@accept_global_options
def tool() -> None:
    """List tools."""


@tool.command("list")
@global_options
@agents_option
@json_option
async def list_tools(options: Options, agents: tuple[str, ...], as_json: bool) -> None:
    """List the installed tools, and those of the agents given."""
    found: list[Json] = []
    async with load_runtime(options) as runtime:
        catalog = runtime.catalog
        given = [(key, t) for key in agents for t in find_agent(catalog, key).tools.values()]
        for source, offered in (*given, *catalog.tools()):
            try:
                found.append({**offered.definition(), "from": str(source)})
            except SalvorError as error:  # No schema can be built from its type hints.
                complain(f"{source}: {error}")
    rows = (
        (t["name"], t["effect"], t["from"], brief(t["description"].partition("\n")[0]))
        for t in found
    )
    _show(catalog, found, as_json, ("NAME", "EFFECT", "FROM", "DESCRIPTION"), rows)


def _show(
    catalog: Catalog,
    found: list[Json],
    as_json: bool,
    header: Sequence[str],
    rows: Iterator[Sequence[object]],
) -> None:
    if as_json:
        echo_json(found)
    else:
        echo_table(header, rows)
    if trouble := catalog.plugins.failure_note():
        complain(trouble.strip())
