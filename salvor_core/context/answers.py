"""Which answers may close a wait."""

from ..graph import answer_violations
from ..journal import AnswerRejected, WrongState, deadline_of
from ..log import Event, Opening, kinds, wait_kind
from ..values import Json, Violation, brief, join_violations, same_json, validate_answer

QUESTIONS = ("gate", "ask", "tool", "approval")  # The kinds of wait that a person decides.

EXTENSION_SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "extend": {
            "type": "object",
            "additionalProperties": False,
            "properties": {
                "steps": {"type": "integer", "minimum": 0},
                "tokens": {"type": "integer", "minimum": 0},
                "cost_usd": {"type": "number"},
                "wall_time_seconds": {"type": "number"},
            },
        }
    },
}


def answer_schema(wait: Opening) -> Json:
    return wait.payload.get("input_schema", EXTENSION_SCHEMA)


def check_answer(wait: Opening, answer: Json, at: int) -> None:
    """Raise unless `answer`, given at time `at`, may close this open wait."""
    subject = f"wait {wait.seq} of run {wait.run_id}"
    deadline = deadline_of(wait)
    if wait_kind(wait) in ("timer", "claim", "child"):
        raise WrongState(f"No answer is wanted for {subject}: {wait.payload.get('reason')}.")
    if deadline is not None and deadline <= at and wait_kind(wait) != "failure":
        raise WrongState(
            f"It is too late for {subject}: it expired at {wait.payload.get('deadline')}."
        )
    if violations := violations_of(answer, wait):
        problems = join_violations(violations)
        raise AnswerRejected(f"The answer does not fit {subject}: {problems}", wait, violations)


def violations_of(answer: Json, wait: Opening) -> list[Violation]:
    kind, schema = wait_kind(wait), answer_schema(wait)
    if kind in ("gate", "ask", "tool"):
        return answer_violations(answer, schema, kind == "gate")
    if wait.kind == "Suspended" and kind == "approval" and isinstance(answer, dict):
        return _approval_violations(answer, wait)
    return validate_answer(answer, schema)


def edits_in(answer: Json, wait: Event[kinds.Suspended]) -> dict[str, Json]:
    """The arguments that an approval changes. It may send the others back as they were shown."""
    shown, given = wait.payload["value"]["input"], answer.get("input")
    if not isinstance(given, dict):
        return {}
    shown = shown if isinstance(shown, dict) else {}
    return {k: v for k, v in given.items() if k not in shown or not same_json(shown[k], v)}


def _approval_violations(answer: dict[str, Json], wait: Event[kinds.Suspended]) -> list[Violation]:
    schema, tool = answer_schema(wait), brief(wait.payload["value"]["tool"])
    editable = schema["properties"].get("input", {}).get("properties", {})
    found = [
        Violation(f"$.{brief(key)}", "an approval has only `approved`, `reason` and `input`")
        for key in answer
        if key not in ("approved", "reason", "input")
    ]
    if not isinstance(answer.get("input", {}), dict):
        found.append(Violation("$.input", "it must be an object with the arguments to change"))
    edits = edits_in(answer, wait) if answer.get("approved") is True else {}
    allowed = f"only {', '.join(f'`{name}`' for name in editable)}" if editable else "no argument"
    found += [
        Violation(f"$.input.{brief(name)}", f"tool `{tool}` lets {allowed} be edited")
        for name in edits
        if name not in editable
    ]
    return found or validate_answer({**answer, "input": edits}, schema)
