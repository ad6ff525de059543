"""Values in a gate's answer that would not have the effect that the person meant."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ..graph import (
    MISSING,
    MissingReference,
    Step,
    is_amount,
    is_remark,
    parse_reference,
    parts_of,
    quote,
    words_of,
)
from ..specs import Tool, structured_part
from ..values import Json, SchemaViolation, brief_json, same_json
from .downstream import Call, Downstream
from .routing import Segments

if TYPE_CHECKING:
    from .answers import Answer
    from .walk import Walk


def dropped_edit(answer: Answer) -> str | None:
    """What is wrong with an answer that tries to change something, if the change would be lost."""
    for part, value in answer.parts.items():
        if part and part not in answer.keys and (problem := _dropped(answer, part[0], value)):
            return problem
    for part, value in parts_of(answer.answer).items():  # `account_id` may well be an argument.
        is_id = is_remark(part) and part[0].endswith("_id")
        if is_id and (problem := _overridden(answer, part[0], value)):
            return problem
    return None


def unusable_value(answer: Answer) -> str | None:
    """Why a tool would refuse what it gets from the answer. The run could not get past that."""
    for part, value in parts_of(answer.answer).items():
        if part in answer.keys and isinstance(value, bool):
            continue
        ahead = answer.ahead(part)
        # A branch may be there to keep just such a value from the tool.
        expected = value is None or ahead.tested or answer.asked.types_of(*part)
        for call in ahead.calls:
            step = call.step
            if step.kind != "tool" or step.catches or (call.conditional and expected):
                continue
            tool = answer.walk.tools[step.spec["tool"]]
            for held in call.held:
                if held.exact and (why := _refused(tool, held.at, value)):
                    what = quote(part[0]) if part else "the answer"
                    return f"{quote(step.id)} cannot take {brief_json(value)} for {what}: {why}"
    return None


def missing_value(answer: Answer) -> str | None:
    """Why a tool would lack an argument that only this answer can give it."""
    if not isinstance(answer.answer, dict):
        return None
    walk, wanted = answer.walk, set(answer.asked.keys)
    for step in (walk.plan.steps[edge.target] for edge in answer.gate.outbound):
        wanted.update(_required(walk, step) if "input" not in step.spec else ())
    for key in sorted(wanted - answer.answer.keys()):
        for call in answer.ahead((key,)).calls:
            given = (held.at[0] for held in call.held if held.exact and len(held.at) == 1)
            if not call.conditional and not _required(walk, call.step).isdisjoint(given):
                return f"{quote(call.step.id)} needs {quote(key)} from this answer. Add it"
    return None


def _required(walk: Walk, step: Step) -> set[str]:
    if step.kind != "tool" or step.catches:
        return set()
    return set(walk.tools[step.spec["tool"]].input_schema.get("required", ()))


def _dropped(answer: Answer, key: str, value: Json) -> str | None:
    if value is None:
        return None
    if problem := _overridden(answer, key, value):
        return problem
    ahead, shown = answer.ahead((key,)), _shown(answer).get(key, MISSING)
    taken = ahead.named or any(write.held for write in ahead.writes)
    if taken or (not ahead.writes and (ahead.returned or ahead.handed)):
        return None
    if key in answer.asked.keys:  # It may be a field for the record, like the approver's `name`.
        if not ahead.guards or not is_amount(shown):
            return None
    elif not answer.is_yes and not answer.is_ticked:
        return None
    if shown is not MISSING:
        return None if same_json(shown, value) else _unchanged(key, "it would stay", shown)
    if is_amount(value) or isinstance(value, list | dict):
        return (
            f"nothing after this gate reads {quote(key)}, so it would change nothing. If it is only"
            ' for the record, send it as text in "note". If it was meant as a change, refuse'
        )
    return None


def _overridden(answer: Answer, key: str, value: Json) -> str | None:
    """The problem if a later node takes an argument of this name, and no write gets the edit."""
    ahead = answer.ahead((key,))
    if not ahead.writes or any(_uses(write, key) for write in ahead.writes):
        return None
    rivals = list(_rivals(answer, ahead, key, value))
    if not rivals or any(old is not MISSING and same_json(old, value) for _, old in rivals):
        return None
    for call, old in rivals:
        if old is not MISSING:
            return _unchanged(key, f"{quote(call.step.id)} would still get", old)
    if answer.asked.requires(key):  # It cannot be left out, and may be no change at all.
        return None
    return (
        f"{quote(rivals[0][0].step.id)} takes its {quote(key)} from elsewhere, so this would change"
        " nothing. Approve without it, or refuse"
    )


def _unchanged(key: str, result: str, old: Json) -> str:
    return (
        f"{quote(key)} cannot be changed at this gate: {result} {brief_json(old)}. Approve it"
        " unchanged, or refuse"
    )


def _uses(write: Call, key: str) -> bool:
    """False if the edit only comes along in some other argument, as in a memo."""
    if key in write.step.spec.get("input", ()):
        return any(held.at[0] == key or (held.exact and len(held.at) == 1) for held in write.held)
    return bool(write.held)


def _rivals(
    answer: Answer, ahead: Downstream, key: str, value: Json
) -> Iterator[tuple[Call, Json]]:
    """Each argument that the key seems meant for, with the value that it has instead, if known."""
    shown, words, tools = _shown(answer), set(words_of((key,))), answer.walk.tools
    for call in ahead.calls:
        spec = call.step.spec
        takes_whole = "tool" in spec and "input" not in spec and not call.held and key in shown
        if takes_whole and key in tools[spec["tool"]].input_schema.get("properties", ()):
            yield call, shown[key]
        for name, text in spec.get("input", {}).items():
            if any(held.at[0] == name for held in call.held):
                continue
            names = {name, *map(str, parse_reference(text).segments[-1:])}
            old = _value_of(answer, text)
            old = shown.get(name, MISSING) if old is MISSING else old
            # `approved_amount` is meant for `amount`.
            alike = any({*words_of((each,))} < words for each in names - {"id"})
            if key in names or (alike and is_amount(value) and is_amount(old)):
                yield call, old


def _value_of(answer: Answer, reference: str) -> Json:
    path = parse_reference(reference)
    if not path.rooted and path.segments[0] != "item":  # These depend on where the node is.
        with suppress(MissingReference):
            return answer.walk.bindings.require(reference, None)
    return MISSING


def _shown(answer: Answer) -> dict[str, Json]:
    shown = structured_part(answer.shown)
    return shown if isinstance(shown, dict) else {}


def _refused(tool: Tool, at: Segments, value: Json) -> str | None:
    """What the tool has against this value in this place, whatever the rest of its input is."""
    if tool.agent is not None or not all(isinstance(key, str) for key in at):
        return None
    for key in reversed(at):
        value = {key: value}
    place = ".".join(["$", *map(str, at)])
    try:
        tool.bind(value)
    except SchemaViolation as error:
        inside = (place + ".", place + "[")
        found = (v for v in error.violations if v.path == place or v.path.startswith(inside))
        return next((violation.message for violation in found), None)
    except Exception:  # A validator that needs the rest of the input. The call itself will tell.
        return None
    return None
