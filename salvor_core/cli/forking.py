"""`salvor fork`."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Literal

import click

from ..graph.fork import ForkPlan, WriteHazard
from ..runtime import run_uuid
from ..values import brief, brief_json
from .driving import RunReporter
from .inputs import (
    agents_option,
    by_option,
    detach_option,
    json_option,
    quiet_option,
    recorded_graph_option,
)
from .options import Options, global_options
from .output import echo, echo_json
from .reports import exit_for, report
from .run_actions import POSITION, require_recorded_graph
from .runtimes import open_runtime
from .shell_hints import Invocation

Consent = list[int] | Literal["all"]
Alongside = list[str] | Literal["all"]


def _consent(_ctx: click.Context, _option: object, text: str) -> Consent:
    try:
        return "all" if text == "all" else [int(seq) for seq in text.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither `all` nor positions, as in 4,9.") from None


@click.command()
@global_options
@click.argument("origin", metavar="RUN_ID")
@click.option("--from-node", metavar="NODE", help="Start again at this top-level node.")
@click.option("--at", type=POSITION, metavar="SEQ", help="Start again at this recorded call.")
@click.option(
    "--acknowledge-writes",
    "consent",
    metavar="SEQ,SEQ|all",
    default="",
    callback=_consent,
    help="The writes that may be made again.",
)
@click.option("--replace", is_flag=True, help="Abandon the run first, if it has not ended.")
@click.option(
    "--alongside",
    metavar="RUN_ID|all",
    multiple=True,
    help="Keep this run as well, though both may make the same writes. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Only print the plan.")
@click.option("--run-id", metavar="ID", help="The id of the fork.")
@by_option
@agents_option
@recorded_graph_option
@detach_option
@quiet_option
@json_option
async def fork(
    options: Options,
    origin: str,
    from_node: str | None,
    at: int | None,
    consent: Consent,
    replace: bool,
    alongside: tuple[str, ...],
    dry_run: bool,
    run_id: str | None,
    by: str | None,
    agents: tuple[str, ...],
    graph: str | None,
    detach: bool,
    quiet: bool,
    as_json: bool,
) -> None:
    """Copy a run up to a node or a call, and go on from there."""
    point = from_node if at is None else at
    if point is None or None not in (from_node, at):
        raise click.UsageError("Give either --from-node or --at.")
    place = f"event {at}" if from_node is None else f"node `{brief(from_node)}`"
    invocation = Invocation(options, agents)
    kept: Alongside = "all" if "all" in alongside else list(alongside)
    async with open_runtime(options, agents=agents) as runtime:
        await require_recorded_graph(runtime, origin, graph)
        plan = await runtime.fork(
            origin, point, acknowledge_writes=consent, replace=replace, alongside=kept, dry_run=True
        )
        if dry_run or not plan.would_proceed:
            if as_json:
                echo_json(plan.to_dict() | {"dry_run": dry_run})
            else:
                flags = ["--at" if from_node is None else "--from-node", point]
                flags += (["--run-id", run_id] if run_id else []) + (["--detach"] if detach else [])
                echo("\n".join(_describe(plan, place, invocation, flags, replace)))
            raise click.exceptions.Exit(0 if dry_run else 1)
        if not detach:  # Check first, so that no id is printed for a fork that is then refused.
            await runtime.preflight_run(origin)
        child = run_uuid(run_id or plan.new_id or uuid.uuid4())
        reporter = RunReporter(invocation, as_json, quiet)
        reporter.announce(f"run {child} (forked from {plan.origin} at {place})")
        # The user agreed to this plan only, and not to writes or forks that were made after it.
        planned = [write.seq for write in plan.writes]
        known = [run.run_id for run in plan.other_runs] + ([] if replace else [plan.origin])
        run = await reporter.drive(
            runtime,
            child,
            lambda: runtime.fork(
                origin,
                point,
                acknowledge_writes=planned,
                replace=replace,
                alongside=known,
                new_id=child,
                by=by,
                detach=detach,
            ),
        )
    report(run, invocation, as_json)
    exit_for(run)


def _describe(
    plan: ForkPlan, place: str, invocation: Invocation, flags: list[str | int], replace: bool
) -> Iterator[str]:
    yield f"A fork of {plan.origin} at {place} copies {len(plan.prefix):,} event(s)."
    if not plan.writes:
        yield "It makes no write again."
    yield from _calls("It would make these writes again:", plan.writes)
    yield from _calls(
        "It would repeat these idempotent calls, under the same keys:", plan.idempotent_calls
    )
    if plan.approvals:
        yield f"It asks again for {len(plan.approvals):,} approval(s), since each covers one call."
    if plan.other_runs:
        yield "It could repeat what these runs have written or may still write:"
    for run in plan.other_runs:
        yield f"  {run}"
        flags = [*flags, "--alongside", run.run_id]
    if plan.writes:
        positions = ",".join(str(write.seq) for write in plan.writes)
        flags = [*flags, "--acknowledge-writes", positions if len(plan.writes) <= 50 else "all"]
    replacing, keeping = ["--replace"], ["--alongside", plan.origin]
    if plan.needs_choice:
        ways = {
            "The run has not ended, so you must choose. To abandon it for the fork:": replacing,
            "To keep both, so that each may make the writes that are still to come:": keeping,
        }
    else:
        what = "the writes" if plan.unacknowledged else "those runs"
        title = f"It is refused until you acknowledge {what}:"
        choice = [] if not plan.origin_open else replacing if replace else keeping
        ways = {"Go ahead with:" if plan.would_proceed else title: choice}
    for title, choice in ways.items():
        yield title
        yield f"  {invocation.command('fork', plan.origin, *flags, *choice)}"


def _calls(title: str, calls: Sequence[WriteHazard]) -> Iterator[str]:
    if calls:
        yield title
    for call in calls:
        yield f"{call.seq:>6}  {brief(call.tool)} {brief_json(call.input, 200)}"
