"""The verbs of a deploy: `worker` and `check`."""

import asyncio

import click

from ..values import printable
from .inputs import agents_option, concurrency_option, json_option, label_option, quiet_option
from .options import Options, global_options
from .output import complain, echo, echo_json
from .progress import show_with_run_id
from .runtimes import open_runtime


@click.command()
@global_options
@click.option("--once", is_flag=True, help="Stop when no run is left to drive.")
@concurrency_option
@click.option(
    "--queue",
    "queues",
    multiple=True,
    metavar="NAME",
    help="Only runs with the label queue=NAME; `default` is those with none. Repeatable.",
)
@label_option()
@agents_option
@quiet_option
async def worker(
    options: Options,
    once: bool,
    concurrency: int,
    queues: tuple[str, ...],
    labels: dict[str, str],
    agents: tuple[str, ...],
    quiet: bool,
) -> None:
    """Drive every run that is new, answered, due or has lost its driver."""
    async with open_runtime(options, create=True, agents=agents) as runtime:
        if trouble := runtime.catalog.plugins.failure_note():
            complain(trouble.strip())
        if not quiet:
            runtime.observe(show_with_run_id)

        def announce() -> None:
            if not (quiet or once):
                complain("The worker is ready. Ctrl-C stops it.")

        work = asyncio.create_task(
            runtime.work(
                concurrency, once=once, labels=labels, queues=queues or None, on_ready=announce
            )
        )
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            work.cancel()
            complain("Stopping once the calls in flight are recorded. Ctrl-C again stops now.")
            await asyncio.wait([work])


@click.command()
@global_options
@label_option()
@agents_option
@click.option("--full", is_flag=True, help="Replay from the first event, not from a checkpoint.")
@json_option
async def check(
    options: Options, labels: dict[str, str], agents: tuple[str, ...], full: bool, as_json: bool
) -> None:
    """Replay unfinished runs against the installed code, with no live call."""
    async with open_runtime(options, agents=agents) as runtime:
        problems = await runtime.check(labels=labels, full=full)
    if as_json:
        echo_json([vars(problem) for problem in problems])
    elif not problems:
        echo("Every unfinished run can go on with this code.")
    else:
        for problem in problems:
            place = "" if problem.position is None else f" at event {problem.position}"
            echo(f"{problem.run_id}  {problem.code}{place}: {printable(problem.message)}")
    if problems:
        raise click.exceptions.Exit(1)
