"""A person's approval of one tool call. What they approve is what runs.

They are shown the arguments as the tool will get them, and may change those that the tool lists as
editable. An edit that the tool would refuse is asked for again, with the reason.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ...log import AnyEvent, Failure, kinds, present, wait_kind
from ...specs import Tool, ToolCall
from ...values import InvalidValue, Json, describe_exception, same_json, to_json
from ..answers import edits_in
from ..errors import ToolFailed
from ..scheduling.lane import Lane
from ..scheduling.scheduler import CallKind
from ..tracebacks import report_error
from ..waits import Wait, await_answer, emit_wait
from .attempts import cause_of, consult

_ANSWER = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}


@dataclass
class Approval:
    """What was decided about one call, and what the approver saw and changed.

    `verdict` is `granted`, `refused`, or `not_required` if the tool's rule said so.
    """

    verdict: str
    shown: Json = None
    whole: bool = True  # Whether defaults were shown too, which format 1 did not do.
    edits: dict[str, Json] = field(default_factory=dict)
    # Arguments that differed between two askings, as a time does. Asking again would never end.
    volatile: set[str] = field(default_factory=set)

    def apply(self, tool: Tool, input: Json) -> Json:
        """The input to run with. What it leaves out is as it was shown, whatever the default."""
        return self._keep_defaults(tool, self.edit(input))

    def edit(self, input: Json) -> Json:
        return {**(input or {}), **self.edits} if self.edits else input

    def changes(self, tool: Tool, input: Json) -> set[str]:
        """The arguments that today's code would give the tool otherwise than they were shown."""
        if self.whole:
            with suppress(Exception):
                today = tool.arguments(self._keep_defaults(tool, input))
                return set(_differences(self.shown, today)) - self.volatile
        return set()

    def _keep_defaults(self, tool: Tool, input: Json) -> Json:
        with suppress(Exception):  # The call reports that it no longer fits.
            return _with_defaults(input, self.shown, tool.arguments(input))
        return input


async def seek_approval(
    lane: Lane,
    tool: Tool,
    input: Json,
    exact: bool,
    asked_before: bool,
    check: Callable[[], None] = lambda: None,
) -> Approval | None:
    """Get a verdict on a call, or None if the question never came up.

    Once a person has been asked, no rule overrules them.
    """
    reason = question = f"approval required to call `{tool.name}`"
    traceback = approval = None
    if (unconfirmed := lane.scope.unconfirmed) and (warning := unconfirmed.warning(tool, input)):
        reason += f", because {warning}"
    if recorded := await lane.peek_recorded():
        if not _is_approval(recorded):
            return None
    elif not (tool.asks_approval or asked_before) or _input_problem(tool, input, exact, check):
        return None  # Nobody should be asked about a call that will be refused for its input.
    elif not asked_before:
        needed, error = await needs_approval(lane, tool, input)
        if not needed:
            return Approval("not_required")
        if error is not None:
            source = f"the approval rule of tool `{tool.name}`"
            traceback = report_error(lane.run_id, source, error)
            reason += f", because its approval rule raised {describe_exception(error)}"
    while True:
        wait = await _ask(lane, tool, input, reason, traceback)
        answer: Json = (await await_answer(lane, wait)).payload.get("input")
        if answer["approved"] is not True:
            return Approval("refused")
        whole = wait.seq > lane.cursor.old_ends.get(lane.name, -1)
        earlier, approval = approval, Approval("granted", wait.payload["value"]["input"], whole)
        if unconfirmed:
            unconfirmed.approved(tool, input, wait.seq)
        if earlier is not None:
            approval.volatile.update(_differences(earlier.shown, approval.shown))
        if not lane.before_upgrade:
            approval.edits = edits_in(answer, wait)
        if recorded := await lane.peek_recorded():
            if not _is_approval(recorded):
                return approval
        elif changed := approval.changes(tool, input):
            reason = f"{question} (the code has changed `{min(changed)}` since it was last shown)"
        elif approval.edits and (problem := _edit_problem(lane, tool, input, approval, exact)):
            reason = f"{question} (the last edit was refused: {problem})"
        else:
            return approval
        traceback = None


async def needs_approval(lane: Lane, tool: Tool, input: Json) -> tuple[bool, BaseException | None]:
    """The verdict of the tool's rule, and what it raised. A rule that fails asks for approval."""
    lane.yield_turn()  # The rule is the user's code, and may be slow.
    await lane.commit()
    call = ToolCall("", lane.run_id, 1, lane.labels, lane.services.deps)
    with lane.in_call(CallKind.OTHER):
        try:
            verdict = await consult(tool, "approval", lambda: tool.needs_approval(input, call))
            return bool(verdict), None
        except Exception as error:
            return True, cause_of(error)


def refusal(lane: Lane, tool: Tool) -> ToolFailed:
    """The failure for the refusal that the lane has just taken."""
    assert lane.last is not None and lane.last.kind == "Resumed"
    reason = lane.last.payload["input"].get("reason")
    message = f"the call to `{tool.name}` was not approved, and was not made"
    return ToolFailed(Failure("rejected", f"{message}: {reason}" if reason else message), lane.last)


def _is_approval(event: AnyEvent) -> bool:
    return event.kind == "Suspended" and wait_kind(event) == "approval"


async def _ask(lane: Lane, tool: Tool, input: Json, reason: str, traceback: str | None) -> Wait:
    """Open the wait for an approval.

    A replay compares the call as it was made, since what is shown depends on the tool's code.
    """
    call = {"tool": tool.name, "input": input}
    if recorded := await lane.peek_recorded():
        return lane.take(
            kinds.Suspended, {"called" if "called" in recorded.payload else "value": call}
        )
    shown = {"tool": tool.name, "input": to_json(tool.arguments(input))}
    wait = emit_wait(
        lane,
        None,
        kind="approval",
        reason=to_json(reason),
        input_schema=_answer_schema(tool),
        value=shown,
        called=None if same_json(shown, call) else call,
        traceback=traceback,
    )
    await lane.commit()
    return wait


def _answer_schema(tool: Tool) -> Json:
    schema = {"type": "object", "required": ["approved"], "properties": dict(_ANSWER)}
    if not tool.editable:
        return schema
    parameters = tool.input_schema.get("properties", {})
    editable = {name: parameters.get(name, True) for name in tool.editable}
    edits = {"type": "object", "properties": editable, "additionalProperties": False}
    definitions = present(**{"$defs": tool.input_schema.get("$defs")})
    return to_json({**schema, "properties": {**_ANSWER, "input": edits}, **definitions})


def _input_problem(
    tool: Tool, input: Json, exact: bool, check: Callable[[], None] = lambda: None
) -> str | None:
    try:
        if tool.agent is None:
            check()
            tool.check_names(input, exact)
            tool.bind(input)
    except Exception as error:
        return describe_exception(error)
    return None


def _edit_problem(
    lane: Lane, tool: Tool, input: Json, approval: Approval, exact: bool
) -> str | None:
    edited = approval.apply(tool, input)
    if fixed := approval.edits.keys() - set(tool.editable):  # The tool has changed since it asked.
        return f"`{min(fixed)}` is not editable"
    if problem := _input_problem(tool, edited, exact):
        return problem
    try:
        labels = lane.labels
        same_key = tool.key_in_run(edited, labels) == tool.key_in_run(input, labels)
    except InvalidValue as error:
        return str(error)
    return None if same_key else "it would change the call's idempotency key"


def _differences(shown: Json, today: Json, path: str = "") -> Iterator[str]:
    """The paths at which two inputs differ. An absent argument counts as null."""
    if isinstance(shown, list) and isinstance(today, list) and len(shown) == len(today):
        shown, today = dict(enumerate(shown)), dict(enumerate(today))
    if isinstance(shown, dict) and isinstance(today, dict):
        for name in {**shown, **today}:
            yield from _differences(shown.get(name), today.get(name), f"{path}.{name}".lstrip("."))
    elif shown != today:
        yield path or "input"


def _with_defaults(given: Json, shown: Json, today: Json) -> Json:
    if same_json(shown, today):
        return given
    if isinstance(given, list) and isinstance(shown, list) and isinstance(today, list):
        aligned = len(given) == len(shown) == len(today)
        return list(map(_with_defaults, given, shown, today)) if aligned else given
    if not all(isinstance(each, dict) for each in (given or {}, shown, today)):
        return given
    filled = dict(given or {})
    for name in (name for name in shown if name in today):
        if name in filled:
            filled[name] = filled[name] and _with_defaults(filled[name], shown[name], today[name])
        elif not same_json(shown[name], today[name]):
            filled[name] = shown[name]
    return filled
