"""Looking into one run: `history`, `replay`, `request` and `items`."""

import sys
from collections.abc import Iterator

import click

from ..log import (
    CALL_NOTES,
    AnyEvent,
    Event,
    RunState,
    check_log,
    describe_call,
    describe_usage,
    history_line,
)
from ..runtime import Item, Runtime, Wait
from ..runtime.views import cost_of, doubts_of, usage_of
from ..values import (
    MAX_WRAPPED_DEPTH,
    InvalidValue,
    Json,
    SalvorError,
    brief,
    brief_json,
    parse_json,
    printable,
)
from .inputs import FILE, agents_option, json_option, names_file, read_file
from .listing import dollars
from .options import Options, global_options
from .output import echo, echo_json, echo_table, is_terminal
from .progress import LiveText
from .run_actions import POSITION
from .runtimes import open_runtime

_REPLAY_KEYS = (
    "status",
    "usage",
    "next_seq",
    "pending",
    "cost_usd",
    "unpriced_calls",
    "waits",
    "doubts",
)


@click.command()
@global_options
@click.argument("run_id")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends or rests.")
@json_option
async def history(options: Options, run_id: str, follow: bool, as_json: bool) -> None:
    """Print a run's events.

    On a terminal, --follow also shows replies as they are written. With both --follow and --json,
    each event is a line of JSON.
    """
    async with open_runtime(options) as runtime:
        if follow:
            await _follow(runtime, run_id, as_json)
            return
        events = await runtime.history(run_id)
    if as_json:
        echo_json([event.to_dict() for event in events])
    else:
        echo("\n".join(map(_with_traceback, events)))


async def _follow(runtime: Runtime, run_id: str, as_json: bool) -> None:
    text, shows_text = LiveText(), is_terminal(sys.stderr) and not as_json
    try:
        async for item in runtime.stream(run_id, sub_agents=True):
            if isinstance(item, Event):
                text.on_event(item)
                text.end_line()
                echo(item.to_json() if as_json else _with_traceback(item))
            elif shows_text:
                text.on_text(item)
    finally:
        text.end_line()


def _with_traceback(event: AnyEvent) -> str:
    below = []
    if event.kind in CALL_NOTES or event.kind in (
        "ToolCallCompleted",
        "WriteResolved",
        "Suspended",
        "LaneFinished",
    ):
        below = event.payload.get("traceback", "").splitlines()
    return "\n".join([history_line(event), *(f"        {printable(line)}" for line in below)])


@click.command()
@global_options
@click.argument("subject", type=FILE, metavar="RUN_ID|FILE")
@click.option("--dry-run", is_flag=True, hidden=True)  # Salvor (Rust) takes it, to no effect.
@json_option
async def replay(options: Options, subject: str, dry_run: bool, as_json: bool) -> None:
    """Work out a run's state from its log, with no code and no call.

    FILE is what `history --json` prints.
    """
    if names_file(subject):
        found = _summarize(_read_history(subject))
    else:
        async with open_runtime(options) as runtime:
            run = (await runtime.get(subject)).to_dict()
        found = {key: run[key] for key in _REPLAY_KEYS}
    if as_json:
        echo_json(found)
    else:
        echo("\n".join(_describe(found)))


def _read_history(path: str) -> RunState:
    if path.lower().endswith(".jsonl"):
        envelopes = [
            parse_json(line, f"{path}, event on line {number}", MAX_WRAPPED_DEPTH)
            for number, line in enumerate(read_file(path, -1).splitlines(), 1)
            if line.strip()
        ]
    else:
        envelopes = parse_json(read_file(path), path, MAX_WRAPPED_DEPTH)
    if not isinstance(envelopes, list):
        raise InvalidValue(f"{path} is not a list of events, as `salvor history --json` prints")
    try:
        return check_log(map(Event.from_dict, envelopes))
    except SalvorError as error:
        raise InvalidValue(f"{path}: {error}") from None


def _summarize(state: RunState) -> dict[str, Json]:
    intent = state.pending_call()
    cost, unpriced_calls = cost_of(state, cut_off=True)
    return {
        "status": {"state": state.status().value, **state.status_fields()},
        "usage": usage_of(state),
        "next_seq": state.next_seq,
        "pending": intent and describe_call(intent),
        "cost_usd": cost,
        "unpriced_calls": unpriced_calls,
        "waits": [Wait.of(event).to_dict() for event in state.waits.values()],
        "doubts": [doubt.to_dict() for doubt in doubts_of(state, driven=False)],
    }


def _describe(found: dict[str, Json]) -> Iterator[str]:
    status, usage, call = dict(found["status"]), found["usage"], found["pending"]
    state = status.pop("state").replace("_", "-")
    yield f"status: {state} {brief_json(status, 200) if status else ''}".rstrip()
    yield f"next seq: {found['next_seq']}"
    yield f"usage: {describe_usage(usage)}, {dollars(found['cost_usd'], found['unpriced_calls'])}"
    if call is None:
        yield "pending: none"
    elif call["kind"] == "model":
        yield f"pending: model call at event {call['seq']}"
    else:
        what = f"{brief(call['tool'])} [{brief(call['effect'])}] input {brief_json(call['input'])}"
        yield f"pending: {what} at event {call['seq']}"
    for wait in found["waits"]:
        yield f"wait {wait['id']} ({brief(wait['kind'])}): {brief(wait['reason'], 200)}"


@click.command()
@global_options
@click.argument("run_id")
@click.argument("seq", type=POSITION)
@agents_option
@json_option
async def request(
    options: Options, run_id: str, seq: int, agents: tuple[str, ...], as_json: bool
) -> None:
    """Rebuild and print the model request at event SEQ."""
    async with open_runtime(options, agents=agents) as runtime:
        body = await runtime.request(run_id, seq)
    echo_json(body)


@click.command()
@global_options
@click.argument("run_id")
@agents_option
@json_option
async def items(options: Options, run_id: str, agents: tuple[str, ...], as_json: bool) -> None:
    """Print the finished items of a run's maps, even while it is parked."""
    async with open_runtime(options, agents=agents) as runtime:
        found = await runtime.items(run_id)
    if as_json:
        echo_json([{"map": item.map, "index": item.index, **_result(item)} for item in found])
    else:
        rows = ((item.map, item.index, brief_json(_result(item), 200)) for item in found)
        echo_table(("MAP", "INDEX", "RESULT"), rows)


def _result(item: Item) -> dict[str, Json]:
    return {"failure": item.failure.to_dict()} if item.failure else {"output": item.output}
