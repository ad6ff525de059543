"""The one protocol by which a lane parks: open a wait, then take what closes it."""

import asyncio
import math
from datetime import timedelta
from typing import NoReturn

from ..log import SECOND, Event, format_time, present, wait_kind
from ..values import InvalidValue, Json, schema_problem, to_json
from .errors import CallFailed
from .lane import Blocked, Lane
from .mail import deadline_of
from .session import SHORT_SLEEP

_LONGEST_WAIT = 100 * 365 * 86400


def seconds_in(duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds > _LONGEST_WAIT:
        raise InvalidValue(f"{duration!r} is not a number of seconds up to 100 years")
    return max(seconds, 0)


async def open_wait(
    lane: Lane, kind: str, reason: str, schema: Json, timeout: float | None = None, **shown: Json
) -> Event:
    """Record a wait. `shown` is what the answer is about, so replay compares it too."""
    compared = {"kind": kind, "reason": to_json(reason), "input_schema": schema, **shown}
    if await lane.replayed():
        return lane.take("Suspended", compared)
    if problem := schema_problem(schema):
        raise lane.misuse(f"the schema of an answer is not valid JSON Schema: {problem}")
    payload = present(**compared)
    if timeout is not None:
        now = lane.session.services.clock.now()
        payload["deadline"] = format_time(now + int(timeout * SECOND))
    wait = lane.emit("Suspended", payload)
    lane.session.journal.mailroom.opened(wait)
    await lane.commit()
    return wait


async def await_answer(lane: Lane, wait: Event) -> Event:
    """The `Resumed` or `WaitExpired` that closes a wait. Until there is one, the lane rests."""
    if recorded := await lane.replayed():
        return lane.take("WaitExpired" if recorded.kind == "WaitExpired" else "Resumed", {})
    while (answer := lane.take_delivery()) is None:
        left = ((deadline_of(wait) or 0) - lane.session.services.clock.now()) / SECOND
        if wait_kind(wait) == "timer" and left <= SHORT_SLEEP:
            asyncio.get_running_loop().call_later(left + 0.001, lane.session.tick)
            await lane.block(Blocked.OUTSIDE)
        else:
            await lane.rest()
    return answer


def can_retry(lane: Lane, error: BaseException) -> bool:
    """Whether the failed call is the last thing the lane did, so that nothing depends on it."""
    return isinstance(error, CallFailed) and error.event is not None and error.event is lane.last


async def park_on_failure(lane: Lane, error: CallFailed) -> NoReturn:
    """Open a wait for a failure that nothing caught. The next drive replays up to the call."""
    assert error.event is not None
    failure = error.failure
    lane.unwound = True
    lane.hold_new_items(+1)
    await open_wait(
        lane,
        "failure",
        failure.message,
        error.output_schema if failure.performed else True,
        error.retry_in,
        value=to_json(failure.to_dict()),
        node=error.node,
        after=error.event.seq,
        performed=failure.performed or None,
    )
    while True:
        await lane.rest()


async def await_retry(lane: Lane, outcome: Event | None) -> Event | None:
    """If the log parked on this outcome, wait there again, and return what ends that wait."""
    if outcome is None or outcome.seq not in lane.session.cursor.retried:
        return None
    await lane.replayed()
    lane.hold_new_items(+1)
    answer = await await_answer(lane, lane.take("Suspended", {"kind": "failure"}))
    lane.hold_new_items(-1)
    return answer
