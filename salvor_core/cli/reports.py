"""What a command prints about a run when it is done, with the commands that would continue it."""

import json
import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click

from ..log import COPY, State
from ..runtime import Doubt, Run, Runtime, Wait
from ..values import Json, brief, brief_json, validate_against_schema
from .output import echo, echo_json
from .shell_hints import Invocation

_MOST_SHOWN = 10
_PLACEHOLDER = "<json>"  # Not JSON, so pasting it unchanged answers nothing.


def spelled(state: State) -> str:
    return state.value.replace("_", "-")


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}Z"


async def run_ahead(runtime: Runtime, run: Run[Any]) -> Run[Any] | None:
    """The earlier run of its conversation that holds this one up, if one does."""
    ahead = run
    while ahead.after is not None and not ahead.steps:
        claims = (w.value for w in ahead.waits if w.kind == "claim" and w.run_id == ahead.id)
        if (claim := next(claims, None)) is None or claim.get("stranded"):
            break
        ahead = await runtime.get(claim["run_id"])
    return None if ahead is run or (ahead.state.terminal and not ahead.doubts) else ahead


def report(
    run: Run[Any], invocation: Invocation, as_json: bool, ahead: Run[Any] | None = None
) -> None:
    """Print a run's output, or else why it has stopped and how to continue it."""
    if as_json:
        echo_json(run.to_dict())
    elif run.state is State.COMPLETED:
        echo_json(run.status["output"])  # As recorded: `run.output` may be a model.
    else:
        echo(describe(run, invocation, ahead))


def describe(run: Run[Any], invocation: Invocation, ahead: Run[Any] | None) -> str:
    """Why a run has not completed, and the commands that lead on."""
    if ahead is None:
        return "\n".join(_describe(run, invocation))
    lines = [f"Run {run.id} is queued behind an earlier message.", ""]
    lines += _describe(ahead, invocation)
    if ahead.state.terminal:  # Resuming an open run also answers the messages behind it.
        lines += ["", "Then go on with:", f"  {invocation.command('resume', run.id)}"]
    return "\n".join(lines)


def exit_for(run: Run[Any], ahead: Run[Any] | None = None) -> None:
    """Set the exit code. A parked run is a success, unless it parked on something going wrong."""
    if went_wrong(ahead or run):
        raise click.exceptions.Exit(1)


def went_wrong(run: Run[Any]) -> bool:
    failures = [wait for wait in run.waits if wait.kind == "failure"]
    return bool(run.state is State.FAILED or run.doubts or failures)


def _describe(run: Run[Any], invocation: Invocation) -> Iterator[str]:
    if run.state is State.FAILED:
        yield f"Run {run.id} failed: {brief(run.error or '', 2000)}"
        return
    if run.custody == COPY and run.held:
        yield f"Run {run.id} is held: {run.held}:"
        yield f"  {invocation.command('take-over', run.id, code=False)}"
        return
    resume = invocation.command("resume", run.id)
    if run.state is State.ABANDONED:
        reason = run.status.get("reason")
        yield f"Run {run.id} was abandoned" + (f": {brief(reason, 600)}" if reason else ".")
    elif run.doubts:
        yield f"Run {run.id} needs reconciliation: a write may or may not have happened."
    elif run.driven:
        yield f"Run {run.id} is being driven by another process. Follow it with:"
        yield f"  {invocation.command('history', run.id, '--follow', code=False)}"
    elif run.state in (State.SUSPENDED, State.BUDGET_EXCEEDED, State.SLEEPING):
        yield f"Run {run.id} is parked: {spelled(run.state)}."
    elif run.held:
        yield f"Run {run.id} is held: {run.held}"
    else:
        yield f"Run {run.id} is ready for a worker. Or continue it here:"
        yield f"  {resume}"
    for doubt in run.doubts[:_MOST_SHOWN]:
        yield from ("", *_describe_doubt(run, doubt, invocation))
    for wait in run.waits[:_MOST_SHOWN]:
        yield from ("", *_describe_wait(run, wait, invocation))
    if len(run.doubts) > _MOST_SHOWN:
        yield f"\nThere are {len(run.doubts):,} writes in doubt. List them with:"
        yield f"  {invocation.command('replay', run.id, '--json', code=False)}"
    if len(run.waits) > _MOST_SHOWN:
        yield f"\nThere are {len(run.waits):,} open waits. List them with:"
        yield f"  {invocation.command('waits', run.id, code=False)}"
    if sum(wait.kind == "failure" for wait in run.waits) > 1:
        yield f"\nMake every failed call afresh with:\n  {resume}"
    if invocation.hides_store:
        yield "\nThe store's URL holds a password. Put the URL in SALVOR_STORE first."


def _describe_doubt(run: Run[Any], doubt: Doubt, invocation: Invocation) -> Iterator[str]:
    resolve = ("resolve", run.id, "--seq", doubt.seq)
    yield f"Write {doubt.seq}: {brief(doubt.tool)}, begun at {doubt.recorded_at}"
    yield f"  input: {brief_json(doubt.input, 2000)}"
    yield f"  key:   {brief(doubt.idempotency_key or 'none', 200)}"
    yield f"  cause: {brief(doubt.error, 600)}"
    yield "  Find out whether it happened. If it did, give its output; if not, say so:"
    yield f"    {invocation.command(*resolve, '--output', _PLACEHOLDER)}"
    yield f"    {invocation.command(*resolve, '--not-performed')}"


def _describe_wait(run: Run[Any], wait: Wait, invocation: Invocation) -> Iterator[str]:
    owner = "" if wait.run_id == run.id else f" of run {wait.run_id}"
    place = f" at `{brief(wait.node)}`" if wait.node else ""
    yield f"Wait {wait.id}{owner} ({wait.kind}{place}): {brief(wait.reason, 2000)}"
    if wait.kind in ("gate", "ask", "tool", "approval"):
        if wait.value is not None:
            yield f"  value:  {brief_json(wait.value, 2000)}"
        yield f"  schema: {brief_json(wait.input_schema, 2000)}"
    if wait.deadline is not None:
        yield f"  until:  {moment(wait.deadline)}"
    advice, words = _continuation(wait)
    yield f"  {advice}:"
    yield f"    {invocation.command(*words)}"


def _continuation(wait: Wait) -> tuple[str, tuple[object, ...]]:
    resume = ("resume", wait.run_id, "--wait", wait.id)
    match wait.kind:
        case "timer":
            return "A worker wakes it then. Or, once it is due", ("resume", wait.run_id)
        case "child" if "run_id" in wait.value:
            return "See what it waits for with", ("waits", wait.value["run_id"])
        case "child":
            return "See them with", ("list", "--parent", wait.run_id)
        case "claim" if wait.value.get("stranded"):
            resolve = ("resolve", wait.run_id, "--seq", wait.id, "--output", _PLACEHOLDER)
            return "Give the write's output with this, or else use --not-performed", resolve
        case "claim":
            return "Once the other run no longer holds it up", ("resume", wait.run_id)
        case "signal":
            name = wait.value
            if not name.startswith("-"):
                return "Send the signal with", ("signal", wait.run_id, name)
        case "failure" if wait.value.get("performed"):
            resolve = ("resolve", wait.run_id, "--seq", wait.id, "--output", _PLACEHOLDER)
            return "The write happened. Give an output in place of its own", resolve
        case "failure" if higher := higher_limit(wait):
            return "Ask again, with a higher limit", (*resume, "--input", json.dumps(higher))
        case "failure" if wait.value["kind"] in ("cut_off", "empty"):
            return "Ask the model again with", resume
        case "failure":
            return "Make the call afresh with", resume
        case "budget":
            return "Extend the budget with", (*resume, "--input", json.dumps(extension(wait)))
    if (answer := approval(wait)) is not None:
        no = False if answer is True else {"approved": False}
        refusable = not validate_against_schema(no, wait.input_schema)
        advice = f"Approve with this, or refuse with '{json.dumps(no)}'"
        return advice if refusable else "Approve with", (*resume, "--input", json.dumps(answer))
    return "Answer with", (*resume, "--input", _PLACEHOLDER)


def higher_limit(wait: Wait) -> Json | None:
    """The answer to suggest for a reply that was cut off, unless the model's window did that."""
    if wait.value["kind"] != "cut_off" or "max_response_tokens" not in wait.reason:
        return None
    sent = wait.input_schema["properties"]["max_response_tokens"]["minimum"] - 1
    return {"max_response_tokens": 2 * sent}


def approval(wait: Wait) -> Json | None:
    """The answer that approves, if this is a question of yes or no."""
    schema = wait.input_schema
    fields = schema if isinstance(schema, dict) else {}
    approves = wait.kind in ("gate", "approval") or "approved" in fields.get("properties", ())
    answer = True if fields.get("type") == "boolean" else {"approved": True} if approves else None
    return None if answer is None or validate_against_schema(answer, schema) else answer


def extension(wait: Wait) -> Json:
    """The budget extension to suggest: the limit again, or more if that would not be enough."""
    kind, limit = wait.value["budget"]["kind"], wait.value["budget"]["limit"]
    amount = max(limit, 2 * (wait.value["observed"] - limit))
    if kind == "cost_usd":
        return {"extend": {kind: float(f"{amount:.2g}")}}
    return {
        "extend": {"wall_time_seconds" if kind == "wall_time" else kind: math.ceil(amount) or 1}
    }
