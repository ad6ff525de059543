"""`salvor run`, and the part of it that `salvor graph run` shares."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import click

from ..graph import Graph
from ..runtime import Flow, Runtime, run_uuid
from ..specs import Agent, Budgets
from ..values import InvalidValue, Json
from .driving import RunReporter, enter_fixture, fixture_option
from .inputs import (
    FILE,
    detach_option,
    json_option,
    label_option,
    quiet_option,
    read_json,
    read_messages,
    source_of,
)
from .options import Options, global_options
from .reports import exit_for, report, run_ahead
from .runtimes import files_of, find_agent, load_runtime, opening
from .shell_hints import Invocation

_WHOLE, _AMOUNT = click.IntRange(min=0), click.FloatRange(min=0)
_BUDGET_OPTIONS = (
    click.option("--max-steps", type=_WHOLE, metavar="N", help="Park after N model calls."),
    click.option("--max-tokens", type=_WHOLE, metavar="N", help="Park after N tokens."),
    click.option("--max-cost-usd", type=_AMOUNT, metavar="X", help="Park rather than spend more."),
    click.option(
        "--max-wall-time-seconds", type=_AMOUNT, metavar="X", help="Park after this long at work."
    ),
)
_START_OPTIONS = (
    click.option("--input", metavar="JSON", help="The input: JSON text, @FILE or @-."),
    click.option("--run-id", metavar="ID", help="Any text. Starting it again gives the same run."),
    label_option("Label the run."),
    *_BUDGET_OPTIONS,
    detach_option,
    quiet_option,
    json_option,
)


def _add(options: Sequence[Callable[[Any], Any]], function: Callable[..., Any]) -> Any:
    for option in reversed(options):
        function = option(function)
    return function


start_options = partial(_add, _START_OPTIONS)  # Their values are the fields of `Start`.
budget_options = partial(_add, _BUDGET_OPTIONS)


def budgets_in(flags: Mapping[str, Any]) -> Budgets | None:
    limits = {name: limit for name, limit in flags.items() if name.startswith("max_")}
    return None if set(limits.values()) == {None} else Budgets(**limits)


@dataclass
class Start:
    input: str | None
    run_id: str | None
    labels: dict[str, str]
    max_steps: int | None
    max_tokens: int | None
    max_cost_usd: float | None
    max_wall_time_seconds: float | None
    detach: bool
    quiet: bool
    as_json: bool
    after: str | None = None
    messages: str | None = None

    def read_input(self) -> Json:
        return None if self.input is None else read_json(self.input, "--input")

    async def go(
        self,
        runtime: Runtime,
        invocation: Invocation,
        program: Agent[Any] | Graph | Flow[Any],
        input: Json,
    ) -> None:
        """Start the run. The checks come first, so that a refused start creates no store."""
        run_id = run_uuid(uuid.uuid4() if self.run_id is None else self.run_id)
        budgets = budgets_in(vars(self))
        messages = None if self.messages is None else read_messages(self.messages)
        runtime.preflight(program, budgets=budgets, detach=self.detach)
        self._check_input(program, input)
        reporter = RunReporter(invocation, self.as_json, self.quiet)
        async with await opening(runtime, invocation.options, create=self.after is None):
            reporter.announce(f"run {run_id}")
            run = await reporter.drive(
                runtime,
                run_id,
                lambda: runtime.start(
                    program,
                    input,
                    run_id=run_id,
                    labels=self.labels or None,
                    budgets=budgets,
                    after=self.after,
                    messages=messages,
                    detach=self.detach,
                ),
            )
            ahead = await run_ahead(runtime, run)
        report(run, invocation, self.as_json, ahead)
        exit_for(run, ahead)

    def _check_input(self, program: Agent[Any] | Graph | Flow[Any], input: Json) -> None:
        try:
            if isinstance(program, Graph):
                program.check_input(input)
            elif isinstance(program, Flow):
                program.arguments(input)
        except InvalidValue as error:
            source = "with no --input" if self.input is None else source_of(self.input, "--input")
            raise InvalidValue(f"{source}: {error}") from None


@click.command()
@global_options
@click.option("--agent", type=FILE, metavar="NAME|HASH|FILE", help="The agent to run.")
@click.option("--flow", metavar="NAME", help="The flow to run.")
@fixture_option
@click.option("--after", metavar="RUN_ID", help="Continue the conversation of this agent run.")
@click.option("--messages", type=FILE, metavar="FILE", help="Go on from this history, in JSON.")
@start_options
async def run(
    options: Options, agent: str | None, flow: str | None, fixture: str | None, **flags: Any
) -> None:
    """Start an agent or a flow.

    A graph is started with `salvor graph run`.
    """
    start = Start(**flags)
    if [agent, flow, fixture].count(None) != 2:
        raise click.UsageError("Give one of --agent, --flow and --fixture.")
    if agent is not None and start.input is None:
        raise click.UsageError("--agent needs --input.")
    if fixture is not None and (start.input is not None or start.detach):
        raise click.UsageError("--fixture has its own input and model: drop --input and --detach.")
    if start.messages is not None and (flow is not None or start.after is not None):
        raise click.UsageError("--messages cannot be combined with --flow or --after.")
    if start.messages == "-" and start.input == "@-":
        raise click.UsageError("Only one of --messages and --input can read standard input.")
    input = start.read_input()
    with ExitStack() as stack:
        async with load_runtime(options) as runtime:
            program: Agent[Any] | Flow[Any]
            if fixture is not None:
                program, input = enter_fixture(stack, runtime.catalog, fixture)
            elif agent is not None:
                program = find_agent(runtime.catalog, agent)
            else:
                program = runtime.catalog.find_flow(flow or "")
            await start.go(runtime, Invocation(options, files_of(agent), fixture), program, input)
