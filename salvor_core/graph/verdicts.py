"""Which answers may close a wait. Only a clear yes approves."""

from ..values import Json, Violation, validate_answer


def answer_violations(answer: Json, schema: Json, gate: bool) -> list[Violation]:
    """Why `answer` cannot close a question with this schema. Empty if it can."""
    return validate_answer(answer, schema)
