"""Looking after a store: `verify`, `delete`, `prune`, `export`, `import` and `take-over`."""

import os
import re
from datetime import timedelta

import click

from ..log import State
from ..runtime import run_uuid
from ..runtime.maintenance.results import Moved
from .inputs import FILE, by_option, json_option, label_option
from .listing import status_option
from .options import Options, global_options
from .output import complain, echo, echo_json, note
from .reports import report
from .runtimes import open_runtime
from .shell_hints import Invocation

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_RISK = "If another store goes on with the same run, both make its writes."

_run_ids = click.argument("run_ids", metavar="[RUN_ID]...", nargs=-1)
_force = click.option(
    "--force", is_flag=True, help="Take over even what another store has imported, if that is gone."
)
_damaged = click.option(
    "--damaged", is_flag=True, help="Also delete a run that fails `verify`, whatever its state."
)


def _age(_ctx: click.Context, _option: object, text: str | None) -> timedelta | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([0-9]{1,6})([smhdw])|0", text):
        return timedelta(**{_UNITS[match[2]]: int(match[1])}) if match[1] else timedelta()
    raise click.BadParameter(f"{text!r} is not an age such as 90s, 15m, 12h, 30d or 2w.")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@click.command()
@global_options
@_run_ids
@label_option()
@json_option
async def verify(
    options: Options, run_ids: tuple[str, ...], labels: dict[str, str], as_json: bool
) -> None:
    """Check that no run's log was edited, cut or reordered."""
    async with open_runtime(options) as runtime:
        result = await runtime.verify(run_ids or None, labels=labels)
    if as_json:
        echo_json(result.to_dict())
    else:
        for damage in result.damaged:
            echo(str(damage))
        echo(f"Checked {_count(result.runs, 'run')}: {len(result.damaged) or 'none'} damaged.")
    raise click.exceptions.Exit(0 if result.ok else 1)


@click.command()
@global_options
@click.argument("run_id")
@_damaged
@json_option
async def delete(options: Options, run_id: str, damaged: bool, as_json: bool) -> None:
    """Delete a run that has ended, or a copy. Its id cannot be used again."""
    async with open_runtime(options) as runtime:
        await runtime.delete(run_id, damaged=damaged)
    if as_json:
        echo_json({"run": run_uuid(run_id), "deleted": True})
    else:
        echo(f"Deleted run {run_uuid(run_id)}.")


@click.command()
@global_options
@_run_ids
@click.option(
    "--older-than", metavar="AGE", callback=_age, help="Only runs idle this long, as 12h or 30d."
)
@label_option()
@status_option
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@_damaged
@json_option
async def prune(
    options: Options,
    run_ids: tuple[str, ...],
    older_than: timedelta | None,
    labels: dict[str, str],
    states: tuple[State, ...],
    dry_run: bool,
    damaged: bool,
    as_json: bool,
) -> None:
    """Delete the runs that have ended and that match."""
    if older_than is None and not (run_ids or labels or states):
        raise click.UsageError("Say which runs; `--older-than 0` means all that have ended.")
    async with open_runtime(options) as runtime:
        result = await runtime.prune(
            run_ids or None,
            older_than=older_than,
            labels=labels,
            state=states or None,
            dry_run=dry_run,
            damaged=damaged,
        )
    if as_json:
        echo_json(result.to_dict())
    else:
        for run_id in result.deleted if dry_run else ():
            echo(run_id)
        for reason in result.kept.values():
            complain(f"Kept: {reason}")
        kept = f", and {'keep' if dry_run else 'kept'} {len(result.kept)}" if result.kept else ""
        verb = "Would delete" if dry_run else "Deleted"
        echo(f"{verb} {_count(len(result.deleted), 'run')}{kept}.")
    raise click.exceptions.Exit(1 if run_ids and result.kept else 0)


@click.command()
@global_options
@click.argument("file", type=FILE)
@_run_ids
@label_option()
@status_option
@click.option("--move", is_flag=True, help="End the runs here, to go on where they are imported.")
@click.option("--own-claims", is_flag=True, help="Leave out the claims of deleted runs too.")
@json_option
async def export(
    options: Options,
    file: str,
    run_ids: tuple[str, ...],
    labels: dict[str, str],
    states: tuple[State, ...],
    move: bool,
    own_claims: bool,
    as_json: bool,
) -> None:
    """Write runs to a new FILE, to be imported into another store."""
    async with open_runtime(options) as runtime:
        moved = await runtime.export_runs(
            _path(file),
            run_ids or None,
            labels=labels,
            state=states or None,
            move=move,
            all_claims=False if own_claims else None,
        )
    for run_id, reason in moved.skipped.items():
        complain(f"Skipped {run_id}: {reason}")
    verb = "Moved" if move else "Exported"
    _report(moved, f"{verb} {_count(len(moved.runs), 'run')} to {file}", as_json)
    if move and moved.skipped:
        note(f"{_count(len(moved.skipped), 'run')} stayed here. Move again to take them along.")
    if moved.moved_before and not as_json:
        note(
            f"{_count(len(moved.moved_before), 'run')} had been moved before. Import this file"
            " into the same store as any earlier one, or they will go on in both."
        )
    if moved.copies and not as_json:
        hint = "" if move else " To have them go on there instead of here, pass --move."
        note(f"{_count(len(moved.copies), 'run')} will arrive as copies, which do nothing.{hint}")
    raise click.exceptions.Exit(1 if moved.skipped else 0)


@click.command("import")
@global_options
@click.argument("file", type=FILE)
@click.option(
    "--take-over",
    is_flag=True,
    help="Let runs that were not moved go on. Their originals must not.",
)
@_force
@by_option
@json_option
async def import_runs(
    options: Options, file: str, take_over: bool, force: bool, by: str | None, as_json: bool
) -> None:
    """Add the runs of an exported FILE. Importing it twice is harmless."""
    async with open_runtime(options, create=True) as runtime:
        moved = await runtime.import_runs(_path(file), take_over=take_over, by=by, force=force)
    known = f" ({len(moved.skipped):,} here already)" if moved.skipped else ""
    _report(moved, f"Imported {_count(len(moved.runs), 'run')}{known}", as_json)
    if as_json:
        return
    if moved.taken_over:
        note(f"Took over {_count(len(moved.taken_over), 'run')}. {_RISK}")
    if moved.moved_before:
        note(
            f"{_count(len(moved.moved_before), 'run')} in this file left this store with it, or"
            " went to another store first. To go on with them here instead, pass --take-over."
        )
    elif moved.copies:
        note(
            f"{_count(len(moved.copies), 'run')} arrived as copies, which do nothing. Move them"
            " with `export --move`, or pass --take-over if the originals will never go on."
        )


@click.command("take-over")
@global_options
@click.argument("run_id")
@_force
@by_option
@json_option
async def take_over(
    options: Options, run_id: str, force: bool, by: str | None, as_json: bool
) -> None:
    """Let a copy, or a moved run, go on here. No other store may drive it."""
    async with open_runtime(options) as runtime:
        was_away = (await runtime.info(run_id)).custody
        run = await runtime.take_over(run_id, by=by, force=force)
    if was_away:
        note(_RISK)
    report(run, Invocation(options), as_json)


def _path(file: str) -> str:
    if file == "-":
        raise click.UsageError("FILE must be a file, since an export is checked before it is used.")
    return os.path.expanduser(file)


def _report(moved: Moved, text: str, as_json: bool) -> None:
    if as_json:
        echo_json(moved.to_dict())
    else:
        documents, claims = _count(moved.documents, "document"), _count(moved.claims, "claim")
        echo(f"{text}, with {documents} and {claims}.")
