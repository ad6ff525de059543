"""The one protocol by which a lane parks: open a wait, then take what closes it."""

import asyncio
import math
from datetime import timedelta
from typing import NoReturn, TypeAlias

from ..journal import deadline_of
from ..log import (
    SECOND,
    AnyEvent,
    Divergence,
    Event,
    Opening,
    format_time,
    kinds,
    present,
    wait_kind,
)
from ..values import InvalidValue, Json, join_violations, schema_problem, to_json
from .answers import QUESTIONS, violations_of
from .errors import CallFailed
from .scheduling.lane import Lane
from .scheduling.scheduler import SHORT_SLEEP, Blocked

Wait: TypeAlias = Event[kinds.Suspended]

_LONGEST_WAIT = 100 * 365 * 86400


def seconds_in(duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds > _LONGEST_WAIT:
        raise InvalidValue(f"{duration!r} is not a number of seconds up to 100 years")
    return max(seconds, 0)


async def open_wait(
    lane: Lane, kind: str, reason: str, schema: Json, timeout: float | None = None, **shown: Json
) -> Wait:
    """Record a wait. `shown` is what the answer is about, so replay compares it too."""
    compared = {"kind": kind, "reason": to_json(reason), "input_schema": schema, **shown}
    if await lane.peek_recorded():
        if lane.before_upgrade:  # Salvor may have written the schema, and otherwise than today.
            del compared["input_schema"]
        return lane.take(kinds.Suspended, compared)
    wait = emit_wait(lane, timeout, **compared)
    await lane.commit()
    return wait


def emit_wait(lane: Lane, timeout: float | None, **fields: Json) -> Wait:
    if problem := schema_problem(fields["input_schema"]):
        raise lane.misuse(f"the schema of an answer is not valid JSON Schema: {problem}")
    payload = present(**fields)
    if timeout is not None:
        now = lane.services.clock.now()
        payload["deadline"] = format_time(now + int(timeout * SECOND))
    wait = lane.emit(kinds.Suspended, payload)
    lane.journal.watch(wait)
    return wait


async def await_answer(lane: Lane, wait: Opening) -> AnyEvent:
    """The `Resumed` or `WaitExpired` that closes a wait. Until there is one, the lane parks."""
    answer = await _await_closing(lane, wait)
    if wait.kind != "Suspended" or not (problem := _outdated(lane, wait, answer)):
        return answer
    if await lane.peek_recorded():
        wait = lane.take(kinds.Suspended, {"kind": wait_kind(wait)})
    else:
        reason = to_json(f"{wait.payload['reason']} (The last answer was refused: {problem})")
        fields, deadline = {**wait.payload, "deadline": None, "reason": reason}, deadline_of(wait)
        wait = emit_wait(lane, deadline and (deadline - wait.at) / SECOND, **fields)
        await lane.commit()
    return await _await_closing(lane, wait)


def _outdated(lane: Lane, wait: Wait, answer: AnyEvent) -> str:
    """What today's rules have against an answer that an earlier release did not act on."""
    old = wait.seq <= lane.cursor.old_ends.get(lane.name, -1) and not lane.before_upgrade
    if old and answer.kind == "Resumed" and wait_kind(wait) in QUESTIONS:
        return join_violations(violations_of(answer.payload["input"], wait))
    return ""


async def _await_closing(lane: Lane, wait: Opening) -> AnyEvent:
    if recorded := await lane.peek_recorded():
        if recorded.kind == "WaitExpired":
            return lane.take(kinds.WaitExpired, {})
        return lane.take(kinds.Resumed, {})
    while (answer := lane.take_delivery()) is None:
        left = ((deadline_of(wait) or 0) - lane.services.clock.now()) / SECOND
        if wait_kind(wait) == "timer" and left <= SHORT_SLEEP:
            asyncio.get_running_loop().call_later(left + 0.001, lane.scheduler.tick)
            await lane.scheduler.block(lane, Blocked.EXTERNAL)
        else:
            await lane.park()
    return answer


def can_retry(lane: Lane, error: BaseException) -> bool:
    """Whether nothing has been recorded that could depend on the failed call."""
    return isinstance(error, CallFailed) and bool(_retryable(lane, error))


def _retryable(lane: Lane, error: CallFailed) -> dict[CallFailed, Lane]:
    """The failures to park on, and their lanes. Those joined together are retried together."""
    if error.event is not None and error.event is lane.last:
        return {error: lane}
    if lane.joined and lane.joined.after is lane.last and error in lane.joined.lanes:
        kind = error.failure.kind  # So an outage does not reopen an approval that was refused.
        return {e: branch for e, branch in lane.joined.lanes.items() if e.failure.kind == kind}
    return {}


async def park_on_failure(lane: Lane, error: CallFailed) -> NoReturn:
    """Open a wait for a failure that nothing caught. The next drive replays up to the call."""
    if recorded := await lane.peek_recorded():
        raise lane.halt(Divergence.at(recorded, f"an error ({error})"))
    lane.unwind()
    lane.hold_new_items(+1)
    for failed, caller in _retryable(lane, error).items():
        assert failed.event is not None
        failure = failed.failure
        emit_wait(
            caller,
            failed.retry_in,
            kind="failure",
            reason=to_json(failure.message),
            input_schema=failed.output_schema if failure.performed else failed.retry_schema,
            value=to_json(failure.to_dict()),
            node=failed.node,
            after=failed.event.seq,
            performed=failure.performed or None,
        )
        caller.yield_turn()
    await lane.commit()
    while True:
        await lane.park()


async def await_retry(lane: Lane, outcome: AnyEvent | None) -> AnyEvent | None:
    """If the log parked on this outcome, wait there again, and return what ends that wait."""
    if outcome is None or outcome.seq not in lane.cursor.retried:
        return None
    await lane.peek_recorded()
    lane.hold_new_items(+1)
    answer = await await_answer(lane, lane.take(kinds.Suspended, {"kind": "failure"}))
    lane.hold_new_items(-1)
    return answer
