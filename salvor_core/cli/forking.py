"""`salvor fork`."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Literal

import click

from ..graph import ForkPlan, WriteHazard
from ..runtime import run_uuid
from ..values import brief, brief_json
from .continuing import POSITION, require_recorded_graph
from .driving import Driver
from .inputs import agents_option, detach_option, json_option, quiet_option, recorded_graph_option
from .opening import open_runtime
from .options import Options, global_options
from .output import echo, echo_json
from .pasting import Invocation
from .reports import exit_for, report

Consent = list[int] | Literal["all"]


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
@click.option("--dry-run", is_flag=True, help="Only print the plan.")
@click.option("--run-id", metavar="ID", help="The id of the fork.")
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
    dry_run: bool,
    run_id: str | None,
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
    child, invocation = run_uuid(run_id or uuid.uuid4()), Invocation(options, agents)
    async with open_runtime(options, agents=agents) as runtime:
        await require_recorded_graph(runtime, origin, graph)
        plan = await runtime.fork(origin, point, acknowledge_writes=consent, dry_run=True)
        if dry_run or not plan.would_proceed:
            if as_json:
                echo_json(plan.to_dict() | {"dry_run": dry_run})
            else:
                flags = ["--at" if from_node is None else "--from-node", point]
                flags += (["--run-id", run_id] if run_id else []) + (["--detach"] if detach else [])
                echo("\n".join(_describe(plan, place, invocation, flags)))
            raise click.exceptions.Exit(0 if dry_run else 1)
        driver = Driver(invocation, as_json, quiet)
        driver.announce(f"run {child} (forked from {plan.origin} at {place})")
        # A write that the origin has made since the plan was drawn up has no consent.
        planned = [write.seq for write in plan.writes]
        run = await driver.drive(
            runtime,
            child,
            lambda: runtime.fork(
                origin, point, acknowledge_writes=planned, new_id=child, detach=detach
            ),
        )
    report(run, invocation, as_json)
    exit_for(run)


def _describe(
    plan: ForkPlan, place: str, invocation: Invocation, flags: list[str | int]
) -> Iterator[str]:
    yield f"A fork of {plan.origin} at {place} copies {len(plan.prefix):,} event(s)."
    if not plan.writes:
        yield "It makes no write again."
    yield from _calls("It would make these writes again:", plan.writes)
    yield from _calls(
        "It would repeat these idempotent calls, under the same keys:", plan.idempotent_calls
    )
    if plan.writes:
        positions = ",".join(str(write.seq) for write in plan.writes)
        flags = [*flags, "--acknowledge-writes", positions if len(plan.writes) <= 50 else "all"]
    yield (
        "Go ahead with:"
        if plan.would_proceed
        else "It is refused until you acknowledge the writes:"
    )
    yield f"  {invocation.command('fork', plan.origin, *flags)}"


def _calls(title: str, calls: Sequence[WriteHazard]) -> Iterator[str]:
    if calls:
        yield title
    for call in calls:
        yield f"{call.seq:>6}  {brief(call.tool)} {brief_json(call.input, 200)}"
