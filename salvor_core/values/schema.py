"""JSON Schema checks. A `$ref` is never fetched, and jsonschema loads on first use."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from .canonical import Json, decode, encode
from .display import brief
from .errors import InvalidValue, describe_exception

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

MAX_VIOLATIONS = 20

_OBJECT_KEYWORDS = {
    *("required", "properties", "patternProperties", "additionalProperties"),
    *("propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_TYPING_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "null": (type(None),),
}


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
    if _is_simple(schema) and _plainly_fits(value, schema):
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
    except (ValueError, OverflowError) as error:
        # jsonschema cannot divide or print a long integer.
        return [Violation("$", f"it cannot be checked: {brief(describe_exception(error))}")]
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
    if _is_simple(schema):
        return None
    validator = _compile(encode(schema))
    return validator if isinstance(validator, str) else None


def require_schema(schema: Json, subject: str) -> None:
    if problem := schema_problem(schema):
        raise InvalidValue(f"{subject} is not valid JSON Schema: {problem}")


def _is_simple(schema: Json, depth: int = 0) -> bool:
    """Whether this is a valid schema that only names types, keys and choices of text.

    Most gates have one, and accepting an answer to it need not wait for jsonschema to load.
    """
    if not isinstance(schema, dict) or depth > 4:
        return schema is True
    for keyword, value in schema.items():
        match keyword, value:
            case "type", str() if value in _TYPES:
                pass
            case "enum", list() if all(type(choice) is str for choice in value):
                pass
            case "title" | "description", str():
                pass
            case "required", list() if len({k for k in value if type(k) is str}) == len(value):
                pass
            case "properties", dict() if all(_is_simple(s, depth + 1) for s in value.values()):
                pass
            case _:
                return False
    return True


def _plainly_fits(value: Json, schema: Json) -> bool:
    """True only if `value` satisfies a simple schema. False leaves the verdict to jsonschema."""
    if schema is True:
        return True
    if "type" in schema and type(value) not in _TYPES[schema["type"]]:
        return False
    if "enum" in schema and value not in schema["enum"]:
        return False
    if not isinstance(value, dict):
        return True
    return all(key in value for key in schema.get("required", ())) and all(
        _plainly_fits(value[key], part)
        for key, part in schema.get("properties", {}).items()
        if key in value
    )


@lru_cache(maxsize=1024)
def _compile(text: bytes) -> Validator | str:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = decode(text)
    if not isinstance(schema, dict | bool):
        return "a schema is an object or a boolean"
    if isinstance(schema, dict) and not isinstance(schema.get("$schema", ""), str):
        return "$schema must be text"
    try:
        draft = validators.validator_for(schema, default=Draft202012Validator)
        draft.check_schema(schema)  # type: ignore[arg-type]
        return _bad_reference(schema, draft) or draft(schema, registry=Registry())
    except SchemaError as error:
        return f"{json_path(error.absolute_path)}: {_shorten(error.message)}"
    except RecursionError:
        return "it is nested too deeply"
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        return brief(describe_exception(error))  # A malformed URL or pattern, for example.


def _bad_reference(schema: Json, draft: Any) -> str | None:
    """`check_schema` does not follow references, so a bad one would fail in mid-run."""
    from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
    from referencing import Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012, specification_with

    dialect = schema.get("$schema", "") if isinstance(schema, dict) else ""
    specification = specification_with(dialect, DRAFT202012)
    root: Resource[Json] = specification.create_resource(schema)
    pending = [(root, REGISTRY.resolver_with_root(root))]
    followed = set()
    while pending:
        resource, resolver = pending.pop()
        keywords = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in filter(None, map(keywords.get, ("$ref", "$dynamicRef"))):
            try:
                target = resolver.lookup(reference)
            except (Unresolvable, ValueError, TypeError):
                return f"$ref {brief(repr(reference))} is not in the schema, and none is fetched"
            if id(target.contents) not in followed:  # It may lie under an unchecked keyword.
                followed.add(id(target.contents))
                draft.check_schema(target.contents)
                pending.append((specification.create_resource(target.contents), target.resolver))
        pending += [(sub, resolver.in_subresource(sub)) for sub in resource.subresources()]
    return None


def _shorten(message: str) -> str:
    """jsonschema quotes the whole value first and gives the reason last."""
    return message if len(message) <= 240 else f"{message[:100]} … {message[-120:]}"
