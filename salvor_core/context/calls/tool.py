"""A recorded tool call: approval, intent, attempts, outcome."""

import asyncio

from ...log import Event, Failure, Suspend, decode_output, present, wait_kind
from ...specs import Attempt, Tool, ToolError, UnusableOutput, structured_part
from ...values import (
    InvalidValue,
    Json,
    SchemaViolation,
    Violation,
    check_withheld,
    clone,
    describe_exception,
    hash_value,
    is_plain,
    join_violations,
    same_json,
    to_json,
    validate_against_schema,
)
from ..backoff import backoff
from ..budgets import charge_time, clear_budgets
from ..direct_calls import InCall
from ..errors import ContextError, ToolFailed
from ..journal import DROPPED
from ..outputs import recorded_failure, recorded_output, unusable
from ..results import Result
from ..scheduling.lane import Lane
from ..threads import still_running
from ..tracebacks import Tracebacks, report_error
from ..waits import await_answer, await_retry, open_wait
from .approvals import Approval, needs_approval, refusal, seek_approval
from .attempts import cause_of, make_attempt, new_call
from .dedupe import end_claim_wait, skip_claim_wait, take_claim
from .reconcile import inquiry_in, settle_doubt

_INTENT = "ToolCallRequested"
MAX_WRITE_ATTEMPTS = 3  # Intents for one write that `reconcile` may close as not performed.

# Libraries raise these in the ordinary way. Any other class that is no `Exception` ends the drive.
_ORDINARY = (Exception, SystemExit, asyncio.CancelledError, GeneratorExit, BaseExceptionGroup)


class RecordedCall:
    """With `exact`, an unknown argument fails the call. With `typed`, the output is parsed."""

    __slots__ = (
        *("approval", "asked", "attempts", "called", "exact", "filled", "given", "granted"),
        *("input", "key", "lane", "position", "ran", "schema", "tool", "typed", "used_key"),
    )

    def __init__(
        self,
        lane: Lane,
        tool: Tool,
        input: object,
        key: str | None = None,
        output_schema: Json = None,
        exact: bool = False,
        typed: bool = False,
    ) -> None:
        self.given: object = None  # The input as it was passed, if that was not plain JSON.
        recorded = lane.next_if(_INTENT)
        if recorded and same_json(input, recorded.payload["input"]):
            self.input = recorded.payload["input"]  # A replay needs no copy of its own.
        else:
            self.input = lane.to_json(input)
            self.given = None if is_plain(input, self.input) else input
        self.called = self.input  # `input` may come to hold an approver's edits.
        self.lane, self.tool, self.key = lane, tool, key and to_json(key)
        self.schema, self.exact, self.typed = output_schema, exact, typed
        self.position = lane.position.next_call()
        self.approval: str | None = None  # The verdict, as the intent has it.
        self.granted: Approval | None = None
        self.filled: Json = None  # The input with the defaults that its first attempt made.
        self.used_key: str | None = None  # That of its last attempt.
        self.asked = False  # Whether a person has ever been asked about it.
        self.ran = False  # Whether the tool has ever been given the input.
        self.attempts = 0

    async def run(self) -> Result:
        lane = self.lane
        result = await self._call()
        while lane.session.cursor.retried and (answer := await await_retry(lane, lane.last)):
            failure = result.failure
            if not (failure.performed if failure else self.tool.effect == "write"):
                result = await self._call()
                continue
            if lane.name:  # Other lanes may have gone on between the answer and this drive.
                mark = lane.take if await lane.replayed() else lane.emit
                mark("Decided", {"name": "output replaced", "value": True})
            result = self._result(answer.payload["input"])
        lane.calling = None
        if not lane.batched or lane.session.halted:
            await lane.hand_over()
        return result

    async def _call(self) -> Result:
        lane = self.lane
        guarded = self.tool.asks_approval or self.asked
        may_ask = guarded if lane.session.live else not lane.next_if(_INTENT)
        if may_ask and self.approval != "granted":
            approval = await seek_approval(
                lane, self.tool, self.called, self.exact, self.asked, self._check_values
            )
            self.approval = approval.verdict if approval else None
            self.asked |= self.approval in ("granted", "refused")
            if self.approval == "refused":
                return self._failed(refusal(lane, self.tool).failure)
            self.granted = approval if self.approval == "granted" else None
        lost = 0
        while (outcome := await self._intent_and_outcome()).kind == "ToolCallNotPerformed":
            lost += outcome.payload["settled_by"] != "driver"
            if lost >= MAX_WRITE_ATTEMPTS and outcome.payload["settled_by"] == "reconcile":
                message = f"tool `{self.tool.name}` failed: {lost} attempts were not performed"
                return self._failed(Failure("handler", message, lost))
        output = decode_output(outcome.payload["output"])
        if isinstance(output, Failure):
            if key := outcome.payload.get("open_key"):
                lane.session.open_keys[self._identity] = key
            return self._failed(output)
        if isinstance(output, Suspend):
            lane.calling = None
            wait = await open_wait(lane, "tool", output.reason, output.input_schema)
            output = (await await_answer(lane, wait)).payload["input"]
        return self._result(output)

    @property
    def _identity(self) -> str:
        return hash_value([self.tool.name, self.input])

    def _result(self, recorded: Json) -> Result:
        if withheld := self.tool.withheld:
            self.lane.session.withheld.update(withheld)
        problems = self.schema is not None and _mismatch(recorded, self.schema)
        if not problems:
            try:
                output = self.tool.parse_output(clone(recorded)) if self.typed else clone(recorded)
                return self._finished(output, None)
            except SchemaViolation as error:
                problems = error.violations
        cause = f"does not match its schema: {join_violations(problems)}"
        return self._failed(unusable(self.tool, cause))

    def _failed(self, failure: Failure) -> Result:
        schema = True if self.schema is None else self.schema
        error = ToolFailed(failure, self.lane.last, output_schema=schema)
        self.lane.unexamined.append(error)
        return self._finished(None, error)

    def _finished(self, output: object, error: ToolFailed | None) -> Result:
        edits = self.granted.edits if self.granted else None
        return Result(output, error, self.input, edits, self.lane.before_upgrade)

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
            if self.granted is not None and recorded.kind == _INTENT:
                self.input = recorded.payload["input"]  # The approval has compared the call.
            intent = lane.take(_INTENT, self._compared(recorded))
            self.attempts += 1
            self.ran |= intent.seq not in session.cursor.never_ran
            self.filled = intent.payload.get("filled")
            self.used_key = intent.payload["idempotency_key"]
            if session.open_keys and self.used_key:
                session.open_keys.pop(self._identity, None)
            # A rule's verdict is for one attempt, since a deploy may come before the next.
            self.approval = "granted" if intent.payload.get("approval") == "granted" else None
            outcome = await lane.recorded_outcome(intent) or await self._take_up(intent)
            if lane.accounts:
                charge_time(lane, intent, outcome)
            return outcome
        return await self._start()

    def _compared(self, recorded: Event) -> dict[str, Json]:
        if recorded.seq in self.lane.session.cursor.never_ran:
            return {"tool": self.tool.name}  # So that the code can put its arguments right.
        compared = {"tool": self.tool.name, "input": self.input, "effect": self.tool.effect}
        # A derived key follows from what is compared already, so only a chosen one is checked.
        chosen = self.key or self.tool.declares_key
        if chosen and recorded.payload.get("idempotency_key") and not self.lane.before_upgrade:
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
            key = to_json(self.tool.key_in_run(self.input, self.lane.labels))
        return key

    def _check_values(self) -> None:
        """Refuse an input that has lost something on its way through JSON."""
        tool = self.tool
        if self.ran:
            return
        if self.given is not None:
            tool.check_values(self.given, self.called)
        elif withheld := self.lane.session.withheld:
            subject = f"input for tool `{tool.name}`"
            check_withheld(self.called, tool.input_schema, withheld, self.exact, subject)

    async def _start(self) -> Event:
        lane, tool, journal = self.lane, self.tool, self.lane.session.journal
        granted = self.granted
        self.input = granted.apply(tool, self.called) if granted else self.called
        try:
            if self.given is not None or lane.session.withheld:
                self._check_values()
            tool.check_names(self.input, self.exact)
            if tool.effect != "read" and (granted or not self.ran):
                self.filled = tool.fill_defaults(self.input)
            attempt = tool.bind(self.filled or self.input)
            declared = self._declared_key() if tool.declares_key else None
        except Exception as error:
            return self._refuse_input(error)
        if granted and granted.changes(tool, self.called):
            self.approval = None
        if (tool.asks_approval or self.asked) and self.approval is None:
            # Its input was refused a moment ago, or the code has changed since it began to wait.
            if self.asked or (await needs_approval(lane, tool, self.input))[0]:
                cause = f"tool `{tool.name}` was not run: make the call again to ask for approval"
                return self._skip(None, {"output": recorded_failure(Failure("handler", cause))})
            self.approval = "not_required"
        key = declared or self.key
        if key is None and tool.effect == "idempotent":
            # Whoever repeats a call that may have happened, as a model will, must repeat its key.
            keys = lane.session.open_keys
            key = self.used_key = (keys and keys.pop(self._identity, None)) or self.used_key
        if key is None and tool.effect != "read":
            # Without the defaults that were spelt out, so that a retry has the same key.
            named = granted.edit(self.called) if granted else self.called
            key = lane.derive_key(self.position, tool.name, named)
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
        self.attempts, self.ran = self.attempts + 1, True
        outcome = await self._execute(intent, attempt, {})
        if lane.accounts:
            charge_time(lane, intent, outcome)
        return outcome

    def _refuse_input(self, error: Exception) -> Event:
        title, traceback = f"tool `{self.tool.name}`", None
        cause = describe_exception(error).removeprefix("the ")
        if not cause.startswith((title, f"input for {title}")):
            cause = f"input for {title} did not match its schema: {cause}"
        # Anything else comes from a validator or a key function, and so is a bug in users' code.
        if bug := error.__cause__ if isinstance(error, InvalidValue) else error:
            traceback = report_error(self.lane.session.run_id, f"checking input for {title}", bug)
        failure = recorded_failure(Failure("invalid_input", cause))
        return self._skip(None, present(output=failure, traceback=traceback))

    def _emit_intent(self, key: str | None, claimed: bool = False) -> Event:
        lane, tool = self.lane, self.tool
        payload = {
            "seq": lane.session.journal.state.next_seq,
            "tool": tool.name,
            "input": self.input,
            "effect": tool.effect,
            "idempotency_key": key,
        }
        if self.filled is not None:
            payload["filled"] = self.filled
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
        if self.granted is not None:
            self.input = self.granted.apply(self.tool, self.input)
        if self.tool.effect == "write":
            inquiry = inquiry_in(lane, self.tool, intent, self.attempts)
            inquiry.input = self.filled or self.input
            if lane.name:  # The run stays driven, and only a mark tells this write from a live one.
                inquiry.begin()
            return await settle_doubt(lane, inquiry)
        await lane.admit()
        lane.calling = self.tool.effect
        await lane.commit_intent()
        return await self._execute(intent, None, {"redone": True})

    async def _execute(self, intent: Event, attempt: Attempt | None, extra: Json) -> Event:
        lane, tool, tries, uncertain = self.lane, self.tool, 1, False
        tracebacks: Tracebacks | None = None
        while True:
            call = new_call(lane.session.journal, intent, self.attempts)
            caller = InCall(tool, (intent.run_id, intent.seq))
            try:
                attempt = attempt or tool.bind(self.filled or self.input)
                output = await make_attempt(lane, caller, intent, attempt, call)
                recorded = recorded_output(tool, output)
                break
            except asyncio.CancelledError:
                if tool.effect == "write" and still_running((intent.run_id, intent.seq)):
                    inquiry_in(lane, tool, intent, self.attempts).begin()  # For other processes.
                raise
            except UnusableOutput as unusable_output:
                recorded = recorded_failure(unusable(tool, f"is unusable: {unusable_output}"))
                break
            except Exception as caught:
                error = cause_of(caught)
            tracebacks = tracebacks or Tracebacks(intent.run_id, f"tool `{tool.name}`")
            tracebacks.add(error)
            cause = to_json(describe_exception(error))
            if self._ends_drive(intent, error):
                fields = {"error": cause, "traceback": tracebacks.text}
                lane.close_call(intent, "ToolCallInterrupted", fields)
                raise error
            # A `ToolError` promises that nothing happened, but only a promise that can hold counts.
            uncertain |= not isinstance(error, ToolError) or caller.wrote
            uncertain |= still_running(caller.attempt)
            if tool.effect == "write" and uncertain:
                inquiry = inquiry_in(lane, tool, intent, self.attempts)
                inquiry.begin(cause, tracebacks.text)
                return await settle_doubt(lane, inquiry)
            if tool.effect == "write" or _is_final(error) or tries > tool.retries:
                message = f"tool `{tool.name}` failed: {cause}"
                if tool.effect == "idempotent" and (uncertain or "redone" in extra):
                    message += ". It may have happened, and is safe to repeat with the same input"
                    extra = {**extra, "open_key": intent.payload["idempotency_key"]}
                recorded = recorded_failure(Failure("handler", message, tries))
                break
            await lane.session.services.clock.sleep(backoff(tries, 0.1, 10.0))
            await lane.commit_intent()
            if lane.session.halted:
                raise lane.session.halt()
            attempt, tries = None, tries + 1
            self.attempts += 1
        if tracebacks is not None:
            extra = {**extra, "traceback": tracebacks.text}
        return lane.close_call(intent, "ToolCallCompleted", {"output": recorded, **extra})

    def _ends_drive(self, intent: Event, error: BaseException) -> bool:
        """Such an error is meant to unwind everything, but the second time it is a failure."""
        if isinstance(error, _ORDINARY):
            return False
        again = intent.seq in self.lane.session.cursor.interrupted
        return isinstance(error, KeyboardInterrupt) or not again


def _is_final(error: BaseException) -> bool:
    return isinstance(error, ContextError) or (isinstance(error, ToolError) and not error.retry)


def _mismatch(output: Json, schema: Json) -> list[Violation]:
    """A schema may describe an MCP tool's whole result, or only its structured part."""
    problems = validate_against_schema(output, schema)
    return problems and validate_against_schema(structured_part(output), schema)
