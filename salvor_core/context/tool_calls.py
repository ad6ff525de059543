"""A recorded tool call: approval, intent, attempts, outcome."""

import asyncio

from ..log import (
    Event,
    Failure,
    Suspend,
    decode_output,
    encode_failure,
    encode_output,
    encode_suspension,
    wait_kind,
)
from ..specs import Attempt, Tool, ToolCall, ToolError, UnusableOutput, structured_part
from ..values import (
    InvalidValue,
    Json,
    SchemaViolation,
    Violation,
    clone,
    describe_exception,
    join_violations,
    require_schema,
    same_json,
    to_json,
    validate_against_schema,
)
from .accounts import charge_time, clear_budgets
from .approvals import needs_approval, seek_approval
from .attempts import make_attempt, new_call
from .backoff import backoff
from .dedupe import end_claim_wait, skip_claim_wait, take_claim
from .doubt import note_stray_thread, settle_doubt
from .errors import ToolFailed
from .journal import DROPPED
from .lane import Lane
from .results import Result
from .waits import await_answer, await_retry, open_wait

_INTENT = "ToolCallRequested"
MAX_WRITE_ATTEMPTS = 3  # Intents for one write that `reconcile` may close as not performed.


class RecordedCall:
    __slots__ = (
        *("approval", "attempts", "exact", "input", "key", "lane", "position", "schema", "tool"),
    )

    def __init__(
        self,
        lane: Lane,
        tool: Tool,
        input: object,
        key: str | None,
        output_schema: Json,
        exact: bool,
    ) -> None:
        recorded = lane.next_if(_INTENT)
        if recorded and same_json(input, recorded.payload["input"]):
            self.input = recorded.payload["input"]  # A replay needs no copy of its own.
        else:
            self.input = to_json(input)
        self.lane, self.tool, self.key = lane, tool, key and to_json(key)
        self.schema, self.exact = output_schema, exact
        self.position = lane.position.next_call()
        self.approval: str | None = None
        self.attempts = 0

    async def run(self) -> Result:
        lane = self.lane
        while True:
            result = await self._call()
            answer = result.error and await await_retry(lane, result.error.event)
            if answer and result.failure and result.failure.performed:
                result = Result(clone(answer.payload["input"]), None, self.input)
                if lane.name:  # Other lanes may have gone on between the answer and this drive.
                    mark = lane.take if await lane.replayed() else lane.emit
                    mark("Decided", {"name": "output replaced", "value": True})
            elif answer:
                continue
            lane.calling = None
            if not lane.batched or lane.session.halted:
                await lane.hand_over()
            return result

    async def _call(self) -> Result:
        lane = self.lane
        may_ask = self.tool.asks_approval if lane.session.live else not lane.next_if(_INTENT)
        if may_ask and self.approval != "granted":
            self.approval = await seek_approval(lane, self.tool, self.input)
            if self.approval == "refused":
                return Result(error=refusal(lane, self.tool))
        lost = 0
        while (outcome := await self._intent_and_outcome()).kind == "ToolCallNotPerformed":
            lost += 1
            if lost >= MAX_WRITE_ATTEMPTS and outcome.payload["settled_by"] == "reconcile":
                message = f"tool `{self.tool.name}` failed: {lost} attempts were not performed"
                return self._failed(Failure("handler", message, lost), outcome)
        output = decode_output(outcome.payload["output"])
        if isinstance(output, Failure):
            return self._failed(output, outcome)
        if isinstance(output, Suspend):
            lane.calling = None
            wait = await open_wait(lane, "tool", output.reason, output.input_schema)
            outcome = await await_answer(lane, wait)
            output = outcome.payload["input"]
        if self.schema is not None and (problems := _mismatch(output, self.schema)):
            cause = f"does not match its schema: {join_violations(problems)}"
            return self._failed(self._unusable(cause), outcome)
        return Result(clone(output), None, self.input)

    async def _intent_and_outcome(self) -> Event:
        lane, session = self.lane, self.lane.session
        lane.calling = None
        while not (session.live and lane.admitted and not lane.accounts):
            recorded = lane.next_if(_INTENT) or await (
                clear_budgets(lane, None) if lane.accounts else lane.replayed()
            )
            if recorded is None:
                break
            if recorded.kind == "Suspended" and wait_kind(recorded) == "claim":
                if await skip_claim_wait(lane):
                    continue
                break  # Its wait is still open, and nothing else may be recorded before that ends.
            intent = lane.take(_INTENT, self._compared(recorded))
            self.attempts += 1
            self.approval = intent.payload.get("approval")
            outcome = await lane.recorded_outcome(intent) or await self._take_up(intent)
            if lane.accounts:
                charge_time(lane, intent, outcome)
            return outcome
        return await self._start()

    def _compared(self, recorded: Event) -> dict[str, Json]:
        compared = {"tool": self.tool.name, "input": self.input, "effect": self.tool.effect}
        # A derived key follows from what is compared already, so only a chosen one is checked.
        if recorded.payload.get("idempotency_key") is not None:
            try:
                key = self._declared_key() or self.key
            except Exception:
                key = None
            if key is not None:
                compared["idempotency_key"] = key
        return compared

    def _declared_key(self) -> str | None:
        key: str | None = None
        if self.tool.effect != "read":
            key = to_json(self.tool.declared_key(self.input))
        return key

    async def _start(self) -> Event:
        lane, tool, journal = self.lane, self.tool, self.lane.session.journal
        try:
            tool.check_names(self.input, self.exact)
            attempt = tool.bind(self.input)
            declared = self._declared_key()
        except Exception as error:
            cause = describe_exception(error).removeprefix("the ")
            if not cause.startswith((f"tool `{tool.name}`", f"input for tool `{tool.name}`")):
                cause = f"input for tool `{tool.name}` did not match its schema: {cause}"
            return self._skip(None, {"output": _recorded(Failure("invalid_input", cause))})
        if tool.asks_approval and self.approval is None:
            # Its input was refused a moment ago, or the code has changed since it began to wait.
            if await needs_approval(lane, tool, self.input):
                cause = f"tool `{tool.name}` was not run: make the call again to ask for approval"
                return self._skip(None, {"output": _recorded(Failure("handler", cause))})
            self.approval = "not_required"
        key = declared or self.key
        if key is None and tool.effect != "read":
            key = lane.derive_key(self.position, tool.name, self.input)
        while True:
            claim = None if declared is None else await take_claim(lane, tool, declared, self.input)
            if isinstance(claim, dict):
                return self._skip(declared, claim)
            if not lane.admitted:
                await lane.admit()
            lane.calling = tool.effect
            intent = self._emit_intent(key, claimed=claim is not None)
            if claim is not None:
                journal.change_claim(intent, claim)
            if tool.effect != "read" or journal.owes or journal.stale:
                await lane.commit_intent()
            if intent.seq != DROPPED:
                break
            lane.calling = None
        self.attempts += 1
        outcome = await self._execute(intent, attempt, {})
        if lane.accounts:
            charge_time(lane, intent, outcome)
        return outcome

    def _emit_intent(self, key: str | None, claimed: bool = False) -> Event:
        lane, tool = self.lane, self.tool
        payload = {
            "seq": lane.session.journal.state.next_seq,
            "tool": tool.name,
            "input": self.input,
            "effect": tool.effect,
            "idempotency_key": key,
        }
        if claimed:
            payload["claimed"] = True
        if self.approval is not None:
            payload["approval"] = self.approval
        return lane.emit(_INTENT, payload)

    def _skip(self, key: str | None, outcome: dict[str, Json]) -> Event:
        """Record a call that is settled without running the tool."""
        end_claim_wait(self.lane)
        return self.lane.close_call(self._emit_intent(key), "ToolCallCompleted", outcome)

    async def _take_up(self, intent: Event) -> Event:
        """Go on with a call that an earlier drive left open."""
        lane = self.lane
        if self.tool.effect == "write":
            return await settle_doubt(lane, self.tool, intent, self.attempts, None, self._record)
        await lane.admit()
        lane.calling = self.tool.effect
        await lane.commit_intent()
        return await self._execute(intent, None, {"redone": True})

    async def _execute(self, intent: Event, attempt: Attempt | None, extra: Json) -> Event:
        lane, tool, tries = self.lane, self.tool, 1
        while True:
            call: ToolCall = new_call(lane, intent, self.attempts)
            try:
                output = await make_attempt(
                    lane, tool, intent, attempt or tool.bind(self.input), call
                )
                recorded = self._record(output)
                break
            except asyncio.CancelledError:
                if tool.effect == "write":
                    note_stray_thread(lane, intent)
                raise
            except UnusableOutput as error:
                recorded = _recorded(self._unusable(f"is unusable: {error}"))
                break
            except Exception as error:
                cause, known = describe_exception(error), isinstance(error, ToolError)
                final = isinstance(error, ToolError) and not error.retry
            if tool.effect == "write" and not known:
                return await settle_doubt(lane, tool, intent, self.attempts, cause, self._record)
            if tool.effect == "write" or final or tries > tool.retries:
                recorded = _recorded(
                    Failure("handler", f"tool `{tool.name}` failed: {cause}", tries)
                )
                break
            await lane.session.services.clock.sleep(backoff(tries, 0.1, 10.0))
            await lane.commit_intent()
            if lane.session.halted:
                raise lane.session.halt()
            attempt, tries = None, tries + 1
            self.attempts += 1
        return lane.close_call(intent, "ToolCallCompleted", {"output": recorded, **extra})

    def _record(self, output: object) -> Json:
        """What goes into the log for a value that the tool returned."""
        try:
            if isinstance(output, Suspend):
                require_schema(output.input_schema, "the schema of its Suspend")
                return to_json(encode_suspension(Suspend(str(output.reason), output.input_schema)))
            self.tool.check_output(recorded := to_json(output))
            return encode_output(recorded)
        except SchemaViolation as error:
            cause = f"does not match its schema: {join_violations(error.violations)}"
            return _recorded(self._unusable(cause))
        except InvalidValue as error:
            return _recorded(self._unusable(f"could not be serialized: {error}"))

    def _unusable(self, cause: str) -> Failure:
        performed = self.tool.effect == "write"
        message = f"tool `{self.tool.name}` produced output that {cause}"
        message += ". The write did happen, and must not be made again" if performed else ""
        return Failure("output_serialization", message, 1, performed)

    def _failed(self, failure: Failure, outcome: Event) -> Result:
        schema = True if self.schema is None else self.schema
        return Result(error=ToolFailed(failure, outcome, output_schema=schema))


def refusal(lane: Lane, tool: Tool) -> ToolFailed:
    """The failure for the refusal that the lane has just taken."""
    assert lane.last is not None
    reason = lane.last.payload["input"].get("reason")
    message = f"the call to `{tool.name}` was not approved, and was not made"
    return ToolFailed(Failure("rejected", f"{message}: {reason}" if reason else message), lane.last)


def _mismatch(output: Json, schema: Json) -> list[Violation]:
    """A schema may describe an MCP tool's whole result, or only its structured part."""
    problems = validate_against_schema(output, schema)
    return problems and validate_against_schema(structured_part(output), schema)


def _recorded(failure: Failure) -> Json:
    return to_json(encode_failure(failure))
