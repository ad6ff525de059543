"""`salvor sweep`."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ..runtime import Runtime, import_source
from ..specs import ConfigError
from ..testing import crash_sweep_async
from ..values import InvalidValue, describe_exception
from .driving import enter_fixture, fixture_option
from .inputs import FILE, json_option, read_graph, read_json
from .options import Options, global_options
from .output import complain, echo, echo_json
from .runtimes import find_agent, load_runtime

_WORLD = ("reset", "observe", "check", "compare", "resolve", "answers")


@click.command()
@global_options
@click.option(
    "--agent",
    "agents",
    type=FILE,
    metavar="NAME|HASH|FILE",
    multiple=True,
    help="The agent to sweep; or, with --graph or --flow, one that it uses.",
)
@click.option("--flow", metavar="NAME", help="The flow to sweep.")
@click.option("--graph", type=FILE, metavar="FILE", help="The graph to sweep.")
@fixture_option
@click.option("--input", metavar="JSON", help="The input: JSON text, @FILE or @-.")
@click.option("--answer", "answers", metavar="JSON", multiple=True, help="For each wait, in order.")
@click.option("--ledger", type=FILE, metavar="FILE", help="A file that the tools add lines to.")
@click.option("--world", type=FILE, metavar="MODULE|FILE", help=f"Defines {', '.join(_WORLD)}.")
@click.option("--kill", is_flag=True, help="Crash real processes with SIGKILL.")
@click.option("--during-recovery", is_flag=True, help="Also crash each recovery.")
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Only N of the points.")
@click.option("--seed", type=int, default=0, metavar="N", help="Which ones. [0]")
@click.option("--only", metavar="POINT", help='One point of a report, as "after call 2".')
@click.option("--sweep-store", type=FILE, metavar="PATH|URL", help="A store with no workers.")
@json_option
async def sweep(
    options: Options,
    agents: tuple[str, ...],
    flow: str | None,
    graph: str | None,
    fixture: str | None,
    input: str | None,
    answers: tuple[str, ...],
    ledger: str | None,
    world: str | None,
    sweep_store: str | None,
    as_json: bool,
    **how: Any,
) -> None:
    """Crash a run at every commit and call, and report what recovery gets wrong.

    The run's tools and models are really called, many times over: point them at test doubles.
    It uses a temporary store, and never your own.
    """
    chosen = 3 - [flow, graph, fixture].count(None)
    if chosen > 1 or (not chosen and len(agents) != 1):
        raise click.UsageError("Give one of --agent, --flow, --graph and --fixture.")
    value = None if input is None else read_json(input, "--input")
    how["answers"] = [read_json(answer, "--answer") for answer in answers]
    with ExitStack() as stack:
        async with load_runtime(options) as runtime:
            catalog = runtime.catalog
            found = [find_agent(catalog, agent) for agent in agents]
            program: object
            if fixture is not None:
                program, value = enter_fixture(stack, catalog, fixture)
            elif graph is not None:
                program = read_graph(graph)
            else:
                program = found[0] if flow is None else catalog.find_flow(flow)
            how |= _ledger(Path(ledger).expanduser(), stack) if ledger else {}
            untouched = how["observe"]() if ledger else None
            how |= _world(world) if world else {}
            report = await crash_sweep_async(
                program, value, store=sweep_store, **_settings_of(runtime), **how
            )
    if ledger and report.clean.observed == untouched:
        complain(f"warning: the run added nothing to {ledger}, so no repeat could show there.")
    if as_json:
        echo_json(report.to_dict())
    else:
        echo(str(report))
    raise click.exceptions.Exit(0 if report.ok else 1)


def _settings_of(runtime: Runtime) -> dict[str, Any]:
    """The arguments with which the sweep opens a runtime like this one after each crash."""
    catalog, plugins = runtime.catalog, runtime.catalog.plugins
    return {
        **catalog.given(),
        "deps": runtime.deps,
        "client": catalog.client,
        "config": plugins.config,
        "plugins": [plugin.name for plugin in plugins.all if plugin.package],
        "extra_plugins": [plugin.module for plugin in plugins.all if not plugin.package],
    }


def _ledger(path: Path, stack: ExitStack) -> dict[str, Callable[[], object]]:
    """The file is put back as it was, before each trial and at the end."""
    try:
        original = path.read_bytes() if path.exists() else None
    except OSError as error:
        raise InvalidValue(f"{path} cannot be read: {error.strerror}") from None

    def reset() -> None:
        if original is None:
            path.unlink(missing_ok=True)
        else:
            path.write_bytes(original)

    stack.callback(reset)
    return {
        "reset": reset,
        "observe": lambda: path.read_text(errors="replace") if path.exists() else "",
    }


def _world(source: str) -> dict[str, object]:
    try:
        module = import_source(source)
    except Exception as error:
        problem = describe_exception(error)
        raise ConfigError(f"--world {source} could not be loaded: {problem}") from None
    if found := {name: getattr(module, name) for name in _WORLD if hasattr(module, name)}:
        return found
    raise ConfigError(f"--world {source} defines none of {', '.join(_WORLD)}.")
