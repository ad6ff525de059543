"""Putting a run's wait to the person in a chat."""

import json
import re

from ..context import QUESTIONS
from ..runtime import UNSET, Wait
from ..values import InvalidValue, Json, brief, brief_json, parse_json
from .keyboard import Keyboard
from .output import note
from .reports import approval, extension, higher_limit

_NO = re.compile(r"(?:n|no)(?:[\s,.:;!]+(.*))?", re.IGNORECASE)


class Declined(Exception):
    """The person does not want the reply to go on."""


def can_ask(wait: Wait) -> bool:
    return wait.kind in (*QUESTIONS, "budget") or (
        wait.kind == "failure" and not wait.value.get("performed")
    )


def ask(keyboard: Keyboard, wait: Wait) -> Json:
    """The answer to resume with."""
    note(brief(wait.reason, 2000))
    if wait.kind == "budget":
        [(name, amount)] = (answer := extension(wait))["extend"].items()
        return _go_on(keyboard, f"Go on, with {amount:,} more ({name})?", answer)
    if wait.kind == "failure" and (higher := higher_limit(wait)):
        return _go_on(keyboard, f"Ask again, for {higher['max_response_tokens']:,} tokens?", higher)
    if wait.kind == "failure":
        return _go_on(keyboard, "Try again?", UNSET)
    if wait.kind == "approval":
        note(f"{_in_full(wait.value['tool'])} {_in_full(wait.value['input'])}")
    elif wait.value is not None:
        note(_in_full(wait.value))
    if (yes := approval(wait)) is None or yes is True:
        return _fill_in(keyboard, wait.input_schema)
    if (reason := _objection(keyboard, "Approve?")) is None:
        return yes
    return {"approved": False} | ({"reason": reason} if reason and wait.kind == "approval" else {})


def _in_full(value: Json) -> str:
    """Nothing is cut, and characters that take no room on the screen are spelled out."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def _objection(keyboard: Keyboard, question: str) -> str | None:
    """None for a clear yes. For a no, the words that follow it."""
    while (line := keyboard.answer(f"{question} [y/n] ")).lower() not in ("y", "yes"):
        if no := _NO.fullmatch(line):
            return no[1] or ""
        note("Answer yes or no. Ctrl-C stops the reply.")
    return None


def _go_on(keyboard: Keyboard, question: str, answer: Json) -> Json:
    if _objection(keyboard, question) is not None:
        raise Declined
    return answer


def _fill_in(keyboard: Keyboard, schema: Json, label: str = "answer", needed: bool = True) -> Json:
    """A value for a schema, field by field. The run checks it. `UNSET` if it is left out."""
    schema = schema if isinstance(schema, dict) else {}
    if needed and (fields := schema.get("properties")):
        required = schema.get("required", ())
        given = {k: _fill_in(keyboard, each, k, k in required) for k, each in fields.items()}
        return {name: value for name, value in given.items() if value is not UNSET}
    kind, label = schema.get("type"), brief(label)
    if isinstance(about := schema.get("description"), str):
        note(f"{label}: {brief(about, 600)}")
    if kind == "boolean":
        return _objection(keyboard, label) is None
    shape = {key: value for key, value in schema.items() if key not in ("title", "description")}
    wanted = kind if shape.keys() == {"type"} else brief_json(shape.get("enum", shape), 600)
    hint = (f" ({wanted})" if shape else "") + ("" if needed else " (optional)")
    while not (line := keyboard.answer(f"{label}{hint}> ")):
        if not needed:
            return UNSET
    options = [schema, *(each for each in schema.get("anyOf", ()) if isinstance(each, dict))]
    if any(each.get("type") == "string" or line in each.get("enum", ()) for each in options):
        return line
    try:
        return parse_json(line)
    except InvalidValue:
        return line
