"""The verbs that act on a run that exists: `resume`, `signal`, `resolve` and `abandon`."""

from contextlib import ExitStack

import click

from ..log import State
from ..runtime import UNSET, Runtime, run_uuid
from ..specs import RunQuery
from ..values import InvalidValue, short_hash
from .driving import RunReporter, enter_fixture, fixture_option
from .inputs import (
    agents_option,
    by_option,
    detach_option,
    json_option,
    quiet_option,
    read_graph,
    read_json,
    recorded_graph_option,
)
from .options import Options, global_options
from .output import echo, note
from .reports import exit_for, report, run_ahead
from .runtimes import open_runtime
from .shell_hints import Invocation

POSITION = click.IntRange(min=0)


async def require_recorded_graph(runtime: Runtime, run_id: str, file: str | None) -> None:
    """Refuse a graph that differs from the run's, since a run always uses its stored graph."""
    if file is None:
        return
    given, head = read_graph(file).hash, (await runtime.history(run_id))[0]
    graph = head.payload if head.kind == "GraphRunStarted" else None
    if graph is None or given not in (graph["graph_hash"], graph.get("unpinned")):
        recorded = short_hash(graph["graph_hash"]) if graph else "no graph"
        raise InvalidValue(
            f"{file} is {short_hash(given)}, but run {run_id} has {recorded}. Leave --graph out to"
            " go on with what the run has."
        )


@click.command()
@global_options
@click.argument("run_id")
@click.option("--input", metavar="JSON", help="The answer: JSON text, @FILE or @-.")
@click.option(
    "--wait", type=POSITION, metavar="ID", help="Which wait. Needed once a run has asked twice."
)
@by_option
@agents_option
@recorded_graph_option
@fixture_option
@detach_option
@quiet_option
@json_option
async def resume(
    options: Options,
    run_id: str,
    input: str | None,
    wait: int | None,
    by: str | None,
    agents: tuple[str, ...],
    graph: str | None,
    fixture: str | None,
    detach: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    """Answer a wait, retry a failed call, or recover a crashed run."""
    answer = UNSET if input is None else read_json(input, "--input")
    run_id, invocation = run_uuid(run_id), Invocation(options, agents, fixture)
    with ExitStack() as stack:
        async with open_runtime(options, agents=agents) as runtime:
            await require_recorded_graph(runtime, run_id, graph)
            if fixture is not None:
                enter_fixture(stack, runtime.catalog, fixture)
            rows = await runtime.store.runs(RunQuery(run_id=run_id))
            before = sum(row.next_seq for row in rows)
            if any(row.driven for row in rows) and not (detach or quiet):
                note(f"Another process is driving run {run_id}. Waiting until it ends or rests.")
            run = await RunReporter(invocation, as_json, quiet).drive(
                runtime,
                run_id,
                lambda: runtime.resume(run_id, answer, wait=wait, by=by, detach=detach),
            )
            ahead = await run_ahead(runtime, run)
    if run.state is State.COMPLETED and run.event_count == before and not as_json:
        echo(f"Run {run_id} had already completed, with this output:")
    report(run, invocation, as_json, ahead)
    exit_for(run, ahead)


@click.command()
@global_options
@click.argument("run_id")
@click.argument("name")
@click.option("--input", "--payload", metavar="JSON", help="The payload: JSON text, @FILE or @-.")
@by_option
@agents_option
@fixture_option
@detach_option
@quiet_option
@json_option
async def signal(
    options: Options,
    run_id: str,
    name: str,
    input: str | None,
    by: str | None,
    agents: tuple[str, ...],
    fixture: str | None,
    detach: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    """Send a named signal, which is kept until the run waits for it."""
    payload = None if input is None else read_json(input, "--input")
    run_id, invocation = run_uuid(run_id), Invocation(options, agents, fixture)
    with ExitStack() as stack:
        async with open_runtime(options, agents=agents) as runtime:
            if fixture is not None:
                enter_fixture(stack, runtime.catalog, fixture)
            run = await RunReporter(invocation, as_json, quiet).drive(
                runtime, run_id, lambda: runtime.signal(run_id, name, payload, by=by, detach=detach)
            )
    report(run, invocation, as_json)
    exit_for(run)


@click.command()
@global_options
@click.argument("run_id")
@click.option("--output", metavar="JSON", help="It happened, with this output. Also @FILE or @-.")
@click.option("--not-performed", is_flag=True, help="It did not happen, so it may run again.")
@click.option("--seq", type=POSITION, metavar="SEQ", help="Which write, if several are in doubt.")
@by_option
@agents_option
@recorded_graph_option
@fixture_option
@json_option
async def resolve(
    options: Options,
    run_id: str,
    output: str | None,
    not_performed: bool,
    seq: int | None,
    by: str | None,
    agents: tuple[str, ...],
    graph: str | None,
    fixture: str | None,
    as_json: bool,
) -> None:
    """Say what became of a write that is in doubt.

    This only records. --agent and --fixture fill in the command that it prints.
    """
    if (output is None) != not_performed:
        raise click.UsageError("Give either --output or --not-performed.")
    value = UNSET if output is None else read_json(output, "--output")
    async with open_runtime(options) as runtime:
        await require_recorded_graph(runtime, run_id, graph)
        run = await runtime.resolve(run_id, value, performed=not not_performed, seq=seq, by=by)
    if not as_json:
        echo(f"Resolved: the write {'did not happen' if not_performed else 'happened'}.")
    report(run, Invocation(options, agents, fixture), as_json)


@click.command()
@global_options
@click.argument("run_id")
@click.option("--reason", metavar="TEXT", help="Recorded in the log.")
@by_option
@json_option
async def abandon(
    options: Options, run_id: str, reason: str | None, by: str | None, as_json: bool
) -> None:
    """End a run for good."""
    async with open_runtime(options) as runtime:
        run = await runtime.abandon(run_id, reason, by=by)
    report(run, Invocation(options), as_json)
