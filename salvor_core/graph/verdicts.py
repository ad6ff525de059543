"""What an answer says by itself and by its schema, and whether it may close a wait.

An answer that is malformed is refused before it is recorded, so the person can give another. Any
other says yes, says no, or is data. The words below only spare people a second question: an answer
that is in none of them never counts as a yes. `engine/answers.py` decides where data may go.
"""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from ..values import Json, Violation, brief, brief_json, is_near_miss, validate_answer
from .answer_schemas import AnswerSchema

APPROVED = "approved"
HOW_TO_ANSWER = 'answer {"approved": true} or {"approved": false}'

_APPROVING = re.compile(r"approved?|accept(ed)?|allow(ed)?|confirm(ed)?|grant(ed)?")
_REFUSING = re.compile(r"reject(ed)?|den(y|ied)|declined?|refused?|(dis|un|not[ _-]?)approved?")
_YES, _NO = ("y", "yes", "true", "ok", "okay"), ("n", "no", "false", "cancel", "abort", "stop")
_AMOUNT = re.compile(r"[0-9]+(\.[0-9]+)?")  # A Decimal's text.
_REMARK = re.compile(
    r"reason|notes?|comments?|feedback"
    r"|(.*_)?(by|at|id|user|reviewer|approver|time|timestamp|meta|metadata|ticket|tags)"
)

Part = tuple[str, ...]  # A key of an answer, or with `()` the whole of it.


class No(NamedTuple):
    """Where an answer says no."""

    path: Part
    plain: bool = False  # It is `false` or `"approved": false`.
    certain: bool = True  # Otherwise it is in other words, which a node may want as data.


def answer_violations(answer: Json, schema: Json, gate: bool) -> list[Violation]:
    """Why `answer` cannot close a question with this schema. Empty if it can."""
    violations, asked = validate_answer(answer, schema), AnswerSchema(schema)
    if not gate:
        return violations or _question_violations(answer, asked)
    key = _verdict_key(asked)
    # The schema's own values may hold no clear yes or no, so a boolean always serves.
    if key and asked.types_otherwise(key) and isinstance(_at(answer, key), bool):
        violations = [each for each in violations if each.path != f"$.{key}"]
    if violations and not key and isinstance(_at(answer, APPROVED), bool):
        rest = {name: value for name, value in answer.items() if name != APPROVED}
        alone = not rest and (answer[APPROVED] is False or not asked.takes_objects)
        violations = [] if alone else validate_answer(rest, schema)
    return violations or _gate_violations(answer, asked, key)


def parts_of(answer: Json) -> dict[Part, Json]:
    return {(k,): answer[k] for k in sorted(answer)} if isinstance(answer, dict) else {(): answer}


def is_remark(part: Part) -> bool:
    """Whether this key is for the record, like `reason` or `approved_by`."""
    return any(map(_REMARK.fullmatch, part))


def is_amount(value: Json) -> bool:
    return type(value) in (int, float) or bool(isinstance(value, str) and _AMOUNT.fullmatch(value))


def plain_no(answer: Json) -> No | None:
    if answer is False:
        return No((), plain=True)
    return No((APPROVED,), plain=True) if _at(answer, APPROVED) is False else None


class Verdict:
    """What an answer that a gate accepted says, before looking at what reads it."""

    def __init__(self, answer: Json, schema: Json) -> None:
        self.answer, self.asked = answer, AnswerSchema(schema)
        self.parts = {p: value for p, value in parts_of(answer).items() if not is_remark(p)}
        self.keys = [part for part in self.parts if any(map(_spells_approved, part))]

    @property
    def no(self) -> No | None:
        """A no to the approval itself: by `approved`, or else in words about approving."""
        if no := plain_no(self.answer):
            return no
        for part in self.keys:
            if _says_no(self.parts[part]) or _is_nothing(self.parts[part]):
                return No(part)
        return None if self.keys or not self.refusing else No(self.refusing[0], certain=False)

    @property
    def is_yes(self) -> bool:
        """Whether an answer that is no `no` approves in so many words."""
        if self.keys or (() in self.parts and _says_yes(self.answer)):
            return True
        return not self.negatives and any(
            _says_yes(value) and (_approves(value) or self._asks_to_approve(part))
            for part, value in self.parts.items()
        )

    @property
    def is_ticked(self) -> bool:
        """Whether it says yes to each yes-or-no question of the schema, and has no other text."""
        said = [part for part, value in self.parts.items() if isinstance(value, bool | str)]
        return bool(said) and all(
            _says_yes(self.parts[part]) and any(k in self.asked.keys or _says_yes(k) for k in part)
            for part in said
        )

    @property
    def refusing(self) -> list[Part]:
        """The parts like `"rejected": true`, `"manager_approved": false` and `"reject"`."""
        withheld = filter(self._asks_to_approve, self.negatives)
        return [
            part
            for part, value in self.parts.items()
            if _refuses(value) or (_says_yes(value) and _names_refusal(part))
        ] + [part for part in withheld if part not in self.keys]

    @property
    def negatives(self) -> list[Part]:
        """The parts that are false or "no", or a choice that passes over a yes."""
        return [
            part
            for part, value in self.parts.items()
            if not _says_yes(value)
            and not _names_refusal(part)
            and (_says_no(value) or any(map(_says_yes, self._choices(part))))
        ]

    def _asks_to_approve(self, part: Part) -> bool:
        named = not {"approve", APPROVED}.isdisjoint(words_of(part))
        return named or any(map(_approves, self._choices(part)))

    def _choices(self, part: Part) -> list[str]:
        return self.asked.choices(*part) if isinstance(self.parts[part], str) else []


def words_of(part: Part) -> list[str]:
    """`approvedAmount` and `approved_amount` have the same."""
    return [word.casefold() for key in part for word in re.findall(r"[A-Z]?[^\W_A-Z]+|[A-Z]+", key)]


def _question_violations(answer: Json, asked: AnswerSchema) -> list[Violation]:
    """For `ctx.ask` and `Suspend`, where it is code that reads the answer."""
    if APPROVED not in asked.keys or asked.types_otherwise(APPROVED):
        return []
    if not isinstance(answer, dict):
        return [] if asked.types - {"object"} else [Violation("$", HOW_TO_ANSWER)]
    needed = APPROVED in answer or asked.always_mentions(APPROVED)
    return _boolean_violations(answer, APPROVED) if needed else []


def _gate_violations(answer: Json, asked: AnswerSchema, key: str | None) -> list[Violation]:
    inner = _decoded(answer)
    if APPROVED in (inner if isinstance(answer, str) and isinstance(inner, dict) else ()):
        return [Violation("$", "this is JSON inside a string; send the object itself")]
    if asked.is_open and answer is not False and (not inner or _word(answer) in _NO):
        return [Violation("$", f"{brief_json(answer)} is not a clear yes or no; {HOW_TO_ANSWER}")]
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
    if APPROVED in asked.keys and edits and not plain_no(answer):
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
        return _says_yes(value) or _says_no(value) or is_amount(value)
    return value is not None


def _word(value: Json) -> str:
    return value.casefold().strip(" \t\r\n.!") if isinstance(value, str) else ""


def _approves(value: Json) -> bool:
    return bool(_APPROVING.fullmatch(_word(value)))


def _refuses(value: Json) -> bool:
    return bool(_REFUSING.fullmatch(_word(value)))


def _names_refusal(part: Part) -> bool:
    return any(map(_refuses, [*part, *words_of(part)]))


def _says_yes(value: Json) -> bool:
    return value is True or _word(value) in _YES or _approves(value)


def _says_no(value: Json) -> bool:
    return value is False or _word(value) in _NO or _refuses(value)


def _is_nothing(value: Json) -> bool:
    return not (float(value) if isinstance(value, str) and is_amount(value) else value)


def _decoded(answer: Json) -> Json:
    """What text holds, if it is JSON."""
    if not isinstance(answer, str):
        return answer
    with suppress(ValueError, RecursionError):
        return json.loads(answer)
    return answer.strip()


def _at(answer: Json, key: str) -> Json:
    return answer.get(key) if isinstance(answer, dict) else None
