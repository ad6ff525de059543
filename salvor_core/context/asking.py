"""The operations by which a run waits: for a person, a signal or a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..log import Event
from ..values import (
    Json,
    SchemaViolation,
    Typed,
    clone,
    decode,
    ordered_json,
    to_json,
)
from .calls.dedupe import end_claim_wait, skip_claim_wait
from .errors import Expired
from .markers import Markers
from .results import false_if_refused
from .unawaited import must_be_awaited
from .waits import await_answer, open_wait, seconds_in

if TYPE_CHECKING:
    from typing_extensions import TypeForm


T = TypeVar("T")
Duration = float | timedelta


class Asking(Markers):
    """Part of `RunCtx`."""

    __slots__ = ()

    @overload
    async def ask(
        self,
        reason: str,
        schema: TypeForm[T],
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> T: ...
    @overload
    async def ask(
        self,
        reason: str,
        schema: Mapping[str, Json] | bool = True,
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> Json: ...
    @must_be_awaited
    async def ask(
        self,
        reason: str,
        schema: Any = True,
        *,
        value: object = None,
        timeout: Duration | None = None,
        node: str | None = None,
    ) -> Any:
        """Park until a person gives an answer that fits a JSON Schema or a type.

        `value` is shown with the question. Raises `Expired` when `timeout` passes first. An answer
        that fits a type's schema but fails its validators is asked for again, with the reason.
        """
        kind, shown = "ask" if node is None else "gate", {"value": self._lane.to_json(value)}
        shown["node"] = node
        if isinstance(schema, Mapping | bool):
            answer = await self._wait(kind, reason, to_json(schema), timeout, **shown)
            return answer if node or self._lane.before_upgrade else false_if_refused(answer)
        typed: Typed[Any] = Typed(schema)
        question = reason
        while True:
            answer = await self._wait(kind, question, to_json(typed.schema), timeout, **shown)
            problem = await self.objection("answer", lambda: typed_problem(typed, answer))  # noqa: B023
            if problem is None:
                return typed.parse(await self.fill_defaults(typed, answer))
            question = f"{reason} (The last answer was refused: {problem})"

    @must_be_awaited
    async def suspend(self, reason: str, schema: Json = True) -> None:
        """Open a wait. `await_resume` must come next; `ask` does both."""
        lane = self._lane
        with lane:
            lane.unanswered = await open_wait(lane, "ask", reason, to_json(schema))

    async def budget_exceeded(self, budget: Mapping[str, Json], observed: float) -> None:
        """Open a wait for a budget that the caller keeps itself. `await_resume` must come next."""
        lane = self._lane
        limit = to_json({"kind": str(budget["kind"]), "limit": float(budget["limit"])})
        with lane:
            fields = {"budget": limit, "observed": float(observed)}
            lane.unanswered = await lane.record("BudgetExceeded", fields)
            await lane.hand_over()

    @must_be_awaited
    async def await_resume(self) -> Json:
        """Park until the wait that was just opened is answered, and return the answer."""
        lane = self._lane
        wait, lane.unanswered = lane.unanswered, None
        with lane:
            if wait is None:
                raise lane.misuse("await_resume() was called with no wait open")
            return await self._answer(wait)

    @must_be_awaited
    async def sleep(self, duration: Duration) -> None:
        """Sleep durably. Up to five seconds happens in place; longer parks the run."""
        lane = self._lane
        with lane:
            wait = await open_wait(lane, "timer", "sleeping", True, seconds_in(duration))
            await await_answer(lane, wait)
            await lane.hand_over()

    @must_be_awaited
    async def signal(self, name: str, *, timeout: Duration | None = None) -> Json:
        """The payload of the next signal of this name, even one sent earlier; or `Expired`."""
        reason = f"waiting for signal `{name}`"
        return await self._wait("signal", reason, True, timeout, name=to_json(str(name)))

    async def await_other_run(self, run_id: str, reason: str | None, look_again: float) -> None:
        """Park on a `claim` wait while there is a `reason`, such as a doubt in that run."""
        lane = self._lane
        with lane:
            recorded = await lane.replayed()
            waited = recorded is not None and recorded.payload.get("kind") == "claim"
            if recorded is not None and (not waited or await skip_claim_wait(lane)):
                return
            if reason is not None and not waited:
                await open_wait(lane, "claim", reason, True, value={"run_id": run_id})
            while reason is not None:
                await lane.rest(look_again)
            end_claim_wait(lane)

    async def objection(self, name: str, find: Callable[[], str | None]) -> str | None:
        """Check the last result. An objection is recorded, so new wording cannot break a replay."""
        lane, find = self._lane, cache(find)
        with lane:
            # With no objection a branch went straight on, so its replay must not wait for a turn.
            cursor, seq = lane.session.cursor, lane.last.seq if lane.last else 0
            went_on = seq < cursor.lane_ends.get(lane.name, 0)
            if lane.name and seq not in cursor.objected and (went_on or find() is None):
                return None
            if recorded := await lane.replayed():
                if recorded.kind != "Decided" or recorded.payload["name"] != name:
                    return None
            elif find() is None:
                return None
            fields = {"name": name, "value": None if recorded else to_json(find())}
            return str((await lane.record("Decided", fields, {"name": name})).payload["value"])

    async def fill_defaults(self, typed: Typed[Any], value: Json) -> Json:
        """`value` with the defaults that factories made on the first drive, such as ids."""

        def fill() -> str | None:
            return (filled := typed.fill_defaults(value)) and ordered_json(filled)

        recorded = await self.objection("defaults", fill)
        return value if recorded is None else decode(recorded.encode())

    async def _wait(
        self, kind: str, reason: str, schema: Json, timeout: Duration | None, **shown: Json
    ) -> Json:
        lane, seconds = self._lane, None if timeout is None else seconds_in(timeout)
        with lane:
            return await self._answer(await open_wait(lane, kind, reason, schema, seconds, **shown))

    async def _answer(self, wait: Event) -> Json:
        answer = await await_answer(self._lane, wait)
        await self._lane.hand_over()
        if answer.kind == "WaitExpired":
            raise Expired(f"nothing came by {wait.payload['deadline']}: {wait.payload['reason']}")
        return clone(answer.payload["input"])


def typed_problem(typed: Typed[Any], value: Json) -> str | None:
    """Why `value` does not make the type, or None if it does."""
    try:
        typed.check_names(value, False, "the answer")
        typed.parse(value)
    except SchemaViolation as error:
        return "; ".join(map(str, error.violations))
    return None
