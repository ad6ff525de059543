"""A recorded tool call. It passes through these steps, live or on replay:

    approval ──> intent ──> attempts ──> outcome ──> result
                   ^            │
                   └── doubt <──┘   (a write that is found not to have happened starts again)

An outcome may be a `Suspend`. If that has a state, its answer leads to a further intent.
A failure that nothing caught parks the run, and `resume` comes back to the same call.
"""

import asyncio
from functools import partial
from hashlib import sha256

from ...journal import DROPPED, still_running
from ...log import AnyEvent, Failure, Suspend, decode_output, kinds, present, wait_kind
from ...specs import Attempt, Tool, ToolError, Unconfirmed, UnusableOutput, structured_part
from ...values import (
    InvalidValue,
    Json,
    SchemaViolation,
    Violation,
    check_withheld,
    clone,
    describe_exception,
    encode,
    hash_value,
    is_plain,
    join_violations,
    masked,
    same_json,
    to_json,
    validate_against_schema,
)
from ..budgets import await_budget
from ..direct_calls import InCall
from ..errors import ContextError, ToolFailed
from ..results import Result
from ..scheduling.lane import Lane
from ..scheduling.place import rest
from ..scheduling.scheduler import CallKind
from ..tracebacks import Tracebacks, report_error
from ..waits import await_answer, await_retry, open_wait
from .approvals import Approval, needs_approval, refusal, seek_approval
from .attempts import ToolIntent, backoff, cause_of, make_attempt, recorded_failure, unusable
from .dedupe import end_claim_wait, skip_claim_wait, take_claim
from .reconcile import Inquiry, settle_doubt

MAX_WRITE_ATTEMPTS = 3  # Intents for one write that `reconcile` may close as not performed.

# Libraries raise these in the ordinary way. Any other class that is no `Exception` ends the drive.
_ORDINARY = (Exception, SystemExit, asyncio.CancelledError, GeneratorExit, BaseExceptionGroup)
_UNCONFIRMED = "It may have acted all the same, so a person must approve its next call"
_KINDS = {kind.value: kind for kind in CallKind}


class RecordedCall:
    """One call of a tool, through its approval, its attempts and the retries after it has parked.

    With `exact`, an unknown argument fails the call. With `typed`, the output is parsed.
    """

    # Few calls set these, so they cost nothing until then.
    given: object = None  # The input as it was passed, if that was not plain JSON.
    filled: Json = None  # The input with the defaults that its first attempt made.
    approval: str | None = None  # The verdict, as the intent has it.
    granted: Approval | None = None
    asked = False  # Whether a person has ever been asked about it.
    ran = False  # Whether the tool has ever been given the input.
    used_key: str | None = None  # That of its last attempt.
    continues: dict[str, Json] | None = None  # The state and answer of its last `Suspend`.
    attempts = 0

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
        self.recorded = lane.next_if(kinds.ToolCallRequested) if lane.cursor.next else None
        if self.recorded and same_json(input, self.recorded.payload["input"]):
            self.input = self.recorded.payload["input"]  # A replay needs no copy of its own.
        else:
            old = lane.cursor.old_ends and lane.before_upgrade
            self.input = to_json(masked(input) if old else input)
            if not is_plain(input, self.input):
                self.given = input
        self.called = self.input  # `input` may come to hold an approver's edits.
        self.lane, self.tool, self.key = lane, tool, key and to_json(key)
        self.schema, self.exact, self.typed = output_schema, exact, typed
        self.position = lane.position.next_call()

    async def run(self) -> Result:
        lane = self.lane
        result = await self._call(self.recorded is not None)
        while lane.cursor.retried and (answer := await await_retry(lane, lane.last)):
            failure = result.failure
            if not (failure.performed if failure else self.tool.effect == "write"):
                self.continues = None  # The answer may be what failed, so the tool asks again.
                result = await self._call(lane.next_if(kinds.ToolCallRequested) is not None)
                continue
            if lane.name:  # Other lanes may have gone on between the answer and this drive.
                mark = lane.take if await lane.peek_recorded() else lane.emit
                mark(kinds.Decided, {"name": "output replaced", "value": True})
            result = self._result(answer.payload.get("input"))
        if not lane.scope.batched or lane.scheduler.halted:
            await lane.commit_result()
        return result

    async def _call(self, intent_is_next: bool) -> Result:
        lane = self.lane
        live, unconfirmed = not intent_is_next and lane.live, lane.scope.unconfirmed
        if unconfirmed and not intent_is_next:
            self.asked |= unconfirmed.warning(self.tool, self.called) is not None
        may_ask = (self.tool.asks_approval or self.asked) if live else not intent_is_next
        if may_ask and self.approval != "granted":
            approval = await seek_approval(
                lane, self.tool, self.called, self.exact, self.asked, self._check_values
            )
            self.approval = approval.verdict if approval else None
            self.asked |= self.approval in ("granted", "refused")
            if self.approval == "refused":
                return self._failed(refusal(lane, self.tool).failure)
            self.granted = approval if self.approval == "granted" else None
        at_once = live and not may_ask and lane.has_slot and not lane.scope.meters
        outcome, lost = await (self._start() if at_once else self._intent_and_outcome()), 0
        while outcome.kind == "ToolCallNotPerformed":
            lost += outcome.payload["settled_by"] != "driver"
            if lost >= MAX_WRITE_ATTEMPTS and outcome.payload["settled_by"] == "reconcile":
                message = f"tool `{self.tool.name}` failed: {lost} attempts were not performed"
                return self._failed(Failure("handler", message, lost))
            outcome = await self._intent_and_outcome()
        assert outcome.kind == "ToolCallCompleted"
        output = decode_output(outcome.payload["output"])
        if isinstance(output, Failure):
            if key := outcome.payload.get("open_key"):
                self._keep_key(key)
            if output.kind == "unconfirmed" and unconfirmed is not None:
                unconfirmed.add(self.tool.name, self.input, output.message, outcome.seq)
            return self._failed(output)
        if isinstance(output, Suspend):
            wait = await open_wait(lane, "tool", output.reason, output.input_schema)
            answer = (await await_answer(lane, wait)).payload.get("input")
            if output.state is None:
                return self._result(answer)
            self.continues = {"answer": answer, "state": output.state}
            return await self._call(lane.next_if(kinds.ToolCallRequested) is not None)
        return self._result(output)

    @property
    def _identity(self) -> str:
        return hash_value([self.tool.name, self.input])

    def _result(self, recorded: Json) -> Result:
        if withheld := self.tool.withheld:
            self.lane.withheld.update(withheld)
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
        if failure.kind == "output_serialization" and self.used_key and not failure.performed:
            # An idempotent call that has happened. A write's failure says so itself.
            self._keep_key(self.used_key)
        schema = True if self.schema is None else self.schema
        error = ToolFailed(failure, self.lane.last, output_schema=schema)
        self.lane.expect_examined([error])
        return self._finished(None, error)

    def _keep_key(self, key: str) -> None:
        lane = self.lane
        if lane.last is not None and lane.last.seq >= lane.scheduler.carried.base:
            lane.open_keys[self._identity] = key

    def _finished(self, output: object, error: ToolFailed | None) -> Result:
        old = bool(self.lane.cursor.old_ends) and self.lane.before_upgrade
        return Result(output, error, self.input, self.granted.edits if self.granted else None, old)

    async def _intent_and_outcome(self) -> AnyEvent:
        """Replay the next attempt, or wait until it may start."""
        lane = self.lane
        while lane.cursor.next or lane.scope.meters or not (lane.live and lane.has_slot):
            recorded: AnyEvent | None = lane.next_if(kinds.ToolCallRequested) or await (
                await_budget(lane, None) if lane.scope.meters else lane.peek_recorded()
            )
            if recorded is None:
                break
            if recorded.kind == "Suspended" and wait_kind(recorded) == "claim":
                if await skip_claim_wait(lane):
                    continue
                break  # Its wait is still open, and nothing else may be recorded before that ends.
            if self.granted is not None and recorded.kind == "ToolCallRequested":
                self.input = recorded.payload["input"]  # The approval has compared the call.
            intent = lane.take(kinds.ToolCallRequested, self._compared(recorded))
            self.attempts += 1
            self.ran |= intent.seq not in lane.cursor.never_ran
            self.filled = intent.payload.get("filled")
            self.used_key = intent.payload["idempotency_key"]
            if lane.open_keys and self.used_key and intent.seq >= lane.scheduler.carried.base:
                lane.open_keys.pop(self._identity, None)
            # A rule's verdict is for one attempt, since a deploy may come before the next.
            self.approval = "granted" if intent.payload.get("approval") == "granted" else None
            outcome = await lane.recorded_outcome(intent) or await self._go_on_with(intent)
            for meter in lane.scope.meters:
                meter.add_time(intent, outcome)
            return outcome
        return await self._start()

    def _compared(self, recorded: AnyEvent) -> dict[str, Json]:
        if recorded.seq in self.lane.cursor.never_ran:
            return {"tool": self.tool.name}  # So that the code can put its arguments right.
        compared = {"tool": self.tool.name, "input": self.input, "effect": self.tool.effect}
        # A derived key follows from what is compared already, so only a chosen one is checked.
        chosen = self.key or self.tool.declares_key
        used = str(recorded.payload.get("idempotency_key") or "")
        # A tool may come to declare a key while a run is open. Its earlier calls stand.
        derived = used.startswith("sha256:") and not self.key and "claimed" not in recorded.payload
        if chosen and used and not derived and not self.lane.before_upgrade:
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
        elif withheld := self.lane.withheld:
            subject = f"input for tool `{tool.name}`"
            check_withheld(self.called, tool.input_schema, withheld, self.exact, subject)

    async def _start(self) -> AnyEvent:
        """Check the input, record an intent, and make the call."""
        lane, tool, granted = self.lane, self.tool, self.granted
        self.input = granted.apply(tool, self.called) if granted else self.called
        try:
            if self.given is not None or lane.withheld:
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
            keys = lane.open_keys
            key = (keys and keys.pop(self._identity, None)) or self.used_key
        if key is None and tool.effect != "read":
            key = self._derived_key()
        self.used_key = key
        while True:
            claim = None if declared is None else await take_claim(lane, tool, declared, self.input)
            if isinstance(claim, dict):
                return self._skip(declared, claim)
            kind, fields = _KINDS[tool.effect], self._intent(key, claimed=claim is not None)
            intent = await lane.begin_call(kind, kinds.ToolCallRequested, fields, claim)
            if intent.seq != DROPPED:
                break
            lane.end_call()
        self.attempts, self.ran = self.attempts + 1, True
        outcome = await self._execute(intent, attempt, {})
        for meter in lane.scope.meters:
            meter.add_time(intent, outcome)
        return outcome

    def _derived_key(self) -> str:
        """It leaves out the defaults that were spelt out, so that a retry has the same key."""
        head = self.lane.head
        assert head is not None
        input = self.granted.edit(self.called) if self.granted else self.called
        place = f"{head.payload.get('lineage', head.run_id)}\n{self.position}\n{self.tool.name}\n"
        return "sha256:" + sha256(place.encode(errors="replace") + encode(input)).hexdigest()

    def _refuse_input(self, error: Exception) -> AnyEvent:
        title, traceback = f"tool `{self.tool.name}`", None
        cause = describe_exception(error).removeprefix("the ")
        if not cause.startswith((title, f"input for {title}")):
            cause = f"input for {title} did not match its schema: {cause}"
        # Anything else comes from a validator or a key function, and so is a bug in users' code.
        if bug := error.__cause__ if isinstance(error, InvalidValue) else error:
            traceback = report_error(self.lane.run_id, f"checking input for {title}", bug)
        failure = recorded_failure(Failure("invalid_input", cause))
        return self._skip(None, present(output=failure, traceback=traceback))

    def _intent(self, key: str | None, claimed: bool = False) -> dict[str, Json]:
        name, effect = self.tool.name, self.tool.effect
        payload = {"tool": name, "input": self.input, "effect": effect, "idempotency_key": key}
        if self.filled is not None:
            payload["filled"] = self.filled
        if self.continues is not None:
            payload["continues"] = self.continues
        if claimed:
            payload["claimed"] = True
        if self.approval is not None:
            payload["approval"] = self.approval
        return payload

    def _skip(self, key: str | None, outcome: dict[str, Json]) -> AnyEvent:
        """Record a call that is settled without running the tool."""
        end_claim_wait(self.lane)
        intent = self.lane.emit(kinds.ToolCallRequested, self._intent(key))
        return self.lane.close_call(intent, kinds.ToolCallCompleted, outcome)

    def _inquiry(self, intent: ToolIntent) -> Inquiry:
        lane, record = self.lane, partial(self.lane.close_call, intent)
        input = self.filled or self.input
        return Inquiry(lane.journal, lane.services, self.tool, intent, self.attempts, record, input)

    async def _go_on_with(self, intent: ToolIntent) -> AnyEvent:
        """Go on with a call that an earlier drive left open."""
        lane = self.lane
        if self.granted is not None:
            self.input = self.granted.apply(self.tool, self.input)
        if self.tool.effect == "write":
            inquiry = self._inquiry(intent)
            if lane.name:  # The run stays driven, and only a mark tells this write from a live one.
                inquiry.begin()
            return await settle_doubt(lane, inquiry)
        await lane.acquire_slot()
        await lane.confirm_ownership(_KINDS[self.tool.effect])
        return await self._execute(intent, None, {"redone": True})

    async def _execute(self, intent: ToolIntent, attempt: Attempt | None, extra: Json) -> AnyEvent:
        lane, tool, tries, uncertain = self.lane, self.tool, 1, False
        tracebacks: Tracebacks | None = None
        while True:
            caller = InCall(tool, (intent.run_id, intent.seq))
            try:
                attempt = attempt or tool.bind(self.filled or self.input)
                recorded = await make_attempt(lane, caller, intent, attempt, self.attempts)
                break
            except asyncio.CancelledError:
                if tool.effect == "write" and still_running((intent.run_id, intent.seq)):
                    self._inquiry(intent).begin()  # For other processes.
                raise
            except UnusableOutput as unusable_output:
                recorded = recorded_failure(unusable(tool, f"is unusable: {unusable_output}"))
                break
            except Exception as caught:
                error = cause_of(caught)
            cause = to_json(describe_exception(error))
            if self._model_is_told(error, caller):
                message = f"tool `{tool.name}` answered with an error: {cause}. {_UNCONFIRMED}"
                recorded = recorded_failure(Failure("unconfirmed", message))
                break
            tracebacks = tracebacks or Tracebacks(intent.run_id, f"tool `{tool.name}`")
            tracebacks.add(error)
            if self._ends_drive(intent, error):
                fields = {"error": cause, "traceback": tracebacks.text}
                lane.close_call(intent, kinds.ToolCallInterrupted, fields)
                raise error
            # A `ToolError` promises that nothing happened, but only a promise that can hold counts.
            uncertain |= not isinstance(error, ToolError) or caller.wrote
            uncertain |= still_running(caller.attempt)
            if tool.effect == "write" and uncertain:
                inquiry = self._inquiry(intent)
                inquiry.begin(cause, tracebacks.text)
                return await settle_doubt(lane, inquiry)
            if tool.effect == "write" or _is_final(error) or tries > tool.retries:
                message = f"tool `{tool.name}` failed: {cause}"
                if tool.effect == "idempotent" and (uncertain or "redone" in extra):
                    message += ". It may have happened, and is safe to repeat with the same input"
                    extra = {**extra, "open_key": intent.payload["idempotency_key"]}
                recorded = recorded_failure(Failure("handler", message, tries))
                break
            await rest(lane.journal.run_id, lane.services.clock.sleep(backoff(tries, 0.1, 10.0)))
            await lane.confirm_ownership(_KINDS[tool.effect])
            lane.check_not_halted()
            attempt, tries = None, tries + 1
            self.attempts += 1
        if tracebacks is not None:
            extra = {**extra, "traceback": tracebacks.text}
        return lane.close_call(intent, kinds.ToolCallCompleted, {"output": recorded, **extra})

    def _model_is_told(self, error: BaseException, caller: InCall) -> bool:
        """Whether an agent goes on past a write that may have acted. A claim could not say that."""
        return (
            isinstance(error, Unconfirmed)
            and self.lane.scope.unconfirmed is not None
            and self.tool.effect == "write"
            and not (self.tool.declares_key or caller.wrote or still_running(caller.attempt))
        )

    def _ends_drive(self, intent: ToolIntent, error: BaseException) -> bool:
        """Such an error is meant to unwind everything, but the second time it is a failure."""
        if isinstance(error, _ORDINARY):
            return False
        again = intent.seq in self.lane.cursor.interrupted
        return isinstance(error, KeyboardInterrupt) or not again


def _is_final(error: BaseException) -> bool:
    refused = isinstance(error, ToolError) and not error.retry
    return refused or isinstance(error, ContextError | Unconfirmed)


def _mismatch(output: Json, schema: Json) -> list[Violation]:
    """A schema may describe an MCP tool's whole result, or only its structured part."""
    problems = validate_against_schema(output, schema)
    return problems and validate_against_schema(structured_part(output), schema)
