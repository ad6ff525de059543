"""Which answers may close a wait, and which of them say no. Only a clear yes approves.

An answer that is unclear is refused before it is recorded, so the person can give another. One that
the schema asked for is accepted, and if it says no in the schema's own words, that is a refusal.
"""

import re
from typing import NamedTuple

from ..values import Json, Violation, brief, brief_json, is_near_miss, validate_answer
from .answer_schemas import AnswerSchema

APPROVED = "approved"

_YES = re.compile(
    r"\s*(y|yes|true|ok|okay|approved?|accept(ed)?|allow(ed)?|confirm(ed)?|grant(ed)?)[\s.!]*",
    re.IGNORECASE,
)
_NO_WORDS = (
    r"n|no|nope|never|false|reject(ed)?|den(y|ied)|declined?|refused?|disapproved?|unapproved"
    r"|not[ _-]approved|cancel(l?ed)?|abort(ed)?|stop"
)
_NO = re.compile(rf"\s*({_NO_WORDS})\s*([,.!:;].*)?", re.IGNORECASE | re.DOTALL)
_UNCLEAR_TEXT = re.compile(
    rf"\s*((0|null|none)?\s*\Z|({_NO_WORDS}|not|do not|don.?t)(\s|[,.!:;]|\Z))", re.IGNORECASE
)
_AMOUNT = re.compile(r"[0-9]+(\.[0-9]+)?")  # A Decimal's text.
# Keys that may hold a decision, though they are no spelling of `approved`.
_DECIDING_KEYS = re.compile(
    r"approval|accept(ed)?|allow(ed)?|confirm(ed)?|authori[sz]ed?|proceed|ok|decision|verdict"
    r"|answer|action|choice|status"
)
_REFUSING_KEYS = re.compile(r"reject(ed)?|den(y|ied)|declined?|refused?")
_HOW = 'answer {"approved": true} or {"approved": false}'


class No(NamedTuple):
    """Where an answer says no: at a key, or with `()` as a whole."""

    path: tuple[str, ...]
    plain: bool = False  # It is `false` or `"approved": false`.
    certain: bool = True  # Otherwise it may be the answer to a question that is no approval.


def answer_violations(answer: Json, schema: Json, gate: bool) -> list[Violation]:
    """Why `answer` cannot close a question with this schema. Empty if it can."""
    violations, asked = validate_answer(answer, schema), AnswerSchema(schema)
    if not gate:
        return violations or _question_violations(answer, asked)
    key = _verdict_key(asked)
    if key and asked.types_otherwise(key) and isinstance(_at(answer, key), bool):
        # The schema's own values may hold no clear yes or no, so a boolean always serves.
        violations = [each for each in violations if each.path != f"$.{key}"]
    return violations or _gate_violations(answer, asked, key)


def plain_no(answer: Json) -> No | None:
    if answer is False:
        return No((), plain=True)
    return No((APPROVED,), plain=True) if _at(answer, APPROVED) is False else None


def find_no(answer: Json) -> No | None:
    """Where an answer that a gate accepted says no, if it does."""
    if no := plain_no(answer):
        return no
    if not isinstance(answer, dict):
        return No((), certain=False) if _says_no(answer) else None
    verdicts = sorted(key for key in answer if _spells_approved(key))
    for key in verdicts:
        if _says_no(answer[key]) or _is_nothing(answer[key]):
            return No((key,))
    for key in () if verdicts else sorted(answer):
        if (_DECIDING_KEYS.fullmatch(_bare(key)) and _says_no(answer[key])) or (
            _REFUSING_KEYS.fullmatch(_bare(key)) and answer[key] is True
        ):
            return No((key,), certain=False)
    return None


def is_yes(answer: Json) -> bool:
    """Whether an answer in which `find_no` finds nothing is an approval, and not only data."""
    if not isinstance(answer, dict):
        return _says_yes(answer)
    return any(
        _spells_approved(key) or (_DECIDING_KEYS.fullmatch(_bare(key)) and _says_yes(value))
        for key, value in answer.items()
    )


def _question_violations(answer: Json, asked: AnswerSchema) -> list[Violation]:
    """For `ctx.ask` and `Suspend`, where it is code that reads the answer."""
    if APPROVED not in asked.keys or asked.types_otherwise(APPROVED):
        return []
    if not isinstance(answer, dict):
        return [] if asked.types - {"object"} else [Violation("$", _HOW)]
    needed = APPROVED in answer or asked.always_mentions(APPROVED)
    return _boolean_violations(answer, APPROVED) if needed else []


def _gate_violations(answer: Json, asked: AnswerSchema, key: str | None) -> list[Violation]:
    if asked.is_open and _looks_like_no_or_nothing(answer):
        return [Violation("$", f"{brief_json(answer)} is not a clear yes or no; {_HOW}")]
    if not isinstance(answer, dict):
        if key and not (isinstance(answer, bool) and "boolean" in asked.types):
            return [Violation("$", f"the answer must be an object with `{key}`")]
        if answer is None and "boolean" in asked.types:
            return [Violation("$", "null is not a clear yes or no; answer true or false")]
        return []
    found = [
        Violation(f"$.{brief(name)}", f"this key is not read; did you mean `{key or APPROVED}`?")
        for name in answer
        if name != APPROVED and name not in asked.keys and _spells_approved(name)
    ]
    if APPROVED in answer and key not in answer:  # It serves for the schema's own spelling too.
        key = None
    if key and not (asked.types_otherwise(key) and _is_clear(answer, key)):
        found += _boolean_violations(answer, key)
    if key != APPROVED and APPROVED in answer:
        found += _boolean_violations(answer, APPROVED)
    edits = isinstance(answer.get("input"), dict) and "input" not in asked.keys
    if APPROVED in asked.keys and edits and not find_no(answer):
        advice = "a gate cannot change what it guards; approve it as it is, or refuse it"
        found.append(Violation("$.input", advice))
    return found


def _boolean_violations(answer: dict[str, Json], key: str) -> list[Violation]:
    if isinstance(answer.get(key), bool):
        return []
    given = f"not {brief_json(answer[key])}" if key in answer else "and is missing"
    return [Violation(f"$.{key}", f"it must be true or false, {given}")]


def _verdict_key(asked: AnswerSchema) -> str | None:
    """`approved`, or the schema's own spelling of it."""
    if APPROVED in asked.keys:
        return APPROVED
    return min(filter(_spells_approved, asked.keys), default=None)


def _spells_approved(key: str) -> bool:
    word = _bare(key).removeprefix("is")
    return any(word == each or is_near_miss(word, each) for each in (APPROVED, "approve"))


def _bare(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _is_clear(answer: dict[str, Json], key: str) -> bool:
    """For a verdict that is no boolean: a yes or no in words, or an amount or list of things."""
    value = answer.get(key)
    if isinstance(value, str):
        return bool(_YES.fullmatch(value) or _NO.fullmatch(value) or _AMOUNT.fullmatch(value))
    return value is not None


def _says_yes(value: Json) -> bool:
    return value is True or (isinstance(value, str) and bool(_YES.fullmatch(value)))


def _says_no(value: Json) -> bool:
    return value is False or (isinstance(value, str) and bool(_NO.fullmatch(value)))


def _is_nothing(value: Json) -> bool:
    return not (float(value) if isinstance(value, str) and _AMOUNT.fullmatch(value) else value)


def _looks_like_no_or_nothing(answer: Json) -> bool:
    if isinstance(answer, str):
        return bool(_UNCLEAR_TEXT.match(answer))
    return not answer and answer is not False


def _at(answer: Json, key: str) -> Json:
    return answer.get(key) if isinstance(answer, dict) else None
