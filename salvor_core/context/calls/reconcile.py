"""A write whose outcome is unknown. It is settled by evidence or by a person, never by a guess.

A write that `reconcile` finds is settled at once. One that it does not find may still be on its
way, so `NOT_PERFORMED` counts only if it is given `settle_after` seconds after the attempt was
first known to have stopped. That moment is recorded, and meanwhile the run rests between questions.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from ...journal import Journal, is_another_live_process, still_running, this_process
from ...log import SECOND, AnyEvent, format_time, kinds, parse_time, present
from ...specs import NOT_PERFORMED, StoreError, Tool
from ...values import Json, describe_exception, to_json
from ..scheduling.lane import Lane
from ..scheduling.place import rest
from ..scheduling.scheduler import SHORT_SLEEP, CallKind
from ..services import Services
from ..tracebacks import report_error
from .attempts import ToolIntent, call_of, cause_of, consult, input_of, recorded_output
from .interceptors import intercept, live_call

_CRASHED = "its driver stopped before the outcome was recorded"
_STILL_GOING = (
    "reconcile has not found it, but the first attempt may still be running. Once you know that"
    " its process has ended, resolve it"
)
_THREAD_TIMEOUT = 10.0  # Seconds to wait in place for a thread, if `settle_after` is short too.
_LONGEST_PAUSE = 60.0  # Seconds between two questions.
_LONGEST_PAUSE_AFTER_ERROR = 900.0


@dataclass
class Inquiry:
    """Finding out what became of one open write. `record` takes the kind and fields of an event."""

    journal: Journal
    services: Services
    tool: Tool
    intent: ToolIntent
    attempt: int
    record: Callable[[type[Any], dict[str, Json]], object]
    input: Json = None  # The intent's, unless approved defaults have to be spelt out.

    @property
    def is_open(self) -> bool:
        call = self.journal.state.calls.get(self.intent.lane)
        return call is not None and call.seq == self.intent.seq

    def begin(self, error: str | None = None, traceback: str | None = None) -> None:
        """Mark the write as in doubt. `error` is None if the attempt was cut off from outside."""
        running_in, known = self._running_in(), self._marked().get("running_in")
        ended_here = error is not None and running_in is None
        self._mark(
            error=error and to_json(error),
            stopped_at=format_time(self._now()) if ended_here else None,
            traceback=traceback,
        )
        if known != running_in == this_process() and self.tool.reconciles:
            self.journal.committer.report_when_stopped(self.intent.run_id, self.intent.seq)

    async def ask(self) -> float | None:
        """Ask `reconcile`. Returns the seconds until it should be asked again, if it should."""
        services = self.services
        settle_after = services.clock.settling_time(self.tool.settle_after)
        stopped_at = await self._stopped_at()
        left = settle_after - (self._now() - (stopped_at or 0)) / SECOND  # Before the question.
        try:
            verdict = await self._probe()
            if verdict is NOT_PERFORMED and settle_after <= SHORT_SLEEP:
                if stopped_at is None:
                    stopped_at, left = await self._await_stop(), settle_after + 1e-6
                if stopped_at is not None and left > 0:
                    await rest(self.journal.run_id, services.clock.sleep(min(left, settle_after)))
                    verdict, left = await self._probe(), 0
        except _Unanswered as unanswered:
            self._note_error(unanswered.error, stopped_at)
            return self._pause(self.intent.at, _LONGEST_PAUSE_AFTER_ERROR)
        if not self.is_open:  # A person, or the old driver, was quicker.
            return None
        if verdict is not NOT_PERFORMED:
            found = {"output": recorded_output(self.tool, verdict), "settled_by": "reconcile"}
            self.record(kinds.ToolCallCompleted, found)
        elif stopped_at is None:
            self._mark(finding=_STILL_GOING)
            return self._pause(self.intent.at, _LONGEST_PAUSE)
        elif left > 0:
            due = format_time(-(-(stopped_at + int(settle_after * SECOND)) // SECOND) * SECOND)
            finding = (
                f"reconcile has not found it, but it may still arrive. If it has not by {due}, a"
                " worker or `recover` takes it as not performed"
            )
            self._mark(finding=finding, stopped_at=format_time(stopped_at))
            return min(self._pause(stopped_at, _LONGEST_PAUSE), left + 1e-6)
        else:
            self.record(kinds.ToolCallNotPerformed, {"settled_by": "reconcile"})
        return None

    async def _probe(self) -> object:
        tool, intent = self.tool, self.intent
        services, head = self.services, self.journal.state.head
        labels = dict(head.payload.get("labels", ())) if head else {}
        call = call_of(intent, self.attempt, labels, services.deps)
        input = self.input or input_of(intent)
        probe = partial(consult, tool, "reconcile", lambda: tool.probe(input, call))
        try:
            if not services.interceptors:
                return await probe()
            live = live_call("reconcile", tool, input, intent.seq, call)
            return await intercept(services, live, probe)
        except Exception as error:
            raise _Unanswered(cause_of(error)) from None

    async def _stopped_at(self) -> int | None:
        """When the attempt was first known to have stopped, or None if that is not known yet."""
        if recorded := self._marked().get("stopped_at"):
            return parse_time(recorded)
        store = self.journal.committer.store
        if self._running_in() or await store.lingering_at(self.intent.run_id, self.intent.seq):
            return None
        return self._now()

    async def _await_stop(self) -> int | None:
        give_up_at = monotonic() + _THREAD_TIMEOUT
        while self._running_in() == this_process() and monotonic() < give_up_at:
            await rest(self.journal.run_id, asyncio.sleep(0.02))
        return await self._stopped_at()

    def _running_in(self) -> str | None:
        """The process in which the attempt's thread may still be going."""
        if still_running((self.intent.run_id, self.intent.seq)):
            return this_process()
        process = self._marked().get("running_in")
        return process if process and is_another_live_process(process) else None

    def _note_error(self, error: BaseException, stopped_at: int | None) -> None:
        finding = to_json(f"reconcile raised {describe_exception(error)}")
        if self.is_open and finding != self._marked().get("finding"):
            source = f"the reconcile function of tool `{self.tool.name}`"
            self._mark(
                finding=finding,
                stopped_at=stopped_at and format_time(stopped_at),
                traceback=report_error(self.intent.run_id, source, error),
            )

    def _marked(self) -> dict[str, Json]:
        mark = self.journal.state.doubts.get(self.intent.seq)
        return dict(mark.payload) if mark else {}

    def _mark(self, **changes: Json) -> None:
        """Record what is known now, unless the last mark says the same."""
        earlier = {k: v for k, v in self._marked().items() if k not in ("seq", "traceback")}
        known = {"error": _CRASHED, **earlier, **present(**changes)}
        fields = present(**known | {"running_in": self._running_in()})
        if fields != earlier:
            self.record(kinds.ToolCallInDoubt, fields)

    def _pause(self, since: int, longest: float) -> float:
        """Back-off that needs no count: half as long again as the doubt has lasted."""
        return min(max((self._now() - since) / SECOND / 2, 1.0), longest)

    def _now(self) -> int:
        return self.services.clock.now()


class _Unanswered(Exception):
    """The tool's `reconcile` function raised `error`, and so gave no verdict."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def settle_doubt(lane: Lane, inquiry: Inquiry) -> AnyEvent:
    """Return the event that closes the write. Until there is one, the lane parks."""
    holding = False
    lane.end_call()
    while inquiry.is_open:
        pause = None
        if inquiry.tool.reconciles and not lane.scheduler.halted:
            await lane.commit()
            try:
                with lane.in_call(CallKind.OTHER):
                    pause = await inquiry.ask()
            except StoreError as error:  # It is not recorded, so a flow must not catch it.
                raise lane.halt(error) from None
        if inquiry.is_open:
            if not holding:
                holding = True
                lane.hold_new_items(+1)
            await lane.park(pause)
    if holding:
        lane.hold_new_items(-1)
    lane.check_not_halted()
    outcome = lane.take_delivery() or lane.last
    assert outcome is not None
    return outcome
