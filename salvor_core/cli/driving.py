"""What every verb that drives a run has in common: progress, interruption, and the report."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ..runtime import Catalog, Run, Runtime
from ..specs import Agent, ConfigError, RunQuery
from ..values import Json, SalvorError
from .inputs import FILE
from .output import complain, echo, is_terminal, note, show_traceback
from .progress import showing_progress
from .shell_hints import Invocation

fixture_option = click.option(
    "--fixture", type=FILE, metavar="DIR", help="An agent with its input and a scripted model."
)


@dataclass(frozen=True)
class RunReporter:
    """Shows the progress of a run, and says how to continue it if it is cut short."""

    invocation: Invocation
    as_json: bool
    quiet: bool

    def announce(self, line: str) -> None:
        """Print the run's id before any work, so that the user has it even after a crash."""
        (note if self.as_json else echo)(line)

    async def drive(
        self, runtime: Runtime, run_id: str, verb: Callable[[], Awaitable[Run[Any]]]
    ) -> Run[Any]:
        resume = self.invocation.command("resume", run_id)
        try:
            with ExitStack() as stack:
                if not self.quiet:
                    resumed = is_terminal(sys.stderr) and await recorded_events(runtime, run_id)
                    earlier = await runtime.history(run_id) if resumed else ()
                    stack.enter_context(showing_progress(runtime, run_id, earlier))
                if self.as_json:  # A tool's own print() must not spoil the document.
                    stack.enter_context(redirect_stdout(sys.stderr))
                return await verb()
        except asyncio.CancelledError:
            note(
                "\nsalvor: Stopping once the calls in flight are recorded. Ctrl-C again stops now."
            )
            note(f"Run {run_id} is recoverable. Continue it with:\n  {resume}")
            raise
        except SalvorError:
            raise
        except Exception as error:
            show_traceback(error)
            if await recorded_events(runtime, run_id):
                complain(f"Run {run_id} is recoverable. Once this is fixed, continue it with:")
                note(f"  {resume}")
            raise click.exceptions.Exit(1) from None


async def recorded_events(runtime: Runtime, run_id: str) -> int:
    """The length of a run's log, without reading it; 0 if there is no such run."""
    return sum(row.next_seq for row in await runtime.store.runs(RunQuery(run_id=run_id)))


def enter_fixture(stack: ExitStack, catalog: Catalog, directory: str) -> tuple[Agent[Any], Json]:
    """The fixture's agent and input. Its model is served until `stack` closes."""
    fixture = catalog.plugins.one(
        "salvor_open_fixture",
        f"A reader for {directory}",
        directory=Path(directory),
        find_tool=catalog.find_tool,
    )
    if fixture is None:
        raise ConfigError(
            f"No plugin reads {directory} as a fixture.{catalog.plugins.failure_note()}"
        )
    agent, input = stack.enter_context(fixture)
    catalog.add(agent)
    return agent, input
