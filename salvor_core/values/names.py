"""Finds keys of an input that would be silently ignored, such as a misspelled argument."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from .canonical import Json
from .display import brief
from .form_readers import form_of_schema
from .forms import Field, Form, Path
from .near_miss import is_near_miss
from .schema import MAX_VIOLATIONS, SchemaViolation, Violation, json_path

_MAX_LISTED = 30

Finding = tuple[Path, str]


def check_names(input: Json, schema: Json, exact: bool, subject: str) -> None:
    """Raise `SchemaViolation` for the `stray_keys` of an input to a JSON Schema."""
    if isinstance(input, dict | list) and isinstance(schema, dict):
        refuse(subject, stray_keys(input, form_of_schema(schema), exact))


def check_withheld(
    input: Json, schema: Json, withheld: Collection[str], exact: bool, subject: str
) -> None:
    """Refuse an input that lacks a field because an earlier output excluded it from the log.

    With `exact`, the caller chose the arguments, so only the objects inside them are looked at.
    """
    problem = (
        "an earlier output had this field, but its type excludes it, so it was never recorded."
        " Remove `exclude` from that field, or give this one a value"
    )
    findings = (
        ((*path, each.name), problem)
        for path, form, _, found in form_of_schema(schema).objects(input)
        for each in form.fields or ()
        if each not in found and each.name in withheld and (path or not exact)
    )
    refuse(subject, findings)


def stray_keys(input: Json, form: Form, exact: bool) -> Iterator[Finding]:
    """Keys, at any depth, that look like misspellings of a missing field.

    With `exact`, also every other key that would be ignored.
    """
    for path, owner, keys, found in form.objects(input):
        fields = owner.fields or []
        absent = [each for each in fields if each not in found]
        if not (exact or absent):
            continue
        for key in owner.other_keys(keys, found):
            meant = next((f for f in absent if _is_meant(key, f)), None)
            if meant or (exact and (owner.rest is None or key in owner.reserved)):
                yield (*path, key), _explain(key, meant or _closest(key, absent), fields)


def refuse(subject: str, findings: Iterable[Finding]) -> None:
    violations = [
        Violation(brief(json_path(path), 200), message)
        for path, message in islice(findings, MAX_VIOLATIONS)
    ]
    if violations:
        raise SchemaViolation(subject, violations)


def _is_meant(key: str, field: Field) -> bool:
    return key == field.name or any(is_near_miss(key, name) for name in field.spellings)


def _closest(key: str, fields: list[Field]) -> Field | None:
    from difflib import get_close_matches

    names = {each.spellings[0].lower(): each for each in fields}
    return next((names[name] for name in get_close_matches(key[:100].lower(), names, 1)), None)


def _explain(key: str, meant: Field | None, fields: list[Field]) -> str:
    if twice := next((each for each in fields if key in each.spellings), None):
        return f"{_quoted(twice)} is given twice, under two of its names"
    listed = ", ".join(map(_quoted, fields[:_MAX_LISTED])) + (", …" * (len(fields) > _MAX_LISTED))
    guess = f" (did you mean {_quoted(meant)}?)" if meant else ""
    known = f"the names here are {listed}" if fields else "nothing is taken here"
    return f"`{brief(key)}` is unknown{guess}, and {known}"


def _quoted(field: Field) -> str:
    return f"`{brief(json_path(field.reads[0])[2:])}`"
