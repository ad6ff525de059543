"""JSON Schema checks. A `$ref` is never fetched, and jsonschema loads on first use."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from .canonical import Json, decode, encode
from .display import brief
from .errors import InvalidValue

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_VIOLATIONS = 20

_OBJECT_KEYWORDS = {
    *("required", "properties", "patternProperties", "additionalProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}


class Violation(NamedTuple):
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class SchemaViolation(InvalidValue):
    """A value does not match its schema."""

    def __init__(self, subject: str, violations: list[Violation]) -> None:
        super().__init__(f"{subject} does not match its schema: {join_violations(violations)}")
        self.violations = violations


def join_violations(violations: Iterable[Violation]) -> str:
    return "; ".join(map(str, violations))


def json_path(steps: Iterable[str | int]) -> str:
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def validate_against_schema(value: Json, schema: Json) -> list[Violation]:
    """Every way in which `value` breaks `schema`, sorted, 20 at most. Empty means valid."""
    if schema is True or schema == {}:
        return []
    from referencing.exceptions import Unresolvable

    validator = _compile(encode(schema))
    if isinstance(validator, str):
        raise InvalidValue(f"the schema is not valid JSON Schema: {validator}")
    try:
        errors = list(islice(validator.iter_errors(value), 50 * MAX_VIOLATIONS))
    except Unresolvable as error:
        raise InvalidValue(f"the schema's $ref {error.ref!r} leads nowhere") from None
    except RecursionError:
        raise InvalidValue("the schema's $ref leads back to itself without end") from None
    found = {Violation(json_path(e.absolute_path), _shorten(e.message)) for e in errors}
    return sorted(found)[:MAX_VIOLATIONS]


def validate_answer(answer: Json, schema: Json) -> list[Violation]:
    """Like `validate_against_schema`, but a schema that only describes keys needs an object."""
    if (
        isinstance(schema, dict)
        and not isinstance(answer, dict)
        and not _OBJECT_KEYWORDS.isdisjoint(schema)
        and _TYPING_KEYWORDS.isdisjoint(schema)
    ):
        return [Violation("$", "the answer must be an object")]
    return validate_against_schema(answer, schema)


def schema_problem(schema: Json) -> str | None:
    """Why `schema` is not a usable JSON Schema, or None if it is one."""
    if schema is True or schema == {}:
        return None
    validator = _compile(encode(schema))
    return validator if isinstance(validator, str) else None


def require_schema(schema: Json, subject: str) -> None:
    if problem := schema_problem(schema):
        raise InvalidValue(f"{subject} is not valid JSON Schema: {problem}")


@lru_cache(maxsize=1024)
def _compile(text: bytes) -> Validator | str:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = decode(text)
    if not isinstance(schema, dict | bool):
        return "a schema is an object or a boolean"
    if isinstance(schema, dict) and not isinstance(schema.get("$schema", ""), str):
        return "$schema must be text"
    draft = validators.validator_for(schema, default=Draft202012Validator)
    try:
        draft.check_schema(schema)  # type: ignore[arg-type]
    except SchemaError as error:
        return f"{json_path(error.absolute_path)}: {_shorten(error.message)}"
    except RecursionError:
        return "it is nested too deeply"
    return _dead_reference(schema) or draft(schema, registry=Registry())


def _dead_reference(schema: Json) -> str | None:
    """`check_schema` does not follow references, so a bad one would fail in mid-run."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing import Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    dialect = schema.get("$schema", "") if isinstance(schema, dict) else ""
    root: Resource[Json] = specification_with(dialect, DRAFT202012).create_resource(schema)
    pending = [(root, REGISTRY.resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
            try:
                resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError):
                return f"$ref {brief(repr(reference))} is not in the schema, and none is fetched"
        pending += [(sub, resolver.in_subresource(sub)) for sub in resource.subresources()]
    return None


def _shorten(message: str) -> str:
    """jsonschema quotes the whole value first and gives the reason last."""
    return message if len(message) <= 240 else f"{message[:100]} … {message[-120:]}"
