"""`salvor schedule`."""

from datetime import datetime

import click

from ..runtime.worker.schedules.listing import list_schedules
from .inputs import json_option
from .options import Options, accept_global_options, global_options
from .output import echo, echo_json, echo_table
from .runtimes import load_runtime, opening


@click.group()
@accept_global_options
def schedule() -> None:
    """Look at the schedules in the settings."""


@schedule.command("list")
@global_options
@json_option
async def list_all(options: Options, as_json: bool) -> None:
    """Show each schedule's next and last ticks, and what became of the last."""
    async with load_runtime(options) as runtime:
        if runtime.is_open or await runtime.store.exists():
            async with await opening(runtime, options, create=False):
                found = await runtime.schedules()
        else:  # People check their settings before any worker has made the store.
            found = await list_schedules(None, runtime.catalog.plugins.config, runtime.clock.now())
    if as_json:
        echo_json([each.to_dict() for each in found])
    elif not found:
        echo("There are no schedules. Add a table [schedules.NAME] to the settings.")
    else:
        rows = [
            (
                each.name,
                each.cron,
                each.timezone,
                _time(each.next_tick),
                _time(each.last_tick),
                f"queued ({each.queued})" if each.outcome == "queued" else each.outcome or "-",
                each.last_run_id or "-",
            )
            for each in found
        ]
        echo_table(("NAME", "CRON", "ZONE", "NEXT", "LAST", "OUTCOME", "LAST RUN"), rows)


def _time(moment: datetime | None) -> str:
    return "-" if moment is None else moment.isoformat(" ")
