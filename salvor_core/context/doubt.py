"""A write whose outcome is unknown. It is settled by evidence or by a person, never by a guess."""

import asyncio
from collections.abc import Callable
from time import monotonic

from ..log import Event, present
from ..specs import NOT_PERFORMED, Tool
from ..values import Json, describe_exception, to_json
from .attempts import new_call, within_timeout
from .lane import Lane
from .threads import is_another_live_process, still_running, this_process

_CRASHED = "its driver stopped before the outcome was recorded"
_THREAD_PATIENCE = 10.0  # Seconds to wait in place for a thread that has timed out.
_LOOK_AGAIN = 5.0
_STILL_GOING = object()


async def settle_doubt(
    lane: Lane,
    tool: Tool,
    intent: Event,
    attempt: int,
    error: str | None,
    to_record: Callable[[object], Json],
) -> Event:
    """Return the event that closes `intent`. `error` is None if an earlier drive left it open."""
    journal = lane.session.journal
    # Beside other lanes the run stays driven, and only a mark tells this write from a live one.
    if error is not None or (lane.name and intent.seq not in journal.state.doubts):
        _mark(lane, intent, error or _CRASHED)
    lane.calling = None
    holding = False
    while (outcome := lane.take_delivery()) is None:
        verdict: object = None
        if tool.reconciles and not lane.session.halted:
            await lane.commit()
            lane.calling = "probe"
            try:
                verdict = await _probe(lane, tool, intent, attempt)
            except Exception as raised:
                problem = f"{error or _CRASHED}; reconcile raised {describe_exception(raised)}"
            else:
                if verdict is not _STILL_GOING and lane.delivered is None:
                    outcome = _close(lane, intent, verdict, to_record)
                    break
                problem = f"{error or _CRASHED}; the first attempt may still be running"
            finally:
                lane.calling = None
            if lane.delivered is None:
                _mark(lane, intent, problem)
        if not holding:
            holding = True
            lane.hold_new_items(+1)
        await lane.rest(_LOOK_AGAIN if verdict is _STILL_GOING else None)
    if holding:
        lane.hold_new_items(-1)
    return outcome


async def _probe(lane: Lane, tool: Tool, intent: Event, attempt: int) -> object:
    async def ask() -> object:
        input, call = intent.payload["input"], new_call(lane, intent, attempt)
        return await lane.session.services.around_call(
            "reconcile", intent, lambda: within_timeout(tool, tool.probe(input, call))
        )

    if (verdict := await ask()) is not NOT_PERFORMED:
        return verdict
    # The request may still be on its way, so only an answer given later counts.
    give_up_at = monotonic() + _THREAD_PATIENCE
    while still_running((intent.run_id, intent.seq)):
        if monotonic() > give_up_at:
            return _STILL_GOING
        await asyncio.sleep(0.02)
    store = lane.session.journal.writer.store
    if _running_in(lane, intent) or await store.lingering(intent.run_id):
        return _STILL_GOING
    await lane.session.services.clock.sleep(tool.settle_after)
    return await ask()


def _close(
    lane: Lane, intent: Event, verdict: object, to_record: Callable[[object], Json]
) -> Event:
    if verdict is NOT_PERFORMED:
        return lane.close_call(intent, "ToolCallNotPerformed", {"settled_by": "reconcile"})
    found = {"output": to_record(verdict), "settled_by": "reconcile"}
    return lane.close_call(intent, "ToolCallCompleted", found)


def note_stray_thread(lane: Lane, intent: Event) -> None:
    """Tell other processes about a write whose thread goes on after its call was cancelled."""
    if still_running((intent.run_id, intent.seq)) and lane.session.journal.state.terminal is None:
        _mark(lane, intent, _CRASHED)


def _running_in(lane: Lane, intent: Event) -> str | None:
    """The process in which the attempt's thread may still be going."""
    if still_running((intent.run_id, intent.seq)):
        return this_process()
    mark = lane.session.journal.state.doubts.get(intent.seq)
    process = mark.payload.get("running_in") if mark else None
    return process if process and is_another_live_process(process) else None


def _mark(lane: Lane, intent: Event, error: str) -> None:
    earlier = lane.session.journal.state.doubts.get(intent.seq)
    fields = present(error=to_json(error), running_in=_running_in(lane, intent))
    if earlier is None or earlier.payload != {"seq": intent.seq, **fields}:
        lane.close_call(intent, "ToolCallInDoubt", fields)
