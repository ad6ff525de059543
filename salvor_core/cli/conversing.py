"""The verbs for conversations that have a name: `chat`, `send` and `conversation`."""

import asyncio
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, redirect_stdout
from typing import Any, get_args

import click

from ..runtime import Runtime
from ..runtime.conversations import IfBusy
from ..specs import Agent, Budgets
from ..values import InvalidValue, Json, brief_json
from .inputs import FILE, by_option, detach_option, json_option, label_option, read_json, read_text
from .options import Options, global_options
from .output import echo, echo_json, note
from .reports import exit_for, report, run_ahead
from .runtimes import files_of, find_agent, load_runtime, open_runtime, opening
from .shell_hints import Invocation
from .starting import budget_options, budgets_in
from .transcript import show_messages

agent_option = click.option(
    "--agent", required=True, type=FILE, metavar="NAME|HASH|FILE", help="The agent that answers."
)
labels_option = label_option("Label the conversation, or check that it has this label.")


@asynccontextmanager
async def _ready(
    options: Options, key: str, budgets: Budgets | None, detach: bool = False
) -> AsyncIterator[tuple[Runtime, Agent[Any]]]:
    """The open runtime and the agent. One that cannot answer is refused before a store is made."""
    async with load_runtime(options) as runtime:
        agent = find_agent(runtime.catalog, key)
        runtime.preflight(agent, budgets, detach=detach)
        async with await opening(runtime, options, create=True):
            yield runtime, agent


@click.command()
@global_options
@agent_option
@click.option("--conversation", "name", metavar="NAME", help="Begin it, or go on with it.")
@labels_option
@budget_options
@by_option
def chat(
    options: Options,
    agent: str,
    name: str | None,
    labels: dict[str, str],
    by: str | None,
    **limits: Any,
) -> None:
    """Talk to an agent. Ctrl-C stops a reply, and Ctrl-D leaves.

    Each line is a message. A budget is for each reply.
    """
    from anyio.from_thread import start_blocking_portal

    from .chat import Chat
    from .turns import Turns

    name = f"chat-{secrets.token_hex(4)}" if name is None else name
    budgets, invocation = budgets_in(limits), Invocation(options, files_of(agent))
    flags = [word for pair in labels.items() for word in ("--label", "=".join(pair))]
    for limit, value in limits.items():
        flags += [] if value is None else [f"--{limit.replace('_', '-')}", value]
    again = invocation.command("chat", "--agent", agent, "--conversation", name, *flags, code=False)
    # Line editing needs the main thread, and the runtime must not stall while a person types.
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(_ready(options, agent, budgets)) as (runtime, found),
    ):
        turns = Turns(runtime, found, name, labels, budgets, by)
        Chat(portal, turns, invocation).run(again)


@click.command()
@global_options
@click.argument("name")
@click.argument("message", required=False)
@agent_option
@click.option("--input", metavar="JSON", help="A message that is not text. Also @FILE or @-.")
@click.option(
    "--if-busy",
    type=click.Choice(get_args(IfBusy)),
    default="queue",
    help="What to do while an earlier message is being answered. [queue]",
)
@click.option("--message-id", metavar="ID", help="Any text. Sending it again gives the same run.")
@labels_option
@budget_options
@detach_option
@json_option
async def send(
    options: Options,
    name: str,
    message: str | None,
    agent: str,
    input: str | None,
    if_busy: IfBusy,
    message_id: str | None,
    labels: dict[str, str],
    detach: bool,
    as_json: bool,
    **limits: Any,
) -> None:
    """Add a message to the conversation NAME, and print the answer.

    MESSAGE is plain text, or - for standard input.
    """
    said, budgets = _message(message, input), budgets_in(limits)
    invocation = Invocation(options, files_of(agent))
    async with _ready(options, agent, budgets, detach) as (runtime, found):
        try:
            # A tool's own print() must not spoil the document.
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                run = await runtime.send(
                    found,
                    name,
                    said,
                    if_busy=if_busy,
                    message_id=message_id,
                    labels=labels,
                    budgets=budgets,
                    detach=detach,
                )
        except asyncio.CancelledError:
            note("\nsalvor: Stopping. A worker or the next send answers what was recorded.")
            raise
        ahead = await run_ahead(runtime, run)
    if not as_json:
        echo(f"run {run.id}")
    report(run, invocation, as_json, ahead)
    exit_for(run, ahead)


def _message(text: str | None, input: str | None) -> Json:
    if text is not None and input is None:
        return read_text("-").rstrip("\r\n") if text == "-" else text
    if input is not None and text is None:
        return read_json(input, "--input")
    raise click.UsageError("Give either MESSAGE or --input.")


@click.command()
@global_options
@click.argument("name")
@json_option
async def conversation(options: Options, name: str, as_json: bool) -> None:
    """Print the messages of the conversation NAME."""
    async with open_runtime(options) as runtime:
        messages = await runtime.conversation(name)
    if not messages:
        raise InvalidValue(f"There is no conversation {brief_json(name)} in this store.")
    if as_json:
        echo_json(messages)
    else:
        show_messages(messages)
