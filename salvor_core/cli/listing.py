"""Looking across runs: `list` and `waits`."""

from collections.abc import Callable, Iterable

import click

from ..log import State
from ..runtime import RunInfo, Wait
from ..values import brief, brief_json, short_hash
from .inputs import json_option, label_option
from .options import Options, global_options
from .output import complain, echo_json, echo_table
from .reports import moment, spelled
from .runtimes import NoStore, open_runtime

_WAITING = {State.SUSPENDED, State.BUDGET_EXCEEDED, State.NEEDS_RECONCILIATION, State.SLEEPING}
_PROGRESS = {State.RUNNING, State.AWAITING_MODEL, State.AWAITING_TOOL}
_GROUPS = {"waiting": _WAITING, "progress": _PROGRESS, "terminal": {*State} - _WAITING - _PROGRESS}
_COLOURS = {
    **dict.fromkeys(map(spelled, _WAITING), "yellow"),
    **dict.fromkeys(map(spelled, _PROGRESS), "cyan"),
    **dict.fromkeys(map(spelled, (State.FAILED, State.NEEDS_RECONCILIATION)), "red"),
    spelled(State.COMPLETED): "green",
}
_COLUMNS = ("RUN ID", "STATUS", "EVENTS", "STARTED", "LAST ACTIVITY", "TOKENS", "COST", "PROGRAM")
_IF_ANY: dict[str, Callable[[RunInfo], str]] = {  # Columns that are shown if some run fills them.
    "PARENT": lambda run: run.parent or "",
    "CHILDREN": lambda run: (
        f"{run.child_count} ({run.open_children} open)" if run.child_count else ""
    ),
    "HELD": lambda run: brief(run.held or "", 200),
}


class _StateName(click.Choice[str]):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return State(super().convert(value.replace("_", "-"), param, ctx).replace("-", "_"))


status_option = click.option(
    "--status",
    "states",
    type=_StateName([spelled(state) for state in State]),
    metavar="STATE",
    multiple=True,
    help="Only runs in this state. Repeatable.",
)


def dollars(amount: float, unpriced_calls: int) -> str:
    if not unpriced_calls:
        return f"${amount:.4f}"
    return f"${amount:.4f}+" if amount else "unpriced"


@click.command("list")
@global_options
@status_option
@click.option("--group", type=click.Choice(list(_GROUPS)), help="Only runs in these states.")
@click.option(
    "--agent", metavar="TEXT", help="Only runs with this in their program's hash or name."
)
@click.option("--parent", metavar="RUN_ID", help="Only the children of this run.")
@label_option()
@click.option("--limit", type=click.IntRange(min=0), metavar="N", help="Only the last N.")
@json_option
async def list_runs(
    options: Options,
    states: tuple[State, ...],
    group: str | None,
    agent: str | None,
    parent: str | None,
    labels: dict[str, str],
    limit: int | None,
    as_json: bool,
) -> None:
    """List runs, oldest first."""
    wanted = {*(states or State)} & (_GROUPS[group] if group else {*State})
    runs: list[RunInfo] = []
    try:
        async with open_runtime(options) as runtime:
            runs = await runtime.list(
                labels=labels,
                state=wanted if states or group else None,
                limit=None if agent else limit,
                newest_first=True,
                parent=parent,
            )
    except NoStore as missing:
        complain(missing)
    runs = [run for run in runs if not agent or _is_of(run, agent)][:limit][::-1]
    if as_json:
        echo_json([run.to_dict() for run in runs])
    else:
        more = {name: show for name, show in _IF_ANY.items() if any(map(show, runs))}
        rows = ((*_row(run), *(show(run) for show in more.values())) for run in runs)
        echo_table((*_COLUMNS, *more), rows, _COLOURS)


def _is_of(run: RunInfo, text: str) -> bool:
    names = (run.program, run.name or "", "" if run.kind == "agent" else f"{run.kind} run")
    return any(text.casefold() in name.casefold() for name in names)


def _row(run: RunInfo) -> tuple[object, ...]:
    name = run.name or (run.program if run.kind == "flow" else short_hash(run.program))
    return (
        run.id,
        spelled(run.state),
        run.event_count,
        moment(run.started_at),
        moment(run.updated_at),
        sum(run.usage.values()),
        dollars(run.cost_usd, run.unpriced_calls),
        f"{run.kind} {brief(name, 40)}",
    )


@click.command()
@global_options
@click.argument("run_id", required=False)
@label_option()
@json_option
async def waits(
    options: Options, run_id: str | None, labels: dict[str, str], as_json: bool
) -> None:
    """List the open waits of every run, or of one."""
    if run_id is not None and labels:
        raise click.UsageError("Give either RUN_ID or --label.")
    found: Iterable[Wait] = ()
    try:
        async with open_runtime(options) as runtime:
            if run_id is None:
                found = await runtime.waits(labels=labels)
            else:
                found = (await runtime.get(run_id)).waits
    except NoStore as missing:
        if run_id is not None:
            raise
        complain(missing)
    if as_json:
        echo_json([wait.to_dict() for wait in found])
    else:
        header = ("RUN ID", "WAIT", "KIND", "OPENED", "UNTIL", "REASON", "VALUE")
        echo_table(header, map(_wait_row, found))


def _wait_row(wait: Wait) -> tuple[object, ...]:
    until = moment(wait.deadline) if wait.deadline else "-"
    value = "" if wait.value is None else brief_json(wait.value)
    return wait.run_id, wait.id, wait.kind, moment(wait.opened_at), until, brief(wait.reason), value
